"""Several runs side by side: the settings that differ, and their results.

`tailrace compare` and the dashboard both show what `compare` returns.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from msgspec import Struct

from tailrace.core.metrics import EvalMetrics, StepMetrics
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.rundir import decoded, read_lines
from tailrace.monitoring.formatting import duration
from tailrace.monitoring.health import concerns
from tailrace.monitoring.history import History
from tailrace.monitoring.progress import Overview
from tailrace.monitoring.settings import Row, Setting, differing

AVERAGED_STEPS = 5
"""A training figure is a mean over this many steps, or over a quarter of the shortest run's."""
_LATEST = {
    "teacher KL": "teacher_kl",
    "answer length": "length_trained",
    "share of answers ended": "finished_fraction",
    "entropy": "entropy",
    "KL from the reference": "kl",
    "token age": "staleness_mean",
}


class Comparison(Struct, frozen=True):
    names: list[str]
    settings: list[Row]
    """Only those that differ."""
    results: list[Row]


class Compared(Struct, frozen=True):
    """A run or a job to compare. One that has not started has only settings."""

    name: str
    state: str
    settings: dict[str, Setting]
    history: History | None
    run: Overview | None


def compare(runs: Sequence[Compared]) -> Comparison:
    """The settings that differ, and the results of each policy."""
    columns = [_overall(each) for each in runs]
    histories = [each.history.policies() if each.history else {} for each in runs]
    for policy in dict.fromkeys(name for each in histories for name in each):
        prefix = "" if policy == DEFAULT_POLICY else f"{policy}: "
        steps = [_steps(each[policy]) if policy in each else [] for each in histories]
        lengths = {len(each) for each in steps if each}
        common = min(lengths) if len(lengths) > 1 else 0
        width = max(1, min(AVERAGED_STEPS, min(lengths, default=0) // 4))
        for column, run, history, own in zip(columns, runs, histories, steps, strict=True):
            if policy in history and run.run:
                results = [*_reward_results(own, common, width), *_eval_results(history[policy])]
                results = (results if run.run.has_reward else []) + list(_other_results(own, width))
                column |= {prefix + name: value for name, value in results if value is not None}
    rows = [Row(name, [each.get(name) for each in columns]) for name in _merged(columns)]
    return Comparison([e.name for e in runs], differing([e.settings for e in runs]), rows)


def _merged(columns: list[dict[str, Any]]) -> list[str]:
    """The names of all columns. One that earlier columns lack follows its neighbour in its own."""
    names: list[str] = []
    for column in columns:
        place = 0
        for name in column:
            if name not in names:
                names.insert(place, name)
            place = names.index(name) + 1
    return names


def _overall(each: Compared) -> dict[str, Any]:
    results = {"state": each.state}
    if each.run and each.history:
        titles = dict.fromkeys(concern.title for concern in concerns(each.history, each.run))
        results |= {"warnings": "; ".join(titles)} if titles else {}
        results["steps"] = f"{each.run.version}/{each.run.steps}"
        results["time"] = duration(each.run.elapsed_s)
    return results


def _steps(history: History) -> list[StepMetrics]:
    steps = decoded(read_lines(history.own.metrics), StepMetrics)
    return [each for each in steps if history.includes(each.step)]


def _mean(steps: list[StepMetrics], field: str) -> float | None:
    values = [value for each in steps if (value := getattr(each, field)) is not None]
    return fmean(values) if values else None


def _reward_results(steps: list[StepMetrics], common: int, width: int) -> Iterator[tuple[str, Any]]:
    """`common` is the last step that all runs have reached, if some went further."""
    last = steps[-width:]
    yield "reward, first steps", _mean(steps[:width], "reward_mean")
    if common:
        yield f"reward, at step {common}", _mean(steps[:common][-width:], "reward_mean")
    yield "reward, last steps", _mean(last, "reward_mean")
    if any(each.reward_mean != each.reward_mean_unfiltered for each in last):
        yield "reward before filtering", _mean(last, "reward_mean_unfiltered")
    for name in dict.fromkeys(name for each in last for name in each.reward_extras):
        values = (each.reward_extras[name] for each in last if name in each.reward_extras)
        yield f"reward/{name}", fmean(values)


def _eval_results(history: History) -> Iterator[tuple[str, Any]]:
    sets = defaultdict(list)
    for result in decoded(read_lines(history.own.evals), EvalMetrics):
        if history.includes(result.version):
            sets[result.name].append(result)
    for name, results in sets.items():
        first, last = results[0], results[-1]
        for when, result in (("first", first), ("last", last)):
            yield f"{name}, {when}", "failed" if result.reward_mean is None else result.reward_mean
        yield f"{name}, last version", last.version
        rewards = (each.reward_mean for each in results if each.reward_mean is not None)
        yield f"{name}, best", max(rewards, default=None)
        yield f"{name}, pass@{last.k}", None if last.reward_mean is None else last.pass_at_k


def _other_results(steps: list[StepMetrics], width: int) -> Iterator[tuple[str, Any]]:
    if not steps:
        return
    for name, field in _LATEST.items():
        yield name, _mean(steps[-width:], field)
    tokens = sum(each.trained_tokens for each in steps)
    yield "trained tokens", tokens
    yield "trained tokens a second", tokens / max(1e-3, sum(each.step_s for each in steps))
    yield "dropped groups", sum(each.dropped_groups for each in steps)
    yield "failed rewards", sum(each.reward_failures for each in steps)
