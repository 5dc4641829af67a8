"""Two picklers on cloudpickle: one that writes objects, and one that only examines them."""

import dataclasses
import functools
import marshal
import re
import typing
import zlib
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tailrace.core.objects.pickles import with_cache
from tailrace.core.sources import imported_modules

MAX_KEYS = 256
_CACHED = type(functools.cache(len))
_KEY = re.compile(r"[\w.-]*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}[\w.=-]*", re.ASCII)
"""Text that may be a key to a service: one word with a long run of letters and digits."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds what cloudpickle leaves out: code's file names, caches, and postponed annotations."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if value is dataclasses.MISSING:  # A copy would count as a field's default.
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, _CACHED) and _is_copied(value):
            return with_cache, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and reduced[2:]:
            # The names in them are not sent, so they are resolved while those are at hand.
            members = reduced[2][isinstance(value, FunctionType)]
            if any(isinstance(e, str) for e in members.get("__annotations__", {}).values()):
                with suppress(Exception):  # Only a tool needs them, and loading it names the cause.
                    hints = typing.get_type_hints(value, include_extras=True)
                    members["__annotations__"] = {n: hints[n] for n in members["__annotations__"]}
        return reduced


def _is_copied(function: Any) -> bool:
    copied = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ in copied or "<locals>" in getattr(function, "__qualname__", "")


class Survey(Pickler):
    """Pickles to nowhere, to find what is behind the objects, and their checksum.

    The checksum leaves out what differs between two sessions: the names of cells, the order of
    sets, and the ids that cloudpickle gives to classes.
    """

    def __init__(self) -> None:
        super().__init__(self)
        self.checksum = 0
        self.modules: set[str] = set()
        """Those that are imported, when the objects are unpickled or when they run."""
        self.files: set[str] = set()
        self.keys: set[str] = set()

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset) and {*map(type, value)} <= {str, int}:
            return repr(sorted(map(repr, value))).encode()
        if type(value) is not str:
            return None
        if 20 <= len(value) <= 300 and len(self.keys) < MAX_KEYS:
            self.keys.update(filter(_KEY.fullmatch, value.split()[-1:]))
        # As bytes, equal texts are written alike whether or not they are one object.
        return value.encode(errors="surrogatepass")

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
            self.modules |= imported_modules(value)
            return tuple, ((value.co_code, value.co_consts, value.co_names, value.co_varnames),)
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif reduced is NotImplemented and isinstance(value, type | FunctionType | _CACHED):
            self.modules.add(str(value.__module__))
        elif isinstance(value, type) and reduced[2:]:
            return tuple, ((value.__name__, value.__bases__),), *reduced[2:]
        return reduced


def checksum_of(value: Any) -> int | None:
    """None if the value cannot be pickled."""
    try:
        (survey := Survey()).dump(value)
    except Exception:  # An object's own `__reduce__` may raise anything.
        return None
    return survey.checksum
