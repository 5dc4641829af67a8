"""Writing a file of functions and classes, or naming the part that cannot be sent."""

import inspect
import linecache
import os
import site
import sys
import sysconfig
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
from tailrace.core.objects.module_state import changed_globals
from tailrace.core.objects.picklers import Pickler, Survey, checksum_of
from tailrace.core.objects.pickles import PYTHON, Header
from tailrace.core.sources import module_sources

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
        try:
            survey = _survey(objects, folders, undo)
            state = changed_globals(_own_modules(survey, folders))
            survey = _survey((state, objects), folders, undo) if state else survey
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise _refusal(named, error) from None
        header = Header(
            PYTHON,
            survey.checksum,
            [os.path.relpath(each, path.parent.resolve()) for each in folders],
            sorted(survey.modules),
            {name: linecache.getlines(name) for name in survey.files},
            sorted(survey.keys),
        )
        with atomic_save(path, file_perms=0o600, overwrite_part=True) as file:
            file.write(msgspec.json.encode(header) + b"\n")
            Pickler(file).dump((state, objects))


def _survey(objects: Any, folders: list[Path], undo: ExitStack) -> Survey:
    """Examines the objects. Until `undo`, modules that cannot be imported are pickled whole."""
    while True:
        (survey := Survey()).dump(objects)
        survey.modules -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        modules = map(sys.modules.get, survey.modules)
        if not (copied := [each for each in modules if each and _must_be_copied(each, folders)]):
            return survey
        for module in copied:
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)


def _own_modules(survey: Survey, folders: list[Path]) -> list[str]:
    """The loaded modules among the user's files that the objects need."""
    files = module_sources(survey.modules, folders)
    return [
        name
        for name, module in (list(sys.modules.items()) if files else ())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and str(Path(file).resolve()) in files
        and name == module.__name__ != "__main__"
        and not _must_be_copied(module, folders)
    ]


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
    return checksum_of(value) is not None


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
    elif hasattr(value, "cache_info"):
        yield "", value.__wrapped__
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
