"""From a recipe to a plan: the checks and defaults that need the model's config and tokenizer."""

import dataclasses
import math
from functools import partial
from typing import Any, Literal

import torch
from msgspec import to_builtins
from msgspec.structs import replace

from tailrace.core.errors import InputError
from tailrace.core.plan import (
    CriticPlan,
    EvalPlan,
    GpuSize,
    ModelPlan,
    Placement,
    PlanRequest,
    PolicyPlan,
    RunPlan,
)
from tailrace.core.processes import available_cores
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.records import DEFAULT_POLICY, Sampling
from tailrace.core.roles import held_by_trainer, stage_memory
from tailrace.engines.protocol import engine_class
from tailrace.models.adapter import ModelAdapter, adapter_for
from tailrace.models.classifier import parameter_count
from tailrace.models.config import load_config, stop_ids
from tailrace.models.hub import find_model
from tailrace.models.lora import plan_lora
from tailrace.models.processor import has_processor
from tailrace.models.tokenizer import Tokenizer
from tailrace.planning.budget import Budget, check_caches, overfull
from tailrace.planning.checks import DEFAULT_NEW_TOKENS, Lengths, check_methods, check_template_args
from tailrace.planning.engines import (
    check_kept_sets,
    check_speculation,
    choose_transport,
    kernel_warnings,
    plan_engines,
    transport_warnings,
)
from tailrace.planning.memory import estimate_memory, gpu_size, second_sizes, sizes_of
from tailrace.planning.paths import check_context_parallel, choose_path
from tailrace.planning.placement import (
    assign_devices,
    count_gpus,
    engine_limit,
    idle_turn_warnings,
    on_gpus,
    side_by_side,
    threads_each,
)
from tailrace.planning.preflight import check_reward, needs_weights
from tailrace.planning.remedies import refusal
from tailrace.planning.second_models import end_warnings, plan_second_models
from tailrace.rollout.data.dataset import Dataset
from tailrace.rollout.evaluation import data_fingerprints

_CPU_MICRO_BATCH = 768, 1536
_CPU_ACTIVATIONS = 1 << 29
"""A micro-batch grows until it keeps so many values, so that fewer groups are cut."""
_SCORING_BYTES = 2 << 30
"""An allowance for the activations of the reward models."""


def make_plan(request: PlanRequest, index: int = 0) -> RunPlan:
    """Checks the recipe against its models and data, and plans every policy."""
    recipe = request.recipe
    # Checked in this child process, so that the launcher ends whatever the user's code starts.
    check_reward(recipe, call=request.thorough)
    whole = recipe
    if request.thorough and recipe.cluster.gpu_memory_gb and not torch.cuda.device_count():
        # The GPUs are then counted from the recipe, of which each policy sees only its part.
        cluster = replace(recipe.cluster, gpus=_gpus(request, recipe) or None)
        whole = replace(recipe, cluster=cluster)
    plans = [_plan_one(request, whole, DEFAULT_POLICY)]
    with_weights = needs_weights(recipe, request.thorough)
    for name, own in recipe.policies.items():
        try:
            folder = str(find_model(own.model, with_weights=with_weights))
            part = replace(request, recipe=whole.of(name), folder=folder, remote=own.frozen)
            plan = _plan_one(part, whole, name)
        except InputError as error:
            raise InputError(f"policies.{name}: {error}") from error
        plans.append(replace(plan, policy=name, reward_field=own.reward or name, frozen=own.frozen))
    check_template_args(recipe, [each.model.folder for each in plans])
    return RunPlan.of(*side_by_side(plans, _gpus(request, max(plans, key=on_gpus).recipe)))


def _gpus(request: PlanRequest, recipe: Recipe) -> int:
    on_ray = request.cluster_gpus is not None
    # A Ray cluster may yet grow to what the recipe asks for.
    seen = request.cluster_gpus or torch.cuda.device_count() * (not on_ray)
    return count_gpus(recipe, seen, request.thorough or on_ray)


