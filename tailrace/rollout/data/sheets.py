"""CSV, as spreadsheets save it, turned into JSON lines."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple, TextIO

from tailrace.core.errors import InputError, shorten
from tailrace.rollout.data.names import folded
from tailrace.rollout.data.numerals import (
    ambiguity,
    has_decimal_comma,
    plain_number,
    unclear_number,
)
from tailrace.rollout.data.tables import MAX_ROW_BYTES

_DELIMITERS = ",;\t|"
_NESTED = ("prompt", "messages", "reward_model", "extra_info")
# Only what is written the same way again, so that "007" and "1.50" stay text.
_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}|-?(0|[1-9]\d{0,6})\.(0|\d{0,7}[1-9])", re.ASCII)
_BETWEEN_MESSAGES = re.compile(r"(?<=['\"])\}\s+\{(?='(role|content)': )")
_TITLE_LINES = 20


class Expected(NamedTuple):
    """What the recipe looks for in a sheet. The names are folded."""

    prompts: tuple[str, ...]
    """The header has one of these columns."""
    answers: tuple[str, ...]
    """The first of these that it has is the answer."""
    wants_numbers: bool


class _Layout(NamedTuple):
    skipped: int
    """The lines above the header."""
    delimiter: str


def sheet_to_lines(
    name: str, open_text: Callable[[], TextIO], expected: Expected, target: BinaryIO
) -> None:
    """Each row is written on the line that it began on. A column of numbers becomes numbers."""
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text() as file:
        layout = _layout(name, file, expected)

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        with open_text() as file:
            yield from _rows(name, file, layout)

    textual: set[str] = set()
    line, row = 0, dict[str, str]()
    for line, row in rows():  # noqa: B007
        textual.update(k for k, cell in row.items() if cell and not _NUMBER.fullmatch(cell))
    if _is_totals(row):
        raise InputError(f"{name} line {line}: the last row is a row of totals; remove it")
    columns = {folded(key): key for key in row}
    answer = next((columns[each] for each in expected.answers if each in columns), None)
    has_commas = layout.delimiter == ";"
    if answer and (has_commas or (expected.wants_numbers and answer in textual)):
        cells = ((line, row[answer]) for line, row in rows() if row[answer].strip())
        if unclear := unclear_number(cells, comma_is_decimal=has_commas):
            raise InputError(f"{name} line {unclear[0]}: {ambiguity(unclear[1])}")
    written = 1
    for line, row in rows():
        values = {key: _value(key, cell, key in textual) for key, cell in row.items()}
        target.write(b"\n" * (line - written) + json.dumps(values, default=repr).encode())
        written = line


def _is_totals(row: dict[str, str]) -> bool:
    label, *sums = [cell.strip() for cell in row.values() if cell.strip()] or [""]
    are_numbers = bool(sums) and all(_NUMBER.fullmatch(plain_number(each)) for each in sums)
    return are_numbers and label.lower().rstrip(":") in ("total", "totals", "grand total")


def _layout(name: str, file: TextIO, expected: Expected) -> _Layout:
    """The header is the first line, unless that is a title above one with a prompt's column."""
    filled = ((n, text) for n, text in enumerate(file) if text.strip(' ,;|"\t\r\n'))
    lines = list(islice(filled, _TITLE_LINES)) or [(0, "")]
    if declared := re.match(r'"?sep=(.)', lines[0][1]):
        lines = lines[1:] or [(lines[0][0] + 1, "")]
    known, widest, before = {*expected.prompts, *expected.answers}, 0, lines[0][0] - 1
    found = []
    for number, text in lines:
        if text.count('"') % 2:
            break  # A cell goes on in the next line, so the rows have begun.
        with suppress(InputError, csv.Error):
            delimiter = declared[1] if declared else _delimiter(name, text)
            cells = [*filter(None, map(folded, next(csv.reader([text], delimiter=delimiter), [])))]
            # Otherwise it may be a row that happens to have such a word.
            stands_out = len(cells) > widest or len(known.intersection(cells)) > 1
            if set(cells) & set(expected.prompts) and (stands_out or number > before + 1):
                found.append((len(known.intersection(cells)) > 1, _Layout(number, delimiter)))
                if len(cells) > 1:
                    break
            widest = max(widest, len(cells))
        before = number
    if found:
        # A title may be a column's name itself: "Problem" above "problem,answer".
        return max(found, key=itemgetter(0))[1]
    return _Layout(lines[0][0], declared[1] if declared else _delimiter(name, lines[0][1]))


def _rows(name: str, file: TextIO, layout: _Layout) -> Iterator[tuple[int, dict[str, str]]]:
    skipped, delimiter = layout
    reader = csv.reader(islice(file, skipped, None), delimiter=delimiter, strict=True)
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
            f"{place}: {len(cells)} cells under {sum(map(bool, header))} named columns; the file "
            f"needs a header, and text with a {delimiter!r} must be in double quotes"
        )
    row = {key: cell for key, cell in zip(header, cells, strict=False) if key}
    for cell in row.values() if delimiter == ";" else ():
        if has_decimal_comma(cell):
            raise InputError(f"{place}: {ambiguity(cell.strip())}")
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
