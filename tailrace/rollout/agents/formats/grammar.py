"""A parser of tool calls that is learnt from how a chat template writes sample calls.

The samples show what stands before a call, between its name and its arguments, between two
calls, and after the last. The arguments are in one of the notations of `arguments.py`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from string import digits

from tailrace.rollout.agents.calls import Found, ParsedAnswer, RawAnswer, as_call, scan
from tailrace.rollout.agents.formats import pieces as p
from tailrace.rollout.agents.formats.arguments import (
    SAMPLE,
    JsonArguments,
    JsonCall,
    Notation,
    Pairs,
)
from tailrace.rollout.agents.formats.pieces import Call, Pieces, Writer

# gpt-oss orders the fields of a call's header freely, and not as its template does.
_HARMONY_FIELDS = r"(?:[\s\w]|<\|channel\|>|<\|constrain\|>){0,80}<\|message\|>"
_MOST_PIECES = 40
"""Of the text before or after a call. It keeps the patterns small."""


def grammars(write: Writer, ordinary: str = "") -> Iterator["Grammar"]:
    """A grammar for each notation that fits. `ordinary` is a rendered exchange without calls."""
    for notation in (JsonCall, JsonArguments, Pairs):
        with suppress(ValueError, re.error):
            yield Grammar(write, notation(write), set(p.cut(ordinary)))


class Grammar:
    """Reads calls as `write` writes them. Raises ValueError if `notation` does not fit."""

    def __init__(self, write: Writer, notation: Notation, ordinary: set[str]) -> None:
        self._notation = notation
        one = write(p.call(**SAMPLE))
        before, middle, end = self._locate(one, 0)
        after, between = p.cut(one[end:])[:_MOST_PIECES], None
        with suppress(ValueError):  # Some templates write only one call.
            two = write(p.call(**SAMPLE), p.call(p.OTHER_NAME, **SAMPLE))
            between = self._locate(two, self._locate(two, 0)[2])[0]
        self.closing = p.through_first_mark(
            after if between is None else p.shared_start(between, after)
        )
        """What must follow the arguments."""
        after = after[len(self.closing) :]
        self._rest = re.compile(p.any_start(after))

        marks = [n for n, each in enumerate(before) if p.is_mark(each)]
        anchor = before[marks[-1] :] if marks else before
        self._is_marked = any(map(p.is_mark, anchor + middle))
        name = self._name_pattern(middle)
        leads = [
            before,
            *([between] if between and p.shared_end(between, anchor) == anchor else []),
        ]
        start = _lead_in([each[: len(each) - len(anchor)] for each in leads]) + _tight(anchor)
        start = start if anchor else r"(?<![^\n>\]])[ \t]*+"
        self._head = re.compile(_with_id(start + name))
        # A mark that only calls have is a broken call wherever no whole one follows it.
        attempts = [
            _tight(p.through_first_mark(before[n:])) for n in marks if before[n] not in ordinary
        ]
        self._opening = "|".join([self._head.pattern, *attempts])
        following = "(?!)" if between is None else p.pattern(between[len(self.closing) :]) + name
        self._next = re.compile(_with_id(following))

        # The answer lacks its end token, and a stop string may have cut the closing short.
        is_whole = not isinstance(notation, Pairs) or not self.closing
        least = 0 if is_whole or (p.is_mark(self.closing[0]) and self.closing[0] in ordinary) else 1
        cut_short = p.pattern(self.closing[:least]) + p.any_start(self.closing[least:]) + r"\s*\Z"
        self._close = self._ending = f"(?:{p.pattern(self.closing)}|{cut_short})"
        if not any(map(p.is_mark, self.closing)):  # A mere sign may well be part of a value.
            last = p.through_first_mark(after)
            ways = [
                following.replace("?P<name>", ""),
                p.pattern(last),
                p.any_start(last) + r"\s*\Z",
            ]
            self._ending += f"(?={'|'.join(ways)})"

    def _locate(self, text: str, at: int) -> tuple[Pieces, Pieces, int]:
        """For the next sample: the pieces before its name, those up to its arguments, its end."""
        start, end = self._notation.span(text, at)
        pieces = p.cut(text[at:start])
        if isinstance(self._notation, JsonCall):
            return pieces, [], end
        name = len(pieces) - 1 - pieces[::-1].index(p.ANY_NAME)
        return pieces[:name], pieces[name + 1 :], end

    def _name_pattern(self, middle: Pieces) -> str:
        """Matches from a call's name to where the notation takes over."""
        if isinstance(self._notation, JsonCall):
            key = re.escape(self._notation.arguments_key)
            return r"(?=\s*\{)" if self._is_marked else rf'(?=\s*\{{[^{{}}]*"{key}"\s*:)'
        fields = _HARMONY_FIELDS if middle[:1] == ["<|channel|>"] else p.pattern(middle)
        # A template may leave out the brackets of a call without arguments.
        if any(map(p.is_mark, self.closing)):
            fields = f"(?:{fields}|(?={p.pattern(self.closing)}))"
        is_enclosed = self._is_marked and middle[:1] in ([">"], ['"'])
        return rf"\s*+(?P<name>{p.PHRASE if is_enclosed else p.WORD}){fields}"

    def __call__(self, answer: RawAnswer) -> ParsedAnswer:
        def read(text: str, at: int) -> Found:
            head, calls = self._head.match(text, at), list[Call | None]()
            if not head:
                return [None], self._past_broken(text, at + 1)
            name = head.groupdict().get("name")
            if name and not (self._is_marked or name in answer.tools):
                return [], at  # Without a mark, only a tool's name tells a call from prose.
            while head:
                call, at = self._read_call(text, head, answer)
                calls.append(call)
                head = self._next.match(text, at) if call else None
            return calls, rest.end() if (rest := self._rest.match(text, at)) else at

        return scan(answer, self._opening, read)

    def _read_call(
        self, text: str, head: re.Match[str], answer: RawAnswer
    ) -> tuple[Call | None, int]:
        # Only one of the places for an id has matched.
        named = {key.rstrip(digits): value for key, value in head.groupdict().items() if value}
        close = re.compile(self._close)
        parts: Call
        with suppress(ValueError, RecursionError):
            if "name" in named and self.closing and (empty := close.match(text, head.end())):
                parts, at = {"arguments": {}}, head.end()
                if not empty[0].strip():
                    raise ValueError("the call ends after its name")
            else:
                parameters = answer.tools.get(named.get("name", ""), {})
                parts, at = self._notation.read(text, head.end(), parameters, self._ending)
            named |= parts
            if (call := as_call(named)) and (closed := close.match(text, at)):
                return call | ({"id": named["id"]} if named.get("id") else {}), closed.end()
        return None, self._past_broken(text, max(head.end(), head.start() + 1))

    def _past_broken(self, text: str, at: int) -> int:
        """Where a broken call ends: at the closing mark, or else at the end of the answer."""
        if not any(map(p.is_mark, self.closing)):
            return at
        found = re.compile(_tight(self.closing)).search(text, at)
        return found.end() if found else len(text)


def _tight(pieces: Pieces) -> str:
    """A pattern that starts at the first piece, so that a search does not try each space."""
    return p.pattern(pieces).removeprefix(r"\s*+")


def _lead_in(leads: list[Pieces]) -> str:
    """Matches what a template puts before a call's last mark. A model may leave some of it out."""
    ways = [
        _tight(lead[n:]) if p.is_mark(lead[n]) else r"\A" + p.pattern(lead[n:])
        for lead in leads
        for n in range(len(lead))[-_MOST_PIECES:]
    ]
    return rf"(?:(?:{'|'.join(ways)})\s*+)?" if ways else ""


def _with_id(pattern: str) -> str:
    """Has the pattern capture each id in it, as `id0`, `id1` and so on."""
    numbers = count()
    any_id = re.escape(_tight([p.ANY_ID]))
    return re.sub(any_id, lambda found: f"(?P<id{next(numbers)}>{found[0]})", pattern)