def _plan_one(request: PlanRequest, whole: Recipe, policy: str) -> PolicyPlan:
    """Plans one policy. The request has that policy's recipe, and `whole` is the run's."""
    recipe = request.recipe
    check_methods(recipe)
    gpus = _gpus(request, recipe)
    trust = recipe.model.trust_remote_code
    config = load_config(request.folder, recipe.model.overrides, trust_remote_code=trust)
    adapter = adapter_for(config, trust)
    if policy == DEFAULT_POLICY or not whole.policies[policy].frozen:
        check_kept_sets(recipe, adapter.vocabulary)
    plan, longest_trained, adapters = _draft(request, adapter, gpus, policy == DEFAULT_POLICY)
    check_caches(plan)
    check_speculation(plan)
    models = recipe.reward.models().items() if request.scores or not request.remote else ()
    parameters = sum(parameter_count(recipe.reward.key_of(name), part) for name, part in models)
    if not gpus:
        beside = sum(stage_memory(plan).values()) + 4 * parameters
        plan = replace(plan, memory=replace(plan.memory, beside_trainer=beside))
        warnings = [*transport_warnings(plan, gpus), *kernel_warnings(plan)]
        return replace(plan, warnings=(*plan.warnings, *warnings))

    gpu, warnings = gpu_size(request, gpus)
    warnings += [] if whole.policies else idle_turn_warnings(plan, gpus)
    try:
        find_model(recipe.model)
    except InputError as error:
        warnings.append(f"{error}; a run will need the weights")
    reward_models = parameters and 2 * parameters + _SCORING_BYTES
    budget = Budget(gpu, adapter, longest_trained, reward_models, adapters)

    def replan(changes: dict[str, Any]) -> PolicyPlan:
        changed = load_recipe(to_builtins(replace(recipe, policies={})), changes)
        roles = _roles(changed, max(gpus, changes.get("cluster.gpus", 0)), request.remote)
        check_context_parallel(adapter, plan.model, changed.train.context_parallel)
        seconds = {n: e for n, e in plan.second_models.items() if n in changed.second_models()}
        for section, each in seconds.items():
            check_context_parallel(adapters[section], each, changed.train.context_parallel)
        critic = _critic(changed, adapters["critic"] if "critic" in seconds else None, plan.steps)
        roles |= {"second_models": seconds, "critic": critic}
        lora = plan_lora(changed.lora, adapter, changed.train.vision)
        draft = _with_cache_sizes(replace(plan, recipe=changed, lora=lora, **roles), adapter)
        if size := changes.get("cluster.gpu_memory_gb"):
            return dataclasses.replace(budget, gpu=GpuSize(size << 30, "")).fit(draft)
        return budget.fit(draft)

    if overfull(fitted := budget.fit(plan)):
        raise refusal(whole, policy, gpus, fitted, replan)
    warnings += transport_warnings(fitted, gpus)
    return replace(fitted, warnings=(*fitted.warnings, *warnings))


