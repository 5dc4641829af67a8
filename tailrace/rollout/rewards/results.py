"""Turning what a reward function returns into a `Score`, and summing the scores of parts."""

import hashlib
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tailrace.core.errors import shorten
from tailrace.core.records import Score
from tailrace.core.usercode import finite

MAX_FIELDS = 10_000
MAX_NAME_CHARACTERS, MAX_NOTE_CHARACTERS = 200, 1 << 18


def score_of(
    result: Any, may_abstain: bool = False, logged: Mapping[str, Any] = {}, key: str = "reward"
) -> Score:
    """Makes a score of a number, or of a dict whose other fields become extras and notes.

    With `may_abstain`, None gives a score with neither a reward nor a failure. `logged` has further
    fields. If a dict has both "reward" and "score", `key` is the one that counts.
    """
    if result is None and may_abstain:
        return Score(None)
    fields = dict(result) if isinstance(result, Mapping) else {"reward": result}
    key = next((each for each in (key, "reward") if each in fields), "score")
    reward = finite(fields.pop(key, None))
    if reward is None:
        return failed(
            f"it returned {shorten(repr(result), 80)}; a reward is a finite number, "
            'or a dict with one under "reward" or "score"'
        )
    if len(fields := {**logged, **fields}) > MAX_FIELDS:
        return failed(f"it returned {len(fields)} fields; return at most {MAX_FIELDS}")
    extras, notes = {}, {}
    for name, value in fields.items():
        if (number := finite(value)) is not None:
            extras[_cut(name, MAX_NAME_CHARACTERS)] = number
        elif value is not None:
            notes[_cut(name, MAX_NAME_CHARACTERS)] = _cut(value, MAX_NOTE_CHARACTERS)
    return Score(reward, extras, notes=notes)


def _cut(value: Any, limit: int) -> str:
    """Shortens a text and adds its hash, so that a filter can still tell long texts apart."""
    shown = shorten(text := str(value), limit)
    if len(text) <= limit:
        return shown
    return f"{shown} [cut; SHA-256 {hashlib.sha256(text.encode(errors='replace')).hexdigest()}]"


def failed(detail: str) -> Score:
    return Score(None, failure="error", detail=detail)


def combine(parts: Mapping[str, tuple[float, Score]]) -> Score:
    """The weighted sum, which fails if any part did. Fields get their part's name as a prefix."""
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
