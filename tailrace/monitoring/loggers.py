"""Sending the declared metrics of steps and evaluations to TensorBoard and Weights & Biases."""

import importlib.util
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.metrics import EvalMetrics, StepMetrics, declared
from tailrace.core.recipe.config import MetricsConfig, Recipe
from tailrace.core.rundir import RunDir
from tailrace.core.secrets import without_secrets

CLOSE_S = 20.0
MAX_QUEUED = 10_000


class Point(NamedTuple):
    step: int
    values: dict[str, float] | None
    """None means that all after `step` was rolled back."""


def point_of(line: StepMetrics | EvalMetrics) -> Point:
    """A line's numbers by tag. An evaluation goes under its version, however late it ended."""
    if isinstance(line, StepMetrics):
        step, numbers, tables = line.step, "train/", ""
    else:
        step, numbers, tables = line.version, f"eval/{line.name}/", f"eval/{line.name}/"
    values: dict[str, float] = {}
    for field, each in declared(type(line)).items():
        value = getattr(line, field)
        if each.by:
            values |= {f"{tables}{each.logged_as or each.by}/{key}": n for key, n in value.items()}
        elif isinstance(value, int | float) and field not in ("step", "version"):
            values[numbers + field] = float(value)
    return Point(step, values)


class _TensorBoard:
    """Writes points as TensorBoard events in the run directory."""

    def __init__(self, run_dir: RunDir, recipe: Recipe) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(run_dir.tensorboard), flush_secs=2)

    def write(self, point: Point) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        event = Event(wall_time=time.time(), step=point.step)
        if point.values is None:
            # TensorBoard hides what it has from this step on.
            event.step, event.session_log.status = point.step + 1, SessionLog.START
        for tag, value in (point.values or {}).items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()


class _WandB:
    """Logs points to one W&B run, which a resume continues."""

    def __init__(self, run_dir: RunDir, recipe: Recipe) -> None:
        import wandb

        (folder := run_dir.path / "wandb").mkdir(exist_ok=True)
        if not (identity := folder / "id").exists():
            identity.write_text(uuid.uuid4().hex[:12])
        self._run = wandb.init(
            project=recipe.metrics.wandb,
            name=os.environ.get("WANDB_NAME") or run_dir.path.name,
            id=identity.read_text(),
            resume="allow",
            reinit="create_new",
            dir=run_dir.path,
            config=without_secrets(recipe),
            settings=wandb.Settings(console="off", silent=True, x_disable_stats=True),
        )
        # W&B's step may only rise, which a late evaluation and a rollback would break.
        self._run.define_metric("*", step_metric="version")

    def write(self, point: Point) -> None:
        if point.values:
            self._run.log(point.values | {"version": point.step})

    def close(self) -> None:
        self._run.finish()


_KINDS: dict[str, type[_TensorBoard | _WandB]] = {"tensorboard": _TensorBoard, "wandb": _WandB}


def check_loggers(config: MetricsConfig) -> None:
    for name in _KINDS:
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise InputError(f"metrics.{name} needs its package: pip install {name}")


class Loggers:
    """The recipe's loggers. Each has a thread, so that none can stop a run or hold it up."""

    def __init__(self, run_dir: RunDir, recipe: Recipe, warn: Callable[[str], None]) -> None:
        self._run_dir, self._recipe, self._warn = run_dir, recipe, warn
        self._queues: dict[str, queue.SimpleQueue[Point | None]] = {}
        self._threads: dict[str, threading.Thread] = {}
        for name in (each for each in _KINDS if getattr(recipe.metrics, each)):
            points = self._queues[name] = queue.SimpleQueue()
            thread = threading.Thread(target=self._feed, args=(name, points), daemon=True)
            self._threads[name] = thread
            thread.start()

    def write(self, point: Point) -> None:
        for name, points in list(self._queues.items()):
            points.put(point)
            if points.qsize() > MAX_QUEUED:
                self._give_up(name, "it does not keep up")

    def close(self) -> None:
        for points in list(self._queues.values()):
            points.put(None)
        deadline = time.monotonic() + CLOSE_S
        for name in list(self._queues):
            self._threads[name].join(max(0, deadline - time.monotonic()))
            if self._threads[name].is_alive():
                self._give_up(name, f"it did not finish in {CLOSE_S:g} s")

    def _feed(self, name: str, points: "queue.SimpleQueue[Point | None]") -> None:
        try:
            logger = _KINDS[name](self._run_dir, self._recipe)
            while point := points.get():
                logger.write(point)
            logger.close()
        except Exception as error:  # Another project's code, which may raise anything.
            self._give_up(name, shorten(describe(error), 300))

    def _give_up(self, name: str, cause: str) -> None:
        if self._queues.pop(name, None):
            self._warn(f"metrics.{name} is given up ({cause}); metrics.jsonl has every step")
