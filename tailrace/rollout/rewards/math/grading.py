"""Decides whether a text's final answer equals the expected one, within a limit of CPU time."""

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal

import sympy

from tailrace.rollout.rewards.math import extraction, values
from tailrace.rollout.rewards.math.normalization import Answer, is_word, normalize

CPU_LIMIT_S = 4.0
_INTEGER = re.compile(r"[-+]?\d+")
_RATIO = re.compile(r"\d+(?: ?: ?\d+)+")


class _OutOfTime(BaseException):
    """The CPU limit was reached. Not an Exception, because SymPy would catch that."""


def is_right(text: str, answer: str, may_guess: bool) -> bool:
    """Whether `text` gives `answer`. What cannot be parsed or compared in time is wrong."""
    try:
        with _cpu_limit():
            pairs = dict.fromkeys(
                [(text, answer), (extraction.without_steps(text), extraction.without_steps(answer))]
            )
            return any(_is_right(*each, may_guess) for each in pairs)
    except (_OutOfTime, Exception):
        return False


@contextmanager
def _cpu_limit() -> Iterator[None]:
    """Limits CPU time, so that load does not change a score. Works only in the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _is_right(text: str, answer: str, may_guess: bool) -> bool:
    if text.strip() == answer:
        return True
    expected = normalize(", ".join(dict.fromkeys(extraction.expected_answers(answer))))
    if not expected.text:
        return False
    if not re.search(r"\d", expected.latex):
        said = normalize(extraction.stated_words(text)[: values.MAX_CHARACTERS])
        if _is_textual(expected) or _is_textual(said):
            return _same_words(expected, said)
        if _same(expected, said):
            return True
    found = list(dict.fromkeys(extraction.final_answers(text, may_guess)))
    if len(found) > 1 and all(_same(expected, normalize(each)) for each in found):
        return True
    # Where a list is expected, 45,135 is two numbers.
    comma = ", " if "," in expected.latex else ","
    joined = ", ".join(found)
    spellings = dict.fromkeys([joined, re.sub(r"(?<=\d),(?=\d)", comma, joined)])
    return bool(found) and any(_same(expected, normalize(each)) for each in spellings)


def _is_textual(answer: Answer) -> bool:
    """Whether to compare it as text. As a product of letters, a word equals its anagrams."""
    is_choice = answer.choice == answer.latex
    words = re.findall(r"[^\W\d_]+", answer.words)
    is_prose = bool(re.fullmatch(r"[^\\+*/^=<>]+", answer.words)) and any(map(is_word, words))
    return is_choice or (is_prose and not re.search(r"\d", answer.words) and len(words) < 12)


def _same_words(expected: Answer, said: Answer) -> bool:
    if expected.choice == expected.latex:
        return expected.choice == (said.choice or said.words.strip("()").upper())
    return expected.words in (said.words, normalize(said.latex).words if said.choice else None)


def _same(expected: Answer, given: Answer) -> bool:
    if _unspaced(expected.text) == _unspaced(given.text):
        return True
    if expected.choice and given.choice:
        return expected.choice == given.choice and (
            given.latex == given.choice or _same(normalize(expected.latex), normalize(given.latex))
        )
    if not (expected.labels <= given.labels or given.labels <= expected.labels):
        return False
    if expected.base or given.base:
        bases_agree = len({expected.base, given.base} - {None}) == 1
        return bases_agree and expected.latex.lstrip("0") == given.latex.lstrip("0")
    if expected.is_percent == given.is_percent:
        return _same_value(expected.latex, given.latex)
    gold, found = (
        rf"\frac{{{each.latex.rpartition('=')[2]}}}{{100}}" if each.is_percent else each.latex
        for each in (expected, given)
    )
    # The question may imply the percent sign, so 50% matches 50. But 0.5% must not match 0.5.
    value = values.parse(given.latex)
    is_small = given.is_percent and isinstance(value, sympy.Number) and 0 < abs(value) < 1
    return _same_value(gold, found) or (not is_small and _same_value(expected.latex, given.latex))


def _unspaced(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _same_value(expected: str, given: str) -> bool:
    if _unspaced(expected) == _unspaced(given):
        return True
    if _INTEGER.fullmatch(expected) and _INTEGER.fullmatch(given):
        return Decimal(expected) == Decimal(given)
    if _RATIO.fullmatch(expected) and _RATIO.fullmatch(given):  # As quotients, 4:30 is 2:15.
        return list(map(int, expected.split(":"))) == list(map(int, given.split(":")))
    if max(expected.count(":"), given.count(":")) > 1:
        return False
    if not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", expected):  # Then "5 m" has a unit.
        given = re.sub(r"(?<=\d) (?:[msghLNJWVK]|m/s)(?:\^\{[23]\})?\Z", "", given)
    one, other = values.parse(expected), values.parse(given)
    if one is None or other is None:
        return False
    gold, found = _bare_list(expected, one), _bare_list(given, other)
    if (gold or found) and any(map(_is_ordered, (one, other))):
        are_named = all(isinstance(each, sympy.Eq) for each in [*(gold or [0]), *(found or [0])])
        if not are_named:
            return values.same_in_order(gold or values.items(one), found or values.items(other))
    if gold and found and len(set(gold)) < len(gold):  # Repeats count, as with multiple roots.
        counts = ([sum(values.same(e, o) for o in each) for e in gold] for each in (gold, found))
        return next(counts) == next(counts) and len(gold) == len(found)
    return values.same(one, other)


def _bare_list(latex: str, value: values.Value) -> list[values.Value] | None:
    """The items of a list without brackets, which may stand for a tuple as well as for a set."""
    is_list = isinstance(value, sympy.FiniteSet) and not latex.startswith(("\\{", "{"))
    return list(value._unsorted_args) if is_list else None


def _is_ordered(value: values.Value) -> bool:
    """Whether it is a tuple, or values for several variables, as in `x = 1, y = 2`."""
    if not isinstance(value, sympy.FiniteSet):
        return values.items(value) is not None
    return len({str(each.lhs)[0] for each in value.args if isinstance(each, sympy.Eq)}) > 1
