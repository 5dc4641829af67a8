"""Choosing what is trained next: prompts, their group sizes, and groups to replay.

`Curriculum` decides, by the statistics that `Estimates` keeps for each row. Its built-in rules are
`thompson` for prompts, and `knapsack` and `dars` for sizes; docs/sampling.md has the formulas.
"""

import heapq
import math
import random
from array import array
from collections import deque
from collections.abc import Callable
from statistics import fmean

from tailrace.core import usercode
from tailrace.core.checkpoint import Snapshot
from tailrace.core.errors import FatalError
from tailrace.core.plan import PolicyPlan, derive_seed
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import Group, Payload

Rates = list[float | None]
"""The success rates of a step's prompts; None for one that has had no group yet."""


class _Shuffle:
    """The order that `random.shuffle` gives, made a few swaps at a time."""

    def __init__(self, rows: "array[int]", seed: int) -> None:
        self.order, self._rng, self._unsettled = rows[:], random.Random(seed), len(rows)

    def settle(self, count: int) -> None:
        """Continues the shuffle until the last `count` positions have their final row."""
        order, pick, unsettled = self.order, self._rng.randrange, len(self.order) - count
        for index in range(self._unsettled - 1, max(0, unsettled - 1), -1):
            other = pick(index + 1)
            order[index], order[other] = order[other], order[index]
        self._unsettled = min(self._unsettled, unsettled)


class Sampler:
    """Issues each row once an epoch, without end if `epochs` is None. Its state is `issued`.

    Each row issued also does one swap of the next epoch's shuffle, so only the first call takes
    time in proportion to the number of rows.
    """

    def __init__(
        self, rows: int, *, epochs: int | None, shuffle: bool, seed: int, issued: int = 0
    ) -> None:
        self.issued = issued
        self._rows, self._epochs, self._shuffle, self._seed = rows, epochs, shuffle, seed
        self._in_order = array("I", range(rows if shuffle else 0))
        self._shuffles: dict[int, _Shuffle] = {}
        """The orders of the present epoch and the next, by epoch."""

    @property
    def exhausted(self) -> bool:
        return self._epochs is not None and self.issued >= self._rows * self._epochs

    def next_row(self) -> int:
        self.issued += 1
        return self._row_at(self.issued - 1)

    def candidates(self, group: int, count: int) -> list[int]:
        """The rows that this group's row is chosen from, given `count` candidates a group."""
        count = min(count, self._rows)
        return [self._row_at(group * count + offset) for offset in range(count)]

    def _row_at(self, number: int) -> int:
        epoch, position = divmod(number, self._rows)
        if not self._shuffle:
            return position
        if self._shuffles.keys() != {epoch, epoch + 1}:
            self._shuffles = {
                each: self._shuffles.get(each)
                or _Shuffle(self._in_order, derive_seed(self._seed, "order", each))
                for each in (epoch, epoch + 1)
            }
            self._shuffles[epoch].settle(self._rows)
        self._shuffles[epoch + 1].settle(position + 1)
        return self._shuffles[epoch].order[position]


class Curriculum(Sampler):
    """A sampler that chooses each group's row and size, a step's worth of groups at a time."""

    def __init__(self, plan: PolicyPlan, start: Snapshot) -> None:
        recipe = self._recipe = plan.recipe
        shuffle, seed = recipe.data.shuffle, recipe.run.seed
        super().__init__(
            plan.rows, epochs=plan.epochs, shuffle=shuffle, seed=seed, issued=start.admitted
        )
        self.candidates(self.issued, recipe.sampling.width)  # Shuffles now, not during the run.
        self.estimates = Estimates(recipe, plan.rows, start.estimates)
        self.planned = deque(start.planned)
        self.sizes: dict[int, int] = {}
        """The size of each issued group, until the coordinator pops it."""
        self.failure = ""
        """The error of a custom function, if one has failed. The run must then end."""
        self._version = start.version
        priorities = {"uniform": lambda *_: 0.0, "thompson": thompson}
        self._priority = usercode.part("sampling.prompts", recipe.sampling.prompts, priorities)
        rules = {"fixed": lambda rates, n, *_: [n] * len(rates), "knapsack": knapsack, "dars": dars}
        self._share_out = usercode.part("sampling.sizes", recipe.sampling.sizes, rules)

    def next_row(self) -> int:
        if not self.planned:
            try:
                rows = self._next_rows()
                self.planned += zip(rows, self._sizes(rows), strict=True)
            except FatalError as error:
                # Issue a row anyway: the ledger must finish this admission before a checkpoint.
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
        """Counts a dropped group as failures, so that its row stops looking unexplored."""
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
            wanted = f"whole numbers from {low} to {high}"
            raise usercode.misshapen("sampling.sizes", result, wanted)
        return list(map(int, sizes))


