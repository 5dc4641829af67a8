"""Exporting a run to other tools: TensorBoard, Weights & Biases, Prometheus and Perfetto.

`trace.json` is a JSON array with one event a line. Each write replaces the closing bracket, so the
file is whole whenever no write is under way; Perfetto also takes one that a kill has cut short.
"""

import importlib.util
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.metrics import (
    EvalMetrics,
    Span,
    StepMetrics,
    Totals,
    declared,
    is_waiting,
    metric,
)
from tailrace.core.recipe.config import MetricsConfig, Recipe
from tailrace.core.records import FailureKind
from tailrace.core.roles import ROLES, stage_roles
from tailrace.core.rundir import RunDir
from tailrace.core.secrets import without_secrets
from tailrace.monitoring.progress import Overview

CLOSE_S = 20.0
MAX_QUEUED = 10_000
Labels = dict[str, str]
_RECORDS = (Totals, StepMetrics, Overview)
FAMILIES = {
    **{each.name: each for record in _RECORDS for each in declared(record).values() if each.kind},
    "running": metric("1 from when the roles are up until the run ends.", kind="gauge"),
    "jobs": metric("The daemon's jobs.", kind="gauge", by="state"),
}
"""All that is exported, by name without the prefix `tailrace_`."""
_CLASSES: dict[str | None, Any] = {
    "counter": core.CounterMetricFamily,
    "gauge": core.GaugeMetricFamily,
    "summary": core.SummaryMetricFamily,
    "histogram": core.HistogramMetricFamily,
}
_AGE_BUCKETS = (0, 1, 2, 4, 8, 16, 32, 64)
_DROP_REASONS = ("filtered", "reward_failed", "timeout", "error", "stale", "too_long", "unused")
_RESTARTED_ROLES = ("all", *(name for name, role in ROLES.items() if role.if_it_dies == "replace"))
MAX_TRACE_BYTES = 64 << 20
"""Beyond this size the file becomes `trace.old.json`, in place of the one before."""
_TRACED_ROLES = ("trainer", "engine", "reward", "sender", *stage_roles())
_TRACKS_PER_ROLE = 100_000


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


def exposition(runs: list[tuple[Labels, Overview]], jobs: Mapping[str, int]) -> bytes:
    """The metrics of these runs, which have the same label names, and the counts of `jobs`."""
    sources = [(labels, _values(run)) for labels, run in runs]
    return generate_latest(_Collector([({}, {"jobs": jobs}), *sources]))


def _values(run: Overview) -> dict[str, Any]:
    """The value of each family for one run. For a step's counter, that is its total."""
    totals, ages = run.counters, run.counters.token_ages
    values = {
        each.name: getattr(record, field)
        for record in filter(None, (run.last_step, totals, run))
        for field, each in declared(type(record)).items()
        if each.kind
    }
    buckets = [(str(top), sum(n for age, n in ages.items() if age <= top)) for top in _AGE_BUCKETS]
    buckets.append(("+Inf", sum(ages.values())))
    return values | {
        "running": run.phase in ("running", "finishing"),
        "bottleneck": {run.bottleneck: 1} if run.bottleneck else {},
        "weight_sync_seconds": (totals.weight_syncs, totals.weight_sync_s),
        "token_age_versions": (buckets, sum(age * n for age, n in ages.items())),
        "role_seconds": {
            (role, "waiting" if is_waiting(activity) else "busy", activity): seconds
            for role, spent in totals.seconds.items()
            for activity, seconds in spent.items()
        },
        # These start at 0, or `increase` would miss the first event of each kind.
        "dropped_groups": dict.fromkeys(_DROP_REASONS, 0) | totals.drops,
        "reward_failures": dict.fromkeys(get_args(FailureKind), 0) | totals.reward_failures,
        "restarts": dict.fromkeys(_RESTARTED_ROLES, 0) | run.restarts,
    }


@dataclass
class _Collector(Collector):
    """Groups values into families. A tuple holds several labels, or `add_metric`'s arguments."""

    sources: list[tuple[Labels, dict[str, Any]]]

    def collect(self) -> Iterable[core.Metric]:
        families: dict[str, Any] = {}
        for labels, values in self.sources:
            for name, value in values.items():
                each = FAMILIES[name]
                names = [*labels, *each.by.replace(",", " ").split()]
                new = _CLASSES[each.kind](f"tailrace_{name}", each.text, labels=names)
                for key, number in value.items() if each.by else [((), value)]:
                    if number is not None:
                        family = families.setdefault(name, new)
                        family.add_metric([*labels.values(), *_tuple(key)], *_tuple(number))
        return families.values()


def _tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class _Event(msgspec.Struct):
    name: str
    cat: str
    ph: str
    ts: int
    dur: int
    pid: int
    tid: int


class Trace:
    """Appends spans to the trace file, naming each track when it first appears."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._named: set[tuple[str, int]] = set()

    def add(self, spans: list[Span]) -> None:
        if self._path.exists() and self._path.stat().st_size > MAX_TRACE_BYTES:
            self._path.replace(self._path.with_suffix(".old.json"))
            self._named.clear()
        lines = [msgspec.json.encode(e) + b"\n" for span in spans for e in self._events(span)]
        if not lines:
            return
        with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            start, tail = _tail(self._path, 4096)
            end = file.seek(start + tail.rfind(b"\n") + 1)
            file.write((b"," if end else b"[") + b",".join(lines) + b"]")
            file.truncate()

    def _events(self, span: Span) -> Iterable[object]:
        pid = _TRACED_ROLES.index(span.role) + 1
        tid = pid * _TRACKS_PER_ROLE + span.index
        if (span.role, span.index) not in self._named:
            self._named.add((span.role, span.index))
            for kind, name in (("process", span.role), ("thread", f"{span.role} {span.index}")):
                args = {"name": name}
                yield {"name": f"{kind}_name", "ph": "M", "pid": pid, "tid": tid, "args": args}
        start, end = round(span.start * 1e6), round(span.end * 1e6)
        yield _Event(span.activity, span.role, "X", start, end - start, pid, tid)


def recent_spans(path: Path, size: int = 1 << 20) -> list[Span]:
    """The spans in the last `size` bytes of a trace."""
    spans = []
    for line in _tail(path, size)[1].splitlines():
        try:
            event = msgspec.json.decode(line[1:], type=_Event)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue  # A track's name, the bracket, or part of a line.
        start, index = event.ts / 1e6, event.tid % _TRACKS_PER_ROLE
        spans.append(Span(event.cat, index, event.name, start, start + event.dur / 1e6))
    return spans


def _tail(path: Path, size: int) -> tuple[int, bytes]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return start, file.read(size)
    except FileNotFoundError:
        return 0, b""
