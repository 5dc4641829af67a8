"""Writing functions and classes with cloudpickle, and naming the part that cannot be sent."""

import inspect
import linecache
import os
import site
import sys
import sysconfig
import typing
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import msgspec
from boltons.fileutils import atomic_save

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.objects.pickles import PYTHON, Header
from tailrace.core.sources import imported_modules

_INSTALLED = (
    *(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")),
    site.getusersitepackages(),
    str(Path(__file__).parents[2]),
)
_MAX_DEPTH = 32


def write(path: Path, named: Mapping[str, tuple[str, Any]]) -> None:
    """Writes the objects, each given with its recipe's key under its name."""
    objects = {name: value for name, (_, value) in named.items()}
    # Python searches these before the installed packages, or was told to by the user.
    folders = [Path(each).resolve() for each in sys.path if Path(each).is_dir()]
    folders = [each for each in dict.fromkeys(folders) if not _is_installed(each)]
    with ExitStack() as undo:
        while True:
            try:
                (survey := _Survey()).dump(objects)
            except Exception as error:  # An object's own `__reduce__` may raise anything.
                raise _refusal(named, error) from None
            registered = cloudpickle.list_registry_pickle_by_value()
            modules = (sys.modules.get(each) for each in survey.modules - registered)
            if not (copied := [e for e in modules if e and _must_be_copied(e, folders)]):
                break
            for module in copied:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        header = Header(
            PYTHON,
            survey.checksum,
            [os.path.relpath(each, path.parent.resolve()) for each in folders],
            sorted(survey.modules - registered - {"__main__"}),
            {name: linecache.getlines(name) for name in survey.files if not os.path.exists(name)},  # noqa: PTH110 - Path.exists raises on long names
        )
        with atomic_save(path, file_perms=0o600, overwrite_part=True) as file:
            file.write(msgspec.json.encode(header) + b"\n")
            _Pickler(file).dump(objects)


def _is_installed(path: Path) -> bool:
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_package or any(map(path.is_relative_to, _INSTALLED))


def _must_be_copied(module: ModuleType, folders: list[Path]) -> bool:
    """Whether another process could not import this module by its name, or must not."""
    file, name = getattr(module, "__file__", None), module.__name__
    if name == "__main__" or not file or _is_installed(Path(file)):
        return False
    if getattr(module.__spec__, "_initializing", False):
        return True  # Importing it would start the training again.
    stem = Path(file).resolve().with_suffix("")
    stem = stem.parent if stem.name == "__init__" else stem
    if Path(file).suffix != ".py" or any(e.joinpath(*name.split(".")) == stem for e in folders):
        return False
    # An editable install may be found by an import hook, with no folder on the search path.
    top = name.partition(".")[0]
    hooks = (each for each in sys.meta_path if "editable" in repr(each).lower())
    return not any(each.find_spec(top, None) for each in hooks)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, with annotations resolved while the names in them are at hand."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        is_copied = isinstance(value, FunctionType) and reduced is not NotImplemented
        if is_copied and any(isinstance(each, str) for each in value.__annotations__.values()):
            with suppress(Exception):  # Only a tool needs them, and loading it names the cause.
                reduced[2][1]["__annotations__"] = typing.get_type_hints(value, include_extras=True)
        return reduced


class _Survey(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles to nowhere, to find the modules and files behind the objects, and their checksum.

    The checksum leaves out what differs between two sessions: the names of cells, the order of
    sets, and the ids that cloudpickle gives to classes.
    """

    def __init__(self) -> None:
        super().__init__(self)
        self.checksum = 0
        self.modules: set[str] = set()
        self.files: set[str] = set()

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)

    def persistent_id(self, value: Any) -> Any:
        is_plain_set = type(value) in (set, frozenset) and {*map(type, value)} <= {str, int}
        if is_plain_set:
            return repr(sorted(map(repr, value))).encode()
        # As bytes, equal texts are written alike whether or not they are one object.
        return value.encode(errors="surrogatepass") if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
            self.modules |= imported_modules(value)
            return tuple, ((value.co_code, value.co_consts, value.co_names, value.co_varnames),)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(module := getattr(_owner(value), "__module__", None), str):
            self.modules.add(module)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and reduced[2:]:
            return tuple, ((value.__name__, value.__bases__),), *reduced[2:]
        return reduced


def _owner(value: Any) -> Any:
    return value if isinstance(value, type) or inspect.isroutine(value) else type(value)


def _refusal(named: Mapping[str, tuple[str, Any]], error: Exception) -> InputError:
    """The error that names the innermost part which cannot be pickled."""
    key, name, value = next(
        ((key, name, value) for name, (key, value) in named.items() if not _can_pickle(value)),
        (next(iter(named.values()))[0], "it", None),
    )
    trail, seen = "", {id(value)}
    for _ in range(_MAX_DEPTH):
        parts = ((step, part) for step, part in _parts(value) if id(part) not in seen)
        if not (found := next((each for each in parts if not _can_pickle(each[1])), None)):
            break
        step, value = found
        trail = step if step.isidentifier() else trail + step
        seen.add(id(value))
        if _is_from_library(value):
            break  # The user knows the client that they made, not the lock within it.
    what = f"uses `{shorten(trail.lstrip('.'), 100)}`, a {type(value).__name__}, which " * bool(
        trail
    )
    return InputError(
        f"{key}: {name} {what}cannot be sent to another process ({shorten(describe(error), 200)}); "
        "make that object within the function, or in a module that the function imports"
    )


def _is_from_library(value: Any) -> bool:
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return bool(file and _is_installed(Path(file))) and not isinstance(value, partial | Mapping)


def _can_pickle(value: Any) -> bool:
    try:
        _Survey().dump(value)
    except Exception:
        return False
    return True


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object refers to: variables by their name, and the rest as `.name` or `[key]`."""
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                yield name, cell.cell_contents
        used = _names(value.__code__)
        yield from ((name, each) for name, each in value.__globals__.items() if name in used)
        parameters = inspect.signature(value).parameters.items()
        yield from ((name, each.default) for name, each in parameters)
    elif isinstance(value, partial):
        yield from [("", value.func), *value.keywords.items(), (".args", value.args)]
    elif inspect.ismethod(value):
        yield "self", value.__self__
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from ((f"[{key!r}]", each) for key, each in items)
    elif not isinstance(value, ModuleType):
        yield from ((f".{name}", each) for name, each in getattr(value, "__dict__", {}).items())
        yield from (("", each) for each in getattr(value, "__bases__", [type(value)]))


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
