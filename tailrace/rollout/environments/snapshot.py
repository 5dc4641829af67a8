"""A copy of an episode's environment for the rewards, which run in other processes."""

import io
import pickle
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

MAX_ATTRIBUTE_BYTES = 16 << 20


class _Capped(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_ATTRIBUTE_BYTES:
            raise ValueError(f"it is over {MAX_ATTRIBUTE_BYTES >> 20} MiB")
        return super().write(data)


class Snapshot:
    """An object's class and attributes. Unpickling it gives a copy of the object.

    Each is pickled apart, so that a connection among them spoils only itself.
    """

    def __init__(self, environment: Any) -> None:
        kind = type(environment)
        self._name, self._kind = kind.__name__, b""
        self._attributes: dict[str, bytes] = {}
        self._left_out: dict[str, str] = {}
        with suppress(Exception):  # The copy then has the attributes, and no methods.
            self._kind = _pickled(kind)
        # The usual state, whatever `__getstate__` the class has: a dict, with slots a pair of them.
        state: Any = object.__getstate__(environment)
        for part in state if isinstance(state, tuple) else [state]:
            for name, value in dict(part or {}).items():
                try:
                    self._attributes[name] = _pickled(value)
                except Exception as error:  # An object's own `__reduce__` may raise anything.
                    self._left_out[name] = str(error)[:200]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._name, self._kind, self._attributes, self._left_out)


def _restore(name: str, kind: bytes, attributes: dict[str, bytes], left_out: dict[str, str]) -> Any:
    def refuse(attribute: str, _: Any) -> NoReturn:
        raise RuntimeError(
            f"a reward gets a copy of {name}, without `{attribute}` ({left_out[attribute]}); "
            "keep what it needs in another attribute, or score in get_reward"
        )

    values = {}
    for attribute, data in attributes.items():
        try:
            values[attribute] = pickle.loads(data)
        except Exception as error:
            left_out[attribute] = str(error)[:200]
    base = pickle.loads(kind) if kind else type(name, (), {})
    if left_out or hasattr(base, "__del__"):
        members = {each: property(partial(refuse, each)) for each in left_out}
        # The original goes on to serve other episodes, so the copy must not clean up after it.
        base = type(name, (base,), members | {"__del__": lambda _: None})
    copy = object.__new__(base)
    for attribute, value in values.items():
        object.__setattr__(copy, attribute, value)
    return copy


def _pickled(value: Any) -> bytes:
    import cloudpickle

    cloudpickle.dump(value, file := _Capped())
    return file.getvalue()
