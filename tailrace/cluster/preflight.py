"""The checks that need no torch, so that most mistakes are reported within a second."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from tailrace.core.config import Recipe
from tailrace.core.errors import InputError
from tailrace.core.records import Sample
from tailrace.rollout.datasets import Dataset, Row
from tailrace.rollout.reward_pool import RewardPool
from tailrace.rollout.rewards import BUILT_IN, row_problem


def check_data(recipe: Recipe) -> None:
    """Reads every row of every dataset."""
    evaluation = [Dataset(each.data, "test") for each in recipe.eval_sets().values()]
    for dataset in [Dataset(recipe.data.train), *evaluation]:
        for index, row in enumerate(dataset):
            if problem := row_problem(recipe.reward.fn, row):
                raise dataset.error(index, problem)


def check_reward(recipe: Recipe, call: bool) -> None:
    """Imports the user's reward in a process of its own and, with `call`, tries it on row 0."""
    if recipe.reward.fn in BUILT_IN:
        return
    row = Dataset(recipe.data.train)[0] if call else None
    # In a thread, since the caller's may already run an event loop, as a notebook's does.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _try_reward(recipe, row)).result()


async def _try_reward(recipe: Recipe, row: Row | None) -> None:
    pool = RewardPool(replace(recipe.reward, workers=1), quiet=True)
    try:
        await pool.start()
        if row is not None:
            text = str(row.get("answer", "42"))
            score = await pool.score(Sample(text, list(range(3, 11)), True, row), row=0)
            if score.failure:
                raise InputError(f"{score.detail} (given the made-up answer {text[:40]!r})")
    finally:
        pool.close()
