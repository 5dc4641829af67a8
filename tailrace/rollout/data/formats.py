"""Opening a data file as a table, and converting CSV as spreadsheets save it.

CSV is recognised by its name, and other formats by their contents.
"""

import ast
import codecs
import csv
import gzip
import io
import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from tailrace.core.errors import InputError, describe, shorten
from tailrace.rollout.data.names import folded
from tailrace.rollout.data.tables import MAX_ROW_BYTES, JsonLines, Table, converted

_DELIMITERS = ",;\t|"
_NESTED_COLUMNS = ("prompt", "messages", "reward_model", "extra_info")
# Only numbers that would be written back the same way, so that "007" and "1.50" stay text.
_EXACT_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}|-?(0|[1-9]\d{0,6})\.(0|\d{0,7}[1-9])", re.ASCII)
_BETWEEN_MESSAGES = re.compile(r"(?<=['\"])\}\s+\{(?='(role|content)': )")
_MAX_TITLE_LINES = 20

_SIGN = r"[-+\u2212\u2013]"
_GAP = r"[ \xa0\u2007\u2009\u202f'\u2019\u02bc_]"
_CURRENCY = r"(?:[A-Z]{0,2}[$\xa2-\xa5\u20a0-\u20c0]|CHF|EUR|USD|GBP|[kK]r\.?|Fr\.|z\u0142|K\u010d)"
_UNIT = r"(?:[%\u2030\xb0]|[^\W\d_])[^\s\d,]{0,5}(?:\s[^\s\w,])?"
_DIGITS = rf"\d{{1,3}}(?:{_GAP}\d{{3}})+(?:[.,]\d+)?|[.,]?\d(?:[\d.,]*\d)?"
_LOCAL_NUMBER = re.compile(
    rf"(?P<label>[A-Z][A-Za-z]{{0,2}}\.?\s)??(?P<before>{_SIGN}?\s*(?:{_CURRENCY}\s*)?{_SIGN}?)(?P<digits>{_DIGITS})"
    rf"(?P<power>[eE]{_SIGN}?\d+)?(?P<after>-?\s*(?:{_CURRENCY}|(?P<unit>{_UNIT}))?)"
)
# Accountants write a loss in brackets. Without thousands or a currency it may be a point: (1,5).
_BRACKETED = re.compile(rf"\((?=.*(?:{_CURRENCY}|\d(?:{_GAP}|\.)\d{{3}},|%))(.+)\)")
_THOUSANDS = r"[1-9]\d{{0,2}}(?:{0}\d{{3}})"
_BY_COMMAS = re.compile(_THOUSANDS.format(",") + r"+(?:\.\d+)?|[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?")
_BY_DOTS = re.compile(_THOUSANDS.format(r"\.") + r"(?:(?:\.\d{3})+(?:,\d+)?|,\d+)")
_DOT_OR_THOUSANDS = re.compile(_THOUSANDS.format(r"\."))
_MAX_NUMBER_LENGTH = 60
# Full-width characters, and the digits and marks of Arabic and Persian.
_TO_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x66B: ord("."), 0x66C: ord("'")}
_TO_ASCII |= {zero + digit: ord("0") + digit for zero in (0x660, 0x6F0) for digit in range(10)}
_GZIP = b"\x1f\x8b"


class ExpectedColumns(NamedTuple):
    """The columns that the recipe looks for in a CSV file, by their folded names."""

    prompts: tuple[str, ...]
    """The header has one of these columns."""
    answers: tuple[str, ...]
    """The first of these that the header has is the answer."""
    wants_numbers: bool


class _Layout(NamedTuple):
    lines_above_header: int
    delimiter: str


def csv_to_jsonl(
    name: str, open_text: Callable[[], TextIO], expected: ExpectedColumns, target: BinaryIO
) -> None:
    """Writes each row as JSON on the line where it began. All-numeric columns become numbers."""
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text() as file:
        layout = _layout(name, file, expected)

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        with open_text() as file:
            yield from _rows(name, file, layout)

    textual: set[str] = set()
    line, row = 0, dict[str, str]()
    for line, row in rows():  # noqa: B007
        textual.update(k for k, cell in row.items() if cell and not _EXACT_NUMBER.fullmatch(cell))
    if _is_totals(row):
        raise InputError(f"{name} line {line}: the last row is a row of totals; remove it")
    columns = {folded(key): key for key in row}
    answer = next((columns[each] for each in expected.answers if each in columns), None)
    decimal_comma = layout.delimiter == ";"
    if answer and (decimal_comma or (expected.wants_numbers and answer in textual)):
        cells = ((line, row[answer]) for line, row in rows() if row[answer].strip())
        if ambiguous := _ambiguous_number(cells, comma_is_decimal=decimal_comma):
            raise InputError(f"{name} line {ambiguous[0]}: {_ambiguity_message(ambiguous[1])}")
    written = 1
    for line, row in rows():
        values = {key: _value(key, cell, key in textual) for key, cell in row.items()}
        target.write(b"\n" * (line - written) + json.dumps(values, default=repr).encode())
        written = line


