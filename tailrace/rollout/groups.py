"""Running an assigned group, and writing it to the coordinator as it grows."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tailrace.core.errors import describe
from tailrace.core.plan import derive_seed
from tailrace.core.processes import time_limit
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import Outcome, Sampling
from tailrace.dataflow import messages as m
from tailrace.engines.protocol import RequestError
from tailrace.rollout.data.prompts import Prompts, TooLongError
from tailrace.rollout.episodes import EpisodeRunner, Task
from tailrace.rollout.recorder import EpisodeRecorder, Generator


@dataclass(frozen=True, slots=True)
class GroupRunner:
    recipe: Recipe
    runner: EpisodeRunner
    generators: dict[str, Generator]
    prompts: Prompts
    send: Callable[[m.Message], Awaitable[None]]

    async def run(self, assign: m.Assign) -> None:
        """Finishes the group's unscored episodes, or tells the coordinator why it could not."""
        abandon = partial(m.Abandon, assign.group.id, assign.attempt)
        timeout_s = self.recipe.rollout.timeout_s
        try:
            async with time_limit(timeout_s):
                await self._play(assign)
        except TooLongError as error:
            if self.recipe.data.overlong != "skip":
                raise
            await self.send(abandon("too_long", error.problem, False))
        except RequestError as error:
            await self.send(abandon("error", describe(error), True))
        except TimeoutError:
            detail = f"row {assign.group.row} took over {timeout_s} s (rollout.timeout_s)"
            await self.send(abandon("timeout", detail, False))

    async def _play(self, assign: m.Assign) -> None:
        group, seed = assign.group, self.recipe.run.seed
        scores = {n: each.outcome.score for n, each in enumerate(group.episodes) if each.outcome}

        async def write(number: int, kind: Callable[..., m.Write], *fields: Any) -> None:
            await self.send(kind(group.id, assign.attempt, number, *fields))

        async def scored(number: int, outcome: Outcome) -> None:
            scores[number], veto = outcome.score, None
            if len(scores) == len(group.episodes):
                in_order = [scores[n] for n in sorted(scores) if group.episodes[n].use == "train"]
                veto = await self.runner.rewards.judge(in_order, group.row)
            await write(number, m.Scored, outcome, veto)

        greedy = {
            n: replace(e, sampling=Sampling(temperature=0)) for n, e in self.generators.items()
        }
        recorders = {
            n: EpisodeRecorder(
                each,
                greedy if each.use == "baseline" else self.generators,
                derive_seed(seed, "rollout", group.id, n),
                partial(write, n),
            )
            for n, each in enumerate(group.episodes)
            if n not in scores
        }
        problem = Task(group.row, *self.prompts[group.row], derive_seed(seed, "group", group.id))
        await self.runner.play(problem, recorders, scored)
