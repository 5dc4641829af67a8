"""Finding the best split of the GPUs for each bound, and the bound to recommend."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tailrace.core.errors import InputError
from tailrace.planning.placement import MAX_ENGINES
from tailrace.simulator.scenario import Lengths, Scenario
from tailrace.simulator.simulation import Forecast, Layout, simulate

MAX_RANKS = 1024
BOUNDS = (0, 1, 2, 3, 4, 6, 8, 12, 16)
NEARLY = 0.95
"""Of the best throughput. Fresher tokens are worth the rest."""
_COARSENESS = 0.06


@dataclass(frozen=True, slots=True)
class Advice:
    recommended: Forecast
    best: list[Forecast]
    """For each bound."""
    tried: list[Forecast]


def advise(scenario: Scenario, options: list[tuple[int, int]], max_bound: int, seed: int) -> Advice:
    """`options` are from `splits`. All of them meet the same lengths."""
    lengths = Lengths(scenario, seed)
    tried: list[Forecast] = []

    def forecast(bound: int, ranks: int, engines: int) -> Forecast:
        tried.append(simulate(scenario, Layout(ranks, engines, bound), lengths))
        return tried[-1]

    bounds = [*(each for each in BOUNDS if each < max_bound), max_bound]
    best = [best_split(options, functools.partial(forecast, bound)) for bound in bounds]
    enough = NEARLY * max(each.tokens_per_s for each in best)
    return Advice(next(each for each in best if each.tokens_per_s >= enough), best, tried)


def splits(gpus: int, tensor_parallel: int = 1, min_ranks: int = 1) -> list[tuple[int, int]]:
    """Ranks and engines, by rising ranks. Of those that differ by a few percent, only one."""
    kept: list[tuple[int, int]] = []
    for engines in range(min(MAX_ENGINES, (gpus - min_ranks) // tensor_parallel), 0, -1):
        ranks = gpus - engines * tensor_parallel
        grown = not kept or ranks / engines >= (1 + _COARSENESS) * kept[-1][0] / kept[-1][1]
        if grown and ranks <= MAX_RANKS:
            kept.append((ranks, engines))
    if not kept:
        raise InputError(
            f"--gpus {gpus} cannot be split into {min_ranks} to {MAX_RANKS:,} ranks (--min-ranks) "
            f"and engines of {tensor_parallel} each (--tensor-parallel)"
        )
    return kept


def best_split(
    options: list[tuple[int, int]], forecast: Callable[[int, int], Forecast]
) -> Forecast:
    """A golden-section search, since throughput rises with the ranks and then falls."""
    seen: dict[int, Forecast] = {}

    def speed(at: int) -> float:
        if at not in seen:
            seen[at] = forecast(*options[at])
        return seen[at].tokens_per_s

    low, high = -1, len(options)
    best = round(0.5 * (len(options) - 1))
    speed(best)
    while high - low > 2:
        side = high - best if high - best > best - low else low - best
        probe = best + round(0.382 * side)
        best, worse = (probe, best) if speed(probe) > speed(best) else (best, probe)
        low, high = (worse, high) if worse < best else (low, worse)
    return seen[best]
