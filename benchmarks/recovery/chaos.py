"""Kills, freezes and preempts a run at random, then verifies it. See docs/benchmarks.md."""

import argparse
import json
import random
import signal
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.support.chaos import Chaos
from tests.support.models import make_model
from tests.support.runs import Job

ROLES = ["rollout", "engine", "sender", "trainer", "coordinator", "command", "all"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, seconds = random.Random(arguments.seed), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder, "job"), make_model(Path(folder, "model")))
        job.deadline_s = 600
        try:
            # Room for the steps that go by while a worker is replaced.
            chaos = Chaos(job, max(300, 20 * arguments.faults))
            job.wait_for_step(3)
            for count in range(1, arguments.faults + 1):
                role, during = (
                    rng.choice(ROLES),
                    rng.choice([None, None, "checkpoint", "broadcast"]),
                )
                freeze = role != "command" and rng.random() < 0.3
                time.sleep(rng.random() * 0.2)
                if role == "all":
                    fault, took = "terminate all", chaos.preempt(during)
                else:
                    fault = f"{'freeze' if freeze else 'kill'} {role}"
                    took = chaos.strike(role, signal.SIGSTOP if freeze else signal.SIGKILL, during)
                seconds[fault].append(took)
                when = f" during a {during}" if during else ""
                print(
                    f"{count:3} {fault}{when}: {took:.1f} s, now at step {job.step()}", flush=True
                )
            tokens = chaos.verify().tokens
        finally:
            job.close()
    recovery = {
        fault: {"count": len(each), "median": round(median(each), 1), "max": round(max(each), 1)}
        for fault, each in sorted(seconds.items())
    }
    ratio = round(tokens["trained"] / tokens.total(), 3)
    print(json.dumps({"ratio": ratio, "steps": chaos.steps, "tokens": tokens, "seconds": recovery}))


if __name__ == "__main__":
    main()
