"""Reading a file of pickled functions and classes: a line of JSON, and then the pickle."""

import functools
import linecache
import os
import pickle
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from tailrace.core.errors import InputError
from tailrace.core.secrets import guard
from tailrace.core.sources import Sources, add_folder, module_sources

FOLDER, SUFFIX = ".objects", ".pkl"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Header(msgspec.Struct, frozen=True):
    """What a process must know before it unpickles."""

    python: str
    """Pickled code runs only on the version of Python that compiled it."""
    fingerprint: int
    """Equal for the same program in two sessions, which the pickle's bytes are not."""
    folders: list[str]
    """Where the user's own modules are. Relative to the file, so that it can be uploaded."""
    modules: list[str]
    """The modules that the objects refer to, or import when they run."""
    lines: dict[str, list[str]]
    """The text of the scripts and cells that the code came from, for tracebacks."""
    keys: list[str]
    """Texts in the objects that look like keys, and so are kept out of messages."""


def file_of(name: str) -> Path | None:
    """The file, if this name of a function is that of a pickled one."""
    place = name.rpartition(":")[0]
    return Path(place) if place.endswith(SUFFIX) else None


def is_from_python(data: str) -> bool:
    """Whether this name of data is that of rows which were given as an object."""
    return Path(data).parent.name == FOLDER


def shown(name: str) -> str:
    """A name of code or data for a message: without the file, if it was given as an object."""
    if file_of(name):
        return name.rpartition(":")[2]
    return f"{Path(name).stem} from Python" if is_from_python(name) else name


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            header = msgspec.json.decode(file.readline(), type=Header)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        raise InputError(
            f"cannot read {path}, which holds the run's Python objects; it must be at that path "
            "on every machine, and the script that started the run writes it again"
        ) from None
    if header.python != PYTHON:
        raise InputError(
            f"the Python objects were made with Python {header.python}, and this is {PYTHON}; "
            "use one version, or put them in a file and name them as file.py:function"
        )
    return header


def sources_of(path: Path) -> Sources:
    """The user's own files that the objects need."""
    header = read_header(path)
    return module_sources(header.modules, _folders(path, header))


@functools.cache
def read_objects(path: Path) -> dict[str, Any]:
    """The objects by name. They are unpickled once in each process."""
    header = read_header(path)
    guard({"secret": header.keys})
    for folder in _folders(path, header):
        add_folder(folder)
    for name, lines in header.lines.items():
        linecache.cache[name] = (0, None, lines, name)
    with path.open("rb") as file:
        file.readline()
        state, objects = pickle.load(file)
    for module, changed in state.items():
        vars(import_module(module)).update(changed)
    return dict(objects)


def with_cache(function: Any, settings: dict[str, Any]) -> Any:
    """Unpickles a function that had `functools.lru_cache`. Its cache starts empty."""
    return functools.lru_cache(**settings)(function)


def _folders(path: Path, header: Header) -> list[Path]:
    return [Path(os.path.normpath(path.parent.resolve() / each)) for each in header.folders]
