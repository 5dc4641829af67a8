"""A job's process, which writes down how it ended.

Its action is to `train` the job, to `check` it, or to check it and also `fit` it to its GPUs.
"""

import os
import re
import sys
import traceback
from pathlib import Path

import msgspec

from tailrace.core.errors import StopError, TailraceError, describe, printable
from tailrace.core.processes import die_with_parent
from tailrace.core.rundir import write_json
from tailrace.daemon.home import Exit, JobFolder, JobSpec
from tailrace.planning.preflight import check_before_queueing


def _run(action: str, folder: JobFolder) -> Exit:
    try:
        order = msgspec.json.decode(folder.order.read_bytes(), type=JobSpec)
        os.chdir(folder.files / order.cwd)
        if action != "train":
            model = check_before_queueing(recipe := folder.recipe(order))
            if action == "fit":
                from tailrace.cluster.api import check_fit

                check_fit(recipe, model)
        else:
            from tailrace.cluster.api import run

            os.environ.setdefault("WANDB_NAME", f"{order.name}-{folder.path.name}")
            run(folder.recipe(order), order.name, job=int(folder.path.name))
    except KeyboardInterrupt as interrupt:
        return Exit(getattr(interrupt, "exit_status", 130), stopped=True)
    except Exception as error:  # Whatever it is, the job's state must tell of it.
        if not isinstance(error, TailraceError | OSError):
            traceback.print_exc()
        # The upload mirrors the sender's disk, so this leaves the paths that the sender knows.
        message = printable(describe(error).replace(f"{folder.files}/", "/").replace("/./", "/"))
        if re.search("FileNotFoundError|ModuleNotFoundError", message):
            message += "; was it sent? `submit --include PATH` adds to the upload"
        print(f"error: {message}", file=sys.stderr)
        return Exit(getattr(error, "exit_status", 1), message, isinstance(error, StopError))
    return Exit(0)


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


if __name__ == "__main__":
    main()
