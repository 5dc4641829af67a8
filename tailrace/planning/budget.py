"""Fitting a job into its GPUs' memory, or refusing it with overrides that would make it fit.

Each GPU's load is the sum of the roles on it, and must leave `GPU_MARGIN` of the GPU free.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from msgspec.structs import replace

from tailrace.core.errors import InputError
from tailrace.core.plan import GPU_MARGIN, EnginePlan, GpuSize, PolicyPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.roles import stage_memory
from tailrace.dataflow.weights.flat import BUCKET_BYTES
from tailrace.models.adapter import ModelAdapter
from tailrace.monitoring.formatting import load_text, settings_text
from tailrace.planning.memory import estimate_memory, sizes_of
from tailrace.planning.placement import gpus_needed
from tailrace.training.losses import Objective

CONTEXT_BYTES = 1 << 30
"""What CUDA and its libraries take for each process on a GPU, and NCCL as much again."""
SHARED, TRAINER = "the GPU", "a trainer's GPU"
"""Keys of `Memory.loads`. The others are the engines' GPUs."""
_CHOICES = (
    *((tokens, False) for tokens in (16_384, 8192, 4096)),
    *((tokens, True) for tokens in (16_384, 8192, 4096, 2048, 1024)),
)
"""Micro-batches and checkpointing, fastest first. Checkpointing costs a third more computation,
and below 4,096 tokens launching the kernels costs more than that."""
_ENOUGH_TOKENS = 8192
"""A larger micro-batch gains little, so it is chosen only if it costs the engine no cache."""
_SHARE_FLAGS = ("--mem-fraction-static", "--gpu-memory-utilization")

Load = dict[str, int]
Changes = dict[str, Any]
Replan = Callable[[Changes], PolicyPlan]
"""Fits one policy with these keys of its recipe changed. It raises InputError if they conflict."""
_MAX_RANKS, _MAX_TENSOR_PARALLEL = 1024, 8
_LORA, _OFFLOAD = {"lora.rank": 16}, {"train.offload_optimizer": True}
_GPUS = "cluster.gpus"


