"""Checks of the environment, the data and the reward that need no torch, and so fail fast."""

import asyncio
import importlib.util
import math
import os
import time
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from tailrace.core.errors import InputError, shorten
from tailrace.core.objects.pickles import shown
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.schema import REASONING_GYM, is_gym_task
from tailrace.core.records import Sample, Score
from tailrace.core.rundir import RunDir
from tailrace.engines.protocol import engine_point
from tailrace.models.hub import find_model
from tailrace.monitoring.exporters import check_loggers
from tailrace.rollout.agents.loading import load_program
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.dataset import Dataset, UnusedSettings
from tailrace.rollout.data.messages import as_messages, for_rewards
from tailrace.rollout.rewards.builtin import BUILT_IN, answer_problem
from tailrace.rollout.rewards.scoring import Rewards, parts_for, unrouted

QUICK_SCAN_S, QUICK_IMAGES_S = 1.0, 5.0
MAX_TRIED_SOURCES = 32
_NOT_A_TASK = (
    f"the reward {REASONING_GYM} grades only its own tasks; give each reward its sources in "
    "reward.parts"
)


def check_quickly(recipe: Recipe, thorough: bool = False) -> Path:
    """Checks environment and data. Returns the folder with the model's config and tokenizer."""
    for name in recipe.run.env:
        if name not in os.environ:
            raise InputError(f"run.env names {name}, which is not set; export it")
    if recipe.cluster.launcher == "ray":
        _check_ray()
    check_loggers(recipe.metrics)
    check_data(recipe, thorough)
    return find_model(recipe.model, with_weights=needs_weights(recipe, thorough))


def _check_ray() -> None:
    remedy = "pip install 'ray>=2.52' on every node"
    if not importlib.util.find_spec("ray"):
        raise InputError(f'cluster.launcher="ray" needs its package: {remedy}')
    if tuple(map(int, version("ray").split(".")[:2])) < (2, 52):
        raise InputError(
            f"Ray {version('ray')} has no token authentication, so anyone who reaches its cluster "
            f"can run code there: {remedy}"
        )


def needs_weights(recipe: Recipe, checking: bool) -> bool:
    """Whether the weights must be on this machine. Not for a `check` of another machine's GPUs."""
    described = recipe.cluster.gpus or recipe.cluster.gpu_memory_gb
    return not (checking and described and recipe.model.device != "cpu")


def check_before_queueing(recipe: Recipe) -> Path:
    """The daemon's checks of a submitted job, in about a second. Returns the model's folder."""
    for key, engines in recipe.engine_sets().items():
        engine_point(engines.kind, f"{key}.kind")
    if recipe.run.dir:
        RunDir(recipe.run.dir).check_usable()
    folder = check_quickly(recipe)
    for section, model in recipe.second_models().items():
        find_model(model, f"{section}.name")
    check_reward(recipe, call=False)
    load_program(recipe.agent, is_patient=False)
    return folder


def check_data(recipe: Recipe, thorough: bool) -> None:
    """Checks that rows have a reward. Unless `thorough`, only a sample of a large set is read."""
    needs_part = recipe.has_reward and not recipe.agent.drivers
    sources: set[str | None] = set()
    saw_all, datasets, settings = True, _datasets(recipe), UnusedSettings(recipe)
    for dataset in datasets:
        began = time.monotonic()
        for index in dataset.scan(math.inf if thorough else QUICK_SCAN_S):
            item = dataset[index]
            if item.images and (thorough or time.monotonic() - began < QUICK_IMAGES_S):
                dataset.check_images(index, item)
            settings.note(dataset.source_of(index), item)
            sources.add(item.source)
            parts = parts_for(recipe, item.source).values()
            problems = [answer_problem(part.fn, item.answer) for part in parts if part.fn]
            is_task = is_gym_task(str(item.row.get("task")))
            if not is_task and any(part.fn == REASONING_GYM for part in parts):
                problems = [_NOT_A_TASK]
            if not parts and needs_part:
                problems = [unrouted(item.source)]
            for problem in filter(None, problems):
                raise InputError(f"{dataset.place(index)}: {problem}")
        saw_all &= thorough or time.monotonic() - began < QUICK_SCAN_S
    if saw_all:
        _check_sources(recipe, sources)
    settings.check([] if saw_all else datasets)


def _check_sources(recipe: Recipe, found: set[str | None]) -> None:
    """Catches a misspelt source: a reward part names one that no row has, and misses another."""
    named = {source: name for name, part in recipe.reward.parts.items() for source in part.sources}
    if (absent := sorted(named.keys() - found)) and (unnamed := found - named.keys()):
        raise InputError(
            f"reward.parts.{named[absent[0]]}.sources names {absent[0]!r}, which no row has; "
            f"no part names the data_source {shorten(', '.join(sorted(map(repr, unnamed))), 200)}"
        )


def first_row_lines(recipe: Recipe, formatted: str = "") -> list[str]:
    """Shows how row 0 was understood. `formatted` is its prompt as the model reads it."""
    item = Dataset.of(recipe)[0]
    rewards = ", ".join(
        shown(str(p.fn or p.model)) for p in parts_for(recipe, item.source).values()
    )
    return [
        f"row 0    prompt {formatted or shorten(repr(for_rewards(item.prompt)), 300)}",
        f"         answer {shorten(repr(item.answer), 80)}; source {item.source!r}; "
        f"reward {rewards or ('own' if recipe.has_reward else 'none')}",
    ]


def check_reward(recipe: Recipe, call: bool) -> None:
    """Imports custom rewards and filters in a child process. With `call`, also tries them."""
    custom = (part.fn and part.fn not in BUILT_IN for part in recipe.reward.all_parts().values())
    if any(custom) or ":" in recipe.algorithm.filter:
        # A made-up sample lacks what an agent would put into it.
        datasets = _datasets(recipe) if call and not recipe.agent.is_set else []
        asyncio.run(_try_reward(recipe, datasets))


async def _try_reward(recipe: Recipe, datasets: list[Dataset]) -> None:
    async def classify(part: str, samples: list[Sample]) -> list[Score]:
        return [Score(0.0)] * len(samples)  # No weights are loaded.

    rewards = Rewards(replace(recipe, reward=replace(recipe.reward, workers=1)), classify)
    try:
        await rewards.start()
        for dataset in datasets:
            # The first row of each source.
            indices = reversed(list(dataset.scan(QUICK_SCAN_S)))
            for index in [*{dataset[n].source: n for n in indices}.values()][:MAX_TRIED_SOURCES]:
                sample = _made_up_sample(dataset[index])
                score, _ = await rewards.score([sample] * 2, [None] * 2, index)
                if score.failure:
                    given = f"given the made-up answer {sample.text[:40]!r}"
                    raise InputError(f"{dataset.place(index)}: {score.detail}, {given}")
    finally:
        rewards.close()


def _made_up_sample(item: Item) -> Sample:
    text = "42" if item.answer is None else str(item.answer)
    return Sample(
        text=text,
        tokens=list(range(3, 11)),
        finished=True,
        row=item.row,
        messages=[*as_messages(for_rewards(item.messages)), {"role": "assistant", "content": text}],
        answer=item.answer,
        source=item.source,
        prompt=for_rewards(item.prompt),
        prompt_ids=list(range(3, 11)),
        prompt_text=item.question,
    )


def _datasets(recipe: Recipe) -> list[Dataset]:
    return [Dataset.of(recipe, name) for name in (None, *recipe.eval_sets())]
