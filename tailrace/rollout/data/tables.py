"""Tables, which read one file's rows by index, and the disk cache of files converted for them.

Of a file, only the rows' offsets are in memory. The cache is shared by all processes and runs.
"""

import hashlib
import json
import os
import tempfile
import time
import uuid
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

from boltons.fileutils import atomic_save

from tailrace.core.errors import InputError, describe

MAX_ROW_BYTES = 256 << 20
"""Large, because the tests of one coding task can take over 100 MB."""
Kind = Literal["jsonl", "json", "csv", "arrow", "built-in"]
SMALL_BYTES = 4 << 20
"""A file up to this size is not cached: each process converts it again."""
KEEP_UNUSED_S = 30 * 86_400
EMPTY_PROMPT = [{"role": "user", "content": ""}]
_FORMAT = 1


class Table(Protocol):
    """Random access to the rows of one file, as they are stored."""

    name: str
    kind: Kind
    is_generated: bool = False
    """Whether a row is made when it is read. That may be slow, so only the first are checked."""

    def __len__(self) -> int: ...

    def row(self, index: int) -> Any:
        """Raises ValueError, with a message for the user, if the row cannot be read."""

    def place(self, index: int) -> str:
        """Where the row is, for an error message: the file, and the line if that is known."""
        return self.name

    def sizes(self) -> Sequence[int]:
        """A rough measure of each row's length."""

    def fingerprint(self) -> int:
        """A checksum that changes when any row does."""


class InMemory(Table):
    """The rows of a built-in task, held in memory."""

    def __init__(self, name: str, rows: list[dict[str, Any]]) -> None:
        self.name, self.kind, self._rows = name, "built-in", rows

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> Any:
        return dict(self._rows[index])

    def sizes(self) -> Sequence[int]:
        return [len(str(row)) for row in self._rows]

    def fingerprint(self) -> int:
        return zlib.crc32(json.dumps(self._rows).encode())


class EmptyPrompts(Table):
    """The rows of a run whose environment gives the prompts."""

    is_generated = True

    def __init__(self, name: str) -> None:
        self.name, self.kind = name, "built-in"

    def __len__(self) -> int:
        return 1024

    def row(self, index: int) -> Any:
        return {"prompt": [dict(each) for each in EMPTY_PROMPT]}

    def sizes(self) -> Sequence[int]:
        return []

    def fingerprint(self) -> int:
        return 0


class JsonLines(Table):
    """A JSONL file, or another text format after its conversion to JSONL."""

    def __init__(self, name: str, file: BinaryIO, kind: Kind) -> None:
        """Keeps `file` open, so it can still be read after it is moved or replaced."""
        self.name, self.kind, self._file = name, kind, file
        weakref.finalize(self, file.close)
        self._starts, self._sizes, self._checksums = array("q"), array("I"), array("I")
        file.seek(0)
        start = file.seek(3 if json.detect_encoding(file.read(4)) == "utf-8-sig" else 0)
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
            if len(line) > MAX_ROW_BYTES:
                limit = f"{MAX_ROW_BYTES >> 20} MiB"
                raise InputError(f"{name} line {number}: longer than the limit of {limit}")
            if not line.isspace():
                self._starts.append(start)
                self._sizes.append(len(line))
                self._checksums.append(zlib.crc32(line))
            start += len(line)

    def __len__(self) -> int:
        return len(self._starts)

    def row(self, index: int) -> Any:
        line = os.pread(self._file.fileno(), self._sizes[index], self._starts[index])
        if zlib.crc32(line) != self._checksums[index]:
            raise ValueError("the row changed while the file was in use")
        try:
            return json.loads(line.decode())
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text; save the data in UTF-8") from None
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, column {error.pos + 1}"
            raise ValueError(f"not JSON ({cause}); write one object a line") from None
        except RecursionError as error:
            raise ValueError(describe(error)) from None

    def place(self, index: int) -> str:
        if self.kind == "json":  # Converting a JSON list does not keep its lines.
            return self.name
        end, block = self._starts[index], 1 << 22
        before = (
            os.pread(self._file.fileno(), min(block, end - at), at) for at in range(0, end, block)
        )
        line = 1 + sum(each.count(b"\n") for each in before)
        return f"{self.name} line {line}"

    def sizes(self) -> Sequence[int]:
        return self._sizes

    def fingerprint(self) -> int:
        return zlib.crc32(array("q", self._checksums))


def cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    return Path(home).expanduser() / "tailrace"


def key_of(paths: Iterable[Path], *settings: object) -> str:
    """A cache key that changes whenever one of the files or of the settings does."""
    found = [(str(path), path.stat()) for path in paths]
    stamps = [(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found]
    return hashlib.sha256(repr((_FORMAT, stamps, settings)).encode()).hexdigest()[:32]


def converted(source: Path, write: Callable[[BinaryIO], None], *settings: object) -> BinaryIO:
    """Opens the file that `write` makes from `source`. The `settings` are part of its cache key."""
    if source.stat().st_size > SMALL_BYTES:
        with suppress(OSError):  # If the cache cannot be written, use a temporary file.
            return cached(key_of([source], *settings), write).open("rb")
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        write(file)
        file.flush()
        on_failure.pop_all()
    return file


def cached(key: str, write: Callable[[BinaryIO], None]) -> Path:
    """The cache's file for `key`. If it is missing, `write` makes it and old files are deleted."""
    path = cache_folder() / key
    if not path.exists():
        cache_folder().mkdir(parents=True, exist_ok=True)
        for old in cache_folder().iterdir():
            with suppress(OSError):
                if time.time() - old.stat().st_mtime > KEEP_UNUSED_S:
                    old.unlink()
        part = (
            cache_folder() / uuid.uuid4().hex
        )  # Several processes may write the same key at once.
        try:
            with atomic_save(path, part_file=part.name, file_perms=0o600) as file:
                write(file)
        finally:
            part.unlink(missing_ok=True)  # atomic_save leaves it behind when the disk is full.
    with suppress(OSError):
        os.utime(path)
    return path
