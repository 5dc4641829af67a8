"""Running and timing a whole command."""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import psutil
import yaml

from tailrace.cluster.launch.spawn import ENVIRONMENT
from tailrace.monitoring.exporters import MAX_TRACE_BYTES, recent_spans

TAILRACE = [sys.executable, "-m", "tailrace"]
MEMORY_EVERY_S = 1.0


def measure(command, log):
    """Wall seconds, and the peak of the summed proportional set size of all its processes."""
    peak, began = 0, time.monotonic()
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with log.open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out, env=os.environ | offline)
    root = psutil.Process(process.pid)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [root, *root.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(MEMORY_EVERY_S)
    if process.returncode:
        sys.exit(f"{command[:3]} failed:\n{log.read_text()[-3000:]}")
    return {"seconds": round(time.monotonic() - began, 1), "memory_gb": round(peak / 1e9, 2)}


def train(recipe, folder, *overrides):
    """Runs a recipe, given as a dict, in `folder / "run"`. Returns the lines of its metrics."""
    folder.mkdir(parents=True, exist_ok=True)
    path, run_dir = folder / "recipe.yaml", folder / "run"
    path.write_text(yaml.safe_dump(recipe))
    measure([*TAILRACE, "train", path, f"run.dir={run_dir}", *overrides], folder / "log")
    return metrics_of(run_dir)


def metrics_of(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def update_seconds(run_dir):
    """Of each version: from the optimizer's step until the last engine says that it serves it."""
    spans = recent_spans(run_dir / "trace.json", MAX_TRACE_BYTES)
    return [each.end - each.start for each in spans if each.role == "sender"]


def launchers_allocator():
    """Processes that start in this context keep freed memory, as the roles of a run do."""
    return patch.dict(os.environ, GLIBC_TUNABLES=ENVIRONMENT["GLIBC_TUNABLES"])


def as_a_role():
    """Processes that start in this context have all the settings of a run's roles."""
    return patch.dict(os.environ, ENVIRONMENT)


def apart(function, *arguments):
    """In a process of its own, which leaves no thread or memory behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(function, *arguments).result()
    print(f"{function.__name__}: {result}", flush=True)
    return result