def _is_totals(row: dict[str, str]) -> bool:
    label, *sums = [cell.strip() for cell in row.values() if cell.strip()] or [""]
    are_numbers = bool(sums) and all(_EXACT_NUMBER.fullmatch(plain_number(each)) for each in sums)
    return are_numbers and label.lower().rstrip(":") in ("total", "totals", "grand total")


def _layout(name: str, file: TextIO, expected: ExpectedColumns) -> _Layout:
    """Finds the header: the first line, or below a title the line that names a prompt column."""
    filled = ((n, text) for n, text in enumerate(file) if text.strip(' ,;|"\t\r\n'))
    lines = list(islice(filled, _MAX_TITLE_LINES)) or [(0, "")]
    if declared := re.match(r'"?sep=(.)', lines[0][1]):
        lines = lines[1:] or [(lines[0][0] + 1, "")]
    known, widest, before = {*expected.prompts, *expected.answers}, 0, lines[0][0] - 1
    found = []
    for number, text in lines:
        if text.count('"') % 2:
            break  # A cell continues on the next line, so this is a row, not a title.
        with suppress(InputError, csv.Error):
            delimiter = declared[1] if declared else _delimiter(name, text)
            cells = [*filter(None, map(folded, next(csv.reader([text], delimiter=delimiter), [])))]
            # A line that does not stand out may be a row that happens to hold a column's name.
            stands_out = len(cells) > widest or len(known.intersection(cells)) > 1
            if set(cells) & set(expected.prompts) and (stands_out or number > before + 1):
                found.append((len(known.intersection(cells)) > 1, _Layout(number, delimiter)))
                if len(cells) > 1:
                    break
            widest = max(widest, len(cells))
        before = number
    if found:
        # A title may be a column's name, such as "Problem", so prefer a line with several.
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
    """The header's most frequent delimiter. csv.Sniffer would take any comma in a name instead."""
    bare = re.sub(r'"[^"]*"', "", header)
    best, second, *_ = sorted(_DELIMITERS, key=bare.count, reverse=True)
    if bare.count(best) == bare.count(second) > 0:
        raise InputError(
            f"{name}: its header has as many {best!r} as {second!r}; "
            f"name the delimiter in a first line such as sep={best}"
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
        if _has_decimal_comma(cell):
            raise InputError(f"{place}: {_ambiguity_message(cell.strip())}")
    return row


def _value(key: str, cell: str, textual: bool) -> Any:
    if not cell:
        return None
    if not textual:
        return json.loads(cell)
    if key.lower() in _NESTED_COLUMNS and cell.lstrip().startswith(("[{", "{")):
        # pandas writes lists and dicts in Python's notation, and arrays without commas.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(_BETWEEN_MESSAGES.sub("}, {", cell.strip()))
                if isinstance(value, list) == (key.lower() in _NESTED_COLUMNS[:2]):
                    return json.loads(json.dumps(value))
    return cell.replace("\r\n", "\n")


def _match_number(cell: str) -> re.Match[str] | None:
    """Splits a cell into the parts of `_LOCAL_NUMBER`, if it is a number."""
    if len(cell) > _MAX_NUMBER_LENGTH:
        return None
    bracketed = _BRACKETED.fullmatch(text := cell.translate(_TO_ASCII).strip())
    return _LOCAL_NUMBER.fullmatch(f"-{bracketed[1]}" if bracketed else text)


def _has_decimal_comma(cell: str) -> bool:
    """Whether the cell is a number with a comma that could be its decimal mark."""
    found = _match_number(cell) if "," in cell or "\uff0c" in cell else None
    return bool(found and re.fullmatch(r"[^,]*,\d+", found["digits"]))


def _ambiguity_message(cell: str) -> str:
    """The error message for a number that could be read in two ways."""
    if cell.lstrip().startswith("(") and not _has_decimal_comma(cell):
        return f"the brackets in {cell} could mean a minus; write numbers as in -1234.5"
    mark, more = ("comma", "") if "," in cell else ("dot", ", or save the file as JSONL")
    return (
        f"the {mark} in {cell} could mean decimals or thousands; write numbers as in 1234.5{more}"
    )


def _ambiguous_number(
    cells: Iterable[tuple[int, str]], comma_is_decimal: bool
) -> tuple[int, str] | None:
    """The line and text of an ambiguous number, if every cell of the column is a number.

    1.250 is ambiguous where commas mark decimals, unless another cell shows that dots do.
    """
    ambiguous = three_digits = None
    dot_is_decimal = False
    for line, cell in cells:
        is_bracketed = bool(re.fullmatch(r"\s*\(\d[\d.]*\)\s*|\(\d+(,\d{3})+\.\d+\)", cell))
        if not (found := _match_number(cell.strip("() ") if is_bracketed else cell)):
            return None
        digits = found["digits"]
        if _DOT_OR_THOUSANDS.fullmatch(digits.replace(",", ".")):
            three_digits = three_digits or (line, cell)
        elif _BY_DOTS.fullmatch(digits):
            comma_is_decimal = True
        elif _has_decimal_comma(cell):
            ambiguous = ambiguous or (line, cell)
        else:
            dot_is_decimal |= "." in digits
        ambiguous = ambiguous or ((line, cell) if is_bracketed else None)
    return ambiguous or (three_digits if comma_is_decimal and not dot_is_decimal else None)


def plain_number(cell: str) -> str:
    """Rewrites a number such as -1 250 € or 1.250.000 in plain digits. Other text is unchanged."""
    if not (found := _match_number(cell)) or found["label"] or (found["unit"] or "%") != "%":
        return cell
    digits = found["digits"]
    if _BY_DOTS.fullmatch(digits) or re.search(_GAP, digits):
        digits = re.sub(r"\." if _BY_DOTS.fullmatch(digits) else _GAP, "", digits).replace(",", ".")
    elif "," in digits and not _BY_COMMAS.fullmatch(digits):
        return cell
    minus = "-" if re.search("[-\u2212\u2013]", found["before"] + found["after"]) else ""
    power = re.sub("[\u2212\u2013]", "-", found["power"] or "")
    return f"{minus}{digits}{power}{found['unit'] or ''}"


def open_table(path: Path, expected: ExpectedColumns) -> Table:
    """Opens `path`, after converting it if its format has no random access to rows."""
    try:
        return _open(path, expected)
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save the data in UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', '') or describe(error)}") from None


def _open(path: Path, expected: ExpectedColumns) -> Table:
    name, start = str(path), _first_bytes(path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path}: cannot read a workbook or an archive; save it as CSV in UTF-8")
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from tailrace.rollout.data.arrow import Arrow, parquet_to_arrow  # A slow import.

        if start.startswith(b"PAR1"):
            return Arrow(name, converted(path, partial(parquet_to_arrow, path)), path)
        return Arrow(name, path.open("rb"), path)
    if path.suffix.lower() == ".parquet":
        raise InputError(f"{path}: not a Parquet file; it may be a Git LFS pointer, or truncated")
    if name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        write = partial(csv_to_jsonl, name, partial(_open_text, path), expected)
        return JsonLines(name, converted(path, write, expected), "csv")
    if _is_document(path):
        return JsonLines(name, converted(path, partial(_json_to_jsonl, path)), "json")
    if start.startswith(_GZIP) or not json.detect_encoding(start).startswith("utf-8"):
        return JsonLines(name, converted(path, partial(_to_utf8, path)), "jsonl")
    return JsonLines(name, path.open("rb"), "jsonl")


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _open_text(path: Path, errors: str = "strict") -> TextIO:
    file: Any = gzip.open(path) if _first_bytes(path).startswith(_GZIP) else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors, newline="")


def _is_document(path: Path) -> bool:
    """Whether the file is one JSON value, rather than JSONL, which may also be named .json."""
    with _open_text(path, "replace") as file:  # A bad byte is reported later, with its line.
        lines = filter(str.strip, iter(lambda: file.readline(MAX_ROW_BYTES), ""))
        first = next(lines, "").strip()
        if first.startswith("[") or not path.name.lower().removesuffix(".gz").endswith(".json"):
            return first.startswith("[")
        with suppress(ValueError, RecursionError):
            json.loads(first)
            return next(lines, None) is None
    return bool(first)


def _json_to_jsonl(path: Path, target: BinaryIO) -> None:
    with _open_text(path) as file:
        text = file.read()
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg}, column {error.colno}"
        raise InputError(f"{path} line {error.lineno}: not JSON ({cause})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {describe(error)}") from None
    if not isinstance(rows, list):
        wrapped = rows.get("data") if isinstance(rows, dict) else None
        rows = wrapped if isinstance(wrapped, list) else [rows]
    target.writelines(json.dumps(row).encode() + b"\n" for row in rows)


def _to_utf8(path: Path, target: BinaryIO) -> None:
    with _open_text(path) as file:
        shutil.copyfileobj(file, codecs.getwriter("utf-8")(target))