def _draft(
    request: PlanRequest, adapter: ModelAdapter, gpus: int, is_main: bool
) -> tuple[PolicyPlan, int, dict[str, ModelAdapter]]:
    """The plan before it is fitted to any GPUs, its longest trained sample, and second models."""
    recipe, on_cpu = request.recipe, gpus == 0
    roles = _roles(recipe, gpus, request.remote)
    if gpus <= torch.cuda.device_count():
        for engine in dict.fromkeys(roles["engines"]):
            engine_class(engine.kind).check_installed(engine)
    lora = plan_lora(recipe.lora, adapter, recipe.train.vision)
    tokenizer = Tokenizer.of(recipe, request.folder)
    lengths, data = (
        Lengths(recipe, tokenizer, adapter, request.thorough, is_main),
        Dataset.of(recipe),
    )
    longest_trained = lengths.longest(data, len(data), recipe.rollout.max_new_tokens)
    evals = [_eval_plan(name, recipe, lengths) for name in recipe.eval_sets()]
    has_images = lengths.has_images
    has_frozen_tower = not recipe.train.vision and bool(adapter.towers(adapter.skeleton))
    model = ModelPlan(
        folder=request.folder,
        architecture=adapter.name,
        overrides=recipe.model.overrides,
        dtype=recipe.model.dtype or ("float32" if on_cpu else "bfloat16"),
        stop_ids=stop_ids(request.folder, adapter.config, tokenizer.end_id),
        context=adapter.context,
        longest=lengths.overall,
        vocabulary=adapter.vocabulary,
        has_fixed_tensors=bool(adapter.stored_buffers(adapter.skeleton)) or has_frozen_tower,
        trust_remote_code=recipe.model.trust_remote_code,
        processor=_processor(recipe, adapter, request.folder, has_images),
        trains_vision=recipe.train.vision,
    )
    model = choose_path(adapter, model, recipe.model.path, has_images or recipe.train.vision)
    check_context_parallel(adapter, model, recipe.train.context_parallel)
    seconds, adapters = dict[str, ModelPlan](), dict[str, ModelAdapter]()
    if not request.remote:
        with_weights = needs_weights(recipe, request.thorough)
        seconds, adapters = plan_second_models(
            recipe, model, tokenizer, longest_trained, with_weights
        )
    # A prompt that the quick scan did not see must not outgrow a second model either.
    context = min(each.context for each in (model, *seconds.values()))
    model = replace(model, context=max(context, model.longest))
    epochs, steps = _duration(recipe, len(data))
    new_tokens = recipe.rollout.max_new_tokens or DEFAULT_NEW_TOKENS
    if (recipe.algorithm.length_buffer or 0) > (limit := lengths.episode_tokens or new_tokens):
        raise InputError(f"algorithm.length_buffer must be within an episode's {limit:,} tokens")
    tokens = _micro_batch_tokens(recipe, adapter, longest_trained)
    critic = _critic(recipe, adapters.get("critic"), steps)
    plan = PolicyPlan(
        recipe=recipe,
        model=model,
        second_models=seconds,
        critic=critic,
        lora=lora,
        memory=estimate_memory(
            adapter,
            model,
            lora,
            recipe.train,
            tokens,
            held=held_by_trainer(recipe),
            teacher=second_sizes("teacher", adapters, seconds),
            critic=second_sizes("critic", adapters, seconds, critic.lora if critic else None),
        ),
        warnings=(
            *lengths.warnings,
            *end_warnings(seconds, tokenizer),
            *_warmup_warnings(critic, steps),
        ),
        evals=tuple(evals),
        fingerprints=data_fingerprints(recipe, data),
        rows=len(data),
        epochs=epochs,
        steps=steps,
        lr=_default_lr(adapter, lora is not None) if recipe.train.lr is None else recipe.train.lr,
        max_new_tokens=new_tokens,
        micro_batch_tokens=tokens,
        attention=_attention(recipe, [adapter, *adapters.values()], on_cpu),
        max_episode_tokens=lengths.episode_tokens,
        first_prompt=lengths.first_prompt,
        **roles,
    )
    return _with_cache_sizes(plan, adapter), longest_trained, adapters


