"""A scripted job of real size against one a tenth as large. See docs/benchmarks.md."""

import argparse
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil

from tailrace.cluster.audit import audit
from tailrace.core.checkpoint import checkpoints
from tailrace.core.rundir import RunDir
from tailrace.monitoring.exporters import recent_spans
from tests.support.models import make_model
from tests.support.runs import Job
from tests.support.scripted_engine import install

SAMPLES, LONGEST, MEDIAN, STEPS = 16, 16_384, 2048, 4
REWARD = """
import random

def score(sample):
    rng = random.Random(hash((sample.row["number"], len(sample.tokens), *sample.tokens[:8])))
    if rng.random() < 0.05:
        raise ValueError("this answer cannot be read")
    # Long answers all score 0, so the trainer takes them in and skips only their forward passes.
    return rng.random() if sample.row["prompt"] == "a" else 0.0
"""


class Gauge:
    """The most that the coordinator has stored and has grown by, until it is replaced."""

    def __init__(self, job):
        self._job, self._process = job, psutil.Process(job.pid_of("coordinator"))
        self._base = self._process.memory_info().rss
        self._steps = self._ended = self.tokens = self.bytes = 0

    def read(self):
        generated = RunDir(self._job.dir).generated()
        if self._steps != (steps := self._job.step()):
            ended = (line["tokens_by_version"].values() for line in self._job.lines("groups"))
            self._steps, self._ended = steps, sum(map(sum, ended))
        self.tokens = max(self.tokens, generated - self._ended)
        self.bytes = max(self.bytes, self._process.memory_info().rss - self._base)


def run(folder, model, prompts):
    job = Job(folder, model)
    job.deadline_s, run_dir = 3600, RunDir(job.dir)
    rows = ({"prompt": "b" if n % 16 else "a", "number": n} for n in range(STEPS * prompts))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    job.start(
        "reward.fn=reward.py:score",
        f"rollout={{group_size={SAMPLES}, max_new_tokens={LONGEST}}}",
        f"train.groups_per_step={prompts}",
        f"engine={{kind='scripted', max_sequences={4 * prompts}}}",
        "checkpoint.every=1",
        env=install(folder) | {"SCRIPTED_MEDIAN": str(MEDIAN)},
    )
    try:
        job.wait_for(lambda: run_dir.counter.exists() or job.process.poll() is not None)
        gauge = Gauge(job)
        while not any(each.name.endswith("version-2") for each in checkpoints(run_dir)):
            assert job.process.poll() is None, job.err
            gauge.read()
            time.sleep(0.1)
        stored = max((each / "state.msgpack").stat().st_size for each in checkpoints(run_dir))
        os.kill(job.pid_of("trainer"), signal.SIGKILL)
        job.finish()
    finally:
        job.close()
    result, steps = audit(job.dir).lead, job.lines("metrics")
    assert not result.problems, result.problems
    assert [each["role"] for each in job.lines("restarts")] == ["all"], job.lines("restarts")
    tokens, seconds = result.tokens["trained"], sum(each["step_s"] for each in steps)
    failures = sum(each["reward_failures"] for each in steps)
    saves = [e for e in recent_spans(run_dir.trace, 1 << 30) if e.activity == "saving"]
    return {
        "prompts": prompts,
        "tokens": tokens,
        "seconds": round(seconds, 1),
        "microseconds_a_token": round(1e6 * seconds / tokens, 3),
        "failed_rewards": round(failures / (STEPS * prompts * SAMPLES), 3),
        "most_stored_tokens": gauge.tokens,
        "bytes_a_stored_token": round(gauge.bytes / gauge.tokens, 1),
        "checkpoint_state_mb": round(stored / 1e6),
        "checkpoint_pause_s": round(max(each.end - each.start for each in saves), 2),
        "audit": "passed",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=512)
    prompts, results = parser.parse_args().prompts, {}
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder, "model"), max_position_embeddings=2 * LONGEST)
        for name, count in {"tenth": round(prompts / 10), "whole": prompts}.items():
            results[name] = run(Path(folder, name), model, count)
            print(name, json.dumps(results[name]), flush=True)
    ratio = results["whole"]["microseconds_a_token"] / results["tenth"]["microseconds_a_token"]
    print(json.dumps({"ratio": round(ratio, 2), **results}))


if __name__ == "__main__":
    main()
