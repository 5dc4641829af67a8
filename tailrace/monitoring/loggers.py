"""TensorBoard and Weights & Biases. Each has a thread, so none can stop a run or hold it up."""

import importlib.util
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import msgspec

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.metrics import EvalMetrics, StepMetrics
from tailrace.core.recipe.config import MetricsConfig, Recipe
from tailrace.core.rundir import RunDir
from tailrace.core.secrets import without_secrets

CLOSE_S = 20.0
MAX_QUEUED = 10_000


class Point(NamedTuple):
    step: int
    values: dict[str, float] | None
    """None says that all after `step` was rolled back."""


class Logger(Protocol):
    def write(self, point: Point) -> None: ...

    def close(self) -> None: ...


def step_point(step: StepMetrics) -> Point:
    return Point(step.step, _numbers("train", step) | _breakdown("", step))


def eval_point(result: EvalMetrics) -> Point:
    """Filed under the version that was evaluated, however late that ended."""
    prefix = f"eval/{result.name}"
    return Point(result.version, _numbers(prefix, result) | _breakdown(f"{prefix}/", result))


def _breakdown(prefix: str, line: StepMetrics | EvalMetrics) -> dict[str, float]:
    kinds: dict[str, Mapping[str, float]] = {
        "reward": line.reward_extras,
        "source": line.reward_by_source,
        "stop_reason": line.stop_reasons,
        "event": line.events,
    }
    return {f"{prefix}{kind}/{n}": v for kind, each in kinds.items() for n, v in each.items()}


def _numbers(prefix: str, line: msgspec.Struct) -> dict[str, float]:
    fields = msgspec.structs.asdict(line).items()
    numbers = ((name, value) for name, value in fields if isinstance(value, int | float))
    return {f"{prefix}/{n}": float(v) for n, v in numbers if n not in ("step", "version")}


class _TensorBoard:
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
        # Its own step may only rise, which a late evaluation and a rollback would break.
        self._run.define_metric("*", step_metric="version")

    def write(self, point: Point) -> None:
        if point.values:
            self._run.log(point.values | {"version": point.step})

    def close(self) -> None:
        self._run.finish()


_KINDS: dict[str, Callable[[RunDir, Recipe], Logger]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
}


def check_loggers(config: MetricsConfig) -> None:
    for name in _KINDS:
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise InputError(f"metrics.{name} needs its package: pip install {name}")


class Loggers:
    def __init__(self, run_dir: RunDir, recipe: Recipe, warn: Callable[[str], None]) -> None:
        self._run_dir, self._recipe, self._warn = run_dir, recipe, warn
        self._queues: dict[str, queue.SimpleQueue[Point | None]] = {
            name: queue.SimpleQueue() for name in _KINDS if getattr(recipe.metrics, name)
        }
        self._threads = {
            name: threading.Thread(target=self._feed, args=(name, points), daemon=True)
            for name, points in self._queues.items()
        }
        for thread in self._threads.values():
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
