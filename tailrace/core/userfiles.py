"""Users' Python files as modules that any process can import.

A file's module is a child of this one, and its name spells out the file's path. So it hides no
other module, and a spawned process finds the file again when it unpickles one of its functions.
"""

import dis
import importlib
import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tailrace.core import sources

__path__: list[str] = []  # Only a package may have children.
_folders: set[Path] = set()


def import_file(path: Path) -> ModuleType:
    """Runs the file, once in each process. It can import the modules that lie beside it."""
    spelled = re.sub(rb"[^A-Za-z0-9]", lambda c: b"_%02x" % c[0][0], bytes(path.absolute()))
    return importlib.import_module(f"{__name__}.{spelled.decode()}")


def add_folder(folder: Path) -> None:
    """Last on the search path, so that a file named math.py or random.py hides nothing."""
    sources.import_pinned()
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
        if not (file := Path(os.fsdecode(raw))).is_absolute():
            return None
        add_folder(file.parent)
        loader = sources.PinnedLoader(fullname, str(file))
        _check_neighbours(file, loader.get_code(fullname))
        return importlib.util.spec_from_file_location(fullname, file, loader=loader)


def _check_neighbours(file: Path, code: CodeType) -> None:
    """Python has one module of a name, so a file could get another folder's in place of its own."""
    for name in _imported_names(code):
        own = (file.parent / f"{name}.py", file.parent / name / "__init__.py")
        if not (found := [each for each in own if each.is_file()]):
            continue
        spec = importlib.util.find_spec(name)
        taken = Path(spec.origin) if spec and spec.origin else found[0]
        folder = taken.parent.parent if taken.name == "__init__.py" else taken.parent
        if folder in _folders and taken.read_bytes() != found[0].read_bytes():
            raise ImportError(f"{found[0]} is hidden by {taken}; rename one of them")


def _imported_names(code: CodeType) -> set[str]:
    """Of the top-level modules that it imports, also within its functions."""
    steps = (each for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    inner = (_imported_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return {each.argval.partition(".")[0] for each in steps if each.argval}.union(*inner)


sys.meta_path.append(_Finder)
