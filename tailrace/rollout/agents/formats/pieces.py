"""The stand-ins that a template is given to render, and patterns for the text around them.

That text is cut into pieces: marks such as `<tool_call>`, words, and signs. A pattern allows any
white space between them, and any name, key or id in the place of a stand-in.
"""

import re
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

Call = dict[str, Any]
Pieces = list[str]
Writer = Callable[..., str]
"""Gives a turn with the calls that it is passed, up to their first result; or "" if it cannot."""

NAME, OTHER_NAME, KEY, OTHER_KEY = "probe_tool", "other_tool", "probe_key", "second_key"
VALUE, NUMBER, OTHER_NUMBER = "probe value", 7531, 8642
ID = "probeid0"
"""With a digit more, it has the nine characters on which Mistral's templates insist."""

ANY_NAME, ANY_KEY, ANY_ID = "\ue000", "\ue001", "\ue002"
WORD = r"[\w./$-]{1,200}+"
PHRASE = r"""[^\s<>"'][^\n<>"']{0,200}?"""
"""A name or a key between marks or quotes, which may have spaces and signs."""
_STAND_INS = {ANY_NAME: f"{NAME}|{OTHER_NAME}", ANY_KEY: f"{KEY}|{OTHER_KEY}", ANY_ID: rf"{ID}\d"}
_INSIDE = rf"[^\s<>{ANY_NAME}-{ANY_ID}]"
_PIECE = re.compile(rf"<{_INSIDE}+>|<(?:(?!=){_INSIDE})*|\[/?[A-Z_]{{4,}}\]|\w+|\S")
_WILD = {ANY_NAME: WORD, ANY_KEY: ANY_KEY, ANY_ID: r"[\w.:-]++", '"': "[\"']", "'": "[\"']"}


def call(name: str = NAME, /, **arguments: Any) -> Call:
    return {"name": name, "arguments": arguments}


def cut(text: str) -> Pieces:
    for placeholder, stand_ins in _STAND_INS.items():
        text = re.sub(stand_ins, placeholder, text)
    return _PIECE.findall(text)


def is_mark(piece: str) -> bool:
    return len(piece) > 1 and piece[0] in "<["


def shared_start(*lists: Pieces) -> Pieces:
    return list(commonprefix(lists))  # noqa: RUF071


def shared_end(*lists: Pieces) -> Pieces:
    return shared_start(*(each[::-1] for each in lists))[::-1]


def after_shared(text: str, other: str) -> str:
    """The rest of `text`, from the first piece in which it differs from `other`."""
    shared = len(commonprefix([text, other]))  # noqa: RUF071
    split = (each for each in _PIECE.finditer(text) if each.start() < shared < each.end())
    return text[next((each.start() for each in split), shared) :]


def through_first_mark(pieces: Pieces) -> Pieces:
    ends = (n + 1 for n, each in enumerate(pieces) if each[-1] == ">" or each[1:].endswith("]"))
    return pieces[: next(ends, None)]


def pattern(pieces: Sequence[str]) -> str:
    """Matches the pieces, each after any spaces. A number may be any: it may count calls."""
    each = (_WILD.get(p) or (r"\d+" if p.isdecimal() else re.escape(p)) for p in pieces)
    return "".join(rf"\s*+{one}" for one in each)


def any_start(pieces: Pieces) -> str:
    """Matches as many of the first pieces as are there."""
    return "".join(f"(?:{pattern([each])}" for each in pieces) + ")?" * len(pieces)
