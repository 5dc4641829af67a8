"""Rows by index, from a JSONL file or a built-in task. Needs no torch."""

import codecs
import json
import os
import weakref
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tailrace.core.errors import InputError, describe, shorten, suggestion
from tailrace.core.recipe import TASKS
from tailrace.rollout.arithmetic import Split, arithmetic_rows

Row = dict[str, Any]
MAX_ROW_BYTES = 16 << 20
_ROLES = ("system", "user", "assistant", "tool")


class Dataset:
    """Rows are numbered from 0, without blank lines. Only their offsets are held in memory."""

    def __init__(self, source: str, split: Split = "train") -> None:
        """`split` is the one meant by a built-in task's bare name."""
        self.source = source
        self._task: list[Row] | None = None
        self._starts, self._sizes, self._lines, self._checksums = (array("q") for _ in range(4))
        if source in TASKS:
            named = source.partition(":")[2] or split
            self._task = arithmetic_rows("test" if named == "test" else "train")
            return
        # Held open, so that a file that is moved or replaced during the run is still read.
        self._file = self._open()
        weakref.finalize(self, self._file.close)
        self._index(self._file)
        if not self._starts:
            raise InputError(f"{source}: the file has no rows")

    def __len__(self) -> int:
        return len(self._starts if self._task is None else self._task)

    def __getitem__(self, index: int) -> Row:
        return self._read(index) if self._task is None else self._task[index]

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def fingerprint(self) -> int:
        """Changes with any row."""
        return zlib.crc32(
            self._checksums if self._task is None else json.dumps(self._task).encode()
        )

    def size(self, index: int) -> int:
        """A rough measure of a row's length that costs no reading."""
        return self._sizes[index] if self._task is None else len(str(self._task[index]))

    def error(self, index: int, problem: str) -> InputError:
        line = "" if self._task else f" line {self._lines[index]}"
        return InputError(f"{self.source}{line} (row {index}): {problem}")

    def _open(self) -> BinaryIO:
        path = Path(self.source)
        if not path.is_file():
            hint = suggestion(path.name, TASKS) or f"; give a JSONL file or the task {TASKS[0]}"
            raise InputError(f"{path}: {'not a' if path.exists() else 'no such'} file{hint}")
        try:
            return path.open("rb")
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None

    def _index(self, file: BinaryIO) -> None:
        start = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(start)
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise InputError(f"{self.source} line {number}: longer than the limit of 16 MiB")
            if not line.isspace():
                self._starts.append(start)
                self._sizes.append(len(line))
                self._lines.append(number)
                self._checksums.append(zlib.crc32(line))
            start += len(line)

    def _read(self, index: int) -> Row:
        line = os.pread(self._file.fileno(), self._sizes[index], self._starts[index])
        if zlib.crc32(line) != self._checksums[index]:
            raise self.error(index, "the row changed while the file was in use")
        try:
            row = json.loads(line.decode())
        except UnicodeDecodeError:
            raise self.error(index, "not UTF-8 text; save the data as JSONL in UTF-8") from None
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, column {error.pos + 1}"
            raise self.error(index, f"not JSON ({cause}); write one object a line") from None
        except (ValueError, RecursionError) as error:
            raise self.error(index, describe(error)) from None
        if isinstance(row, dict) and "prompt" not in row and "question" in row:
            row["prompt"] = row["question"]  # As in GSM8K.
        if problem := _problem(row):
            raise self.error(index, problem)
        checked: Row = row
        return checked


def _problem(row: Any) -> str | None:
    if not isinstance(row, dict):
        return f"a JSON {type(row).__name__}; write one object a line"
    if "prompt" not in row:
        return f'no "prompt" column; it has {shorten(", ".join(row), 120) or "none"}'
    prompt = row["prompt"]
    if isinstance(prompt, str):
        return None if prompt.strip() else "the prompt is empty"
    if isinstance(prompt, list) and prompt and all(map(_is_message, prompt)):
        # Many templates leave out a message whose role they do not know, without a word.
        for role in (message["role"] for message in prompt):
            if role not in _ROLES and (meant := role.strip(" .").lower()) in _ROLES:
                return f'the role {role!r} must be written "{meant}"'
        return None
    shown = shorten(json.dumps(prompt), 60)
    return f'the prompt must be text or a list of messages with "role" and "content", not {shown}'


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
    )


def prompt_text(row: Row) -> str:
    """The part of a prompt that a person would want to see."""
    prompt = row["prompt"]
    return prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
