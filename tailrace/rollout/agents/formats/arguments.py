"""The notations of a call's arguments: a JSON object, or keys and values between marks or signs."""

import html
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

from tailrace.rollout.agents.calls import as_call
from tailrace.rollout.agents.formats import pieces as p
from tailrace.rollout.agents.formats.pieces import Call, Pieces, Writer
from tailrace.rollout.agents.formats.values import properties, read_literal, skip_space, typed

SAMPLE = {p.KEY: p.NUMBER, p.OTHER_KEY: p.OTHER_NUMBER}
"""The arguments from whose rendering a notation is learnt."""
_DECODER = json.JSONDecoder()
_CDATA = "<![CDATA[", "]]>"


class Notation(Protocol):
    """Made from a `Writer`. That raises ValueError if the template uses another notation."""

    def span(self, text: str, at: int) -> tuple[int, int]:
        """Where the next rendering of SAMPLE starts and ends. Raises ValueError if nowhere."""

    def read(
        self, text: str, at: int, parameters: Mapping[str, Any], ending: str
    ) -> tuple[Call, int]:
        """The parts of a call that start at `at`, and their end. May raise ValueError.

        `parameters` is the tool's schema, and `ending` a pattern for what follows the arguments.
        """


def _objects(text: str, at: int) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each JSON object in the text, with its start and end. One may be encoded as a string."""
    for brace in re.compile(r'\{|"(?=\{)').finditer(text, at):
        with suppress(ValueError):
            value, end = _DECODER.raw_decode(text, brace.start())
            yield json.loads(value) if isinstance(value, str) else value, brace.start(), end


class JsonCall:
    """One JSON object has both the name and the arguments, under keys of the template's choice."""

    def __init__(self, write: Writer) -> None:
        text = write(p.call(**SAMPLE))
        found, _ = _DECODER.raw_decode(text, self.span(text, 0)[0])
        self._name_key = next(key for key in found if found[key] == p.NAME)
        self.arguments_key = next(key for key in found if self._is_sample(found[key]))
        self._id_key = next((key for key in found if p.ID in str(found[key])), None)
        self._keys = {*found, "type", "id"}

    @staticmethod
    def _is_sample(value: Any) -> bool:
        return as_call({"name": p.NAME, "arguments": value}) == p.call(**SAMPLE)

    def span(self, text: str, at: int) -> tuple[int, int]:
        for found, start, end in _objects(text, at):
            is_named = p.NAME in found.values() or p.OTHER_NAME in found.values()
            if is_named and any(map(self._is_sample, found.values())):
                return start, end
        raise ValueError("no call in JSON")

    def read(
        self, text: str, at: int, parameters: Mapping[str, Any], ending: str
    ) -> tuple[Call, int]:
        found, end = _DECODER.raw_decode(text, skip_space(text, at))
        if not isinstance(found, dict):
            raise ValueError("not an object")
        # Arguments under another key must not be taken for none.
        arguments = found.get(self.arguments_key, None if found.keys() - self._keys else {})
        name, id = found.get(self._name_key), found.get(self._id_key)
        return {"name": name, "arguments": arguments, "id": id}, end


class JsonArguments:
    """The arguments are a JSON object, which follows the name."""

    def __init__(self, write: Writer) -> None:
        self.span(write(p.call(**SAMPLE)), 0)

    def span(self, text: str, at: int) -> tuple[int, int]:
        for found, start, end in _objects(text, at):
            if found == SAMPLE:
                return start, end
        raise ValueError("no arguments in JSON")

    def read(
        self, text: str, at: int, parameters: Mapping[str, Any], ending: str
    ) -> tuple[Call, int]:
        found, end = _DECODER.raw_decode(text, skip_space(text, at))
        return {"arguments": found}, end


