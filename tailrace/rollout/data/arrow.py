"""Arrow and Parquet. Arrow is mapped into memory, which all processes then share."""

import bisect
import json
import mmap
import zlib
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from tailrace.core.errors import InputError, describe
from tailrace.rollout.data.tables import Table


def parquet_to_arrow(path: Path, target: BinaryIO) -> None:
    """Parquet is read a group of rows at a time, which would be far too slow for shuffled rows."""
    try:
        source = parquet.ParquetFile(path)
        with pa.ipc.new_stream(target, source.schema_arrow) as writer:
            for batch in source.iter_batches(4096):
                writer.write_batch(batch)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: cannot read it as Parquet: {describe(error)[:200]}") from None


class Arrow(Table):
    kind = "arrow"

    def __init__(self, name: str, file: BinaryIO, original: Path) -> None:
        """Closes `file`, which is `original` or was made from it."""
        self._name, self._original = name, original
        try:
            with file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if mapped[:6] == b"ARROW1":
                self._batches = pa.ipc.open_file(pa.py_buffer(mapped)).read_all().to_batches()
            else:
                self._batches = list(pa.ipc.open_stream(pa.py_buffer(mapped)))
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{name}: cannot read it as Arrow: {describe(error)[:200]}") from None
        self._starts = [0, *accumulate(map(len, self._batches))]
        fields = self._batches[0].schema if self._batches else ()
        self._encoded = {each.name: each.type for each in fields if "arrow.json" in str(each.type)}

    def __len__(self) -> int:
        return self._starts[-1]

    def row(self, index: int) -> Any:
        number = bisect.bisect_right(self._starts, index) - 1
        batch = self._batches[number].slice(index - self._starts[number], 1)
        (row,) = batch.to_pylist(maps_as_pydicts="lossy")
        return row | {name: _decoded(row[name], kind) for name, kind in self._encoded.items()}

    def place(self, index: int) -> str:
        return self._name

    def sizes(self) -> Sequence[int]:
        parts = [_text_bytes(batch.to_struct_array()) for batch in self._batches]
        sizes: list[int] = np.concatenate(parts).tolist() if parts else []
        return sizes

    def fingerprint(self) -> int:
        checksum = 0
        with self._original.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
        return checksum


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed shapes as JSON text."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {each.name: _decoded(value[each.name], each.type) for each in kind}
    if _is_list(kind):
        return [_decoded(each, kind.value_type) for each in value]
    return json.loads(value) if isinstance(kind, pa.JsonType) else value


def _text_bytes(values: Any) -> Any:
    """For each value, the length of all the text in it."""
    kind, none = values.type, np.zeros(len(values), np.int64)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return none + compute.binary_length(values).fill_null(0).to_numpy()
    if pa.types.is_struct(kind):
        return sum(map(_text_bytes, values.flatten()), none)
    if _is_list(kind):
        totals = np.concatenate([[0], np.cumsum(_text_bytes(values.values))])
        return np.diff(totals[values.offsets.to_numpy()])
    return none
