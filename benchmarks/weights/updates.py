"""Times each weight update of a real run, and a bare broadcast of as many bytes just after it.

On a shared machine a broadcast's speed can double from one minute to the next, so the two are
compared in pairs. The run's processes are suspended during the bare one.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median, quantiles

import psutil
import torch
import torch.distributed as dist
import yaml

from benchmarks.commands import TAILRACE, update_seconds
from tailrace.monitoring.exporters import MAX_TRACE_BYTES, recent_spans

STEPS = 24
WARM_UP = 2
"""The first updates form the group, and touch each buffer for the first time."""
AFTER_S = 0.6
"""From a step's end until its bare broadcast. An update that took longer would include that."""


def join(rank, store, size):
    """Returns a function that makes one bare broadcast, and gives its seconds."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    group = dist.ProcessGroupGloo(dist.FileStore(store, 2), rank, 2, options)
    data = torch.ones(size, dtype=torch.uint8)

    def broadcast():
        group.barrier().wait()
        began = time.monotonic()
        group.broadcast(data, 0).wait()
        return time.monotonic() - began

    return broadcast


def send_for_ever(store, size):
    broadcast = join(0, store, size)
    while True:
        broadcast()


@contextmanager
def suspended(pid):
    family = [root := psutil.Process(pid), *root.children(recursive=True)]
    for each in family:
        each.suspend()
    try:
        yield
    finally:
        for each in family:
            each.resume()


def run_with_bare_broadcasts(command, folder, size):
    """The seconds until the receiver has all the bytes, after each step that has an update."""
    arguments = str(folder / "store"), size
    context, metrics = multiprocessing.get_context("spawn"), folder / "run/metrics.jsonl"
    (sender := context.Process(target=send_for_ever, args=arguments, daemon=True)).start()
    broadcast, times = join(1, *arguments), []
    with (folder / "log").open("w") as log:
        env = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
    while process.poll() is None:
        time.sleep(0.05)
        steps = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        if len(times) < steps < STEPS:
            time.sleep(AFTER_S)
            with suspended(process.pid):
                times.append(broadcast())
    sender.kill()
    if process.returncode:
        sys.exit(f"the run failed:\n{(folder / 'log').read_text()[-3000:]}")
    return times


def time_updates(recipe, folder, transport, size):
    """Medians over the pairs. `ratio` is a bare broadcast's time over its update's."""
    folder.mkdir()
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    settings = f"run.dir={folder}/run", f"weights.transport={transport}", f"train.steps={STEPS}"
    bare = run_with_bare_broadcasts([*TAILRACE, "train", path, *settings], folder, size)[WARM_UP:]
    updates = update_seconds(folder / "run")[WARM_UP:]
    spans = recent_spans(folder / "run/trace.json", MAX_TRACE_BYTES)
    # After the last step the trainer is told that nobody wants its weights.
    held = [each.end - each.start for each in spans if each.activity == "publishing"][WARM_UP:-1]
    low, ratio, high = quantiles(a / b for a, b in zip(bare, updates, strict=True))
    seconds = {"bare_s": bare, "update_s": updates, "trainer_held_s": held}
    return {
        "ratio": round(ratio, 2),
        "quartiles": [round(low, 2), round(high, 2)],
        **{name: round(median(each), 4) for name, each in seconds.items()},
    }
