"""Speculative decoding: which drafted tokens a pass verifies.

A pass scores a row's draft along with its last token. A token is then drawn at each place as it
always is, and the row goes on for as long as the drawn token is the drafted one. So a draft changes
only how many tokens a pass gives, never which: they are the model's, with its log-probabilities.

A drafted token makes a pass slower. It pays if its chance, as a share of the tokens that the pass
is expected to give, exceeds the share of the pass's time that it costs. Both are measured.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tailrace.engines.builtin.drafts import Drafter, Guess
from tailrace.engines.builtin.step import Row

MAX_ROWS = 32
"""With more rows than this, "auto" does not even look for drafts."""
MIN_CHANCE, CHANCE_IF_ALWAYS = 0.04, 0.15
TRIAL_PASSES, MIN_REST, MAX_REST = 6, 8, 512
_MEMORY = 0.98
"""What each pass leaves of the weight of those before it."""


@dataclass(slots=True)
class _Price:
    """What drafts cost and gain in passes with about so many rows.

    The machine's speed drifts, so the cost is fitted to the change from each pass to the next.
    """

    products: float = 0.0
    squares: float = 0.0
    profit: float = 0.0
    tried: int = 0
    resting: int = 0
    """For so many more passes there are no drafts, since they did not pay."""
    next_rest: int = MIN_REST

    def of_token(self, rows: int) -> float:
        """The share of a pass's time that one more token costs. At first, a quarter of a row's."""
        return max(0.0, (self.products + 1 / rows) / (self.squares + 4))

    def compare(self, before: tuple[int, float], after: tuple[int, float]) -> None:
        """Learns from the tokens and the seconds of two passes in a row."""
        more = after[0] - before[0]
        # Time grows at most as the tokens do, so anything far beyond is another process's doing.
        limit = 0.1 + 2 * abs(more) / (after[0] + before[0])
        slower = 2 * (after[1] - before[1]) / (after[1] + before[1])
        self.products = _MEMORY * self.products + more * max(-limit, min(limit, slower))
        self.squares = _MEMORY * self.squares + more * more

    def earn(self, profit: float) -> None:
        """Takes the share of a pass that drafts saved. After losses, each rest is twice as long."""
        self.profit, self.tried = 0.9 * self.profit + profit, self.tried + 1
        if self.tried >= TRIAL_PASSES and self.profit < 0:
            self.resting, self.profit, self.tried = self.next_rest, 0.0, 0
            self.next_rest = min(2 * self.next_rest, MAX_REST)
        elif self.tried >= 4 * TRIAL_PASSES:
            self.next_rest = MIN_REST


class Speculator:
    """Chooses the drafts of each pass: `always` the likely ones, or else those that pay."""

    def __init__(self, always: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self.drafter, self._always, self._clock = Drafter(), always, clock
        self._prices: dict[int, _Price] = defaultdict(_Price)
        self._guesses: dict[Row, list[Guess]] = {}
        self._last: tuple[int, float] | None = None
        self._timed: tuple[_Price, int, float, float, float] | None = None

    def drafts(self, rows: Sequence[Row], room: float, is_alone: bool) -> dict[Row, list[int]]:
        """Drafts of at most `room` tokens, for a pass that decodes these rows.

        Its time tells nothing unless decoding `is_alone` in it, without prefills.
        """
        self._guesses, self._timed = {}, None
        if room < 1:
            return {}
        if self._always:
            return self._choose(rows, room, CHANCE_IF_ALWAYS, 0)[0]
        price = self._prices[(len(rows) - 1).bit_length()]
        price.resting -= 1
        if price.resting >= 0 or not 0 < len(rows) <= MAX_ROWS:
            return {}
        began, cost = self._clock(), price.of_token(len(rows))
        drafts, expected = self._choose(rows, room, max(MIN_CHANCE, cost * len(rows)), cost)
        if is_alone:
            drafted, now = sum(map(len, drafts.values())), self._clock()
            saved = 1 - len(rows) / expected
            self._timed = price, drafted, saved, now - began, now
        return drafts

    def passed(self, rows: int) -> None:
        """Notes that the pass with the last `drafts` is done."""
        before, self._last = self._last, None
        if self._timed:
            price, drafted, saved, drafting_s, began = self._timed
            self._last = rows + drafted, (seconds := self._clock() - began)
            if before:
                price.compare(before, self._last)
            price.earn(saved - drafted * price.of_token(rows) - drafting_s / seconds)

    def drew(self, row: Row, tokens: Sequence[int]) -> None:
        if guesses := self._guesses.get(row):
            self.drafter.learn(guesses, tokens)

    def _choose(
        self, rows: Sequence[Row], room: float, least: float, cost: float
    ) -> tuple[dict[Row, list[int]], float]:
        """Takes the likeliest guesses first. Also returns how many tokens the pass should give."""
        self._guesses = self.drafter.guesses(rows, least)
        offers = [(guess, row) for row, guesses in self._guesses.items() for guess in guesses]
        drafts, expected = defaultdict(list), float(len(rows))
        for taken, (guess, row) in enumerate(sorted(offers, key=lambda each: -each[0].chance)):
            if taken >= room or guess.chance <= max(least, cost * expected):
                break
            drafts[row].append(guess.token)
            expected += guess.chance
        return dict(drafts), expected