class Estimates:
    """Statistics of each row: its successes and failures, and its running mean reward."""

    def __init__(self, recipe: Recipe, rows: int, saved: dict[str, Payload]) -> None:
        self._config, self._value_decay = recipe.sampling, recipe.algorithm.value_decay
        # Only the arrays that the recipe needs, each with a row's value before its first group.
        initial: dict[str, float] = {}
        if recipe.sampling.is_adaptive:
            initial |= {"successes": 0.0, "failures": 0.0, "seen_at": 0.0}
        if recipe.algorithm.advantage == "spo":
            initial |= {"reward_sum": 0.5, "reward_count": 1.0}
        self._arrays = {
            name: array("f", saved[name].data) if name in saved else array("f", [start]) * rows
            for name, start in initial.items()
        }
        self.are_kept = bool(self._arrays)

    def saved(self) -> dict[str, Payload]:
        return {name: Payload(each.tobytes()) for name, each in self._arrays.items()}

    def counts(self, row: int, version: int) -> tuple[float, float]:
        """The row's successes and failures, decayed by the steps since its last group."""
        arrays = self._arrays
        left = self._config.step_decay ** (version - arrays["seen_at"][row])
        return arrays["successes"][row] * left, arrays["failures"][row] * left

    def rate(self, row: int, version: int) -> float | None:
        """The smoothed success rate, strictly between 0 and 1; None before the first group."""
        successes, failures = self.counts(row, version)
        return (successes + 0.5) / (successes + failures + 1) if successes + failures else None

    def value(self, row: int) -> float | None:
        """The running mean reward, which is the baseline of `spo`; None if it is not kept."""
        if "reward_sum" not in self._arrays:
            return None
        return self._arrays["reward_sum"][row] / self._arrays["reward_count"][row]

    def count(self, row: int, passed: int, failed: int, version: int) -> None:
        arrays, decay = self._arrays, self._config.visit_decay
        successes, failures = self.counts(row, version)
        arrays["successes"][row] = decay * successes + passed
        arrays["failures"][row] = decay * failures + failed
        arrays["seen_at"][row] = version

    def observe(self, row: int, rewards: list[float], version: int) -> None:
        arrays, config = self._arrays, self._config
        if "successes" in arrays:
            passed = sum(each >= config.pass_reward for each in rewards)
            self.count(row, passed, len(rewards) - passed, version)
        if "reward_sum" in arrays:
            for name, new in (("reward_sum", sum(rewards)), ("reward_count", len(rewards))):
                arrays[name][row] = self._value_decay * arrays[name][row] + new


def knapsack(rates: Rates, mean: int, low: int, high: int) -> list[int]:
    """The sizes `n` with the highest sum of `(1 - p^n - (1 - p)^n) * p * (1 - p)^2`."""

    def gain(p: float, n: int) -> float:
        return (p**n * (1 - p) + (1 - p) ** n * p) * p * (1 - p) ** 2

    return _greedily(rates, mean, low, high, gain)


def dars(rates: Rates, mean: int, low: int, high: int) -> list[int]:
    """Sizes in proportion to `1 / (p * (1 - p))` below a rate of a half, and equal above it."""

    def gain(p: float, n: int) -> float:
        hard = min(p, 0.5)
        return 1 / (hard * (1 - hard)) / (n + 0.5)

    return _greedily(rates, mean, low, high, gain)


def _greedily(
    rates: Rates, mean: int, low: int, high: int, gain: Callable[[float, int], float]
) -> list[int]:
    """Shares out `mean` samples a prompt, giving each sample to the prompt that gains most.

    This is optimal, since `gain` falls with the size. A prompt without a rate gets `mean`.
    """
    sizes = [mean if rate is None else low for rate in rates]
    offers = [(-gain(rate, low), n, rate) for n, rate in enumerate(rates) if rate is not None]
    heapq.heapify(offers)
    for _ in range(mean * len(rates) - sum(sizes)):
        _, n, rate = heapq.heappop(offers)
        sizes[n] += 1
        if sizes[n] < high:
            heapq.heappush(offers, (-gain(rate, sizes[n]), n, rate))
    return sizes


def thompson(successes: float, failures: float, rng: random.Random) -> float:
    """A row's priority: the learning signal at a success rate drawn from its posterior."""
    rate = rng.betavariate(successes, failures)
    return rate * (1 - rate) ** 2


def priority(rewards: list[float], age: int) -> float:
    """A group's replay weight: the mean distance of its rewards from their mean."""
    centre = fmean(rewards)
    return fmean(abs(each - centre) for each in rewards) if len(set(rewards)) > 1 else 0.0


class Replay:
    """The replay buffer: trained groups that are still within the staleness bound."""

    def __init__(self, recipe: Recipe, groups: list[Group]) -> None:
        self.groups = groups
        self._bound, self._seed = recipe.staleness.bound, recipe.run.seed
        self._per_step = recipe.replay.ratio * recipe.train.groups_per_step
        choices = {"uniform": lambda *_: 1.0, "priority": priority}
        self._weight = usercode.part("replay.choice", recipe.replay.choice, choices)

    def add(self, groups: list[Group], version: int) -> None:
        """Adds the groups of the step that made `version`, and evicts those now too old."""
        if self._per_step:
            self.groups = [g for g in self.groups + groups if version - _oldest(g) <= self._bound]

    def draw(self, version: int) -> list[Group]:
        """The replays for the step from `version`, drawn by weight. The buffer is unchanged."""
        count = math.floor(self._per_step * (version + 1)) - math.floor(self._per_step * version)
        rng, keyed = random.Random(derive_seed(self._seed, "replay", version)), []
        for group in self.groups:
            rewards = [each.reward for each in group.episodes if each.reward is not None]
            age = version - _oldest(group)
            weight = usercode.number("replay.choice", self._weight(rewards, age))
            if weight > 0:
                keyed.append((rng.expovariate(weight), group.id, group))
        return [group for *_, group in sorted(keyed)[:count]]


def _oldest(group: Group) -> int:
    return min(version for _, version, _ in group.sampled())
