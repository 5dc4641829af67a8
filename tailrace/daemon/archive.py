"""The tar archive that the client uploads: a job's recipe, code and data.

The archive mirrors the sender's disk from its root, and the job runs in the mirror of the sender's
working directory. So relative paths among the files still work.
"""

import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import msgspec

from tailrace.core.errors import InputError
from tailrace.core.objects import pickles
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.loading import RecipeSource, find_recipe
from tailrace.core.recipe.schema import Location, files_of, locations

IGNORE_FILE = ".tailraceignore"
MAX_CODE_FILES, MAX_CODE_BYTES, MAX_CODE_FILE_BYTES = 5000, 200 << 20, 20 << 20
_NOT_CODE = ("__pycache__", "node_modules")
# A folder with one of these is left out: it is an environment, a run, a daemon's home or a model.
_MARKERS = ("pyvenv.cfg", "conda-meta", "generated.txt", "jobs.sqlite", "*.safetensors")


class JobArchive:
    """The files to upload for a job, and in `tree` its recipe with paths that point at them."""

    def __init__(self, source: RecipeSource, recipe: Recipe, include: Iterable[Path] = ()) -> None:
        self.tree: dict[str, Any] = msgspec.to_builtins(recipe)
        self.cwd = _mirrored(Path.cwd())
        self.left_out: list[Path] = []
        """Files in the code folders that are too large or cannot be read."""
        self._files: set[Path] = set()
        for folder in sorted(_code_folders(source, recipe)):
            self._add_code(folder)
        for path in include:
            if path.is_dir():
                self._add_code(path.resolve())
            elif path.is_file():
                self._files.add(path.parent.resolve() / path.name)
            else:
                raise InputError(f"--include {path}: no such file or folder")
        for location in locations(recipe, "data", "code"):
            self._add_named(location)
            if pickled := pickles.file_of(location.value):
                self._files.update(map(Path, pickles.sources_of(pickled)))
        self.left_out = sorted(set(self.left_out) - self._files)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size + 2048 for path in self._files) + tarfile.RECORDSIZE

    def write(self, file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w", dereference=True) as tar:
            for path in sorted(self._files):
                tar.add(path, _mirrored(path))

    def _add_named(self, location: Location) -> None:
        """Adds the files that a recipe key names. Missing ones may be on the daemon's machine."""
        named = files_of(location)
        files = [each for path in named for each in (_walk(path) if path.is_dir() else [path])]
        if not (files := list(filter(Path.is_file, files))):
            return
        given = Path(location.value)
        root = next(filter(Path.is_dir, given.parents))
        self._files.update(root.resolve() / path.relative_to(root) for path in files)
        relative = f"./{os.path.relpath(root.resolve())}/{given.relative_to(root)}"
        *sections, name = location.key.split(".")
        section = self.tree
        for each in sections:
            section = section[each]
        if isinstance(section[name], str):
            section[name] = relative
        else:
            section[name] = [relative if p == location.value else p for p in section[name]]

    def _add_code(self, folder: Path) -> None:
        size = 0
        for count, path in enumerate(_walk(folder), 1):
            usable = path.is_file() and os.access(path, os.R_OK)
            if usable and path.stat().st_size <= MAX_CODE_FILE_BYTES:
                self._files.add(path)
                size += path.stat().st_size
            else:
                self.left_out.append(path)
            if count > MAX_CODE_FILES or size > MAX_CODE_BYTES:
                raise InputError(
                    f"{folder} has over {MAX_CODE_FILES:,} files or {MAX_CODE_BYTES >> 20} MiB; "
                    f"list what the job does not need in its {IGNORE_FILE}, or use --no-upload"
                )


def _mirrored(path: Path) -> str:
    return str(path.relative_to("/"))


def _code_folders(source: RecipeSource, recipe: Recipe) -> set[Path]:
    folders = set() if isinstance(source, Mapping) else {find_recipe(source).absolute().parent}
    for place in (each.value.rpartition(":")[0] for each in locations(recipe, "code")):
        top = place.partition(".")[0]
        if place.endswith(".py"):
            folders.add(Path(place).parent)
        elif top.isidentifier() and (Path(top).is_dir() or Path(f"{top}.py").exists()):
            folders.add(Path.cwd())
    return {folder.resolve() for folder in folders}


def _walk(root: Path) -> Iterator[Path]:
    """Yields the files under `root` that are not ignored, and links to folders, unfollowed."""
    ignore = root / IGNORE_FILE
    lines = ignore.read_text("utf-8-sig", "replace").splitlines() if ignore.is_file() else []
    patterns = [".*", *_NOT_CODE, *(line.strip().strip("/") for line in lines)]

    def is_wanted(path: Path) -> bool:
        names = path.name, str(path.relative_to(root))
        return not any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    for parent, folders, files in os.walk(root):
        here = Path(parent)
        if here != root and any(fnmatchcase(n, m) for n in folders + files for m in _MARKERS):
            folders.clear()
            continue
        folders[:] = [name for name in folders if is_wanted(here / name)]
        links = [name for name in folders if (here / name).is_symlink()]
        yield from filter(is_wanted, (here / name for name in files + links))
