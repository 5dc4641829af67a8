"""The user's source files: finding those that a run depends on, and holding them fixed.

A run imports its reward again whenever a process is replaced. So that an edit cannot change the
reward in the middle of a run, every import gets the text that the files had at its start.
"""

import ast
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import msgspec

from tailrace.core.rundir import write_private

_VARIABLE = "TAILRACE_SOURCES"

Sources = dict[str, bytes]
"""The contents of files, by absolute path."""


def find_sources(name: str) -> Sources:
    """The file of `file.py:function` or `module:function`, and those that it imports from nearby.

    That is its folder, the two above, and PYTHONPATH. Nothing is run. Installed
    packages count only for the module that is named.
    """
    place = name.rpartition(":")[0]
    if place.endswith(".py"):
        # A file often puts its project's root on the search path.
        roots, waiting = list(Path(place).parents[:3]), [Path(place)]
    else:
        named = (_files(Path(each), place) for each in [*sys.path, "."] if place)
        roots, waiting = [Path.cwd()], next(filter(None, named), [])
    roots += map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    found: Sources = {}
    while waiting:
        if (path := waiting.pop().absolute()).is_file() and str(path) not in found:
            found[str(path)] = path.read_bytes()
            waiting += _imported(path, found[str(path)], roots)
    return found


def _files(root: Path, module: str) -> list[Path]:
    """Those under `root` that run when this module is imported."""
    parts = module.split(".")
    stems = (root.joinpath(*parts[: n + 1]) for n in range(len(parts)) if module)
    paths = (each for stem in stems for each in (Path(f"{stem}.py"), stem / "__init__.py"))
    return list(filter(Path.is_file, paths))


def _imported(path: Path, source: bytes, roots: list[Path]) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return  # Importing it will tell the user.
    for node in nodes:
        modules, folders = [], roots
        if isinstance(node, ast.Import):
            modules = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [".".join(filter(None, [node.module, each.name])) for each in node.names]
            folders = list(path.parents[node.level - 1 : node.level]) if node.level else roots
        for module in (each for each in modules if each.partition(".")[0] != "tailrace"):
            yield from next(filter(None, (_files(each, module) for each in folders)), [])


def pin(sources: Sources, folder: Path) -> None:
    """Makes this process, and those that it starts, import these in place of the files."""
    write_private(path := folder / f"sources-{os.getpid()}", msgspec.msgpack.encode(sources))
    os.environ[_VARIABLE] = str(path)


class PinnedLoader(SourceFileLoader):
    """Loads the pinned text of a file, or else the file. It trusts no cached bytecode."""

    def get_code(self, fullname: str) -> CodeType:
        source = _pinned().get(self.path) or self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


class _PinnedFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin not in _pinned():
            return None
        spec.loader = PinnedLoader(name, spec.origin)
        return spec


@functools.cache
def _pinned() -> Sources:
    if not (path := os.environ.get(_VARIABLE)):
        return {}
    return msgspec.msgpack.decode(Path(path).read_bytes(), type=Sources)


def import_pinned() -> None:
    """Has later `import` statements find the pinned texts."""
    if _pinned() and _PinnedFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder)
