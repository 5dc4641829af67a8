"""The refusal of a job that does not fit its GPUs, with overrides that are known to make it fit."""

import math
from collections.abc import Callable
from typing import Any

from tailrace.cluster.budget import SHARED, TRAINER, overfull
from tailrace.cluster.placement import gpus_needed
from tailrace.cluster.watch.wording import load_text, settings_text
from tailrace.core.config import Recipe
from tailrace.core.errors import InputError
from tailrace.core.plan import GPU_MARGIN, Plan

Changes = dict[str, Any]
Replan = Callable[[Changes], Plan]
"""Fits the job with these keys of its recipe changed. It raises InputError if they conflict."""

_MAX_RANKS, _MAX_TENSOR_PARALLEL = 1024, 8
_LORA, _OFFLOAD = {"lora.rank": 16}, {"train.offload_optimizer": True}


def refusal(given: Recipe, plan: Plan, replan: Replan) -> InputError:
    """`plan` is the smallest that the recipe allows."""
    gpu, where = plan.memory.gpu, overfull(plan)
    assert gpu is not None and where is not None
    methods: list[Changes] = [{}]
    if plan.placement.trainers:
        offload = _OFFLOAD | {"train.offload_reference": bool(given.algorithm.kl_coef)}
        methods += [offload] if plan.lora else [_LORA, offload, _LORA | offload]
    found: list[Changes] = []
    for method in methods:
        changes = _search(given, method, replan)
        # One that only adds to an earlier remedy is none.
        if changes and not any(each.items() <= changes.items() for each in found):
            found.append(changes)
    found.sort(key=lambda each: each.get("cluster.gpus", 0))
    most = max(sum(each.values()) for each in plan.memory.loads.values())
    larger = f"GPUs of {math.ceil(most / (1 - GPU_MARGIN) / 2**30):,} GiB"
    return InputError(
        f"the job does not fit: {where} would hold {load_text(plan.memory.loads[where])}, and one "
        f"of {gpu.bytes / 2**30:.4g} GiB ({gpu.source}) has {gpu.usable / 2**30:.1f} to use. "
        f"It fits with {'; or with '.join([*map(settings_text, found), larger])}"
    )


def _search(given: Recipe, method: Changes, replan: Replan) -> Changes | None:
    """The method, with as few more GPUs as it needs, and with the user's own sizes lowered."""
    own = {
        "train.micro_batch_tokens": given.train.micro_batch_tokens,
        "train.activation_checkpointing": given.train.activation_checkpointing,
        **{f"{key}.cache_tokens": each.cache_tokens for key, each in given.engine_sets().items()},
    }
    opened = {key: None for key, value in own.items() if value not in (None, True)}
    changes = {key: value for key, value in method.items() if value != _value(given, key)}
    try:
        while where := overfull(plan := replan(changes | opened)):
            if not (more := _more_gpus(plan, where)):
                return None
            changes |= more
    except InputError:
        return None
    for key in opened:
        # True is the smaller of the two for checkpointing, and counts as 1.
        if (value := plan.memory.chosen.get(key)) and value < (own[key] or 2):
            changes[key] = value
    return changes


def _more_gpus(plan: Plan, where: str) -> Changes | None:
    """The next step for the GPU that is too full."""
    recipe = plan.recipe
    needed, ranks = gpus_needed(recipe), recipe.train.ranks
    if where == SHARED:
        return {"cluster.gpus": 2} | (
            {"weights.transport": None} if recipe.weights.transport else {}
        )
    if where == TRAINER:
        if recipe.train.shard_size not in (None, ranks):
            return {"train.shard_size": ranks}
        more = {"train.ranks": 2 * ranks, "cluster.gpus": needed + ranks}
        more |= {"train.shard_size": 2 * ranks} if recipe.train.shard_size else {}
        return more if 2 * ranks <= _MAX_RANKS else None
    key = where.rpartition(" ")[2]
    engines = recipe.engine_sets()[key]
    if engines.kind == "builtin":
        return {f"{key}.kind": "sglang"}  # It holds one copy of the weights, and can split that.
    if (ways := engines.tensor_parallel) >= _MAX_TENSOR_PARALLEL:
        return None
    return {
        f"{key}.tensor_parallel": 2 * ways,
        "cluster.gpus": needed + ways * (engines.count or 1),
    }


def _value(recipe: Recipe, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(recipe, section), name)
