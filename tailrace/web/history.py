"""Reading a run's files for the dashboard, at a cost that does not grow with the run."""

import bisect
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from tailrace.core.metrics import SampleLine, Span
from tailrace.core.rundir import RunDir
from tailrace.dataflow.activity import SHOWN_ENGINES
from tailrace.monitoring.trace import recent_spans
from tailrace.web.records import Curves, EvalPoint, Samples, StepPoint

MAX_POINTS, MAX_SAMPLES = 500, 64
_TAIL_BYTES = 1 << 20

Line = TypeVar("Line")


def curves(run_dir: RunDir) -> Curves:
    steps = _decoded(_spaced_lines(run_dir.metrics), StepPoint)
    return Curves(list(steps), list(_decoded(_spaced_lines(run_dir.evals), EvalPoint)))


def timeline(run_dir: RunDir, seconds: float) -> list[Span]:
    """Returns the trace's last `seconds`, for the first few engines and the other roles."""
    spans = recent_spans(run_dir.trace)
    end = max((each.end for each in spans), default=0)
    recent = [each for each in spans if each.end > end - seconds]
    engines = sorted({each.index for each in recent if each.role == "engine"})
    shown = {0, *engines[:SHOWN_ENGINES]}
    return [each for each in recent if each.index in shown]


def samples(run_dir: RunDir, step: int) -> Samples:
    """Returns one step's samples, which it finds by bisection: the file is sorted by step."""

    def step_at(offset: int) -> int:
        line = next(_decoded([_line_at(file, offset)], SampleLine), None)
        return line.step if line else step

    found: list[SampleLine] = []
    with suppress(FileNotFoundError), run_dir.examples.open("rb") as file:
        start = bisect.bisect_left(range(file.seek(0, os.SEEK_END)), step, key=step_at)
        _seek_line(file, start)
        for line in _decoded(file, SampleLine):
            if line.step != step or len(found) == MAX_SAMPLES:
                break
            found.append(line)
    return Samples(step, found)


def _spaced_lines(path: Path) -> list[bytes]:
    """Returns every line, or for a long file the first, the last and evenly spaced ones."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if (size := file.seek(0, os.SEEK_END)) <= _TAIL_BYTES:
            file.seek(0)
            return file.readlines()
        lines = [_line_at(file, size * n // MAX_POINTS) for n in range(MAX_POINTS)]
        file.seek(size - _TAIL_BYTES // 16)
        return list(dict.fromkeys(lines + file.readlines()[-1:]))
    return []


def _seek_line(file: BinaryIO, offset: int) -> None:
    """Seeks to the first line that starts at `offset` or later."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()


def _line_at(file: BinaryIO, offset: int) -> bytes:
    _seek_line(file, offset)
    return file.readline()


def _decoded(lines: Iterable[bytes], kind: type[Line]) -> Iterator[Line]:
    """Decodes the lines, and skips any that is incomplete because the run is changing the file."""
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield msgspec.json.decode(line, type=kind)