def _with_cache_sizes(plan: PolicyPlan, adapter: ModelAdapter) -> PolicyPlan:
    """Divides the model's heads, and so each cached token, among each engine's GPUs."""
    for ways in {each.tensor_parallel for each in plan.engines}:
        if (query_heads := adapter.query_heads) % ways:
            raise InputError(
                f"engine.tensor_parallel={ways} must divide the model's {query_heads} query heads"
            )
    # A key head is never split between an engine's GPUs.
    sized = []
    for engine in plan.engines:
        token, sequence = sizes_of(adapter, plan.model).cache_bytes(engine)
        token = max(1, token // min(engine.tensor_parallel, adapter.key_heads))
        sized.append(replace(engine, cached_token_bytes=token, sequence_bytes=sequence))
    return replace(plan, engines=tuple(sized))


def _processor(
    recipe: Recipe, adapter: ModelAdapter, folder: str, has_images: bool
) -> dict[str, Any] | None:
    """The keywords for the model's processor, or None if the run can show it no images."""
    sees = getattr(adapter.config, "image_token_id", None) is not None and has_processor(folder)
    kinds = (each.kind for each in recipe.engine_sets().values())
    blind = next((kind for kind in kinds if not engine_class(kind).abilities.images), None)
    # An agent's tools may show images that no row has.
    if sees and not blind and (has_images or recipe.agent.is_set):
        return recipe.model.processor
    cause = f"the engine {blind} takes no images" if blind else "the data has no images"
    cause = cause if sees else f"{adapter.name} takes no images"
    if has_images:
        raise InputError(f"the data has images, but {cause}")
    if recipe.train.vision or recipe.model.processor:
        key = "train.vision" if recipe.train.vision else "model.processor"
        raise InputError(f"{key} has no effect: {cause}; unset it")
    return None


def _roles(recipe: Recipe, gpus: int, remote: bool) -> dict[str, Any]:
    """The fields of a plan that say where its roles run, and how weights pass between them."""
    engines = plan_engines(recipe, on_cpu=gpus == 0)
    ranks = 0 if remote else recipe.train.ranks
    trainers, devices = assign_devices(ranks, engines, gpus, recipe.cluster.colocate)
    transport, sends_adapter = choose_transport(recipe, engines, gpus)
    cluster, cores = recipe.cluster, recipe.cluster.cpus or available_cores()
    threads = 1 if cluster.launcher == "ray" else threads_each(cores, len(trainers + engines))
    taken = set(trainers).union(*devices)
    spare = tuple(name for index in range(gpus) if (name := f"cuda:{index}") not in taken)
    limit = engine_limit(recipe, gpus, len(spare), cores)
    placement = Placement(trainers, devices, transport, cluster.threads or threads, spare, limit)
    return {"engines": engines, "placement": placement, "sends_adapter": sends_adapter}


def _attention(
    recipe: Recipe, adapters: list[ModelAdapter], on_cpu: bool
) -> Literal["blocks", "flex"]:
    if recipe.train.attention == "flex" and on_cpu:
        raise InputError('train.attention="flex" needs a GPU; unset it')
    # The flex kernel needs a head size of at least 16.
    is_narrow = any(each.head_size < 16 for each in adapters)
    return recipe.train.attention or ("blocks" if on_cpu or is_narrow else "flex")


def _default_lr(adapter: ModelAdapter, lora: bool) -> float:
    """The default learning rate: a power law in the width, 2e-5 at 576 and 1e-6 at 4,096."""
    rate = 2e-5 * (576 / adapter.width) ** 1.5
    return float(f"{rate * (10 if lora else 1):.2g}")


def _critic(recipe: Recipe, own: ModelAdapter | None, steps: int) -> CriticPlan | None:
    if recipe.algorithm.advantage != "gae":
        return None
    config = recipe.critic
    usual = min(max(1, steps // 20), 10, steps - 1)
    warmup = usual if config.warmup_steps is None else config.warmup_steps
    if not own:
        return CriticPlan(warmup)
    lora = plan_lora(replace(recipe.lora, targets=()), own)
    return CriticPlan(
        warmup, _default_lr(own, bool(lora)) if config.lr is None else config.lr, lora
    )


def _warmup_warnings(critic: CriticPlan | None, steps: int) -> list[str]:
    if not critic or critic.warmup_steps < steps:
        return []
    return [
        f"critic.warmup_steps={critic.warmup_steps} takes the whole run: only the critic learns"
    ]


def _duration(recipe: Recipe, rows: int) -> tuple[int | None, int]:
    train = recipe.train
    epochs = train.epochs or (None if train.steps else 1)
    available = math.ceil(rows * epochs / train.groups_per_step) if epochs else None
    return epochs, min(limit for limit in (train.steps, available) if limit)


def _micro_batch_tokens(recipe: Recipe, adapter: ModelAdapter, longest: int) -> int:
    given = recipe.train.micro_batch_tokens
    if given is not None and given < longest:
        raise InputError(
            f"train.micro_batch_tokens={given} is less than the longest sample, {longest} tokens "
            "with its prompt; raise it, or lower rollout.max_new_tokens"
        )
    fitting = (
        _CPU_ACTIVATIONS // adapter.guess_activations() // len(adapter.layers(adapter.skeleton))
    )
    least, most = _CPU_MICRO_BATCH
    return given or max(longest, least, min(most, fitting))


def _eval_plan(name: str, recipe: Recipe, lengths: Lengths) -> EvalPlan:
    setting, data = partial(recipe.eval_setting, name), Dataset.of(recipe, name)
    rows = min(len(data), setting("limit", len(data)))
    new_tokens = setting("max_new_tokens", recipe.rollout.max_new_tokens)
    lengths.longest(data, rows, new_tokens)
    temperature = setting("temperature", recipe.rollout.temperature)
    return EvalPlan(
        name=name,
        rows=rows,
        every=setting("every", 0),
        samples=setting("samples", 1),
        sampling=Sampling(temperature, setting("top_p", 1.0), setting("top_k", 0)),
        max_new_tokens=new_tokens or DEFAULT_NEW_TOKENS,
        pass_reward=setting("pass_reward", 1.0),
    )
