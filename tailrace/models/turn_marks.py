"""Telling text that has been through a chat template from text that a user would write."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

_MARKUP = re.compile(r"<[^\s<>]+>|\[/?[A-Za-z_]*[A-Z]{3}\]|#{2,} \w+:")
_ANSWER = (
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<\|start\|>|<start_of_turn>|<\|turn>)"
    r"(?:assistant|model)|\[/INST\]|<[|\uff5c][Aa]ssistant[|\uff5c]>"
)
# The widely used formats: text that starts with a mark and has an answer's, or ends with that.
_ANY_FORMAT = re.compile(
    rf"\A\s*(?:<[|\uff5c]|<s>|<bos>|<start_of_turn>|\[INST\]|\[gMASK\])(?s:.*?)(?:{_ANSWER})"
    rf"|\S\s*(?:{_ANSWER})(?:<\|end_header_id\|>|<\|im_sep\|>)?\s*(?:<think>\s*)?\Z"
)
# DeepSeek-R1-Zero's prompt for base models, which datasets such as TinyZero's store filled in.
_ZERO = re.compile(
    r"\s*A conversation between (?:a )?User and (?:an )?Assistant(?>.*?User:).*?Assistant:", re.S
)


class TurnMarks:
    """How one template begins a conversation, and hands the turn from the user to the model."""

    def __init__(
        self, render: Callable[[Sequence[dict[str, Any]]], str], tokens: Collection[str]
    ) -> None:
        """`tokens` are those that were added to the vocabulary."""

        def between(*roles: str) -> list[str]:
            """What the template writes around the messages."""
            with suppress(ValueError):
                text = render([{"role": role, "content": "standinx"} for role in roles])
                if len(pieces := text.split("standinx")) == len(roles) + 1:
                    return pieces
            return [""] * (len(roles) + 1)

        head, tail = between("user")
        shared = commonprefix([tail, between("user", "assistant", "user")[1]])  # noqa: RUF071
        handover = re.sub(r"<[^<>]*\Z", "", shared).strip() or tail.strip()
        self._handover = re.compile(_spaced(handover))
        self._ending = re.compile(rf"(?:{_spaced(handover)}|{_spaced(tail)})\s*\Z")
        self._tokens = tuple(each for each in tokens if each.strip() and each in head)
        marks = _MARKUP.findall(head + "".join(between("system", "user")[:2]))
        self._openers = (*dict.fromkeys(marks), *self._tokens)
        self._is_marked = bool(_MARKUP.search(handover)) or any(
            each.strip() and each in handover for each in tokens
        )
        self._start = (head if self._is_marked else _MARKUP.sub("", head)).strip()
        """What comes before a first question: in a template of plain words, such as "User:"."""

    def is_whole(self, text: str) -> bool:
        """Whether it is a whole prompt, which the model should read as it is."""
        if _ZERO.match(text):
            return True
        if not self._handover.search(text):
            return False
        text, ends = text.lstrip(), bool(self._ending.search(text))
        if text.startswith(self._openers):
            return True
        starts = bool(self._start) and text.startswith(self._start)
        if self._is_marked:
            return starts or (ends and any(each in text for each in self._openers))
        return starts and ends

    def are_in(self, text: str) -> bool:
        """Whether it is formatted at least in part, by this template or another."""
        if self.is_whole(text) or text.lstrip().startswith(self._tokens):
            return True
        if self._handover.search(text):
            if self._is_marked and any(each in text for each in self._openers):
                return True
            if self._start.endswith(":") and text.lstrip().startswith(self._start):
                return True
        return ("<" in text or "[" in text) and bool(_ANY_FORMAT.search(text))


def _spaced(text: str) -> str:
    """A pattern for the text with any white space between its words and marks."""
    return r"\s*".join(map(re.escape, re.findall(r"<[^\s<>]+>|[^\s<]+|<", text))) or "(?!)"
