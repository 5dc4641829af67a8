"""One file's rows by index. They stay on disk, and each process keeps only where they are."""

import codecs
import json
import os
import weakref
import zlib
from array import array
from collections.abc import Sequence
from typing import Any, BinaryIO, Literal, Protocol

from tailrace.core.errors import InputError, describe

MAX_ROW_BYTES = 256 << 20
"""The tests of one coding task can take over 100 MB."""


class Table(Protocol):
    kind: Literal["json", "csv", "arrow", "built-in"] = "json"

    def __len__(self) -> int: ...

    def row(self, index: int) -> Any:
        """Raises ValueError, with the problem in words."""

    def place(self, index: int) -> str:
        """The file, and the line if it has lines."""

    def sizes(self) -> Sequence[int]:
        """A rough measure of each row's length."""

    def fingerprint(self) -> int:
        """Changes with any row."""


class Listed(Table):
    kind = "built-in"

    def __init__(self, name: str, rows: list[dict[str, str]]) -> None:
        self._name, self._rows = name, rows

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> Any:
        return dict(self._rows[index])

    def place(self, index: int) -> str:
        return self._name

    def sizes(self) -> Sequence[int]:
        return [len(str(row)) for row in self._rows]

    def fingerprint(self) -> int:
        return zlib.crc32(json.dumps(self._rows).encode())


class JsonLines(Table):
    def __init__(self, name: str, file: BinaryIO, has_lines: bool = True) -> None:
        """`file` is held open, so that one that is moved or replaced is still read."""
        self._name, self._file, self._has_lines = name, file, has_lines
        weakref.finalize(self, file.close)
        self._starts, self._sizes, self._checksums = array("q"), array("I"), array("I")
        file.seek(0)
        start = file.seek(len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0)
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
        if not self._has_lines:
            return self._name
        end, block = self._starts[index], 1 << 22
        before = (
            os.pread(self._file.fileno(), min(block, end - at), at) for at in range(0, end, block)
        )
        line = 1 + sum(each.count(b"\n") for each in before)
        return f"{self._name} line {line}"

    def sizes(self) -> Sequence[int]:
        return self._sizes

    def fingerprint(self) -> int:
        return zlib.crc32(array("q", self._checksums))


class Sheet(JsonLines):
    """CSV that was turned into JSON lines."""

    kind = "csv"
