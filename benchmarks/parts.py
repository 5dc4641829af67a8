"""The built-in engine by itself, `generate`, and the rate of bare matrix products."""

import asyncio
import contextlib
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM

from tailrace.core.plan import Launch, PlanRequest, RunPlan
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.records import Sampling
from tailrace.engines.builtin.adapter import BuiltinEngine
from tailrace.engines.protocol import Request
from tailrace.planning.planner import make_plan
from tailrace.rollout.controller import engine_spec


def plan_of(recipe, **overrides):
    loaded = load_recipe(recipe, {key.replace("__", "."): v for key, v in overrides.items()})
    return make_plan(PlanRequest(loaded, loaded.model.name, thorough=False)).lead


def load_model(plan):
    return AutoModelForCausalLM.from_pretrained(plan.model.folder, dtype=plan.model.dtype)


def spec_of(plan, folder):
    return engine_spec(Launch(RunPlan.of(plan), "", folder, folder, 0), 0)


@contextlib.asynccontextmanager
async def running_engine(plan):
    """In its own process and behind its adapter, as in a run."""
    with tempfile.TemporaryDirectory() as folder:
        engine = BuiltinEngine(spec_of(plan, folder))
        try:
            await engine.start()
            yield engine
        finally:
            await engine.close()


async def engine_rate(engine, prompts, limits):
    """Tokens a second, over an answer to each prompt."""

    async def answer(seed, ids, limit):
        chunks = engine.generate(Request(ids, limit, Sampling(), seed))
        return sum([len(chunk.tokens) async for chunk in chunks])

    began = time.monotonic()
    counts = await asyncio.gather(*map(answer, range(len(prompts)), prompts, limits))
    return sum(counts) / (time.monotonic() - began)


def generate_rate(model, prompts, limit, stop_ids):
    """The same for `transformers`, with all prompts as one batch."""
    width = max(map(len, prompts))
    ids = [[0] * (width - len(each)) + each for each in prompts]
    mask = [[0] * (width - len(each)) + [1] * len(each) for each in prompts]
    ids, mask = torch.tensor([ids, mask], device=model.device)
    settings = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "pad_token_id": 0}
    began = time.monotonic()
    output = model.generate(
        ids, attention_mask=mask, max_new_tokens=limit, eos_token_id=list(stop_ids), **settings
    )
    answers, seconds = output[:, width:].tolist(), time.monotonic() - began
    ends = (next((n + 1 for n, t in enumerate(a) if t in stop_ids), len(a)) for a in answers)
    return sum(ends) / seconds


def matrix_rate(device, dtype, size):
    """Operations a second in the best of many products of random square matrices."""
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    products, times = [lambda: torch.mm(a, b, out=out)], []
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    for product in products * 10:
        began = time.monotonic()
        for _ in range(10):
            result = product()
        result[0, 0].item()
        times.append((time.monotonic() - began) / 10)
    return 2 * size**3 / min(times)
