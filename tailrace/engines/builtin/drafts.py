"""Guessing a row's next tokens from what followed the same tokens elsewhere.

RL asks each prompt many times. So a draft looks in the other answers to its prompt, running or
ended, in this epoch or an earlier one, and in the row's own text.
"""

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.engines.builtin.step import Member, Row

MAX_DRAFT = 8
MAX_MATCH = 8
"""A longer match is no more certain."""
MAX_VOTERS = 24
PROMPT_TOKENS = 1 << 16
"""So many of the latest answers' tokens are kept for each prompt,"""
ALL_TOKENS = 1 << 24
"""and so many in all, in 64 MiB. The prompts that were answered longest ago go first."""
_GAP = array("i", [-1] * (MAX_MATCH + MAX_DRAFT))
"""It stands between texts, so that no match or draft runs from one into the next."""


class Evidence(NamedTuple):
    """What speaks for a drafted token. Tokens with equal evidence have equal chances."""

    temperature: float
    matched: int
    """How many tokens before it were the same."""
    votes: int
    share: float
    """Of the votes, in quarters."""


class Guess(NamedTuple):
    token: int
    evidence: Evidence
    chance: float
    """That this token and those before it in the draft are all drawn."""


class Drafter:
    """Makes drafts, and learns from the drawn tokens how far each kind of evidence holds."""

    def __init__(self) -> None:
        self._answers: OrderedDict[tuple[int, int], array[int]] = OrderedDict()
        self._tokens = 0
        self._chances: dict[Evidence, tuple[float, int]] = {}

    def remember(self, row: Row, member: Member, last: int) -> None:
        """Keeps the answer of a member that has ended with the token `last`."""
        before = self._answers.pop(member.prompt, array("i"))
        after = (before + _answer(row, member) + array("i", [last]) + _GAP)[-PROMPT_TOKENS:]
        self._answers[member.prompt] = after
        self._tokens += len(after) - len(before)
        while self._tokens > ALL_TOKENS:
            self._tokens -= len(self._answers.popitem(last=False)[1])

    def guesses(self, rows: Sequence[Row], least: float) -> dict[Row, list[Guess]]:
        """A draft for each row of one request, for as long as its chance is above `least`.

        Each has its first guess in any case, so that `learn` sees the unlikely ones too.
        """
        siblings, drafts = defaultdict(list), {}
        for row in rows:
            siblings[row.members[0].prompt].append(row)
        for prompt, alike in siblings.items():
            answers = {row: _answer(row, row.members[0])[-PROMPT_TOKENS:] + _GAP for row in alike}
            asked = alike[0].tokens[max(0, prompt[1] - PROMPT_TOKENS) : prompt[1]]
            texts = [_GAP, asked, _GAP, self._answers.get(prompt, b""), *answers.values()]
            text = np.frombuffer(b"".join(texts), np.int32)
            for row in alike:
                if len(row.members) == 1 and row.members[0].remaining > 1:
                    drafts[row] = self._follow(row, text, least)
        return drafts

    def learn(self, guesses: Sequence[Guess], drawn: Sequence[int]) -> None:
        for guess, token in zip(guesses, drawn, strict=False):
            chance, seen = self._chance(guess.evidence)
            chance += ((token == guess.token) - chance) / (seen + 1)
            self._chances[guess.evidence] = chance, min(seen + 1, 200)

    def _chance(self, evidence: Evidence) -> tuple[float, int]:
        """The share of such guesses that were right lately, and of how many."""
        prior = evidence.share * evidence.matched / (evidence.matched + 3)
        return self._chances.get(evidence, (prior, 6))

    def _follow(self, row: Row, text: NDArray[np.int32], least: float) -> list[Guess]:
        """The places that match the row's end vote on each token; a longer match counts more."""
        voters, guesses, chance = _matches(row.tokens[-MAX_MATCH:], text), list[Guess](), 1.0
        for at in range(min(MAX_DRAFT, row.members[0].remaining - 1)):
            weights: dict[int, float] = defaultdict(float)
            for matched, following in voters:
                if following[at] >= 0:
                    weights[following[at]] += 2.0**matched
            if not weights:
                break
            token = max(weights, key=weights.__getitem__)
            voters = [each for each in voters if each[1][at] == token]
            matched = min(MAX_MATCH, voters[0][0] + at)
            share = round(4 * weights[token] / sum(weights.values())) / 4
            evidence = Evidence(row.sampling.temperature, matched, min(3, len(voters)), share)
            chance *= self._chance(evidence)[0]
            guesses.append(Guess(token, evidence, chance))
            if chance <= least:
                break
        return guesses


def _answer(row: Row, member: Member) -> "array[int]":
    """With the prompt's end, by which an answer's start is found."""
    return row.tokens[max(0, member.prompt[1] - MAX_MATCH) :]


def _matches(ending: "array[int]", text: NDArray[np.int32]) -> list[tuple[int, list[int]]]:
    """The longest matches of the ending in the text: their lengths, and the tokens that follow."""
    after = np.flatnonzero(text[:-1] == ending[-1]) + 1
    after = after[text[after] >= 0]
    if len(after) > 8 * MAX_VOTERS and len(ending) > 1:  # A common token: two must match.
        after = after[text[after - 2] == ending[-2]]
    same = text[after[:, None] - np.arange(1, len(ending) + 1)] == np.asarray(ending)[::-1]
    lengths = same.cumprod(1).sum(1)
    best = lengths.argsort(kind="stable")[::-1][:MAX_VOTERS]  # Of equal ones, the latest.
    following = text[after[best, None] + np.arange(MAX_DRAFT)]
    return list(zip(lengths[best].tolist(), following.tolist(), strict=True))
