"""The built-in rewards."""

import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from numbers import Real
from typing import Any

from tailrace.core.errors import shorten
from tailrace.core.records import Sample
from tailrace.rollout.agents.calls import REASONING, opened_reasoning

# A reasoning model's answer, without what it thought before.


# In gpt-oss's format, tool calls may follow the reasoning, and the answer has a channel of its own.
_MARKS = REASONING | {"<|channel|>analysis<|message|>": "<|channel|>final<|message|>"}
_OPENING = re.compile("|".join(map(re.escape, _MARKS)))
_CLOSING = re.compile("|".join(map(re.escape, _MARKS.values())))


def after_reasoning(text: str, is_open: bool = False) -> str:
    """What follows the last closing mark. Reasoning that is left open has no answer.

    `is_open` says that the text begins inside reasoning.
    """
    *thoughts, rest = _CLOSING.split(text)
    return "" if _OPENING.search(rest) or (is_open and not thoughts) else rest


def answer_of(sample: Sample) -> str:
    """Its text after the reasoning, which the prompt may have opened."""
    is_open = bool(opened_reasoning(sample.prompt_text))
    last = sample.prompt[-1] if isinstance(sample.prompt, list) and sample.prompt else {}
    if last.get("role") == "assistant" and sample.turns == 1:  # The model goes on with it.
        is_open |= not after_reasoning(f"{last.get('content')} ")
    raw = sample.raw_text or sample.text
    rest = after_reasoning(raw, is_open)
    if rest == raw:
        return sample.text
    return rest if raw == sample.text else _without_special_tokens(rest, sample.text)


def _without_special_tokens(raw: str, text: str) -> str:
    """`raw` without the marks that `text` lacks, which are special tokens."""
    marks = set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", raw))
    for mark in (each for each in marks if each not in text):
        raw = raw.replace(mark, "")
    return raw


_NUMBER = re.compile(
    r"(?:-[$]?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
)
# What makes a number the last piece of something else: of 1/2, 2^5, 61_8, or a root or fraction.
_OPERATOR = re.compile(r"(?:[\d)}]\s*/|[\^√]|(?<=\w)_|\\?sqrt|\\[dt]?frac|\}\{)[\s{(]*\Z")
_QUOTED = r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)')"""
_LIST_AS_TEXT = re.compile(rf"(?:array\()?\[\s*(?:{_QUOTED}[\s,]*+)+\](?:, dtype=\S+)?\)?")


def math_score(text: str, answer: Any) -> float:
    """1.0 if the final answer in `text` equals `answer` mathematically, else 0.0.

    `answer` is a number, an expression, a worked solution that ends in one, or a list of these, of
    which any is accepted. Only what follows the reasoning in `text` is read.
    """
    return _math_score(after_reasoning(text), answer, may_guess=True)


def math_reward(sample: Sample) -> float:
    # Where a text was cut off, its last expression is no answer.
    return _math_score(answer_of(sample), sample.answer, may_guess=sample.finished)


def _math_score(text: str, answer: Any, may_guess: bool) -> float:
    # It takes a second, which other rewards are spared.
    from tailrace.rollout.rewards.math.grading import is_right

    golds = [after_reasoning(_as_text(each)).strip() for each in _accepted(answer)]
    return float(any(is_right(text, gold, may_guess) for gold in golds if gold))


def exact_reward(sample: Sample) -> float:
    # Text that looks like a list may be just what is wanted.
    answers = [sample.answer] if isinstance(sample.answer, str) else _accepted(sample.answer)
    spellings = set(map(_as_text, answers))
    # A column of whole numbers with one gap is saved as 7.0.
    spellings |= {str(int(e)) for e in answers if isinstance(e, float) and e.is_integer()}
    has_reasoning = any(after_reasoning(each) != each for each in spellings)
    return float((sample.text if has_reasoning else answer_of(sample)).strip() in spellings)


def last_number_reward(sample: Sample) -> float:
    """1.0 if the answer ends by itself and its last number is right."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)", ",", answer_of(sample))
    numbers = list(_NUMBER.finditer(text := text.replace("\N{MINUS SIGN}", "-")))
    if not sample.finished or not numbers:
        return 0.0
    start, number = numbers[-1].start(), _as_number(numbers[-1][0])
    if number is None or _OPERATOR.search(text[max(0, start - 80) : start]):
        return 0.0
    return float(number in map(_as_number, _accepted(sample.answer)))


def _accepted(answer: Any) -> list[Any]:
    """The answers of a list, also of one that JSON, Python or NumPy wrote as text; or the one."""
    if isinstance(answer, str) and _LIST_AS_TEXT.fullmatch(answer.strip()):
        quoted = re.findall(_QUOTED, answer.rpartition("]")[0])
        return [re.sub(r"""\\(?:u([0-9a-f]{4})|([\\'"]))""", _unescaped, a or b) for a, b in quoted]
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    return list(answer) if isinstance(answer, list | tuple) else [answer]


def _unescaped(escape: re.Match[str]) -> str:
    return escape[2] or chr(int(escape[1], 16))


def _as_text(answer: Any) -> str:
    if isinstance(answer, bool) or not isinstance(answer, int | float | Decimal):
        return str(answer).strip()
    # str() would write 1e-07, and refuse an integer of thousands of digits.
    return f"{Decimal(str(answer) if isinstance(answer, float) else answer):f}"


def _as_number(answer: Any) -> Decimal | None:
    text = re.sub(r"\\?\$|,(?=\d{3}(?!\d))", "", _as_text(answer)).replace("\N{MINUS SIGN}", "-")
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    return number if number.is_finite() and "_" not in text else None


BUILT_IN: dict[str, Callable[[Sample], float]] = {
    "math": math_reward,
    "exact": exact_reward,
    "last_number": last_number_reward,
}


def answer_problem(name: str, answer: Any) -> str | None:
    """Why the reward `name` could never score a row with this answer, as far as that is known."""
    if name not in BUILT_IN:
        return None
    answers = [answer] if name == "exact" and isinstance(answer, str) else _accepted(answer)
    return next(filter(None, (_problem(name, each) for each in answers or [None])), None)


def _problem(name: str, answer: Any) -> str | None:
    is_plain = isinstance(answer, str | Real | Decimal)
    if not is_plain or answer != answer or not _as_text(answer):
        return (
            f'the reward {name} needs an "answer" column with text, a number or a list of them; '
            "data.answer_column names another"
        )
    if re.fullmatch(r"NaN|#N/A|#[A-Z/0]+[!?]", _as_text(answer)):
        return f"the answer is {answer}, which a spreadsheet writes for a missing value"
    if name == "last_number" and _as_number(answer) is None:
        return f"the reward {name} needs a number as the answer, not {shorten(repr(answer), 40)}"
    return None
