"""Taking the Python objects out of a recipe, and writing them to a folder."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tailrace.core.errors import InputError
from tailrace.core.objects.pickles import FOLDER, SUFFIX
from tailrace.core.recipe.keys import Kind

_PLAIN = (str, os.PathLike, int, float, type(None))


@dataclass(frozen=True, eq=False)
class Given:
    """A Python object in a recipe's tree, until `Objects` puts the name of a file in its place."""

    kind: Kind
    value: Any


def is_object(kind: Kind | None, value: Any) -> bool:
    """Whether this value, of a key that names code or data, is the thing itself."""
    if kind == "code":
        if isinstance(value, Mapping):
            return any(map(callable, value.values()))
        return not isinstance(value, (*_PLAIN, list, tuple))
    if kind != "data":
        return False
    if isinstance(value, list | tuple):
        return not all(isinstance(each, str | os.PathLike) for each in value)
    return not isinstance(value, _PLAIN)


def name_of(value: Any) -> str:
    """A name for a function, a class or an instance, or for the text that names one."""
    if isinstance(value, Given):
        return name_of(value.value)
    if isinstance(value, partial) and not hasattr(value, "__name__"):
        return name_of(value.func)
    if isinstance(value, str):
        return value.rpartition(":")[2].replace(".", "_")
    return re.sub(r"\W", "", str(getattr(value, "__name__", type(value).__name__))) or "function"


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    names = (name if n == 1 else f"{name}_{n}" for n in range(1, len(taken) + 2))
    return next(each for each in names if each not in taken)


class Objects:
    """The Python objects of one recipe, and the files under `parent` that are to hold them."""

    def __init__(self, parent: Path = Path("/")) -> None:
        """The default is for a recipe that is only looked at, and whose objects are not written."""
        self.folder, self._replaced = parent / FOLDER, parent / f"{FOLDER}.replaced"
        self._is_accepted = False
        self._data: dict[Path, tuple[str, Any]] = {}
        self._code: dict[Path, dict[str, tuple[str, Any]]] = {}
        """For each file, the recipe's key and the object under each name."""

    def __bool__(self) -> bool:
        return bool(self._data or self._code)

    def take(self, value: Any, key: str = "") -> Any:
        """Returns a recipe's tree, or a part of it, with a name in the place of each object."""
        if isinstance(value, dict):
            return {n: self.take(each, f"{key}.{n}".lstrip(".")) for n, each in value.items()}
        if isinstance(value, list):
            return [self.take(each, key) for each in value]
        if not isinstance(value, Given):
            return value
        return (
            self._add_code(key, value.value)
            if value.kind == "code"
            else self._add_data(key, value.value)
        )

    def _add_code(self, key: str, value: Any) -> str:
        # Those that run in one process go in one pickle, so that they still share their globals.
        section = "reward" if key == "algorithm.filter" else key.partition(".")[0]
        named = self._code.setdefault(path := self.folder / f"{section}{SUFFIX}", {})
        # The model sees a tool's name, so it must not get a number.
        if key == "agent.tools" and name_of(value) in named:
            raise InputError(f"agent.tools has two named {name_of(value)}; set another __name__")
        named[name := unused_name(name_of(value), named)] = key, value
        return f"{path}:{name}"

    def _add_data(self, key: str, rows: Any) -> str:
        is_dataset = isinstance(rows, getattr(sys.modules.get("datasets"), "Dataset", ()))
        if not (is_dataset or isinstance(rows, list | tuple)):
            raise InputError(
                f"{key} takes a Dataset, a list of dicts or a file's name, not this "
                f"{type(rows).__name__}; {_remedy(rows)}"
            )
        # A transform is applied as the rows are read, so Arrow does not have its results.
        is_arrow = is_dataset and rows.format["type"] != "custom"
        stem = re.sub(r"[^\w.-]", lambda found: f"%{ord(found[0]):x}", key)
        self._data[path := self.folder / f"{stem}.{'arrow' if is_arrow else 'jsonl'}"] = key, rows
        return str(path)

    def write(self) -> None:
        """Writes the files. Raises InputError, naming the part, for what cannot be sent."""
        if not self:
            return
        from tailrace.core.objects import pickling, rows  # Too slow for `tailrace --help`.

        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, named in self._code.items():
            pickling.write(path, named)
        for path, (key, data) in self._data.items():
            rows.write(path, key, data)

    @contextmanager
    def on_trial(self, is_new: bool) -> Iterator[None]:
        """Writes the files. Unless `accept` is called within the block, all is then as before.

        `is_new` says that the folder around them was made for this, and so is removed too.
        """
        if self.folder.exists() and not self._replaced.exists():  # It exists after a kill.
            self.folder.rename(self._replaced)
        try:
            self.write()
            yield
        finally:
            if not self._is_accepted:
                shutil.rmtree(self.folder.parent if is_new else self.folder, ignore_errors=True)
                if self._replaced.exists():
                    self._replaced.rename(self.folder)

    def accept(self) -> None:
        """Says that a stored recipe now names these files."""
        self._is_accepted = True
        shutil.rmtree(self._replaced, ignore_errors=True)


def _remedy(rows: Any) -> str:
    if isinstance(rows, Mapping):
        is_splits = "Dataset" in type(rows).__name__ and rows
        return (
            f'choose one split, as in data["{next(iter(rows))}"]'
            if is_splits
            else "use Dataset.from_dict"
        )
    if hasattr(rows, "iloc"):
        return "use Dataset.from_pandas"
    return "a resume must find the same rows again, so give as many as you need in a list"
