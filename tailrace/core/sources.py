"""The user's Python files: finding those that a run depends on, pinning them, and importing them.

A run imports its reward again whenever a process is replaced. So that an edit cannot change the
reward in the middle of a run, every import gets the text that was pinned at the run's start.

A file is imported as a child of this module, under a name that spells out its path. So it hides no
other module, and a spawned process finds the file again when it unpickles one of its functions.
"""

import ast
import dis
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import msgspec

from tailrace.core.rundir import write_private

Sources = dict[str, bytes]
"""The contents of files, by absolute path."""

_VARIABLE = "TAILRACE_SOURCES"
__path__: list[str] = []  # Only a package may have children.
_folders: set[Path] = set()


def find_sources(name: str) -> Sources:
    """The file of `file.py:function` or `module:function`, and those that it imports from nearby.

    Nearby means its folder, the two above it, and PYTHONPATH. Nothing is run. Installed packages
    count only for the module that is named.
    """
    place = name.rpartition(":")[0]
    if place.endswith(".py"):
        # A file often puts its project's root on the search path.
        roots, waiting = list(Path(place).parents[:3]), [Path(place)]
    else:
        named = (_files(Path(each), place) for each in [*sys.path, "."] if place)
        roots, waiting = [Path.cwd()], next(filter(None, named), [])
    roots += map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    return _with_imports(waiting, roots)


def module_sources(modules: Iterable[str], roots: list[Path]) -> Sources:
    """The files of those modules that lie in `roots`, and all that they import from there."""
    return _with_imports(list(_found(modules, roots)), roots)


def _with_imports(waiting: list[Path], roots: list[Path]) -> Sources:
    found: Sources = {}
    while waiting:
        if (path := waiting.pop().absolute()).is_file() and str(path) not in found:
            found[str(path)] = path.read_bytes()
            waiting += _imported(path, found[str(path)], roots)
    return found


def _files(root: Path, module: str) -> list[Path]:
    """The files under `root` that run when this module is imported."""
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
        yield from _found(modules, folders)


def _found(modules: Iterable[str], folders: list[Path]) -> Iterator[Path]:
    for module in (each for each in modules if each.partition(".")[0] != "tailrace"):
        yield from next(filter(None, (_files(each, module) for each in folders)), [])


def pin(sources: Sources, folder: Path) -> None:
    """Makes this process, and those that it starts, import these texts in place of the files."""
    write_private(path := folder / f"sources-{os.getpid()}", msgspec.msgpack.encode(sources))
    os.environ[_VARIABLE] = str(path)


class _PinnedLoader(SourceFileLoader):
    """Loads the pinned text of a file, or else the file. It trusts no cached bytecode."""

    def get_code(self, fullname: str) -> CodeType:
        source = _pinned().get(self.path) or self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


class _PinnedFinder:
    """The import hook by which an `import` statement gets the pinned text of a file."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin not in _pinned():
            return None
        spec.loader = _PinnedLoader(name, spec.origin)
        return spec


@functools.cache
def _pinned() -> Sources:
    if not (path := os.environ.get(_VARIABLE)):
        return {}
    return msgspec.msgpack.decode(Path(path).read_bytes(), type=Sources)


def import_file(path: Path) -> ModuleType:
    """Runs the file, once in each process. It can import the modules that lie beside it."""
    spelled = re.sub(rb"[^A-Za-z0-9]", lambda c: b"_%02x" % c[0][0], bytes(path.absolute()))
    return importlib.import_module(f"{__name__}.{spelled.decode()}")


def add_folder(folder: Path) -> None:
    """Makes a folder's modules importable. It goes last, so that a math.py in it hides nothing."""
    if _pinned() and _PinnedFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder)
    _folders.add(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


class _FileFinder:
    """The import hook that turns a module name made by `import_file` back into its file."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, spelled = fullname.rpartition(".")
        if parent != __name__:
            return None
        raw = re.sub(rb"_([0-9a-f]{2})", lambda c: bytes([int(c[1], 16)]), spelled.encode())
        if not (file := Path(os.fsdecode(raw))).is_absolute():
            return None
        add_folder(file.parent)
        loader = _PinnedLoader(fullname, str(file))
        _check_neighbours(file, loader.get_code(fullname))
        return importlib.util.spec_from_file_location(fullname, file, loader=loader)


def _check_neighbours(file: Path, code: CodeType) -> None:
    """Refuses a file that would import another folder's module in place of the one beside it."""
    for name in {each.partition(".")[0] for each in imported_modules(code)}:
        beside = (file.parent / f"{name}.py", file.parent / name / "__init__.py")
        if not (found := [each for each in beside if each.is_file()]):
            continue
        spec = importlib.util.find_spec(name)
        taken = Path(spec.origin) if spec and spec.origin else found[0]
        folder = taken.parent.parent if taken.name == "__init__.py" else taken.parent
        if folder in _folders and taken.read_bytes() != found[0].read_bytes():
            raise ImportError(f"{found[0]} is hidden by {taken}; rename one of them")


def imported_modules(code: CodeType) -> set[str]:
    """The names that the code imports, also within its functions. Some may not be modules."""
    found, module = set(), ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" and (module := step.argval):
            found.add(module)
        elif step.opname == "IMPORT_FROM" and module:
            found.add(f"{module}.{step.argval}")
    return found.union(*(imported_modules(e) for e in code.co_consts if isinstance(e, CodeType)))


sys.meta_path.append(_FileFinder)
