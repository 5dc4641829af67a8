"""Doing the work on a message once, though an agent sends it at every turn and may edit it."""

import marshal
from collections.abc import Callable
from itertools import chain
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_WITHOUT_REFERENCES = 2
"""The last version of `marshal` whose bytes depend on nothing but the value."""


class Snapshot:
    """Plain data as it is now. Unlike `==`, it tells 1 from True, and notices the order of keys.

    A snapshot of any other object equals nothing.
    """

    __slots__ = ("_data",)

    def __init__(self, value: Any) -> None:
        self._data = _dumped(value)

    def __eq__(self, other: object) -> bool:
        return self._data is not None and self._data == _dumped(other)


class PerMessage(Generic[T]):
    """Applies a function to each message that differs from the one at its place the last time."""

    def __init__(self) -> None:
        self._last: tuple[list[Any], list[T]] = [], []
        """The messages' patterns, and what was made of them."""

    def map(self, function: Callable[[Any], T], messages: list[Any]) -> list[T]:
        patterns, made = self._last
        patterns, made = patterns[: len(messages)], made[: len(messages)]
        if not _match(patterns, messages[: len(patterns)]):
            for at, pattern in enumerate(patterns):
                if not _match([pattern], [message := messages[at]]):
                    patterns[at], made[at] = _pattern(message), function(message)
        new = messages[len(patterns) :]
        patterns += map(_pattern, new)
        made += map(function, new)
        self._last = patterns, made
        return made[:]


def _dumped(value: Any) -> bytes | None:
    try:
        return marshal.dumps(value, _WITHOUT_REFERENCES)
    except ValueError:
        return None


def _pattern(message: Any) -> object:
    """What the message equals while it is unchanged. One that may hold images equals nothing."""
    if type(message) is not dict or not isinstance(message.get("content"), str | None):
        return object()
    return {key: each if type(each) is str else Snapshot(each) for key, each in message.items()}


def _match(patterns: list[Any], messages: list[Any]) -> bool:
    """Whether the messages are unchanged, also in the order of their keys."""
    try:
        return patterns == messages and [*chain(*patterns)] == [*chain(*messages)]
    except (ValueError, RuntimeError):  # An array has taken the place of a text.
        return False
