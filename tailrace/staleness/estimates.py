"""What past groups say of each prompt: its success rate, and its running mean reward."""

from array import array

from tailrace.core.config import Recipe
from tailrace.core.records import Payload


def _arrays(recipe: Recipe) -> dict[str, float]:
    """Those that the recipe needs, each with a row's value before its first group."""
    counts = dict.fromkeys(("successes", "failures", "seen_at"), 0.0)
    values = {"reward_sum": 0.5, "reward_count": 1.0}
    return (counts if recipe.sampling.is_adaptive else {}) | (
        values if recipe.algorithm.advantage == "spo" else {}
    )


class Estimates:
    def __init__(self, recipe: Recipe, rows: int, saved: dict[str, Payload]) -> None:
        self._config, self._value_decay = recipe.sampling, recipe.algorithm.value_decay
        self._arrays = {
            name: array("f", saved[name].data) if name in saved else array("f", [start]) * rows
            for name, start in _arrays(recipe).items()
        }
        self.are_kept = bool(self._arrays)

    def saved(self) -> dict[str, Payload]:
        return {name: Payload(each.tobytes()) for name, each in self._arrays.items()}

    def counts(self, row: int, version: int) -> tuple[float, float]:
        """Successes and failures, which fade with each step."""
        arrays = self._arrays
        left = self._config.step_decay ** (version - arrays["seen_at"][row])
        return arrays["successes"][row] * left, arrays["failures"][row] * left

    def rate(self, row: int, version: int) -> float | None:
        """Strictly between 0 and 1; None before the row's first group."""
        successes, failures = self.counts(row, version)
        return (successes + 0.5) / (successes + failures + 1) if successes + failures else None

    def value(self, row: int) -> float | None:
        arrays = self._arrays
        return (
            arrays["reward_sum"][row] / arrays["reward_count"][row]
            if "reward_sum" in arrays
            else None
        )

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
