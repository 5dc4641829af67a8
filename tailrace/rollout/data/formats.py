"""Opening a data file as a table. Its contents tell the format, and its name only that of CSV."""

import codecs
import gzip
import io
import json
import shutil
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from tailrace.core.errors import InputError, describe
from tailrace.rollout.data.cache import converted
from tailrace.rollout.data.sheets import Expected, sheet_to_lines
from tailrace.rollout.data.tables import MAX_ROW_BYTES, JsonLines, Sheet, Table

_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_GZIP = b"\x1f\x8b"


def open_table(path: Path, expected: Expected) -> Table:
    try:
        return _open(path, expected)
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save the data in UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', '') or describe(error)}") from None


def _open(path: Path, expected: Expected) -> Table:
    name, start = str(path), _start(path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path}: a workbook or an archive; save it as CSV in UTF-8")
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from tailrace.rollout.data.arrow import Arrow, parquet_to_arrow  # A slow import.

        if start.startswith(b"PAR1"):
            return Arrow(name, converted(path, partial(parquet_to_arrow, path)), path)
        return Arrow(name, path.open("rb"), path)
    if path.suffix.lower() == ".parquet":
        raise InputError(f"{path}: no Parquet file; is it a pointer of Git LFS, or cut short?")
    if name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        write = partial(sheet_to_lines, name, partial(_text, path), expected)
        return Sheet(name, converted(path, write, expected))
    if _is_document(path):
        return JsonLines(name, converted(path, partial(_document_to_lines, path)), has_lines=False)
    if start.startswith((_GZIP, *_UTF16)):
        return JsonLines(name, converted(path, partial(_to_utf8, path)))
    return JsonLines(name, path.open("rb"))


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _text(path: Path, errors: str = "strict") -> TextIO:
    file: Any = gzip.open(path) if _start(path).startswith(_GZIP) else path.open("rb")  # noqa: SIM115
    encoding = "utf-16" if file.peek(2).startswith(_UTF16) else "utf-8-sig"
    return io.TextIOWrapper(file, encoding, errors, newline="")


def _is_document(path: Path) -> bool:
    """A file named .json may well have an object a line."""
    with _text(path, "replace") as file:
        lines = filter(str.strip, iter(lambda: file.readline(MAX_ROW_BYTES), ""))
        first = next(lines, "").strip()
        if first.startswith("[") or not path.name.lower().removesuffix(".gz").endswith(".json"):
            return first.startswith("[")
        with suppress(ValueError, RecursionError):
            json.loads(first)
            return next(lines, None) is None
    return bool(first)


def _document_to_lines(path: Path, target: BinaryIO) -> None:
    with _text(path) as file:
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
    with _text(path) as file:
        shutil.copyfileobj(file, codecs.getwriter("utf-8")(target))
