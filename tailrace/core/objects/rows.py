"""Writing rows that were given in Python: a `Dataset` as Arrow, and others as JSON lines."""

import base64
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from boltons.fileutils import atomic_save
from PIL import Image

from tailrace.core.errors import InputError, describe, shorten

_BATCH_ROWS = 256


def write(path: Path, key: str, rows: Any) -> None:
    """Equal rows give equal bytes, so that a resume knows them again."""
    with atomic_save(path, file_perms=0o600, overwrite_part=True) as file:
        if path.suffix == ".arrow":
            _write_arrow(file, key, rows)
        else:
            _write_lines(file, key, rows)


def _write_arrow(file: BinaryIO, key: str, dataset: Any) -> None:
    import pyarrow as pa
    from datasets.table import embed_table_storage

    schema = dataset.features.arrow_schema.remove_metadata()
    with pa.ipc.new_stream(file, schema) as writer:
        for batch in dataset.with_format("arrow").iter(_BATCH_ROWS):
            try:
                whole = embed_table_storage(batch)  # An image may be only the name of a file.
            except OSError as error:
                raise InputError(f"{key}: {describe(error)}") from None
            # Copied, since a slice would bring bytes of its neighbours along.
            copied = whole.combine_chunks().take(list(range(len(whole))))
            writer.write_table(copied.select(schema.names).cast(schema))


def _write_lines(file: BinaryIO, key: str, rows: Iterable[Any]) -> None:
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            shown = shorten(repr(row), 60)
            raise InputError(f'{key}: row {number} is {shown}; write it as {{"prompt": ...}}')
        try:
            line = json.dumps(_plain(row, "row"))
        except (TypeError, ValueError, OSError, RecursionError) as error:
            raise InputError(f"{key}: row {number}: {shorten(str(error), 300)}") from None
        file.write(line.encode() + b"\n")


def _plain(value: Any, place: str) -> Any:
    """The value as JSON can hold it. Raises TypeError, naming the `place`, if it would change."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        if odd := [each for each in value if not isinstance(each, str)]:
            raise TypeError(f"{place} has the key {odd[0]!r}; keys must be text")
        return {name: _plain(each, f"{place}[{name!r}]") for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, f"{place}[{n}]") for n, each in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Image.Image):
        (value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value).save(
            png := io.BytesIO(), "PNG"
        )
        return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), place)
    raise TypeError(
        f"{place} is a {type(value).__name__}; a row in a list may hold text, numbers, lists, "
        "dicts, arrays and PIL images"
    )
