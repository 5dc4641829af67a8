"""What a reward may return, and the sum of several."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tailrace.core.errors import shorten
from tailrace.core.records import Score
from tailrace.core.usercode import finite

MAX_EXTRAS, MAX_NOTES, MAX_NOTE_CHARACTERS = 256, 32, 4000


def score_of(result: Any, may_abstain: bool = False, more: Mapping[str, Any] = {}) -> Score:
    """With `may_abstain`, None gives a score that has neither a reward nor a failure."""
    if result is None and may_abstain:
        return Score(None)
    fields = dict(result) if isinstance(result, Mapping) else {"reward": result}
    reward = finite(fields.pop("reward" if "reward" in fields else "score", None))
    if reward is None:
        return failed(
            f"it returned {shorten(repr(result), 80)}; a reward is a finite number, "
            'or a dict with one under "reward" or "score"'
        )
    extras, notes = {}, {}
    for key, value in {**more, **fields}.items():
        if (number := finite(value)) is not None:
            extras[shorten(str(key), 100)] = number
        elif value is not None:
            notes[shorten(str(key), 100)] = shorten(str(value), MAX_NOTE_CHARACTERS)
    return Score(
        reward, dict([*extras.items()][:MAX_EXTRAS]), notes=dict([*notes.items()][:MAX_NOTES])
    )


def failed(detail: str) -> Score:
    return Score(None, failure="error", detail=detail)


def combine(parts: Mapping[str, tuple[float, Score]]) -> Score:
    """The weighted sum, which fails if any part did. A part's name leads those of its fields."""
    extras: dict[str, float] = {}
    notes: dict[str, str] = {}
    for name, (_, score) in parts.items():
        prefix = f"{name}/" if name else ""
        extras |= {name: score.reward} if name and score.reward is not None else {}
        extras |= {prefix + key: value for key, value in score.extras.items()}
        notes |= {prefix + key: value for key, value in score.notes.items()}
    terms = [weight * each.reward for weight, each in parts.values() if each.reward is not None]
    whole = next((each for _, each in parts.values() if each.failure), None) or (
        score_of(sum(terms)) if terms else failed("every reward returned None")
    )
    return replace(whole, extras=extras, notes=notes)
