"""The rollout worker: it runs the groups that it is assigned on the engine that it owns."""

import asyncio
import socket
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import EvalPlan, Launch, Plan
from tailrace.core.records import Sampling, WeightUpdate
from tailrace.core.rundir import RunDir
from tailrace.core.seeds import derive_seed
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import AsyncLink, Peer
from tailrace.engines.protocol import Engine, EngineSpec
from tailrace.engines.registry import engine_class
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
    engine = engine_class(launch.plan.engines[index].kind)(engine_spec(launch, index))

    async def serve() -> None:
        link = AsyncLink(launch.address, Peer("rollout", index))
        await Worker(launch.plan, index, engine, link).run()

    asyncio.run(serve())


def engine_spec(launch: Launch, index: int) -> EngineSpec:
    plan, placement = launch.plan, launch.plan.placement
    shared = placement.trainers[0] in placement.engines[index]
    others = plan.memory.trainer + plan.memory.reference * bool(plan.recipe.algorithm.kl_coef)
    scratch = Path(launch.scratch, f"e{index}")
    scratch.mkdir(exist_ok=True)
    return EngineSpec(
        index=index,
        engine=plan.engines[index],
        model=plan.model,
        lora=plan.lora if plan.sends_adapter else None,
        devices=placement.engines[index],
        reserved_bytes=others if shared else 0,
        weights=replace(plan.recipe.weights, transport=placement.transport),
        threads=placement.threads,
        seed=derive_seed(plan.recipe.run.seed, "engine", index),
        scratch=str(scratch),
        log=str(RunDir(launch.run_dir).log("engine", index)),
    )


class Worker:
    def __init__(self, plan: Plan, index: int, engine: Engine, link: AsyncLink) -> None:
        recipe = plan.recipe
        self._plan, self._index, self._engine, self._link = plan, index, engine, link
        self._max_sequences = plan.engines[index].max_sequences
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
            case m.Fetch(_, update):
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
            result = await self._evaluations[name].run(version, self._max_sequences)
            await self._link.send(self._load())
            await self._link.send(result)

    async def _report_load(self) -> None:
        while True:
            await self._link.send(self._load())
            await asyncio.sleep(REPORT_EVERY_S)

    def _load(self) -> m.Load:
        health, scoring = self._engine.health(), self._rewards.pending
        tokens = sum(each.generated_tokens for each in self._evaluations.values())
        done = health.work_done + self._rewards.scored
        return m.Load(health.running, health.queued, scoring, done, tokens)

    def _greeting(self) -> m.WorkerReady:
        # Twice what the engine runs at once, so that it stays full while groups are being scored.
        slots = -(-2 * self._max_sequences // self._plan.recipe.rollout.group_size)
        host = socket.gethostname()
        processes = [RoleProcess("engine", self._index, pid, host) for pid in self._engine.pids()]
        return m.WorkerReady(slots, processes, self._engine.ranks())

    def _generator(self, sampling: Sampling, max_new_tokens: int) -> Generator:
        segment_tokens = self._plan.recipe.rollout.segment_tokens
        return Generator(self._engine, self._plan.model, sampling, max_new_tokens, segment_tokens)

    def _prompts(self, dataset: Dataset, new_tokens: int | None) -> Prompts:
        return Prompts(dataset, self._tokenizer, self._plan.model.context, new_tokens)

    def _evaluation(self, plan: EvalPlan) -> Evaluation:
        prompts = self._prompts(Dataset(plan.data, "test"), None)
        generator = self._generator(plan.sampling, plan.max_new_tokens)
        return Evaluation(plan, prompts, self._episode, generator, self._plan.recipe.run.seed)
