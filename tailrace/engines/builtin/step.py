"""What the scheduler and the tensors both speak of: rows of tokens, and one forward pass."""

import random
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from tailrace.core.records import ImageRef, Sampling
from tailrace.models.vision import Stretch

MAX_PREFILL_READS = 1 << 20


@dataclass(slots=True)
class Member:
    """A running request. Its nth token takes its nth random number, in any batch."""

    request: int
    remaining: int
    draws: random.Random
    prompt: tuple[int, int]
    """The hash and the length of its prompt, by which other answers to that are found."""
    with_sets: bool = False
    evaluates: bool = False
    ahead: deque[float] = field(default_factory=deque)
    """Numbers that are drawn already, for tokens that are still to come."""

    def uniform(self, later: int = 0) -> float:
        """The random number of its next token, or of one so many places `later`."""
        while len(self.ahead) <= later:
            self.ahead.append(self.draws.random())
        return self.ahead[later]


@dataclass(slots=True, eq=False)
class Row:
    """One token history in one slot of the KV cache, with the requests that share it."""

    tokens: "array[int]"
    sampling: Sampling
    members: list[Member]
    cached: int = 0
    """How many of the tokens have their keys and values in the cache."""
    slot: int = -1
    borrowed: bool = False
    """Whether the slot is another row's, from which the cached tokens are still to be copied."""
    current: bool = True
    """Whether the weights being served computed all that is cached, so new rows may reuse it."""
    stem: tuple[int, int] = (0, 0)
    """Identifies the prompt pages that all branches of a row share: (a number, tokens)."""
    images: tuple[ImageRef, ...] = ()
    state: Any = None
    """On the general path, where its cache is. A branch starts with its parent's."""


@dataclass(frozen=True, slots=True)
class Copy:
    """An order to copy the first `length` cached tokens from one slot to another."""

    source: int
    target: int
    length: int


@dataclass(frozen=True, slots=True)
class Prefill:
    """An order to compute a slot's positions `start` to `stop`. A `donor` slot has those before."""

    slot: int
    start: int
    stop: int
    donor: int | None


@dataclass(slots=True)
class Step:
    """One forward pass. The first `decoding` tokens belong to slots 0, 1, ...; the drafts' tokens
    follow, and then the prefills."""

    copies: list[Copy] = field(default_factory=list)
    held: dict[int, int] = field(default_factory=dict)
    """How many tokens each slot holds after the copies. Other slots hold none."""
    decoding: int = 0
    drafts: dict[Row, list[int]] = field(default_factory=dict)
    """Guesses at the next tokens of some decoding rows."""
    prefills: list[Prefill] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    sampled: list[Row] = field(default_factory=list)
    sampled_at: list[int] = field(default_factory=list)
    """For each row that is `sampled`, the index in `tokens` whose logits give its next token."""
    stretches: list[Stretch] = field(default_factory=list)
    """Where the tokens of the rows with images lie."""

    @property
    def before_prefills(self) -> int:
        """How many tokens are decoded or drafted."""
        return self.decoding + sum(map(len, self.drafts.values()))

    @property
    def has_short_prefills(self) -> bool:
        """Whether a kernel that reads a history again for each token beats plain attention."""
        return sum(self.positions[self.before_prefills :]) <= MAX_PREFILL_READS

    @property
    def scored_at(self) -> list[int]:
        """The tokens whose logits are needed: those of `sampled_at`, and then the drafts'."""
        return [*self.sampled_at, *range(self.decoding, self.before_prefills)]

    def uniforms(self) -> list[tuple[Row, list[float]]]:
        """For each of `scored_at`, its row and a random number for each member."""
        places = [(row, 0) for row in self.sampled]
        places += [(row, n + 1) for row, draft in self.drafts.items() for n in range(len(draft))]
        return [(row, [each.uniform(later) for each in row.members]) for row, later in places]

    def compute(self, row: Row, start: int, stop: int) -> None:
        """Adds these tokens of a row, which count as cached from now on."""
        self._add(row, start, row.tokens[start:stop].tolist())
        row.cached = stop
        if stop == len(row.tokens):
            self.sampled.append(row)
            self.sampled_at.append(len(self.tokens) - 1)

    def verify(self, row: Row, draft: list[int]) -> None:
        """Adds a decoding row's draft."""
        self.drafts[row] = draft
        self._add(row, len(row.tokens), draft)

    def _add(self, row: Row, start: int, tokens: list[int]) -> None:
        stop = start + len(tokens)
        if row.images:
            self.stretches.append(Stretch(len(self.tokens), start, stop, row.images))
        self.tokens += tokens
        self.positions += range(start, stop)
        self.slots += [row.slot] * len(tokens)
