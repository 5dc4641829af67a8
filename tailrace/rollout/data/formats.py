"""Opens a data file as a table. CSV is recognised by its name, other formats by their contents."""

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
from tailrace.rollout.data.sheets import ExpectedColumns, csv_to_jsonl
from tailrace.rollout.data.tables import MAX_ROW_BYTES, JsonLines, Table, converted

_GZIP = b"\x1f\x8b"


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
