"""Which parts of a history a chat template can tell apart, and which of them merely repeat.

A round is a message of the assistant and all that follows it, up to the next.
"""

import re
from collections.abc import Hashable
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2

from tailrace.core.records import IMAGE_MARK
from tailrace.rollout.agents.episode import Message

_CYCLES = ("cycle", "cycler", "random", "lipsum")
_SEARCHES = re.compile(r"(starts|ends)with|r?(split|partition|find|index)|replace|count")
_PART_KEYS = ("content", "text", "image", "video", "audio")
"""Templates look for these among the keys of a message or a part, not in its text."""


class Literals(NamedTuple):
    """The strings of a template, by which it can tell one text from another."""

    whole: frozenset[str]
    marks: tuple[str, ...]
    """Those that it may look for within a text."""


@lru_cache(maxsize=64)
def literals_of(source: str) -> Literals | None:
    """None if the template may count, and so treat a long history unlike a short one."""
    try:
        tokens = list(jinja2.Environment().lexer.tokenize(source))
    except jinja2.TemplateError:
        return None
    values: list[Any] = ["", "", *(each.value for each in tokens), ""]
    whole, marks = set(), set()
    for at, (_, kind, _) in enumerate(tokens):
        earlier, before, value, after = values[at : at + 4]
        if kind == "name" and value in _CYCLES:
            return None
        is_harmless = earlier == "indent" or (before, value) == ("%", 2)
        if kind in ("integer", "float") and value not in (0, 1) and not is_harmless:
            return None
        if kind == "string" and value:
            whole.add(value)
            is_sought = after in ("in", "not") or _SEARCHES.fullmatch(str(earlier))
            is_markup = re.search(r"[^\W\d]", value) and not re.fullmatch(r"[a-z_]+", value)
            if is_markup or (is_sought and value not in _PART_KEYS):
                marks.add(value)
    return Literals(frozenset(whole), tuple(marks))


class Place(NamedTuple):
    """The surroundings of a round. Kinds are numbered in the order in which they first come."""

    kind_before: int
    kind: int
    odd_roles: frozenset[str]
    """The roles of which an odd number of messages precede it."""


class Rounds:
    """A growing history, cut into rounds. The messages before the first answer count as one."""

    def __init__(self, literals: Literals) -> None:
        self._literals = literals
        self.messages: list[list[Message]] = []
        self.places: list[Place] = []
        self.kinds: dict[Hashable, int] = {}
        self.refers_back = False
        """Whether the last round has the id of a call of an earlier one."""
        self._length, self._odd, self._ids = 0, frozenset[str](), set[str]()

    def catch_up(self, history: list[Message]) -> None:
        """Takes the rounds that the history has gained."""
        later = range(self._length + 1, len(history))
        starts = [at for at in later if history[at]["role"] == "assistant"]
        for start, stop in pairwise([self._length, *starts, len(history)]):
            self._add(history[start:stop])
        self._length = len(history)

    def without_repeats(self) -> list[int]:
        """The rounds that remain once stretches which lead from a place back to it are left out.

        The first and the last round at each place remain. So does every sequence of two kinds.
        """
        numbered = list(enumerate(self.places))
        ends = {
            n for order in (numbered, numbered[::-1]) for n in {p: n for n, p in order}.values()
        }
        kept = [0]
        for start, stop in pairwise(sorted(ends)):
            latest = {place: n for n, place in numbered[start + 1 : stop + 1]}
            while kept[-1] < stop:
                kept.append(latest[self.places[kept[-1] + 1]])
        return kept

    def _add(self, messages: list[Message]) -> None:
        kind = self.kinds.setdefault(tuple(map(self._kind_of, messages)), len(self.kinds))
        self.places.append(Place(self.places[-1].kind if self.places else -1, kind, self._odd))
        self.messages.append(messages)
        ids = [each.get("tool_call_id") for each in messages]
        for each in messages:
            self._odd ^= {each["role"]}
            ids += [call.get("id") for call in each.get("tool_calls", ())]
        named = {str(each) for each in ids if each is not None}
        self.refers_back = not self._ids.isdisjoint(named)
        self._ids |= named

    def _kind_of(self, message: Message) -> Hashable:
        calls = (self._traits(each["function"]["name"]) for each in message.get("tool_calls", ()))
        others = ((key, self._traits(each)) for key, each in message.items() if key != "tool_calls")
        return message["role"], tuple(calls), tuple(others)

    def _traits(self, value: Any) -> Hashable:
        if not isinstance(value, str):
            return repr(value)
        text, (whole, marks) = value.strip(), self._literals
        found = [(e, text.startswith(e), text.endswith(e)) for e in marks if e in value]
        images = len(IMAGE_MARK.findall(text))
        return bool(value), text if text in whole else bool(text), images, *found
