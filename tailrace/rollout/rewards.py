"""The built-in rewards, and the loading and calling of any reward function."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import re
import sys
import threading
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from tailrace.core.errors import InputError, describe, shorten, suggestion
from tailrace.core.records import Sample, Score

RewardFunction = Callable[[Sample], Any]

_NUMBER = re.compile(r"-?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
_MATH_TIMEOUT_S = 4
_MAX_EXTRAS = 256


def math_score(text: str, answer: str | float) -> float:
    """1.0 if the final answer in `text` equals `answer` mathematically, else 0.0.

    `answer` is a number, an expression, or a worked solution that ends in one.
    """
    from math_verify import parse, verify  # It takes a second, which other rewards are spared.

    # math-verify's time limit is an alarm signal, which only the main thread may set.
    limit = _MATH_TIMEOUT_S if threading.current_thread() is threading.main_thread() else None
    gold = _as_text(answer).rpartition("####")[2].strip()
    boxed = text.rpartition("\\boxed{")[2] if "\\boxed{" in text else ""
    if text.strip() == gold or boxed.startswith(gold + "}"):
        # Words and bare symbols, which math-verify does not extract.
        return 1.0
    is_bare = not re.search(r"\$|\\boxed|\n|[A-Za-z]{2,} [A-Za-z]{2,}", gold)
    expected = parse(f"${gold}$" if is_bare else gold, parsing_timeout=limit)
    return float(verify(expected, parse(text, parsing_timeout=limit), timeout_seconds=limit))


def _as_text(answer: str | float) -> str:
    # str(1e-7) would be read as a product with Euler's number.
    return f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer).strip()


def _as_number(answer: str | float) -> Decimal | None:
    try:
        number = Decimal(_as_text(answer).replace(",", ""))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def math_reward(sample: Sample) -> float:
    return math_score(sample.text, sample.row["answer"])


def exact_reward(sample: Sample) -> float:
    return float(sample.text.strip() == _as_text(sample.row["answer"]))


def last_number_reward(sample: Sample) -> float:
    """1.0 if the answer ends by itself and its last number is right."""
    numbers = _NUMBER.findall(sample.text)
    right = bool(numbers) and _as_number(numbers[-1]) == _as_number(sample.row["answer"])
    return float(right and sample.finished)


BUILT_IN: dict[str, RewardFunction] = {
    "math": math_reward,
    "exact": exact_reward,
    "last_number": last_number_reward,
}


def row_problem(name: str, row: Mapping[str, Any]) -> str | None:
    """Why the reward `name` could never score this row, as far as that is known."""
    if name not in BUILT_IN:
        return None
    answer = row.get("answer")
    if not isinstance(answer, str | int | float) or answer != answer or not str(answer).strip():
        return f'the reward {name} needs an "answer" column with text or a number'
    if name == "last_number" and _as_number(answer) is None:
        return f"the reward {name} needs a number as the answer, not {shorten(repr(answer), 40)}"
    return None


def load_reward(name: str) -> RewardFunction:
    """The function named by `reward.fn`. Importing it runs the user's code."""
    if name in BUILT_IN:
        if name == "math":
            math_score("1.0", "1")  # The first call is slow, and would count against a sample.
        return BUILT_IN[name]
    place, colon, attribute = name.rpartition(":")
    if not colon or not place:
        forms = f"{', '.join(BUILT_IN)}, file.py:function or module:function"
        raise InputError(f"reward.fn must be {forms}, not {name!r}{suggestion(name, BUILT_IN)}")
    module = _import(place)
    function: RewardFunction | None = getattr(module, attribute, None)
    if not callable(function):
        hint = suggestion(attribute, set(dir(module)) - {attribute})
        raise InputError(f"reward.fn: {place} has no function {attribute}{hint}")
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        raise InputError(f"reward.fn: {name} must take one parameter, the sample") from None
    return function


def _import(place: str) -> Any:
    path = Path(place)
    if place.endswith(".py") and not path.is_file():
        raise InputError(f"reward.fn: no such file {path}")
    try:
        if not place.endswith(".py"):
            sys.path.append(str(Path.cwd()))
            return importlib.import_module(place)
        # Last, so that a neighbour named math.py or random.py hides nothing.
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(f"reward_{path.stem}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"reward.fn: importing {place} raised {describe(error)}") from error
    return module


def call_reward(function: RewardFunction, sample: Sample, runner: asyncio.Runner) -> Score:
    """Raises what the function raises, and ValueError for a result that is no reward."""
    result = function(sample)
    if inspect.isawaitable(result):
        result = runner.get_loop().run_until_complete(result)
    fields = dict(result) if isinstance(result, Mapping) else {"reward": result}
    reward = _finite(fields.pop("reward" if "reward" in fields else "score", None))
    if reward is None:
        raise ValueError(
            f"it returned {shorten(repr(result), 80)}; a reward is a finite number, "
            'or a dict with one under "reward" or "score"'
        )
    extras = {shorten(str(key), 100): _finite(value) for key, value in fields.items()}
    numbers = [(key, value) for key, value in extras.items() if value is not None]
    return Score(reward, dict(numbers[:_MAX_EXTRAS]))


def _finite(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
