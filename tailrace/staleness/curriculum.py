"""Choosing the next prompts, and how many samples each gets, from how earlier groups went."""

import random
from collections import deque

from tailrace.core import usercode
from tailrace.core.checkpoint import Snapshot
from tailrace.core.errors import LastingError
from tailrace.core.plan import Plan
from tailrace.core.records import Group
from tailrace.core.seeds import derive_seed
from tailrace.staleness.estimates import Estimates
from tailrace.staleness.sampler import Sampler
from tailrace.staleness.sizes import SIZES


def thompson(successes: float, failures: float, rng: random.Random) -> float:
    """What a group would teach at a success rate that is drawn from the posterior."""
    rate = rng.betavariate(successes, failures)
    return rate * (1 - rate) ** 2


PROMPTS = {"uniform": lambda *_: 0.0, "thompson": thompson}


class Curriculum(Sampler):
    """It plans a step's worth of groups at a time, among which the samples are shared out."""

    def __init__(self, plan: Plan, start: Snapshot) -> None:
        recipe = self._recipe = plan.recipe
        shuffle, seed = recipe.data.shuffle, recipe.run.seed
        super().__init__(
            plan.rows, epochs=plan.epochs, shuffle=shuffle, seed=seed, issued=start.admitted
        )
        self.candidates(self.issued, recipe.sampling.width)  # It shuffles now, before the run.
        self.estimates = Estimates(recipe, plan.rows, start.estimates)
        self.planned = deque(start.planned)
        self.sizes: dict[int, int] = {}
        """Of the groups that were issued, until they are taken."""
        self.failure = ""
        """Of a user's function. The run must then end."""
        self._version = start.version
        self._priority = usercode.part("sampling.prompts", recipe.sampling.prompts, PROMPTS)
        self._share_out = usercode.part("sampling.sizes", recipe.sampling.sizes, SIZES)

    def next_row(self) -> int:
        if not self.planned:
            try:
                rows = self._next_rows()
                self.planned += zip(rows, self._sizes(rows), strict=True)
            except LastingError as error:
                # The ledger is in the middle of an admission, and must be whole for a checkpoint.
                self.failure = str(error)
                row = self.candidates(self.issued, self._recipe.sampling.width)[0]
                self.planned.append((row, self._recipe.rollout.group_size))
        row, self.sizes[self.issued] = self.planned.popleft()
        self.issued += 1
        return row

    def observe(self, group: Group, version: int) -> None:
        self._version = version
        if self.estimates.are_kept:
            self.estimates.observe(group.row, group.sampled_rewards(), version)

    def observe_waste(self, group: Group, version: int) -> None:
        """A row that cannot be trained must not stay as tempting as an unknown one."""
        if self._recipe.sampling.width > 1:
            self.estimates.count(group.row, 0, len(group.episodes), version)

    def _next_rows(self) -> list[int]:
        block, width = self._recipe.train.groups_per_step, self._recipe.sampling.width
        rows: list[int] = []
        for group in range(self.issued, self.issued + block - self.issued % block):
            candidates = self.candidates(group, width)
            rows.append(candidates[0] if width == 1 else self._best(group, candidates, set(rows)))
        return rows

    def _best(self, group: int, candidates: list[int], taken: set[int]) -> int:
        rng = random.Random(derive_seed(self._seed, "prompt", group))
        prior = self._recipe.sampling.prior

        def priority(row: int) -> float:
            successes, failures = self.estimates.counts(row, self._version)
            result = self._priority(successes + prior, failures + prior, rng)
            return usercode.number("sampling.prompts", result)

        return max([each for each in candidates if each not in taken] or candidates, key=priority)

    def _sizes(self, rows: list[int]) -> list[int]:
        config, size = self._recipe.sampling, self._recipe.rollout.group_size
        if config.sizes == "fixed":
            return [size] * len(rows)
        rates = [self.estimates.rate(row, self._version) for row in rows]
        low, high = config.size_range(size)
        result = self._share_out(rates, size, low, high)
        sizes = usercode.numbers("sampling.sizes", result, len(rows))
        if not all(each.is_integer() and low <= each <= high for each in sizes):
            raise usercode.misshapen(
                "sampling.sizes", result, f"whole numbers from {low} to {high}"
            )
        return list(map(int, sizes))
