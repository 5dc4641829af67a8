"""CSV, as spreadsheets save it, turned into JSON lines."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO, TextIO

from tailrace.core.errors import InputError, shorten
from tailrace.rollout.data.tables import MAX_ROW_BYTES

_DELIMITERS = ",;\t|"
_NESTED = ("prompt", "messages", "reward_model", "extra_info")
# Only what is written the same way again, so that "007" and "1.50" stay text.
_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}|-?(0|[1-9]\d{0,6})\.(0|\d{0,7}[1-9])", re.ASCII)
_BETWEEN_MESSAGES = re.compile(r"(?<=['\"])\}\s+\{(?='(role|content)': )")
_COMMA_NUMBER = re.compile(r"-?\d[\d.]*,\d+")


def sheet_to_lines(name: str, open_text: Callable[[], TextIO], target: BinaryIO) -> None:
    """Each row is written on the line that it began on. A column of numbers becomes numbers."""
    csv.field_size_limit(MAX_ROW_BYTES)
    textual: set[str] = set()
    with open_text() as file:
        for _, row in _rows(name, file):
            textual.update(k for k, cell in row.items() if cell and not _NUMBER.fullmatch(cell))
    written = 1
    with open_text() as file:
        for line, row in _rows(name, file):
            values = {key: _value(key, cell, key in textual) for key, cell in row.items()}
            target.write(b"\n" * (line - written) + json.dumps(values, default=repr).encode())
            written = line


def _rows(name: str, file: TextIO) -> Iterator[tuple[int, dict[str, str]]]:
    skipped, first = next(((n, t) for n, t in enumerate(file) if t.strip(' ,;|"\t\r\n')), (0, ""))
    if declared := re.match(r'"?sep=(.)', first):
        skipped, first = skipped + 1, next(file, "")
    delimiter = declared[1] if declared else _delimiter(name, first)
    reader = csv.reader(chain([first], file), delimiter=delimiter, strict=True)
    line = skipped + 1
    try:
        header = _header(name, next(reader, []))
        while (line := skipped + reader.line_num + 1) and (cells := next(reader, None)) is not None:
            if any(map(str.strip, cells)):
                yield line, _row(f"{name} line {line}", header, cells, delimiter)
    except csv.Error as error:
        raise InputError(f"{name} line {line}: broken quotes ({error})") from None


def _delimiter(name: str, header: str) -> str:
    bare = re.sub(r'"[^"]*"', "", header)
    best, second, *_ = sorted(_DELIMITERS, key=bare.count, reverse=True)
    if bare.count(best) == bare.count(second) > 0:
        raise InputError(
            f"{name}: its header has as many {best!r} as {second!r}; "
            f"say which divides the columns by a first line such as sep={best}"
        )
    return "\t" if not bare.count(best) and ".tsv" in name.lower() else best


def _header(name: str, cells: list[str]) -> list[str]:
    names = [each.strip() for each in cells]
    if twice := next((each for each in names if each and names.count(each) > 1), None):
        raise InputError(f"{name}: two columns are named {shorten(twice, 60)!r}; rename one")
    return names


def _row(place: str, header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    # An unnamed first column is the index that pandas writes.
    names = header + [""] * (len(cells) - len(header))
    stray = any(cell.strip() and not key for key, cell in zip(names[1:], cells[1:], strict=False))
    if stray or any(header[len(cells) :]):
        raise InputError(
            f"{place}: {len(cells)} cells under {sum(map(bool, header))} named columns; the first "
            f"line must be the header, and text with a {delimiter!r} must be in double quotes"
        )
    row = {key: cell for key, cell in zip(header, cells, strict=False) if key}
    for cell in row.values() if delimiter == ";" else ():
        if _COMMA_NUMBER.fullmatch(cell.strip()):
            raise InputError(
                f"{place}: the comma in {shorten(cell, 40)} could mean decimals or thousands; "
                "write numbers as in 1234.5"
            )
    return row


def _value(key: str, cell: str, textual: bool) -> Any:
    if not cell:
        return None
    if not textual:
        return json.loads(cell)
    if key.lower() in _NESTED and cell.lstrip().startswith(("[{", "{")):
        # pandas writes lists and dicts in Python's notation, and arrays without commas.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(_BETWEEN_MESSAGES.sub("}, {", cell.strip()))
                if isinstance(value, list) == (key.lower() in _NESTED[:2]):
                    return json.loads(json.dumps(value))
    return cell.replace("\r\n", "\n")
