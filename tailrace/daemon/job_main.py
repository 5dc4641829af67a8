"""The main program of a job's process. It writes its outcome to the job's `exit.json`.

python -m tailrace.daemon.job_main train FOLDER LOCK_FD
python -m tailrace.daemon.job_main check FOLDER DAEMON_PID   (`fit` also checks GPU memory)
"""

import os
import re
import sys
import traceback
from pathlib import Path

from tailrace.core.errors import StopError, TailraceError, describe, printable
from tailrace.core.processes import die_with_parent
from tailrace.core.rundir import read_json, write_json
from tailrace.daemon.home import Exit, JobFolder, JobSpec
from tailrace.planning.preflight import check_before_queueing


def main() -> None:
    action, folder, number = sys.argv[1], JobFolder(Path(sys.argv[2])), int(sys.argv[3])
    if action != "train":
        die_with_parent(number)
    else:
        os.set_inheritable(number, False)
        os.write(number, b"%d\n" % os.getpid())
    outcome = _run(action, folder)
    write_json(folder.exit, outcome)
    sys.exit(outcome.status)


def _run(action: str, folder: JobFolder) -> Exit:
    try:
        spec = read_json(folder.spec, JobSpec)
        os.chdir(folder.files / spec.cwd)
        if action != "train":
            model = check_before_queueing(recipe := folder.recipe(spec))
            if action == "fit":
                from tailrace.cluster.api import check_fit

                check_fit(recipe, model)
        else:
            from tailrace.cluster.api import run

            os.environ.setdefault("WANDB_NAME", f"{spec.name}-{folder.path.name}")
            run(folder.recipe(spec), spec.name, job=int(folder.path.name))
    except KeyboardInterrupt as interrupt:
        return Exit(getattr(interrupt, "exit_status", 130), stopped=True)
    except Exception as error:  # Every error must reach the job's state.
        if not isinstance(error, TailraceError | OSError):
            traceback.print_exc()
        # The upload mirrors the sender's disk, so this leaves the paths that the sender knows.
        message = printable(describe(error).replace(f"{folder.files}/", "/").replace("/./", "/"))
        if re.search("FileNotFoundError|ModuleNotFoundError", message):
            message += "; was it sent? `submit --include PATH` adds to the upload"
        print(f"error: {message}", file=sys.stderr)
        return Exit(getattr(error, "exit_status", 1), message, isinstance(error, StopError))
    return Exit(0)


if __name__ == "__main__":
    main()
