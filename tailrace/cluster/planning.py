"""From a recipe to a plan: the checks and defaults that need the model's config and tokenizer."""

import math
import time
from typing import Any

import torch

from tailrace.cluster.placement import place
from tailrace.cluster.preflight import check_reward
from tailrace.core.config import EvalSetConfig, Recipe
from tailrace.core.errors import InputError
from tailrace.core.plan import EvalPlan, ModelPlan, Plan, PlanRequest
from tailrace.core.processes import available_cores
from tailrace.core.records import Sampling
from tailrace.models.description import check_architecture, context_length, load_config, stop_ids
from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.datasets import Dataset
from tailrace.rollout.prompts import Prompts

DEFAULT_NEW_TOKENS = 256
QUICK_SCAN_S = 2.0


def make_plan(request: PlanRequest, index: int = 0) -> Plan:
    recipe = request.recipe
    # Here, below the launcher, so that whatever the user's code starts is ended with the rest.
    check_reward(recipe, call=request.thorough)
    placement = place(recipe, torch.cuda.device_count(), available_cores())
    on_cpu = placement.trainer == "cpu"
    config = load_config(request.folder, recipe.model.overrides)
    check_architecture(config)
    tokenizer = Tokenizer(request.folder, recipe.data.chat)
    lengths = _Lengths(tokenizer, config, request.thorough)
    data = Dataset(recipe.data.train)
    longest_trained = lengths.longest(data, len(data), recipe.rollout.max_new_tokens)
    evals = [_eval_plan(name, each, recipe, lengths) for name, each in recipe.eval_sets().items()]
    model = ModelPlan(
        folder=request.folder,
        overrides=recipe.model.overrides,
        dtype=recipe.model.dtype or ("float32" if on_cpu else "bfloat16"),
        stop_ids=stop_ids(request.folder, config, tokenizer.end_id),
        context=lengths.context,
        longest=lengths.overall,
    )
    epochs, steps = _duration(recipe, len(data))
    return Plan(
        recipe=recipe,
        model=model,
        placement=placement,
        evals=tuple(evals),
        rows=len(data),
        epochs=epochs,
        steps=steps,
        lr=default_rate(config) if recipe.train.lr is None else recipe.train.lr,
        max_new_tokens=recipe.rollout.max_new_tokens or DEFAULT_NEW_TOKENS,
        micro_batch_tokens=_micro_batch_tokens(recipe, longest_trained, on_cpu),
        max_sequences=recipe.engine.max_sequences or (64 if on_cpu else 256),
    )


def default_rate(config: Any) -> float:
    """A power of the width through two rates that work: 2e-5 at 576, and 1e-6 at 4,096."""
    return float(f"{2e-5 * (576 / config.get_text_config().hidden_size) ** 1.5:.2g}")


def _duration(recipe: Recipe, rows: int) -> tuple[int | None, int]:
    train = recipe.train
    epochs = train.epochs or (None if train.steps else 1)
    available = math.ceil(rows * epochs / train.groups_per_step) if epochs else None
    return epochs, min(limit for limit in (train.steps, available) if limit)


def _micro_batch_tokens(recipe: Recipe, longest: int, on_cpu: bool) -> int:
    given = recipe.train.micro_batch_tokens
    if given is not None and given < longest:
        raise InputError(
            f"train.micro_batch_tokens={given} is less than the longest sample, {longest} tokens "
            "with its prompt; raise it, or lower rollout.max_new_tokens"
        )
    return given or max(longest, 768 if on_cpu else 8192)


class _Lengths:
    """Tokenizes prompts to find those that cannot be used, and the longest sequence."""

    def __init__(self, tokenizer: Tokenizer, config: Any, every_row: bool) -> None:
        self.context, self.overall = context_length(config), 0
        self._vocabulary = config.get_text_config().vocab_size
        self._tokenizer, self._every_row = tokenizer, every_row

    def longest(self, data: Dataset, rows: int, new_tokens: int | None) -> int:
        prompts = Prompts(data, self._tokenizer, self.context, new_tokens)
        # Longest first, so that a scan that is cut short has seen the likeliest to fail.
        order = sorted(range(rows), key=data.size, reverse=True)
        deadline, most = time.monotonic() + QUICK_SCAN_S, 0
        for index in order:
            _, ids = prompts[index]
            if max(ids) >= self._vocabulary:
                problem = f"the prompt has the id {max(ids)}, which the model lacks"
                raise data.error(index, f"{problem}; is this the model's own tokenizer?")
            most = max(most, len(ids))
            if not self._every_row and time.monotonic() > deadline:
                break
        longest = min(self.context, most + (new_tokens or DEFAULT_NEW_TOKENS))
        self.overall = max(self.overall, longest)
        return longest


def _eval_plan(name: str, own: EvalSetConfig, recipe: Recipe, lengths: _Lengths) -> EvalPlan:
    def setting(key: str, default: Any) -> Any:
        values = (getattr(own, key), getattr(recipe.eval, key), default)
        return next((value for value in values if value is not None), None)

    data = Dataset(own.data, "test")
    rows = min(len(data), setting("limit", len(data)))
    new_tokens = setting("max_new_tokens", recipe.rollout.max_new_tokens)
    lengths.longest(data, rows, new_tokens)
    temperature = setting("temperature", recipe.rollout.temperature)
    return EvalPlan(
        name=name,
        data=own.data,
        rows=rows,
        every=setting("every", 0),
        samples=setting("samples", 1),
        sampling=Sampling(temperature, setting("top_p", 1.0), setting("top_k", 0)),
        max_new_tokens=new_tokens or DEFAULT_NEW_TOKENS,
        pass_reward=setting("pass_reward", 1.0),
    )
