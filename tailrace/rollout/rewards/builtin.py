"""The built-in rewards."""

import re
import threading
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

from tailrace.core.errors import shorten
from tailrace.core.records import Sample

_NUMBER = re.compile(r"-?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
_MATH_TIMEOUT_S = 4


def math_score(text: str, answer: str | float) -> float:
    """1.0 if the final answer in `text` equals `answer` mathematically, else 0.0.

    `answer` is a number, an expression, or a worked solution that ends in one.
    """
    from math_verify import parse, verify  # It takes a second, which other rewards are spared.

    # math-verify's time limit is an alarm signal, which only the main thread may set.
    limit = _MATH_TIMEOUT_S if threading.current_thread() is threading.main_thread() else None
    gold = _as_text(answer).rpartition("####")[2].strip()
    gold = gold if (number := _as_number(gold)) is None or "," in gold else f"{number:f}"
    boxed = text.rpartition("\\boxed{")[2] if "\\boxed{" in text else ""
    if text.strip() == gold or boxed.startswith(gold + "}"):
        # Words and bare symbols, which math-verify does not extract.
        return 1.0
    if re.fullmatch("[A-Za-z]{2,}", gold):
        # As a product of its letters, a word would equal its anagrams.
        word = re.match(r"(?:\\\w+\{)?\s*(\w+)\.?\s*(?:\}|\Z)", boxed or text)
        return float(word is not None and word[1].lower() == gold.lower())
    is_bare = not re.search(r"\$|\\boxed|\n|[A-Za-z]{2,} [A-Za-z]{2,}", gold)
    expected = parse(f"${gold}$" if is_bare else gold, parsing_timeout=limit)
    given = parse(text, parsing_timeout=limit)
    # Six digits that count, however small the number is.
    digits = 6 + max(0, -1 - (number or Decimal(1)).adjusted())
    return float(verify(expected, given, float_rounding=digits, timeout_seconds=limit))


def _as_text(answer: str | float) -> str:
    # str(1e-7) would be read as a product with Euler's number.
    return f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer).strip()


def _as_number(answer: str | float) -> Decimal | None:
    try:
        number = Decimal(_as_text(answer).replace(",", "").replace("\N{MINUS SIGN}", "-"))
    except InvalidOperation:
        return None
    return number if number.is_finite() and abs(number.adjusted()) < 1000 else None


def math_reward(sample: Sample) -> float:
    return math_score(sample.text, sample.answer)


def exact_reward(sample: Sample) -> float:
    text, answer = sample.text.strip(), sample.answer
    # A column of whole numbers with one gap is saved as 7.0.
    whole = isinstance(answer, float) and answer.is_integer() and text == str(int(answer))
    return float(whole or text == _as_text(answer))


def last_number_reward(sample: Sample) -> float:
    """1.0 if the answer ends by itself and its last number is right."""
    numbers = _NUMBER.findall(sample.text)
    right = bool(numbers) and _as_number(numbers[-1]) == _as_number(sample.answer)
    return float(right and sample.finished)


BUILT_IN: dict[str, Callable[[Sample], float]] = {
    "math": math_reward,
    "exact": exact_reward,
    "last_number": last_number_reward,
}


def answer_problem(name: str, answer: Any) -> str | None:
    """Why the reward `name` could never score a row with this answer, as far as that is known."""
    if name not in BUILT_IN:
        return None
    is_plain = isinstance(answer, str | int | float | Decimal)
    if not is_plain or answer != answer or not str(answer).strip():
        return (
            f'the reward {name} needs an "answer" column with text or a number; '
            "data.answer_column names another"
        )
    if re.fullmatch(r"NaN|#N/A|#[A-Z/0]+[!?]", str(answer)):
        return f"the answer is {answer}, which a spreadsheet writes for a missing value"
    if name == "last_number" and _as_number(answer) is None:
        return f"the reward {name} needs a number as the answer, not {shorten(repr(answer), 40)}"
    return None
