"""Which of a recipe's values name files, and which files those are."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tailrace.core.errors import InputError
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.keys import Kind
from tailrace.core.recipe.schema import find_key

TASKS = ("arithmetic", "arithmetic:train", "arithmetic:test")
_DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|gz|xlsx?)$", re.IGNORECASE)


class Location(NamedTuple):
    key: str
    kind: Kind
    value: str


def plain_key(key: str) -> str:
    """The key without a leading `policies.NAME.`."""
    return re.sub(r"^policies\.[^.]*\.", "", key)


def kind_of(key: str) -> Kind | None:
    """What the value of a dotted key names, if it may be a path."""
    return declared.names if (declared := find_key(key)) else None


def anchor(key: str, value: str, base: Path) -> str:
    """The value of a key, made absolute from `base` if it is a path."""
    if "\0" in value:
        raise InputError(f"{key} holds a NUL character")
    if not value or not (kind := kind_of(key)):
        return value
    path = base / os.path.expanduser(value)  # noqa: PTH111 - Path.expanduser raises on "~nobody"
    local = os.path.exists(path) or value.startswith((".", "~"))  # noqa: PTH110 - Path.exists raises on long names
    on_hub = not local and re.fullmatch(r"[\w.-]+/[\w.-]+", value)
    is_path = {
        "data": value not in TASKS and not (on_hub and _is_dataset_id(value, base)),
        "code": value.rsplit(":", 1)[0].endswith(".py"),
        "model": local,
        "program": "/" in value,
        "folder": True,
    }[kind]
    return str(path) if is_path else value


def _is_dataset_id(value: str, base: Path) -> bool:
    """Whether `a/b` is a hub id. A mistyped file name must not be sent to the hub."""
    return not _DATA_SUFFIX.search(value) and not os.path.isdir(base / value.partition("/")[0])  # noqa: PTH112


def leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def locations(recipe: Recipe, *kinds: Kind) -> Iterator[Location]:
    """The recipe's values that name things of these kinds."""
    for key, value in leaves(msgspec.to_builtins(recipe)):
        if value and (kind := kind_of(key)) and kind in kinds:
            values = [value] if isinstance(value, str) else value
            yield from (Location(key, kind, each) for each in values)


def files_of(location: Location) -> list[Path]:
    """The files on disk that a location names: none for a built-in name, a module or a hub id."""
    if not location.value.startswith("/"):
        return []
    if location.kind == "code":
        return [Path(location.value.rpartition(":")[0] or location.value)]
    return expand(location.value) or [Path(location.value)]


def expand(pattern: str) -> list[Path]:
    """What an absolute path or glob matches, sorted. What exists is taken literally."""
    path = Path(pattern)
    root = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110
    if root == path:
        return [path]
    # Unlike Path.glob, this passes over hidden files, as a shell does.
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / name for name in names if (root / name).is_file())
