"""Whether memory, open files and disk use level off over many steps. See docs/benchmarks.md."""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

from tests.support.models import make_model
from tests.support.runs import Job


def measure(job):
    processes = {
        f"{each.name()} {each.pid}": (each.memory_info().rss / 2**20, each.num_fds())
        for each in job.processes()
    }
    size = 0
    for path in job.dir.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size * (path.suffix != ".jsonl")
    return processes, size / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder, "job"), make_model(Path(folder, "model")))
        job.deadline_s, readings = 3600, []
        try:
            job.start(
                f"train.steps={2 * steps}",
                "reward.fn=reward.py:raises_on_one_row",
                "data.eval=rows.jsonl",
                "eval.every=100",
                "run.keep_best=eval",
                "checkpoint.every=50",
                "algorithm.kl_coef=0.01",
            )
            for quarter in range(1, 5):
                # Between two checkpoints.
                job.wait_for_step(steps * quarter // 4 + 25)
                readings.append(measure(job))
        finally:
            job.close()
            job.wait_for(lambda: not job.processes())
    growth = []
    for name in readings[0][0]:
        memory, files = zip(*(each[name] for each, _ in readings), strict=True)
        growth.append(memory[3] / memory[1])
        print(f"{name:24} MiB {' '.join(f'{m:6.1f}' for m in memory)}   files {files}")
    print(
        json.dumps({"ratio": round(max(growth), 3), "disk_mib": [round(d, 2) for _, d in readings]})
    )


if __name__ == "__main__":
    main()
