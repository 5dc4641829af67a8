"""The rollout worker: it runs the groups that it is assigned on the engine that it owns."""

import asyncio
import socket
from collections.abc import Coroutine
from typing import Any

from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import EvalPlan, Launch, Plan
from tailrace.core.records import Sampling, WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import AsyncLink, Peer
from tailrace.engines.builtin.adapter import BuiltinEngine
from tailrace.engines.protocol import Engine, EngineSpec
from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.datasets import Dataset
from tailrace.rollout.episodes import GroupRunner, SingleTurn
from tailrace.rollout.evaluation import Evaluation
from tailrace.rollout.generation import Generator
from tailrace.rollout.prompts import Prompts
from tailrace.rollout.reward_pool import RewardPool
from tailrace.rollout.tasks import run_together, task_group

REPORT_EVERY_S = 0.25


def run_worker(launch: Launch, index: int) -> None:
    engine = BuiltinEngine(engine_spec(launch.plan, index))

    async def serve() -> None:
        link = AsyncLink(launch.address, Peer("rollout", index))
        await Worker(launch.plan, index, engine, link).run()

    asyncio.run(serve())


def engine_spec(plan: Plan, index: int) -> EngineSpec:
    return EngineSpec(
        index=index,
        model=plan.model,
        device=plan.placement.engines[index],
        shares_device=plan.placement.engines[index] == plan.placement.trainer,
        on_update=plan.recipe.engine.on_update,
        max_sequences=plan.max_sequences,
        prefill_tokens=plan.recipe.engine.prefill_tokens,
        weights_timeout_s=plan.recipe.weights.timeout_s,
        threads=plan.placement.threads,
    )


class Worker:
    def __init__(self, plan: Plan, index: int, engine: Engine, link: AsyncLink) -> None:
        recipe = plan.recipe
        self._plan, self._index, self._engine, self._link = plan, index, engine, link
        self._tokenizer = Tokenizer(plan.model.folder, recipe.data.chat)
        self._rewards = RewardPool(recipe.reward)
        self._episode = SingleTurn(self._tokenizer, self._rewards)
        self._groups = GroupRunner(
            self._episode,
            self._generator(Sampling(recipe.rollout.temperature), plan.max_new_tokens),
            self._prompts(Dataset(recipe.data.train), recipe.rollout.max_new_tokens),
            link.send,
            recipe.run.seed,
            recipe.rollout.timeout_s,
        )
        self._evaluations = {each.name: self._evaluation(each) for each in plan.evals}

    async def run(self) -> None:
        """Serves until something fails for good, and raises that first cause."""
        try:
            await run_together([self._engine.start(), self._rewards.start()])
            await self._link.send(self._greeting())
            await run_together([self._engine.watch(), self._report_load(), self._take_orders()])
        finally:
            self._rewards.close()

    async def _take_orders(self) -> None:
        async with task_group() as tasks:
            while True:
                tasks.create_task(self._obey(await self._link.receive()))

    def _obey(self, message: m.Message) -> Coroutine[Any, Any, None]:
        match message:
            case m.Assign():
                return self._groups.run(message)
            case m.Fetch(update):
                return self._fetch(update)
            case m.Switch(version):
                return self._switch(version)
            case m.Evaluate(version, sets):
                return self._evaluate(version, sets)
        raise ValueError(f"a rollout worker cannot obey {type(message).__name__}")

    async def _fetch(self, update: WeightUpdate) -> None:
        await self._engine.fetch(update)
        await self._link.send(m.Fetched(update.version))

    async def _switch(self, version: int) -> None:
        await self._engine.switch(version)
        await self._link.send(m.Switched(version))

    async def _evaluate(self, version: int, sets: tuple[str, ...]) -> None:
        for name in sets:
            result = await self._evaluations[name].run(version, self._plan.max_sequences)
            await self._link.send(self._load())
            await self._link.send(result)

    async def _report_load(self) -> None:
        while True:
            await self._link.send(self._load())
            await asyncio.sleep(REPORT_EVERY_S)

    def _load(self) -> m.Load:
        health, scoring = self._engine.health(), self._rewards.pending
        tokens = sum(each.generated_tokens for each in self._evaluations.values())
        done = health.decode_steps + self._rewards.scored
        return m.Load(health.running, health.queued, scoring, done, tokens)

    def _greeting(self) -> m.WorkerReady:
        # Twice what the engine runs at once, so that it stays full while groups are being scored.
        slots = -(-2 * self._plan.max_sequences // self._plan.recipe.rollout.group_size)
        host = socket.gethostname()
        processes = [RoleProcess("engine", self._index, pid, host) for pid in self._engine.pids()]
        return m.WorkerReady(slots, processes)

    def _generator(self, sampling: Sampling, max_new_tokens: int) -> Generator:
        segment_tokens = self._plan.recipe.rollout.segment_tokens
        return Generator(self._engine, self._plan.model, sampling, max_new_tokens, segment_tokens)

    def _prompts(self, dataset: Dataset, new_tokens: int | None) -> Prompts:
        return Prompts(dataset, self._tokenizer, self._plan.model.context, new_tokens)

    def _evaluation(self, plan: EvalPlan) -> Evaluation:
        prompts = self._prompts(Dataset(plan.data, "test"), None)
        generator = self._generator(plan.sampling, plan.max_new_tokens)
        return Evaluation(plan, prompts, self._episode, generator, self._plan.recipe.run.seed)
