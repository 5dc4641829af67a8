"""Parts of an algorithm that do not exist, have no effect, or make no sense together."""

from collections.abc import Iterator
from operator import attrgetter

from tailrace.core.errors import shorten, suggestion
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.keys import Rules
from tailrace.core.recipe.methods import CHOICES, SamplingConfig

_CLIPPING = tuple(each for each in CHOICES["algorithm.loss"] if each != "kl_cov")
_READERS = {
    "algorithm.weight_range": ("algorithm.correction", "decoupled", "tis", "icepop"),
    "algorithm.sequence_range": ("algorithm.masks", "sequence"),
    "algorithm.m2po_tau": ("algorithm.masks", "m2po"),
    "algorithm.entropy_share": ("algorithm.masks", "high_entropy"),
    "algorithm.dual_clip": ("algorithm.loss", "ppo", "dapo", "gppo", "bapo"),
    "algorithm.clip_low": ("algorithm.loss", *_CLIPPING),
    "algorithm.clip_high": ("algorithm.loss", *_CLIPPING),
    "algorithm.cov_share": ("algorithm.loss", "clip_cov", "kl_cov"),
    "algorithm.cov_range": ("algorithm.loss", "clip_cov"),
    "algorithm.cov_coef": ("algorithm.loss", "kl_cov"),
    "algorithm.bapo_target": ("algorithm.loss", "bapo"),
    "algorithm.bapo_limits": ("algorithm.loss", "bapo"),
    "algorithm.value_decay": ("algorithm.advantage", "spo"),
    "sampling.candidates": ("sampling.prompts", "thompson"),
    "sampling.prior": ("sampling.prompts", "thompson"),
    "sampling.min_size": ("sampling.sizes", "knapsack", "dars"),
    "sampling.max_size": ("sampling.sizes", "knapsack", "dars"),
}
"""For a setting: the key that chooses a part, and the parts that read the setting."""
_COMPARING = ("grpo", "dr_grpo", "rloo")


def method_rules(recipe: Recipe) -> list[Rules]:
    return [*_names(recipe), *_unread(recipe), _loss(recipe), _groups(recipe), _steps(recipe)]


def chosen(recipe: Recipe, key: str) -> tuple[str, ...]:
    value = attrgetter(key)(recipe)
    return (value,) if isinstance(value, str) else tuple(value)


def _names(recipe: Recipe) -> Iterator[Rules]:
    for key, known in CHOICES.items():
        for name in chosen(recipe, key):
            wrong = f"{shorten(repr(name), 60)}{suggestion(name, known)}"
            reason = f"{key} must be {', '.join(known)} or file.py:function, not {wrong}"
            yield {reason: name not in known and ":" not in name}


def _unread(recipe: Recipe) -> Iterator[Rules]:
    for setting, (key, *readers) in _READERS.items():
        section, name = getattr(recipe, setting.partition(".")[0]), setting.partition(".")[2]
        is_set = getattr(section, name) != getattr(type(section)(), name)
        is_read = any(each in readers or ":" in each for each in chosen(recipe, key))
        yield {f"{setting} has no effect: {key} is not {' or '.join(readers)}": is_set > is_read}
        if name.endswith(("_range", "_limits")):
            low, high = getattr(section, name)
            yield {f"{setting} must be [low, high], with the lower first": low >= high}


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
        "algorithm.length_buffer has no effect: set algorithm.length_penalty": (
            bool(algorithm.length_buffer) and not algorithm.length_penalty
        ),
        "algorithm.kl_estimator has no effect: set algorithm.kl_coef": (
            algorithm.kl_estimator != "k3" and not algorithm.kl_coef
        ),
    }


def _groups(recipe: Recipe) -> Rules:
    algorithm, sampling, size = recipe.algorithm, recipe.sampling, recipe.rollout.group_size
    varies, usual = sampling.sizes != "fixed", SamplingConfig()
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
        "the decays of [sampling] have no effect: set sampling.prompts or sampling.sizes": (
            not sampling.is_adaptive
            and (sampling.visit_decay, sampling.step_decay) != (usual.visit_decay, usual.step_decay)
        ),
        "sampling.subset has no effect: set sampling.keep": (
            ":" in sampling.subset and not sampling.keep
        ),
    }


def _steps(recipe: Recipe) -> Rules:
    train, replay = recipe.train, recipe.replay
    return {
        "train.updates_per_step must be at most train.groups_per_step: each takes its own groups": (
            train.updates_per_step > train.groups_per_step
        ),
        "train.step_tokens needs train.steps: how many an epoch has is not known": (
            bool(train.step_tokens) and not train.steps
        ),
        "replay.ratio must be at most staleness.bound: each use of a group is a version later": (
            recipe.fresh_bound < 0
        ),
        "replay.choice has no effect: set replay.ratio": (
            replay.choice != "uniform" and not replay.ratio
        ),
    }
