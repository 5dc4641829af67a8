"""Datasets on the hub or in a folder, which `datasets` turns into Arrow files."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from tailrace.core.errors import InputError, describe
from tailrace.core.recipe.config import Source
from tailrace.rollout.data import cache


def arrow_files(name: str, source: Source) -> list[Path]:
    """Once they are on this machine the hub is not asked again, so no run sees a change."""
    local = sorted(filter(Path.is_file, Path(name).rglob("*"))) if name.startswith("/") else []
    key = cache.key_of(local, name, source.subset, source.split, source.held_out)

    def write(file: BinaryIO) -> None:
        file.write(json.dumps(_prepare(name, source)).encode())

    for _ in range(2):
        try:
            with cache.cached(key, write) as file:
                paths = list(map(Path, json.load(file)))
        except OSError as error:
            raise InputError(f"{source.key}: {describe(error)}; set HF_HOME elsewhere") from None
        if all(map(Path.exists, paths)):
            break
        (cache.folder() / key).unlink(missing_ok=True)
    return paths


def _prepare(name: str, source: Source) -> list[str]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets  # It takes two seconds.

    saved = any(Path(name, each).is_file() for each in ("state.json", "dataset_dict.json"))
    try:
        if saved:
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, source.subset, split=_plain(source))
    except InputError:
        raise
    except Exception as error:  # It raises whatever its readers and its HTTP library do.
        what = "cannot read" if name.startswith("/") else "no such file, and the hub did not give"
        raise InputError(f"{source.key}: {what} {name}: {describe(error)[:400]}") from None
    if saved and source.subset:
        raise InputError(f"{source.key}: {name} was saved without subsets; unset the subset")
    if saved and source.split and not isinstance(loaded, dict) and loaded.split != source.split:
        raise InputError(f"{source.key}: {name} was saved without splits; unset the split")
    chosen = _choose(name, loaded, source) if isinstance(loaded, dict) else loaded
    return [each["filename"] for each in chosen.cache_files]


def _plain(source: Source) -> str | None:
    # The files of a slice hold the whole split.
    if "[" in str(source.split):
        raise InputError(f"{source.key}: a split takes no slice; set train.steps or eval.limit")
    return source.split


def _choose(name: str, splits: dict[str, Any], source: Source) -> Any:
    usual = ("test", "validation") if source.held_out else ("train",)
    for each in [source.split] if source.split else usual:
        if each in splits:
            return splits[each]
    key = {"data.train": "data", "data.eval": "eval"}.get(source.key, source.key[: -len(".data")])
    raise InputError(f"{source.key}: {name} has the splits {', '.join(splits)}; set {key}.split")
