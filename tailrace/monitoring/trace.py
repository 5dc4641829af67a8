"""`trace.json`: each role's work in Chrome's trace format, which Perfetto opens.

It is a JSON array with one event a line. Each write replaces the closing bracket, so the file is
whole whenever no write is under way; Perfetto also takes one that a kill has cut short.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tailrace.core.metrics import Span
from tailrace.core.roles import stage_roles

MAX_BYTES = 64 << 20
"""Beyond this size the file becomes `trace.old.json`, in place of the one before."""
ROLES = ("trainer", "engine", "reward", "sender", *stage_roles())
_TRACKS_PER_ROLE = 100_000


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
        if self._path.exists() and self._path.stat().st_size > MAX_BYTES:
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
        pid = ROLES.index(span.role) + 1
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
