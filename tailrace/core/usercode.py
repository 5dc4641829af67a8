"""Loading the custom functions that a recipe names, and checking their errors and results."""

import importlib
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tailrace.core.errors import FatalError, InputError, describe, shorten, suggestion
from tailrace.core.objects import pickles
from tailrace.core.objects.pickles import shown
from tailrace.core.records import Score
from tailrace.core.secrets import redact
from tailrace.core.sources import add_folder, import_file

MAX_TRACEBACK_CHARACTERS = 4000
MAX_TRACEBACKS = 100
"""How many a process logs. Its log would otherwise grow for as long as some row fails."""
_ROLLOUT = str(Path(__file__).parents[1] / "rollout")
_LIBRARY_PATHS = (__file__, _ROLLOUT, sys.prefix, sys.base_prefix, "<")
_importing: ContextVar[str] = ContextVar("importing", default="")


def load(key: str, name: str, built_in: Iterable[str] = ()) -> Callable[..., Any]:
    """Imports `file.py:function` or `module:function`. An error suggests the `built_in` names."""
    function: Callable[..., Any] = load_value(key, name, built_in)
    if not callable(function):
        raise InputError(f"{key}: {shown(name)} is {shorten(repr(function), 60)}, not a function")
    return function


def load_value(key: str, name: str, built_in: Iterable[str] = ()) -> Any:
    """As `load`, for what need not be a function."""
    place, colon, attribute = name.rpartition(":")
    if not colon or not place:
        forms = ", ".join([*built_in, "file.py:function or module:function"])
        raise InputError(f"{key} must be {forms}, not {name!r}{suggestion(name, built_in)}")
    token = _importing.set(place)
    try:
        module = _import(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) and place.endswith(pickles.SUFFIX):
            raise InputError(f"{key}: {error}") from None
        if isinstance(error, OSError) and error.filename == str(Path(place).absolute()):
            cause = "no such file" if isinstance(error, FileNotFoundError) else "cannot read"
            raise InputError(f"{key}: {cause} {place}") from None
        doing = "unpickling it" if place.endswith(pickles.SUFFIX) else f"importing {place}"
        raise InputError(f"{key}: {doing} raised {describe(error)}") from error
    finally:
        _importing.reset(token)
    if (value := getattr(module, attribute, None)) is None:
        hint = suggestion(attribute, set(dir(module)) - {attribute})
        raise InputError(f"{key}: {place} has no function {attribute}{hint}")
    return value


def refuse_while_importing() -> None:
    """Keeps a script that names itself in its recipe from starting runs without end."""
    if _importing.get():
        raise InputError(
            "it starts a run when it is imported; pass the function itself instead of its name, "
            'or start the run under `if __name__ == "__main__":`'
        )


def made(key: str, factory: Callable[..., Any], args: Mapping[str, Any]) -> Callable[..., Any]:
    """The function that a class or a factory makes of `args`."""
    try:
        function: Callable[..., Any] = factory(**args)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        section = key.rpartition(".")[0]
        raise InputError(f"{key}, given {section}.args, raised {failure(error).detail}") from error
    if not callable(function):
        raise InputError(f"{key} made {shorten(repr(function), 80)}, which cannot be called")
    return function


def part(key: str, name: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """The built-in function of that name, or else a custom one whose errors end the run."""
    if name in built_in:
        return built_in[name]
    function = load(key, name, built_in)

    def guarded(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise FatalError(f"{key}: {shown(name)} raised {failure(error).detail}") from error

    return guarded


def misshapen(key: str, result: Any, wanted: str) -> FatalError:
    return FatalError(f"{key} returned {shorten(repr(result), 80)}, not {wanted}")


def _import(place: str) -> object:
    if place.endswith(pickles.SUFFIX):
        return SimpleNamespace(**pickles.read_objects(Path(place)))
    if place.endswith(".py"):
        return import_file(Path(place))
    add_folder(Path.cwd())
    return importlib.import_module(place)


def failure(error: BaseException) -> Score:
    """The failed score for an error. It names the innermost line of the user's code, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PATHS)]
    place = f" ({_place(users[-1])}, line {users[-1].lineno})" if users else ""
    text = redact("".join(traceback.format_exception(error)))[-MAX_TRACEBACK_CHARACTERS:]
    trace = shorten(text, MAX_TRACEBACK_CHARACTERS)
    return Score(None, failure="error", detail=redact(describe(error)) + place, traceback=trace)


def _place(frame: traceback.FrameSummary) -> str:
    """The file's name; for a notebook's cell, whose name is a number, the function's."""
    return frame.name if (path := Path(frame.filename)).stem.isdigit() else path.name


def finite(value: Any) -> float | None:
    """The value as a float, or None if it is not a finite number."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def number(key: str, result: Any) -> float:
    if (value := finite(result)) is None:
        raise misshapen(key, result, "a finite number")
    return value


def numbers(key: str, result: Any, count: int) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise misshapen(key, values, f"a list of {count} numbers")
    return [number(key, each) for each in values]
