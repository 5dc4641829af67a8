"""Rules for the parts of an algorithm: each must exist, and they must make sense together."""

from collections.abc import Iterator
from operator import attrgetter
from typing import get_args

from tailrace.core.errors import shorten, suggestion
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.keys import Range
from tailrace.core.recipe.methods import CHOICES
from tailrace.core.recipe.schema import ROOT

Rules = dict[str, bool]
"""Each reason to refuse a recipe, and whether it holds."""

_COMPARING = ("grpo", "dr_grpo", "rloo")
_RANGES = [key for key, declared in ROOT.walk() if Range in get_args(declared.annotation)]


def method_rules(recipe: Recipe) -> Iterator[Rules]:
    for key in _RANGES:
        low, high = attrgetter(key)(recipe)
        yield {f"{key} must be [low, high], with the lower first": low >= high}
    yield from (_loss(recipe), _groups(recipe), _steps(recipe))


def chosen(recipe: Recipe, key: str) -> tuple[str, ...]:
    """The names under a key that takes one name or a list of them."""
    value = attrgetter(key)(recipe)
    return (value,) if isinstance(value, str) else tuple(value)


def choice_rules(recipe: Recipe) -> Iterator[Rules]:
    """Each chosen part must be built in, or have the form of a custom function."""
    for key, known in CHOICES.items():
        for name in chosen(recipe, key):
            wrong = f"{shorten(repr(name), 60)}{suggestion(name, known)}"
            reason = f"{key} must be {', '.join(known)} or file.py:function, not {wrong}"
            yield {reason: name not in known and ":" not in name}


def _loss(recipe: Recipe) -> Rules:
    algorithm = recipe.algorithm
    bands = algorithm.weight_range, algorithm.sequence_range
    return {
        "algorithm.dual_clip must be above 1, or 0 to turn it off": 0 < algorithm.dual_clip <= 1,
        "algorithm.weight_range and .sequence_range must include 1, the weight of a fresh token": (
            any(not low <= 1 <= high for low, high in bands)
        ),
        'with algorithm.correction="ratio", so narrow a clip would silence every stale token; '
        'widen algorithm.clip_low and .clip_high, or choose "tis"': (
            algorithm.correction == "ratio"
            and recipe.staleness.bound > 0
            and max(algorithm.clip_low, algorithm.clip_high) < 0.001
        ),
        "algorithm.masks names one twice": len(set(algorithm.masks)) < len(algorithm.masks),
    }


def _groups(recipe: Recipe) -> Rules:
    algorithm, sampling, size = recipe.algorithm, recipe.sampling, recipe.rollout.group_size
    varies = sampling.sizes != "fixed"
    counts = {"rollout.group_size": size, "sampling.keep": sampling.keep or size}
    key, fewest = min(
        (counts | ({"sampling.min_size": sampling.min_size} if varies else {})).items(),
        key=lambda each: each[1],
    )
    return {
        f"{key} must be at least 2: {algorithm.advantage} compares the samples of a group": (
            fewest < 2 and algorithm.advantage in _COMPARING
        ),
        f'algorithm.filter="equal_rewards" would drop every group, since {key} is 1': (
            fewest < 2 and algorithm.filter == "equal_rewards" and algorithm.advantage != "remax"
        ),
        f'replay.choice="priority" would replay nothing, since {key} is 1': (
            fewest < 2 and recipe.replay.choice == "priority"
        ),
        "sampling.keep=1 has no room for both a success and a failure": (
            sampling.keep == 1 and ":" not in sampling.subset
        ),
        "algorithm.normalize_batch needs two samples a step at least": (
            algorithm.normalize_batch and fewest * recipe.train.groups_per_step < 2
        ),
        "sampling.sizes needs sampling.min_size < rollout.group_size < sampling.max_size": (
            varies and not sampling.min_size < size < (sampling.max_size or size + 1)
        ),
        "sampling.sizes shares out a step's samples, so train.groups_per_step must be above 1": (
            varies and recipe.train.groups_per_step == 1
        ),
        "sampling.keep would undo sampling.sizes; unset one": varies and bool(sampling.keep),
        f"sampling.keep must be below rollout.group_size={size}, from which it chooses": (
            (sampling.keep or 0) >= size
        ),
    }


def _steps(recipe: Recipe) -> Rules:
    train = recipe.train
    return {
        "train.updates_per_step must be at most train.groups_per_step: each takes its own groups": (
            train.updates_per_step > train.groups_per_step
        ),
        "train.step_tokens needs train.steps: the steps in an epoch are not known in advance": (
            bool(train.step_tokens) and not train.steps
        ),
        "replay.ratio must be at most staleness.bound: each use of a group is a version later": (
            recipe.fresh_bound < 0
        ),
    }
