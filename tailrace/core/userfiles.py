"""Users' Python files as modules that any process can import.

A file's module is a child of this one, and its name spells out the file's path. So it hides no
other module, and a spawned process finds the file again when it unpickles one of its functions.
"""

import ast
import importlib
import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

__path__: list[str] = []  # Only a package may have children.
_folders: set[Path] = set()


def import_file(path: Path) -> ModuleType:
    """Runs the file, once in each process. It can import the modules that lie beside it."""
    spelled = re.sub(rb"[^A-Za-z0-9]", lambda c: b"_%02x" % c[0][0], bytes(path.absolute()))
    return importlib.import_module(f"{__name__}.{spelled.decode()}")


def add_folder(folder: Path) -> None:
    """Last on the search path, so that a file named math.py or random.py hides nothing."""
    _folders.add(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


class _Finder:
    @staticmethod
    def find_spec(fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent, _, spelled = fullname.rpartition(".")
        if parent != __name__:
            return None
        raw = re.sub(rb"_([0-9a-f]{2})", lambda c: bytes([int(c[1], 16)]), spelled.encode())
        if not (file := Path(os.fsdecode(raw))).is_file():
            return None
        add_folder(file.parent)
        _check_neighbours(file)
        return importlib.util.spec_from_file_location(fullname, file)


def _check_neighbours(file: Path) -> None:
    """Python has one module of a name, so a file could get another folder's in place of its own."""
    for name in _imported_names(file):
        own = (file.parent / f"{name}.py", file.parent / name / "__init__.py")
        if not (found := [each for each in own if each.is_file()]):
            continue
        spec = importlib.util.find_spec(name)
        taken = Path(spec.origin) if spec and spec.origin else found[0]
        folder = taken.parent.parent if taken.name == "__init__.py" else taken.parent
        if folder in _folders and taken.read_bytes() != found[0].read_bytes():
            raise ImportError(f"{found[0]} is hidden by {taken}; rename one of them")


def _imported_names(file: Path) -> set[str]:
    names = []
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


sys.meta_path.append(_Finder)
