"""Arrow tables, and the sources that become Arrow: Parquet files, hub datasets and folders."""

import bisect
import json
import mmap
import os
import zlib
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from tailrace.core.errors import InputError, describe
from tailrace.core.recipe.config import Source
from tailrace.core.rundir import read_json
from tailrace.rollout.data import tables
from tailrace.rollout.data.tables import Table


class Arrow(Table):
    """An Arrow file that is mapped into memory, so that all processes share one copy."""

    def __init__(self, name: str, file: BinaryIO, original: Path) -> None:
        """Maps and closes `file`, which is `original` or was converted from it."""
        self.name, self.kind, self._original = name, "arrow", original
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
        self._as_json = {each.name: each.type for each in fields if "arrow.json" in str(each.type)}

    def __len__(self) -> int:
        return self._starts[-1]

    def row(self, index: int) -> Any:
        number = bisect.bisect_right(self._starts, index) - 1
        batch = self._batches[number].slice(index - self._starts[number], 1)
        (row,) = batch.to_pylist(maps_as_pydicts="lossy")
        return row | {name: _decoded(row[name], kind) for name, kind in self._as_json.items()}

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


def parquet_to_arrow(path: Path, target: BinaryIO) -> None:
    """Converts a Parquet file, whose row groups would make reading shuffled rows far too slow."""
    try:
        source = parquet.ParquetFile(path)
        with pa.ipc.new_stream(target, source.schema_arrow) as writer:
            for batch in source.iter_batches(_batch_rows(source.metadata)):
                writer.write_batch(batch)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: cannot read it as Parquet: {describe(error)[:200]}") from None


def _batch_rows(metadata: Any) -> int:
    """How many rows to convert at once. Rows with images are so large that it must be few."""
    size = sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
    return int(min(4096, 1 + (64 << 20) * metadata.num_rows // max(1, size)))


def arrow_files(name: str, source: Source) -> list[Path]:
    """Arrow files of a hub dataset or a folder. The list is cached, so the hub is asked once."""
    local = sorted(filter(Path.is_file, Path(name).rglob("*"))) if name.startswith("/") else []
    key = tables.key_of(local, name, source.subset, source.split, source.held_out)

    def write(file: BinaryIO) -> None:
        file.write(json.dumps(_load_dataset(name, source)).encode())

    for _ in range(2):  # Once more if the files of a cached list have been deleted.
        try:
            paths = list(map(Path, read_json(tables.cached(key, write), list[str])))
        except OSError as error:
            raise InputError(f"{source.key}: {describe(error)}; set HF_HOME elsewhere") from None
        if all(map(Path.exists, paths)):
            break
        (tables.cache_folder() / key).unlink(missing_ok=True)
    return paths


def _load_dataset(name: str, source: Source) -> list[str]:
    """Loads the dataset with `datasets`, and returns the paths of its Arrow files."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets  # A slow import.

    saved = any(Path(name, each).is_file() for each in ("state.json", "dataset_dict.json"))
    if not saved and "[" in str(source.split):  # A slice's files would hold the whole split.
        raise InputError(f"{source.key}: a split cannot be sliced; set train.steps or eval.limit")
    try:
        if saved:
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, source.subset, split=source.split)
    except Exception as error:  # `datasets` passes on the errors of its readers and of HTTP.
        what = "cannot read" if name.startswith("/") else "no such file, and the hub did not give"
        raise InputError(f"{source.key}: {what} {name}: {describe(error)[:400]}") from None
    if saved and source.subset:
        raise InputError(f"{source.key}: {name} was saved without subsets; unset the subset")
    if saved and source.split and not isinstance(loaded, dict) and loaded.split != source.split:
        raise InputError(f"{source.key}: {name} was saved without splits; unset the split")
    chosen = _choose_split(name, loaded, source) if isinstance(loaded, dict) else loaded
    return [each["filename"] for each in chosen.cache_files]


def _choose_split(name: str, splits: dict[str, Any], source: Source) -> Any:
    usual = ("test", "validation") if source.held_out else ("train",)
    for each in [source.split] if source.split else usual:
        if each in splits:
            return splits[each]
    key = {"data.train": "data", "data.eval": "eval"}.get(source.key, source.key[: -len(".data")])
    raise InputError(f"{source.key}: {name} has the splits {', '.join(splits)}; set {key}.split")


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _decoded(value: Any, kind: Any) -> Any:
    """Parses the JSON text in which `datasets` stores values of mixed shapes."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {each.name: _decoded(value[each.name], each.type) for each in kind}
    if _is_list(kind):
        return [_decoded(each, kind.value_type) for each in value]
    return json.loads(value) if isinstance(kind, pa.JsonType) else value


def _text_bytes(values: Any) -> Any:
    """For each value of an Arrow array, the total length of the text in it."""
    kind, zeros = values.type, np.zeros(len(values), np.int64)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return zeros + compute.binary_length(values).fill_null(0).to_numpy()
    if pa.types.is_struct(kind):
        return sum(map(_text_bytes, values.flatten()), zeros)
    if _is_list(kind):
        totals = np.concatenate([[0], np.cumsum(_text_bytes(values.values))])
        return np.diff(totals[values.offsets.to_numpy()])
    return zeros
