"""Checks of the data and the reward. They need no torch."""

import asyncio

from msgspec.structs import replace

from tailrace.core.config import Recipe
from tailrace.core.errors import InputError
from tailrace.core.records import Sample
from tailrace.rollout.datasets import Dataset
from tailrace.rollout.reward_pool import RewardPool
from tailrace.rollout.rewards import BUILT_IN, row_problem


def check_data(recipe: Recipe) -> None:
    """Reads every row of every dataset."""
    for dataset in _datasets(recipe):
        for index, row in enumerate(dataset):
            if problem := row_problem(recipe.reward.fn, row):
                raise dataset.error(index, problem)


def check_reward(recipe: Recipe, call: bool) -> None:
    """Imports the user's reward in a process of its own. With `call`, tries it on each dataset."""
    if recipe.reward.fn not in BUILT_IN:
        asyncio.run(_try_reward(recipe, _datasets(recipe) if call else []))


async def _try_reward(recipe: Recipe, datasets: list[Dataset]) -> None:
    pool = RewardPool(replace(recipe.reward, workers=1))
    try:
        await pool.start()
        for dataset in datasets:
            text = str(dataset[0].get("answer", "42"))
            score = await pool.score(Sample(text, list(range(3, 11)), True, dataset[0]), row=0)
            if score.failure:
                given = f"given the made-up answer {text[:40]!r}"
                raise InputError(f"{dataset.source}: {score.detail}, {given}")
    finally:
        pool.close()


def _datasets(recipe: Recipe) -> list[Dataset]:
    evaluation = [Dataset(each.data, "test") for each in recipe.eval_sets().values()]
    return [Dataset(recipe.data.train), *evaluation]