class Pairs:
    """Each key and its value stand between marks, as in XML, or between signs, as in Python.

    If the template quotes strings, values are literals. Otherwise they are bare text, which ends
    where the next key or the call's end follows, and whose type only the schema tells.
    """

    def __init__(self, write: Writer) -> None:
        numbers = _around(write(p.call(**SAMPLE)), p.NUMBER)
        texts = _around(write(p.call(**SAMPLE | {p.KEY: p.VALUE})), p.VALUE)
        self._quotes: tuple[str, str] | None = None
        head, middle, between, tail = numbers
        self._quotes_all = middle[-1:] in ('"', "'") and between[:1] == middle[-1:]
        if self._quotes_all:
            middle, between, tail = middle[:-1], between[1:], tail[1:]
        if texts[1] != middle and texts[1].startswith(middle):
            self._quotes = texts[1].removeprefix(middle), texts[2].removesuffix(between)
        closing = p.shared_start(p.cut(between), p.cut(tail))
        following = p.cut(between)[len(closing) :]
        opening = p.shared_end(p.cut(head), following)
        self._opening, self._closing = p.pattern(opening), p.pattern(closing)
        self._separator = p.pattern(following[: len(following) - len(opening)])
        self._middle = _middle_pattern(p.cut(middle), p.cut(middle if self._quotes else texts[1]))
        self._text_middle = p.pattern(p.cut(texts[1])) if texts[1] != middle else None
        self._padding = middle[len(middle.rstrip()) :], between[: skip_space(between, 0)]
        # Where nothing else parts a value from the next key, the template's white space does.
        self._gap = "" if closing or following else re.escape(between)
        self._key = p.PHRASE if opening else p.WORD

        def written(value: str) -> str:
            return write(p.call(**SAMPLE | {p.KEY: value}))

        self._escapes = "a\\b" not in written("a\\b")
        self._has_entities = "a&lt;" in written("a<\n&")
        self._has_cdata = _CDATA[0] + "a<" in written("a<\n&")

    def span(self, text: str, at: int) -> tuple[int, int]:
        closing = self._closing.replace(p.ANY_KEY, p.OTHER_KEY)
        whole = rf"{self._opening}\s*{p.KEY}.*?{p.OTHER_NUMBER}{'.' * self._quotes_all}{closing}"
        if not (found := re.compile(whole, re.DOTALL).search(text, at)):
            raise ValueError("no keys and values")
        return found.span()

    def read(
        self, text: str, at: int, parameters: Mapping[str, Any], ending: str
    ) -> tuple[Call, int]:
        arguments: dict[str, Any] = {}
        while not re.compile(ending).match(text, at):
            start = self._separator * bool(arguments) + self._start(self._key)
            if not (found := re.compile(start).match(text, at)) or found["key"] in arguments:
                raise ValueError("no key")
            key, read = found["key"], self._read_literal if self._quotes else self._read_bare
            closing = self._closing.replace(p.ANY_KEY, re.escape(key))
            arguments[key], at = read(text, found, parameters, closing, ending)
        return {"arguments": arguments}, at

    def _start(self, key: str) -> str:
        return rf"{self._opening}\s*+(?P<key>{key}){self._middle}"

    def _end(self, key: str, closing: str, ending: str) -> str:
        """Matches a value's closing, if another argument or the call's end follows it."""
        following = self._gap + self._separator + self._start(key)
        return f"{closing}(?={following}|{ending})"

    def _read_bare(
        self,
        text: str,
        start: re.Match[str],
        parameters: Mapping[str, Any],
        closing: str,
        ending: str,
    ) -> tuple[Any, int]:
        at = start.end()
        is_wrapped = self._has_cdata and text.startswith(_CDATA[0], at)
        past = text.index(_CDATA[1], at) if is_wrapped else at
        # White space before the closing belongs to the value.
        end = self._end(self._key, closing.removeprefix(r"\s*+"), ending)
        if not (found := re.compile(end).search(text, past)):
            raise ValueError("the value does not end")
        value = text[at : found.start()].removeprefix(self._padding[0])
        value = value.removesuffix(self._padding[1])
        if is_wrapped:
            value = value.removeprefix(_CDATA[0]).removesuffix(_CDATA[1])
        value = html.unescape(value) if self._has_entities else value
        if self._text_middle and re.fullmatch(self._text_middle, text[start.end("key") : at]):
            return value, found.end()
        return typed(value, parameters, start["key"]), found.end()

    def _read_literal(
        self,
        text: str,
        start: re.Match[str],
        parameters: Mapping[str, Any],
        closing: str,
        ending: str,
    ) -> tuple[Any, int]:
        assert self._quotes
        at, (left, right) = skip_space(text, start.end()), self._quotes
        is_usual = left in ('"', "'")
        if is_usual and not self._escapes and text.startswith(left, at):
            # The string may hold its own quote, so only what follows can tell where it ends.
            keys = "|".join(map(re.escape, properties(parameters))) or self._key
            end = re.compile(re.escape(right) + self._end(keys, closing, ending))
            if found := end.search(text, at + 1):
                return self._typed(text[at + 1 : found.start()], parameters, start), found.end()
        value, at = read_literal(text, at, None if is_usual else self._quotes)
        if not (found := re.compile(closing).match(text, at)):
            raise ValueError("the value does not end")
        return self._typed(value, parameters, start), found.end()

    def _typed(self, value: Any, parameters: Mapping[str, Any], start: re.Match[str]) -> Any:
        if not isinstance(value, str):
            return value
        value = html.unescape(value) if self._has_entities else value
        return typed(value, parameters, start["key"]) if self._quotes_all else value


def _around(text: str, first_value: Any) -> tuple[str, str, str, str]:
    """The text before the first key, between it and its value, after that, and after the last."""
    parts = (
        f"(.*?){p.KEY}(.*?){first_value}(.*?){p.OTHER_KEY}(?:(?!{p.KEY}).)*?{p.OTHER_NUMBER}(.*)"
    )
    if not (found := re.match(parts, text, re.DOTALL)):
        raise ValueError("no keys and values")
    head, middle, between, tail = found.groups()
    return head, middle, between, tail


def _middle_pattern(for_number: Pieces, for_text: Pieces) -> str:
    """Matches what stands between a key and its value. A word in it may tell the type."""
    if len(for_number) != len(for_text):
        longer, shorter = sorted([for_number, for_text], key=len, reverse=True)
        return f"(?:{p.pattern(longer)}|{p.pattern(shorter)})"
    pairs = zip(for_number, for_text, strict=True)
    return "".join(p.pattern([one]) if one == other else r"\s*\w+" for one, other in pairs)
