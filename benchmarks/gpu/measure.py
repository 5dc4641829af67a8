"""One GPU in at most 200 s: the whole job beside TRL, and the engine and the trainer by themselves.

Each part has a process and a deadline of its own, so one that fails or hangs costs only its figure.
Without a GPU a tiny model takes the same paths on the CPU, which checks the scripts and measures
nothing. `ratio` is trained tokens a second over TRL's. The last line of output is one JSON object.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.gpu.job import ON_GPU, prepare
from benchmarks.report import parser_of, report
from tailrace.core.processes import kill_descendants
from tailrace.models.devices import REHEARSAL

TOTAL_S = 195
# The trainer goes first, since the whole job then finds its attention kernel compiled.
LIMITS_S = {"trainer": 60, "whole_job": 70, "trl": 55, "engine": 45, "generate": 30}


def run_part(name, folder, seconds, *arguments):
    """Its figures, or under "failed" the reason why there are none."""
    command = [sys.executable, "-m", "benchmarks.gpu.parts", name, folder, *arguments]
    log, began = folder / f"{name}.log", time.monotonic()
    with log.open("w") as output:
        env = os.environ | {"HF_HUB_OFFLINE": "1", REHEARSAL: "1"}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        failure = process.wait(max(0, seconds)) and log.read_text().strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        failure = f"no result in {max(0, seconds):.0f} s"
        kill_descendants(os.getpid())
    if process.wait():
        print(log.read_text()[-3000:], file=sys.stderr)
        result = {"failed": failure[:300] or f"status {process.returncode}"}
    else:
        result = json.loads((folder / f"{name}.json").read_text())
    print(f"{name}, {time.monotonic() - began:.0f} s: {result}", flush=True)
    return result


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--trl-python", default=sys.executable, help="an interpreter with TRL")
    parser.add_argument("--parts", nargs="+", choices=LIMITS_S, default=list(LIMITS_S))
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    args, started_at, results = parser.parse_args(), psutil.Process().create_time(), {}
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch))
        for name in args.parts:
            left = args.patience * TOTAL_S - (time.time() - started_at)
            seconds = min(args.patience * LIMITS_S[name], left)
            results[name] = run_part(name, folder, seconds, *[args.trl_python] * (name == "trl"))

    def over(ours, theirs, key):
        first, second = (results.get(each, {}).get(key) for each in (ours, theirs))
        return first and second and round(first / second, 2)

    def bars(key, **names):
        return {label: results.get(name, {}).get(key, 0) for label, name in names.items()}

    result = {
        "ratio": over("whole_job", "trl", "tokens_per_s"),
        "engine_over_generate": over("engine", "generate", "full"),
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu, with a tiny model: no figures",
        "torch": torch.__version__,
        "seconds": round(time.time() - started_at),
        **results,
    }
    panels = {
        "Whole job, trained tokens a second": bars("tokens_per_s", TRL="trl", Tailrace="whole_job"),
        "Decoding, tokens a second": bars("full", generate="generate", Tailrace="engine"),
    }
    report(result, args.plot, panels)
    sys.exit(any("failed" in each for each in results.values()))


if __name__ == "__main__":
    main()
