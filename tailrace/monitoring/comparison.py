"""A run's settings as people read them, and several runs side by side.

`tailrace compare` and the dashboard both show what `compare` returns.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct

from tailrace.core.metrics import EvalMetrics, StepMetrics
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.schema import find_key, kind_of, leaves
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.rundir import decoded, read_description, read_json, read_lines
from tailrace.core.secrets import without_secrets
from tailrace.monitoring.formatting import duration
from tailrace.monitoring.health import concerns
from tailrace.monitoring.history import History
from tailrace.monitoring.progress import Overview

AVERAGED_STEPS = 5
"""A training figure is a mean over this many steps, or over a quarter of a shorter run's."""
_DERIVED = {"train.lr": "lr", "train.steps": "steps", "rollout.max_new_tokens": "max_new_tokens"}
"""Keys that a recipe may leave open, with the field of the plan that has the value in use."""
_UPLOAD = re.compile(r"^/.*?/jobs/\d+/files(?=/)")
_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[\w.-]+=\S+")
"""The login and the query of a URL, either of which may hold a credential."""
_LATEST = {
    "teacher KL": "teacher_kl",
    "answer length": "length_trained",
    "share of answers ended": "finished_fraction",
    "entropy": "entropy",
    "KL from the reference": "kl",
    "token age": "staleness_mean",
}


class Setting(Struct, frozen=True):
    """One key of a run's recipe, without secrets."""

    key: str
    value: Any
    origin: str
    """"recipe", "default", or "derived" for a value that the run has worked out."""
    checksum: int | None = None
    """Of the files that the value names."""


class Row(Struct, frozen=True):
    name: str
    values: list[Any]
    """One for each run; None where a run has none."""


class Comparison(Struct, frozen=True):
    names: list[str]
    settings: list[Row]
    """Only those that differ."""
    results: list[Row]


class _Description(Struct):
    plan: dict[str, Any]


def recipe_settings(recipe: Recipe) -> dict[str, Setting]:
    """Every key of a recipe. A path in a job's upload is shown as its sender knows it."""
    settings = {}
    for key, value in leaves(msgspec.json.decode(msgspec.json.encode(without_secrets(recipe)))):
        default = declared.default_value if (declared := find_key(key)) else msgspec.NODEFAULT
        is_default = value == (list(default) if isinstance(default, tuple) else default)
        settings[key] = Setting(key, _shown(key, value), "default" if is_default else "recipe")
    return settings


def run_settings(history: History) -> dict[str, Setting]:
    """The settings that a run was last started with. Raises InputError if it is no run."""
    stored = read_description(history.own)
    settings = recipe_settings(stored.recipe)
    for name, policy in history.policies().items():
        plan = read_json(policy.own.description, _Description).plan
        for plain, field in _DERIVED.items():
            key = plain if name == DEFAULT_POLICY else f"policies.{name}.{plain}"
            if key in settings and settings[key].value is None:
                settings[key] = Setting(key, plan.get(field), "derived")
    for key in settings.keys() & stored.fingerprints:
        settings[key] = msgspec.structs.replace(settings[key], checksum=stored.fingerprints[key])
    return settings


def _shown(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_shown(key, each) for each in value]
    if not isinstance(value, str):
        return value
    if kind_of(key) not in (None, "template") and value.startswith("/"):
        value = posixpath.normpath(_UPLOAD.sub("", value))
    return _IN_URL.sub("<hidden>", value) if "://" in value else value


def differing(runs: Sequence[dict[str, Setting]]) -> list[Row]:
    """The settings that differ, other than `run.dir`.

    Files differ by their names and contents, and not by the folder that they were in. Of a part,
    set or policy that some runs lack, only the keys that a recipe has set are listed.
    """
    rows = []
    for key in dict.fromkeys(key for run in runs for key in run if key != "run.dir"):
        found = [run.get(key) for run in runs]
        if all(each is None or each.origin == "default" for each in found):
            continue
        values = [each.value if each else None for each in found]
        checksums = [each.checksum for each in found if each and each.checksum is not None]
        if len(checksums) < len(runs):
            differs = any(each != values[0] for each in values)
        else:
            names = list(map(_file_names, values))
            differs = len(set(zip(names, checksums, strict=True))) > 1
            if len(set(zip(names, checksums, strict=True))) > len(set(names)):
                values = [f"{v} (contents {c:08x})" for v, c in zip(values, checksums, strict=True)]
        if differs:
            rows.append(Row(key, values))
    return rows


def _file_names(value: Any) -> tuple[str, ...]:
    values = map(str, value if isinstance(value, list) else [value])
    return tuple(PurePosixPath(each).name if each.startswith("/") else each for each in values)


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
        for column, run, history, own in zip(columns, runs, histories, steps, strict=True):
            if policy in history and run.run:
                results = [*_reward_results(own, common), *_eval_results(history[policy])]
                results = (results if run.run.has_reward else []) + list(_other_results(own))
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


def _width(steps: int) -> int:
    return max(1, min(AVERAGED_STEPS, steps // 4))


def _reward_results(steps: list[StepMetrics], common: int) -> Iterator[tuple[str, Any]]:
    """`common` is the last step that all runs have reached, if some went further."""
    last = steps[-_width(len(steps)) :]
    yield "reward, first steps", _mean(steps[: _width(len(steps))], "reward_mean")
    if common:
        yield f"reward, at step {common}", _mean(steps[:common][-_width(common) :], "reward_mean")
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


def _other_results(steps: list[StepMetrics]) -> Iterator[tuple[str, Any]]:
    if not steps:
        return
    for name, field in _LATEST.items():
        yield name, _mean(steps[-_width(len(steps)) :], field)
    tokens = sum(each.trained_tokens for each in steps)
    yield "trained tokens", tokens
    yield "trained tokens a second", tokens / max(1e-3, sum(each.step_s for each in steps))
    yield "dropped groups", sum(each.dropped_groups for each in steps)
    yield "failed rewards", sum(each.reward_failures for each in steps)


def setting_text(value: Any) -> str:
    """A setting's value as one would write it in an override."""
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def result_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
