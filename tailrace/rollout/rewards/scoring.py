"""Scoring samples with all the parts of a recipe's reward."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from tailrace.core.objects.pickles import shown
from tailrace.core.recipe.config import Recipe, RewardPart
from tailrace.core.recipe.schema import is_gym_task
from tailrace.core.records import Rejection, Sample, Score
from tailrace.rollout.rewards.pool import RewardPool
from tailrace.rollout.rewards.process import LoadFunctions
from tailrace.rollout.rewards.styles import combine, failed
from tailrace.rollout.tasks import run_together

Classify = Callable[[str, list[Sample]], Awaitable[list[Score]]]
"""Has the reward model of the named part score these samples."""


def parts_for(recipe: Recipe, source: str | None) -> dict[str, RewardPart]:
    parts = recipe.reward.all_parts().items()
    return {name: part for name, part in parts if not part.sources or source in part.sources}


def unrouted(source: str | None) -> str:
    return f"no part of reward.parts has {source!r} among its sources"


class Rewards:
    """Scores samples with each part of the reward, and sums the weighted results.

    Functions run in the processes of a `RewardPool`, and reward models in their stage.
    """

    def __init__(self, recipe: Recipe, classify: Classify) -> None:
        self.pending = self.scored = 0
        self._recipe, self._classify = recipe, classify
        self._filter = recipe.algorithm.filter if ":" in recipe.algorithm.filter else None
        tasks = list(filter(is_gym_task, recipe.data_names()))
        self._pool = RewardPool(
            LoadFunctions(recipe.reward, self._filter, tasks), recipe.stall_timeout_s
        )

    async def start(self) -> None:
        """Raises InputError if a function cannot be loaded."""
        await self._pool.start()

    def close(self) -> None:
        self._pool.close()

    def needs_whole_groups(self, source: str | None) -> bool:
        """Whether a function takes a batch, and so may compare the samples of a prompt."""
        return not self._pool.loaded.batched.isdisjoint(parts_for(self._recipe, source))

    async def score(self, samples: list[Sample], own: list[Score | None], row: int) -> list[Score]:
        """Scores samples of one row. `own` has the score that each episode returned, if any.

        A call that fails gives a score without a reward, which names the function and the row.
        """
        parts = parts_for(self._recipe, samples[0].source)
        self.pending += len(samples)
        try:
            results = await run_together(self._part(n, p, samples, row) for n, p in parts.items())
        finally:
            self.pending -= len(samples)
        self.scored += len(samples)
        scores = []
        for sample, episode, *found in zip(samples, own, *results, strict=True):
            terms = {n: (p.weight, s) for (n, p), s in zip(parts.items(), found, strict=True)}
            if episode:
                terms["episode" if terms else ""] = 1.0, episode
            score = combine(terms) if terms else self._without_any(sample)
            if score.failure and not any(each.failure for _, each in terms.values()):
                score = replace(score, detail=f"no reward for row {row}: {score.detail}")
            scores.append(score)
        return scores

    async def judge(self, scores: list[Score], row: int) -> Rejection | None:
        """Why the user's custom filter rejects a whole group, if it does."""
        group = [each.fields() for each in scores if each.reward is not None]
        if not self._filter or not group:
            return None
        verdict = (await self._pool.call(None, group, row))[0]
        if verdict.failure:
            return Rejection(
                "error", f"filter {shown(self._filter)} failed on row {row}: {verdict.detail}"
            )
        return (
            None
            if verdict.reward
            else Rejection("filtered", f"{shown(self._filter)} returned False")
        )

    def _without_any(self, sample: Sample) -> Score:
        """The score of a sample that no reward applies to, and whose episode returned none."""
        recipe = self._recipe
        if recipe.teacher.name and not recipe.reward.all_parts():
            taught = (e.reward or name for name, e in recipe.policies.items() if e.teacher.name)
            reward = recipe.agent.limit_reward if recipe.agent.fn and not sample.finished else 0.0
            return Score(reward, dict.fromkeys(taught, reward))  # The teacher gives the signal.
        if not recipe.agent.drivers:
            return failed(unrouted(sample.source))
        if sample.finished:
            return failed(
                f"agent.{recipe.agent.drivers[0]} returned none, and no reward.fn applies"
            )
        return Score(recipe.agent.limit_reward)  # A limit ended it before it could return.

    async def _part(
        self, name: str, part: RewardPart, samples: list[Sample], row: int
    ) -> list[Score]:
        if part.model:
            read = [replace(s, transcript=None) if part.answer_only else s for s in samples]
            scores = await self._classify(name, read)
        elif name in self._pool.loaded.batched:
            scores = await self._pool.call(name, samples, row)
        else:
            singly = await run_together(self._pool.call(name, [each], row) for each in samples)
            scores = [each for (each,) in singly]
        where = f"reward {shown(str(part.fn or part.model))} failed on row {row}"
        return [replace(s, detail=f"{where}: {s.detail}") if s.failure else s for s in scores]
