"""A trained policy's engine as the coordinator sees it: its weights, its load, its evaluations."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from tailrace.core.errors import RunError, describe
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch
from tailrace.core.records import WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import AsyncLink, peer_of
from tailrace.dataflow.weights.download import Download
from tailrace.engines.protocol import Engine, Health
from tailrace.rollout.episodes import EpisodeRunner
from tailrace.rollout.evaluation import Evaluation

REPORT_EVERY_S = 0.25
LOOKS_PER_REPORT = 10
"""A change between busy and idle is reported at the next look, for the timeline."""


def link_of(launch: Launch, index: int) -> AsyncLink:
    return AsyncLink(launch.address, peer_of(launch, "rollout", index), key=launch.key)


class EngineController:
    def __init__(
        self,
        launch: Launch,
        index: int,
        link: AsyncLink,
        runner: EpisodeRunner,
        engines: dict[str, Engine],
    ) -> None:
        plan = self._plan = launch.plan
        self.link, self._runner, self._engine = link, runner, engines[plan.policy]
        self._settings = plan.engines[index]
        folder = Path(launch.scratch, "weights")
        self._download = Download(link.send, folder) if launch.remote else None
        broadcast = plan.placement.transport != "file"
        self._wire = self._settings.abilities.broadcast if broadcast else None
        self._evaluations = {e.name: Evaluation(plan, e, runner, engines) for e in plan.evals}
        self._reported_eval_tokens = 0

    async def greet(self, processes: list[RoleProcess]) -> None:
        recipe = self._plan.recipe
        # A run that starts from a checkpoint has another version 0 than the model's folder.
        loaded = self._settings.abilities.starts_loaded and not recipe.checkpoint.start_from
        version, ranks = 0 if loaded else None, self._engine.ranks()
        slots = self._slots(self._engine.health())
        await self.link.send(m.WorkerReady(slots, processes, version, self._wire, ranks))

    def obey(self, order: m.Message, tasks: asyncio.TaskGroup) -> None:
        match order:
            case m.Fetch(_, update):
                tasks.create_task(self._fetch(update))
            case m.Switch(version):
                tasks.create_task(self._switch(version))
            case m.Evaluate(version, sets):
                tasks.create_task(self._evaluate(version, sets))
            case m.Part(data) if self._download:
                self._download.parts.put_nowait(data)

    async def _fetch(self, update: WeightUpdate) -> None:
        try:
            if self._download:
                update = replace(update, source=await self._download.fetch(update.version))
            await self._engine.fetch(update)
        except RunError as error:
            if self._wire not in (None, "flat"):
                raise  # A server's weights may be half overwritten.
            await self.link.send(m.FetchFailed(describe(error)))
        else:
            await self.link.send(m.Fetched(update.version))

    async def _switch(self, version: int) -> None:
        await self._engine.switch(version)
        await self.link.send(m.Switched(version))

    async def _evaluate(self, version: int, sets: tuple[str, ...]) -> None:
        for name in sets:
            result = await self._evaluations[name].run(version, self._settings.max_sequences)
            await self.link.send(self._load())
            await self.link.send(result)

    async def report_load(self) -> None:
        while True:
            busy = self._busy()
            await self.link.send(self._load())
            for _ in range(LOOKS_PER_REPORT):
                await asyncio.sleep(REPORT_EVERY_S / LOOKS_PER_REPORT)
                if self._busy() != busy:
                    break

    def _slots(self, health: Health) -> int:
        """Groups for twice what the engine runs at once, so it stays full while some are scored."""
        sequences = health.slots or self._settings.max_sequences
        return -(-2 * sequences // self._plan.recipe.rollout.group_size)

    def _busy(self) -> tuple[bool, bool]:
        health = self._engine.health()
        return health.running + health.queued > 0, self._runner.rewards.pending > 0

    def _load(self) -> m.Heartbeat:
        health, scoring = self._engine.health(), self._runner.rewards.pending
        tokens = sum(each.generated_tokens for each in self._evaluations.values())
        new, self._reported_eval_tokens = tokens - self._reported_eval_tokens, tokens
        engine, agent = (health.running, health.queued), self._runner.agent
        done = health.work_done, self._runner.rewards.scored
        acting, most = agent.playing if agent else 0, self._settings.max_sequences
        crowded = health.slots if health.slots and health.slots < min(most, sum(engine)) else 0
        slots = self._slots(health)
        return m.Heartbeat(*engine, scoring, *done, new, health.paused_s, acting, slots, crowded)
