"""Finding a step's samples in files of any size, and reading them a page at a time."""

import bisect
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO, Literal, NamedTuple

from boltons.cacheutils import LRU
from msgspec import Struct

from tailrace.core.metrics import SampleLine
from tailrace.core.rundir import decoded
from tailrace.monitoring.history import Extent, History, whole

Only = Literal["all", "failed", "dropped", "cut_off"]
Order = Literal["written", "lowest", "highest"]
_NOT_DROPPED = ("trained", "evaluated", "leased", "spare", "baseline")
_indexes: LRU[Any, Any] = LRU(16)
"""By path and start: the extent that was last indexed there, its identity, and its index."""


class _Head(Struct, gc=False):
    """The fields of a `SampleLine` by which it is found, chosen and sorted."""

    step: int
    state: str
    reward: float | None
    finished: bool
    failure: str

    def is_among(self, only: Only) -> bool:
        dropped = self.state not in _NOT_DROPPED
        return {"failed": bool(self.failure), "dropped": dropped, "cut_off": not self.finished}.get(
            only, True
        )


class Page(NamedTuple):
    samples: list[SampleLine]
    total: int
    """How many samples there are on all pages."""


def of_step(history: History, step: int) -> list[Extent]:
    """Where the samples of a training step are, whether or not it was committed."""
    found = []
    for extent in history.examples() if history.includes(step) else ():
        with suppress(FileNotFoundError), extent.path.open("rb") as file:
            start, stop = (_start_of(file, extent.stop, each) for each in (step, step + 1))
            found += [Extent(extent.path, start, stop)] * (start < stop)
    return found


def of_evaluation(history: History, name: str, version: int) -> list[Extent]:
    file = whole(history.own.evaluation(name, version))
    return [file] if file.stop and history.includes(version) else []


def page(extents: list[Extent], only: Only, order: Order, offset: int, limit: int) -> Page:
    """Reads the chosen samples from `offset` on. The others are never all in memory."""
    index = (entry for each in extents for entry in _index(each))
    entries = [(head, line) for head, line in index if head.is_among(only)]
    if order != "written":
        entries.sort(
            key=lambda each: -math.inf if each[0].reward is None else each[0].reward,
            reverse=order == "highest",
        )
    lines = (text for _, line in entries[offset : offset + limit] for text in _lines(line))
    return Page(list(decoded(lines, SampleLine)), len(entries))


def first_failure(extents: list[Extent]) -> str:
    """Why the first failed sample among these has failed; empty if none has."""
    return next(filter(None, (_first_failure(each, _identity(each)) for each in extents)), "")


def line_at(file: BinaryIO, offset: int) -> bytes:
    """The first line that starts at `offset` or later."""
    _seek_line(file, offset)
    return file.readline()


def _seek_line(file: BinaryIO, offset: int) -> int:
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()
    return file.tell()


def _start_of(file: BinaryIO, size: int, step: int) -> int:
    """The offset of the first line of `step` or a later one, among the first `size` bytes."""

    def step_at(offset: int) -> int:
        lines = [file.readline()] if _seek_line(file, offset) < size else []
        return next((each.step for each in decoded(lines, _Head)), step)

    return min(size, _seek_line(file, bisect.bisect_left(range(size), step, key=step_at)))


def _lines(extent: Extent) -> Iterator[bytes]:
    with suppress(FileNotFoundError), extent.path.open("rb") as file:
        file.seek(extent.start)
        while file.tell() < extent.stop and (line := file.readline()):
            yield line


def _identity(extent: Extent) -> int:
    """Tells the extent from one at the same place that a rollback has removed."""
    with suppress(OSError), extent.path.open("rb") as file:
        start = max(extent.start, extent.stop - (1 << 16))
        return hash(os.pread(file.fileno(), extent.stop - start, start))
    return 0


def _index(extent: Extent) -> list[tuple[_Head, Extent]]:
    """The head and the place of each line. Of a step that grows, only the new lines are read."""
    known, identity, index = _indexes.get(extent[:2], (extent, None, []))
    if known.stop > extent.stop or _identity(known) != identity:
        index = []
    index, start = list(index), index[-1][1].stop if index else extent.start
    for line in _lines(extent._replace(start=start)):
        place = Extent(extent.path, start, start := start + len(line))
        index += [(head, place) for head in decoded([line], _Head)]
    _indexes[extent[:2]] = extent, _identity(extent), index
    return index


@lru_cache(1024)
def _first_failure(extent: Extent, identity: int) -> str:
    return next((each.failure for each in decoded(_lines(extent), _Head) if each.failure), "")
