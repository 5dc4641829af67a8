"""Whether a text's final answer is the expected one."""

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal

import sympy

from tailrace.rollout.rewards.math import values
from tailrace.rollout.rewards.math.extraction import (
    expected_answers,
    final_answers,
    stated_words,
    without_steps,
)
from tailrace.rollout.rewards.math.reading import Reading, read
from tailrace.rollout.rewards.math.words import is_word

CPU_LIMIT_S = 4.0
_INTEGER = re.compile(r"[-+]?\d+")
_RATIO = re.compile(r"\d+(?: ?: ?\d+)+")


class _OutOfTime(BaseException):
    """No Exception, which SymPy would catch."""


def is_right(text: str, answer: str, may_guess: bool) -> bool:
    """What cannot be read, or compared within the limit, is wrong."""
    try:
        with _cpu_limit():
            readings = dict.fromkeys([(text, answer), (without_steps(text), without_steps(answer))])
            return any(_is_right(*each, may_guess) for each in readings)
    except (_OutOfTime, Exception):
        return False


@contextmanager
def _cpu_limit() -> Iterator[None]:
    """A busy or suspended machine uses none of it. Only the main thread can be interrupted."""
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
    expected = read(", ".join(dict.fromkeys(expected_answers(answer))))
    if not expected.text:
        return False
    if not re.search(r"\d", expected.latex):
        said = read(stated_words(text)[: values.MAX_CHARACTERS])
        if _is_textual(expected) or _is_textual(said):
            return _same_words(expected, said)
        if _same(expected, said):
            return True
    found = list(dict.fromkeys(final_answers(text, may_guess)))
    if len(found) > 1 and all(_same(expected, read(each)) for each in found):
        return True
    # Where a list is expected, 45,135 is two numbers.
    comma = ", " if "," in expected.latex else ","
    joined = ", ".join(found)
    spellings = dict.fromkeys([joined, re.sub(r"(?<=\d),(?=\d)", comma, joined)])
    return bool(found) and any(_same(expected, read(each)) for each in spellings)


def _is_textual(reading: Reading) -> bool:
    """As a product of its letters, a word would equal its anagrams."""
    is_choice = reading.choice == reading.latex
    words = re.findall(r"[^\W\d_]+", reading.words)
    is_prose = bool(re.fullmatch(r"[^\\+*/^=<>]+", reading.words)) and any(map(is_word, words))
    return is_choice or (is_prose and not re.search(r"\d", reading.words) and len(words) < 12)


def _same_words(expected: Reading, said: Reading) -> bool:
    if expected.choice == expected.latex:
        return expected.choice == (said.choice or said.words.strip("()").upper())
    return expected.words in (said.words, read(said.latex).words if said.choice else None)


def _same(expected: Reading, given: Reading) -> bool:
    if _unspaced(expected.text) == _unspaced(given.text):
        return True
    if expected.choice and given.choice:
        return expected.choice == given.choice and (
            given.latex == given.choice or _same(read(expected.latex), read(given.latex))
        )
    if not (expected.labels <= given.labels or given.labels <= expected.labels):
        return False
    if expected.base or given.base:
        bases_agree = len({expected.base, given.base} - {None}) == 1
        return bases_agree and expected.latex.lstrip("0") == given.latex.lstrip("0")
    if expected.is_percent == given.is_percent:
        return _same_value(expected.latex, given.latex)
    ours, theirs = (
        rf"\frac{{{each.latex.rpartition('=')[2]}}}{{100}}" if each.is_percent else each.latex
        for each in (expected, given)
    )
    # The sign may be left to the question. But 0.5 is a half, which 0.5% is not.
    value = values.parse(given.latex)
    is_share = given.is_percent and isinstance(value, sympy.Number) and 0 < abs(value) < 1
    return _same_value(ours, theirs) or (not is_share and _same_value(expected.latex, given.latex))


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
    ours, theirs = _listed(expected, one), _listed(given, other)
    if (ours or theirs) and any(map(_is_ordered, (one, other))):
        are_named = all(isinstance(each, sympy.Eq) for each in [*(ours or [0]), *(theirs or [0])])
        if not are_named:
            return values.same_in_order(ours or values.items(one), theirs or values.items(other))
    if ours and theirs and len(set(ours)) < len(ours):  # Such as roots, with their multiplicity.
        counts = ([sum(values.same(e, o) for o in each) for e in ours] for each in (ours, theirs))
        return next(counts) == next(counts) and len(ours) == len(theirs)
    return values.same(one, other)


def _listed(latex: str, value: values.Value) -> list[values.Value] | None:
    """The items of a list without brackets, which may stand for a tuple as well as for a set."""
    is_list = isinstance(value, sympy.FiniteSet) and not latex.startswith(("\\{", "{"))
    return list(value._unsorted_args) if is_list else None


def _is_ordered(value: values.Value) -> bool:
    """A tuple, or values for several variables, as in `x = 1, y = 2`."""
    if not isinstance(value, sympy.FiniteSet):
        return values.items(value) is not None
    return len({str(each.lhs)[0] for each in value.args if isinstance(each, sympy.Eq)}) > 1