@dataclass(frozen=True)
class Budget:
    """Fits one policy's plan into GPUs of a given size."""

    gpu: GpuSize
    adapter: ModelAdapter
    longest_trained: int
    reward_models: int
    """The bytes of the reward models that run on the job's GPUs."""

    def fit(self, plan: PolicyPlan) -> PolicyPlan:
        """The fastest plan that fits, or else the smallest. `overfull` tells which it is."""
        fitted = self._fastest(plan)
        optional = plan.placement.transport == "shared" and not plan.recipe.weights.transport
        if optional and overfull(fitted):
            # Files spare the GPU one copy of the weights.
            return self._fastest(replace(plan, placement=replace(plan.placement, transport="file")))
        return fitted

    def _fastest(self, plan: PolicyPlan) -> PolicyPlan:
        choices = self._choices(plan.recipe)
        leanest = self._plan_with(plan, *choices[-1])
        if overfull(leanest):
            return leanest
        # On a shared GPU, the trainer's speed may cost the engine half of the room for its cache.
        load = leanest.memory.loads.get(SHARED, {})
        cache = load.get("KV cache", 0)
        half = min(cache, (self.gpu.usable - sum(load.values()) + cache) // 2)
        for tokens, checkpointing in choices[:-1]:
            faster = self._plan_with(plan, tokens, checkpointing)
            left = faster.memory.loads.get(SHARED, {}).get("KV cache", 0)
            ample = tokens > max(_ENOUGH_TOKENS, leanest.micro_batch_tokens)
            if not overfull(faster) and left >= (cache if ample else half):
                return faster
        return leanest

    def _choices(self, recipe: Recipe) -> list[tuple[int, bool]]:
        tokens, given = recipe.train.micro_batch_tokens, recipe.train.activation_checkpointing
        choices = (
            (tokens or max(usual, self.longest_trained), on if given is None else given)
            for usual, on in _CHOICES
        )
        return list(dict.fromkeys(choices))

    def _plan_with(self, plan: PolicyPlan, tokens: int, checkpointing: bool) -> PolicyPlan:
        """The plan with this choice for the trainer, and with what that leaves for the engines."""
        given, placement = plan.recipe, plan.placement
        recipe = replace(given, train=replace(given.train, activation_checkpointing=checkpointing))
        entropies = Objective(recipe.algorithm).needs_entropies
        memory = estimate_memory(
            self.adapter, plan.model, plan.lora, recipe.train, tokens, entropies
        )
        plan = replace(plan, recipe=recipe, memory=memory, micro_batch_tokens=tokens)
        loads, chosen = dict[str, Load](), dict[str, int | bool]()
        if placement.trainers:
            loads[TRAINER] = self._trainer_load(plan)
            if given.train.micro_batch_tokens is None:
                chosen["train.micro_batch_tokens"] = tokens
            if given.train.activation_checkpointing is None:
                chosen["train.activation_checkpointing"] = checkpointing

        engines = list(plan.engines)
        for number, key in enumerate(_engine_sections(recipe)):
            if devices := placement.engines[number]:
                shares = devices[0] in placement.trainers
                others = loads.pop(TRAINER) if shares else {}
                if not placement.trainers and number == 0 and self.reward_models:
                    others = {"reward models": self.reward_models}
                engines[number], load = self._fit_engine(plan, engines[number], key, others)
                loads[SHARED if shares else engines_gpu(key)] = load
                for name in ("cache_tokens", "max_sequences"):
                    if (value := getattr(engines[number], name)) != getattr(
                        plan.engines[number], name
                    ):
                        chosen[f"{key}.{name}"] = value or 0
        memory = replace(memory, gpu=self.gpu, loads=loads, chosen=chosen)
        return replace(plan, engines=tuple(engines), memory=memory)

    def _trainer_load(self, plan: PolicyPlan) -> Load:
        """The load of the fuller of the first rank's GPU (with the sender) and the last rank's."""
        memory, train, transport = plan.memory, plan.recipe.train, plan.placement.transport
        own = {"trainer": memory.trainer, "CUDA": CONTEXT_BYTES * (1 + (train.ranks > 1))}
        first: Load = {}
        if transport == "shared":
            first = {"staged weights": self._update_bytes(plan), "CUDA": CONTEXT_BYTES}
        elif transport == "collective":
            first = {"sender": 2 * BUCKET_BYTES, "CUDA": 2 * CONTEXT_BYTES}
        last = stage_memory(plan)
        last |= {"reward models": self.reward_models} if self.reward_models else {}
        last["CUDA"] = CONTEXT_BYTES * len(last)
        if train.ranks == 1:
            return _total(own, first, last)
        return max(_total(own, first), _total(own, last), key=lambda load: sum(load.values()))

    def _fit_engine(
        self, plan: PolicyPlan, engine: EnginePlan, key: str, others: Load
    ) -> tuple[EnginePlan, Load]:
        """Gives an engine as much useful cache as fits beside the `others` on its GPU."""
        name = f"{engine.kind} engine"
        sizes = sizes_of(self.adapter, plan.model)
        held = plan.memory.weights // engine.tensor_parallel
        if engine.kind == "builtin":
            held += self._update_bytes(plan)  # Its spare buffer.
        held += self._update_bytes(plan) * plan.sends_adapter
        nccl = plan.placement.transport == "collective" or engine.tensor_parallel > 1
        own = {name: held + sizes.engine_work(engine), "CUDA": CONTEXT_BYTES * (1 + nccl)}
        load = _total(others, own)

        token = engine.cached_token_bytes
        if share := split_share(engine.args)[0]:
            given, least = int(share * self.gpu.bytes), held + token * least_cache(plan, engine)
            if given < least:
                raise InputError(
                    f"engine.args gives {engine.kind} {share:g} of a GPU, {given / 2**30:.1f} GiB, "
                    f"and its weights and one sequence need {least / 2**30:.1f}; raise or remove it"
                )
            if others:
                return engine, _total(others, own | {name: given})
        if engine.sequence_bytes:
            free = self.gpu.usable - sum(load.values())
            engine = replace(engine, max_sequences=_sequences_that_fit(plan, engine, key, free))
            load = _total(load, {name: engine.max_sequences * engine.sequence_bytes})
        room = (self.gpu.usable - sum(load.values())) // token
        wanted = plan.model.cache_for(engine.max_sequences)
        tokens = engine.cache_tokens or max(least_cache(plan, engine), min(wanted, room))
        # A server that is alone on its GPUs knows better how much of them it can fill.
        if "cache_tokens" in engine.abilities.settings and (others or engine.kind == "builtin"):
            engine = replace(engine, cache_tokens=tokens)
        return engine, _total(load, {"KV cache": tokens * token})

    def _update_bytes(self, plan: PolicyPlan) -> int:
        sizes = sizes_of(self.adapter, plan.model, plan.lora if plan.sends_adapter else None)
        return sizes.learning * sizes.size


def _sequences_that_fit(plan: PolicyPlan, engine: EnginePlan, key: str, free: int) -> int:
    """The recipe's number, or as many as fit with their fixed states at half the longest length."""
    each = engine.sequence_bytes + engine.cached_token_bytes * plan.model.longest // 2
    free -= engine.cached_token_bytes * (engine.cache_tokens or least_cache(plan, engine))
    fitting = free // (engine.sequence_bytes if engine.cache_tokens else each)
    return plan.recipe.engine_sets()[key].max_sequences or max(
        1, min(engine.max_sequences, fitting)
    )


def overfull(plan: PolicyPlan) -> str | None:
    """The key in `plan.memory.loads` of the first GPU that has too much."""
    gpu, loads = plan.memory.gpu, plan.memory.loads.items()
    return next((name for name, load in loads if gpu and sum(load.values()) > gpu.usable), None)


def least_cache(plan: PolicyPlan, engine: EnginePlan) -> int:
    """The smallest usable cache. A server needs its whole context, and an agent may fill that."""
    plain = engine.kind == "builtin" and not plan.recipe.agent.is_set
    return plan.model.longest if plain else plan.model.reach


def check_caches(plan: PolicyPlan) -> None:
    for key, engine in zip(_engine_sections(plan.recipe), plan.engines, strict=True):
        if engine.cache_tokens and engine.cache_tokens < (least := least_cache(plan, engine)):
            raise InputError(
                f"{key}.cache_tokens={engine.cache_tokens} is less than one sequence may need; "
                f"raise it to {least} at least, or lower rollout.max_new_tokens"
            )


def _engine_sections(recipe: Recipe) -> list[str]:
    sets = recipe.engine_sets().items()
    return [key for key, each in sets for _ in range(len(each.urls) or each.count or 1)]


def engines_gpu(key: str) -> str:
    """The key in `Memory.loads` for the engines that this section of the recipe configures."""
    return "an engine's GPU" if key == "engine" else f"a GPU of {key}"


def split_share(args: Sequence[str]) -> tuple[float | None, list[str]]:
    """The share of its GPU that a server's own flag gives it, and its other arguments."""
    share, others, words = None, [], iter(args)
    for word in words:
        flag, joined, value = word.partition("=")
        if flag.replace("_", "-") not in _SHARE_FLAGS:
            others.append(word)
            continue
        value = value if joined else next(words, "")
        if not re.fullmatch(r"0?\.\d*[1-9]\d*|1(\.0*)?", value):
            raise InputError(f"engine.args: {flag} takes a share such as 0.8, not {value!r}")
        share = float(value)
    return share, others


def _total(*loads: Load) -> Load:
    """Adds up loads part by part, with CUDA's part last."""
    parts = sorted(dict.fromkeys(n for each in loads for n in each), key=lambda n: n == "CUDA")
    return {name: sum(each.get(name, 0) for each in loads) for name in parts}


def refusal(whole: Recipe, policy: str, gpus: int, plan: PolicyPlan, replan: Replan) -> InputError:
    """Builds the error for a policy whose smallest `plan` does not fit the run's `gpus`."""
    gpu, where = plan.memory.gpu, overfull(plan)
    assert gpu is not None and where is not None
    given = whole if policy == DEFAULT_POLICY else whole.of(policy)
    methods: list[Changes] = [{}]
    if plan.placement.trainers:
        offload = _OFFLOAD | ({"train.offload_reference": True} if given.algorithm.kl_coef else {})
        methods += [offload] if plan.lora else [_LORA, offload, _LORA | offload]
    found: list[Changes] = []
    for method in methods:
        if (changes := _search(given, method, replan)) and changes not in found:
            found.append(changes)
    found.sort(key=lambda each: each.get(_GPUS, 0))
    remedies = [settings_text(_in_whole(whole, policy, gpus, each)) for each in found]
    if larger := _larger_gpu(plan, replan):
        remedies.append(f"GPUs of {larger:,} GiB")
    advice = f"It fits with {'; or with '.join(remedies)}." if remedies else "Take a smaller model."
    offloads_all = ("train.offload_optimizer" in e and "lora.rank" not in e for e in found)
    if any(offloads_all) and not plan.lora:
        # In fp32: the weights, their gradients and Adam's two moments.
        host = plan.memory.weights * (4 if plan.model.dtype == "float32" else 8)
        advice += f" Offloading takes {host / 2**30:,.0f} GiB of host memory."
    return InputError(
        f"the job does not fit: {where} would hold {load_text(plan.memory.loads[where])}, and one "
        f"of {gpu.bytes / 2**30:.4g} GiB ({gpu.source}) has {gpu.usable / 2**30:.1f} to use. "
        f"{advice}"
    )


def _search(given: Recipe, method: Changes, replan: Replan) -> Changes | None:
    """Finds changes that fit: `method`, the fewest extra GPUs, and the user's sizes lowered."""
    unset, changes = _unset_sizes(given), dict(method)
    try:
        while where := overfull(plan := replan(changes | unset)):
            if not (more := _more_gpus(plan, where)):
                return None
            changes |= more
        changes |= {key: plan.memory.chosen.get(key, value) for key, value in unset.items()}
        # Drop each change that the job fits without.
        for key in [*unset, *method]:
            fewer = {name: value for name, value in changes.items() if name != key}
            changes = changes if overfull(replan(fewer)) else fewer
    except InputError:
        return None
    return changes


def _unset_sizes(recipe: Recipe) -> Changes:
    """The changes that unset every size that the user has set, so that Tailrace chooses it."""
    sizes: Changes = {
        "train.micro_batch_tokens": recipe.train.micro_batch_tokens,
        "train.activation_checkpointing": recipe.train.activation_checkpointing,
    }
    arguments: Changes = {}
    for key, engines in recipe.engine_sets().items():
        sizes[f"{key}.cache_tokens"] = engines.cache_tokens
        share, others = split_share(engines.args)
        arguments |= {f"{key}.args": others} if share else {}
    return {key: None for key, value in sizes.items() if value is not None} | arguments


def _more_gpus(plan: PolicyPlan, where: str) -> Changes | None:
    """The next change that spreads the load of the GPU that is too full."""
    recipe = plan.recipe
    needed, ranks = gpus_needed(recipe), recipe.train.ranks
    if where == SHARED:
        return {_GPUS: 2} | ({"weights.transport": None} if recipe.weights.transport else {})
    if where == TRAINER:
        if recipe.train.shard_size not in (None, ranks):
            return {"train.shard_size": ranks}
        more = {"train.ranks": 2 * ranks, _GPUS: needed + ranks}
        more |= {"train.shard_size": 2 * ranks} if recipe.train.shard_size else {}
        return more if 2 * ranks <= _MAX_RANKS else None
    key, engines = next(e for e in recipe.engine_sets().items() if engines_gpu(e[0]) == where)
    if engines.kind == "builtin":
        return {f"{key}.kind": "sglang"}  # It holds one copy of the weights, and can split that.
    if (ways := engines.tensor_parallel) >= _MAX_TENSOR_PARALLEL:
        return None
    return {f"{key}.tensor_parallel": 2 * ways, _GPUS: needed + ways * (engines.count or 1)}


def _larger_gpu(plan: PolicyPlan, replan: Replan) -> int | None:
    """The GPU size in GiB that fits. It takes rounds, since a server's share grows with it."""
    for _ in range(20):
        most = max(sum(each.values()) for each in plan.memory.loads.values())
        size = math.ceil(most / (1 - GPU_MARGIN) / 2**30)
        try:
            plan = replan({"cluster.gpu_memory_gb": size})
        except InputError:
            return None
        if not overfull(plan):
            return size
    return None


def _in_whole(whole: Recipe, policy: str, gpus: int, changes: Changes) -> Changes:
    """One policy's changes as overrides of the run's recipe, which leave the others as they are."""
    own = {key: value for key, value in changes.items() if key != _GPUS}
    alone = whole.of(policy) if policy != DEFAULT_POLICY else replace(whole, policies={})
    needed = changes.get(_GPUS, gpus_needed(alone)) + gpus_needed(whole) - gpus_needed(alone)
    more = {_GPUS: needed} if _GPUS in changes and needed > gpus else {}
    if policy != DEFAULT_POLICY:
        return {f"policies.{policy}.{key}": value for key, value in own.items()} | more
    # The other policies would inherit the changes, so their current values are pinned.
    kept = {
        f"policies.{name}.{key}": reduce(_child, key.split("."), other)
        for name, other in whole.policies.items()
        for key in own
    }
    return own | kept | more


def _child(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, dict) else getattr(section, name, None)
