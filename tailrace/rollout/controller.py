"""Starting a worker's engines, one for each policy, and updating, evaluating and reporting them."""

import asyncio
import tempfile
from pathlib import Path
from typing import cast

import torch
from msgspec.structs import replace

from tailrace.core.columns import recorded_columns
from tailrace.core.errors import RunError, describe
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch, ModelPlan, derive_seed
from tailrace.core.rundir import RunDir
from tailrace.core.updates import WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import AsyncLink, peer_of
from tailrace.dataflow.weights.files import write_update
from tailrace.dataflow.weights.flat import FlatWeights
from tailrace.dataflow.weights.transport import transport_of, update_origin
from tailrace.engines.protocol import Engine, EngineSpec, Health, engine_class
from tailrace.models.decoder import Decoder
from tailrace.models.published import origin_of
from tailrace.rollout.episodes import EpisodeRunner
from tailrace.rollout.evaluation import Evaluation
from tailrace.rollout.tasks import run_together
from tailrace.rollout.turns import TurnTaker

REPORT_EVERY_S = 0.25
POLLS_PER_REPORT = 10
"""A change between busy and idle is reported at the next poll, to keep the timeline exact."""


def link_of(launch: Launch, index: int) -> AsyncLink:
    return AsyncLink(launch.address, peer_of(launch, "rollout", index), key=launch.key)


class EngineController:
    """Obeys the coordinator's orders about one policy's engine, and reports the engine's load."""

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
        transport, abilities = transport_of(launch), self._settings.abilities
        self._audience = transport.audience(abilities)
        self._has_spare_buffer = transport.has_spare_buffer(abilities)
        downloader, folder = transport.downloader, Path(launch.scratch, "weights")
        self._download = downloader(link.send, folder) if downloader else None
        self._evaluations = {e.name: Evaluation(plan, e, runner, engines) for e in plan.evals}
        self._reported_eval_tokens = 0
        # With `start_from`, version 0 is not what the engine has loaded from the model's folder.
        loaded = abilities.starts_loaded and not plan.recipe.checkpoint.start_from
        self._first_version = 0 if loaded else None
        self._turns = self._engine if isinstance(self._engine, TurnTaker) else None

    @property
    def is_holding_requests(self) -> bool:
        return self._turns is not None and self._turns.is_holding

    async def await_turn(self) -> None:
        """Returns when the engine may start, which a colocated one may not beside the trainer."""
        if self._turns:
            await self.link.send(m.Asleep())
            order = await self.link.receive()
            assert isinstance(order, m.Wake)
            self._turns.started(self._first_version, order.version)

    async def greet(self, processes: list[RoleProcess]) -> None:
        version, ranks = self._first_version, self._engine.ranks()
        slots = self._slots(self._engine.health())
        await self.link.send(
            m.WorkerReady(slots, processes, version, self._audience, ranks, self._has_spare_buffer)
        )

    @m.handles(m.Ack)
    async def _acknowledged(self, order: m.Ack) -> None:
        """Does nothing. On receiving it, the link has checked that no earlier order was lost."""

    @m.handles(m.Part)
    async def _part(self, order: m.Part) -> None:
        if self._download:
            self._download.parts.put_nowait(order.data)

    @m.handles(m.Fetch)
    async def _fetch(self, order: m.Fetch) -> None:
        # On a remote worker's host, the model's folder has another path.
        layout = replace(order.update.layout, origin=update_origin(self._plan))
        update = replace(order.update, layout=layout)
        try:
            if self._download:
                update = replace(update, source=await self._download.fetch(update.version))
            await self._engine.fetch(update)
        except RunError as error:
            if not self._has_spare_buffer:
                raise  # A server's weights may be half overwritten.
            await self.link.send(m.FetchFailed(describe(error)))
        else:
            await self.link.send(m.Fetched(update.version))

    @m.handles(m.Switch)
    async def _switch(self, order: m.Switch) -> None:
        await self._engine.switch(order.version)
        await self.link.send(m.Switched(order.version))

    @m.handles(m.Sleep)
    async def _sleep(self, order: m.Sleep) -> None:
        await self._engine.sleep()
        await self.link.send(self._load())
        await self.link.send(m.Asleep())

    @m.handles(m.Wake)
    async def _wake(self, order: m.Wake) -> None:
        assert self._turns
        await self._turns.wake_for(order.version)

    @m.handles(m.Evaluate)
    async def _evaluate(self, order: m.Evaluate) -> None:
        for name in order.sets:
            result = await self._evaluations[name].run(order.version, self._settings.max_sequences)
            await self.link.send(self._load())
            await self.link.send(result)

    async def report_load(self) -> None:
        while True:
            busy = self._busy()
            await self.link.send(self._load())
            for _ in range(POLLS_PER_REPORT):
                await asyncio.sleep(REPORT_EVERY_S / POLLS_PER_REPORT)
                if self._busy() != busy:
                    break

    def _slots(self, health: Health) -> int:
        """How many groups to take: twice the engine's batch, so it stays full during scoring."""
        sequences = health.slots or self._settings.max_sequences
        return -(-2 * sequences // self._plan.recipe.rollout.group_size)

    def _busy(self) -> tuple[bool, bool]:
        health = self._engine.health()
        return health.running + health.queued > 0, self._runner.rewards.pending > 0

    def _load(self) -> m.Heartbeat:
        health, rewards, agent = self._engine.health(), self._runner.rewards, self._runner.agent
        tokens = sum(each.generated_tokens for each in self._evaluations.values())
        new, self._reported_eval_tokens = tokens - self._reported_eval_tokens, tokens
        wanted = min(self._settings.max_sequences, health.running + health.queued)
        return m.Heartbeat(
            health.running,
            health.queued,
            scoring=rewards.pending,
            work_done=health.work_done,
            scored=rewards.scored,
            eval_tokens=new,
            paused_s=health.paused_s,
            acting=agent.playing if agent else 0,
            slots=self._slots(health),
            cache_limit=health.slots if health.slots and health.slots < wanted else 0,
            accepted_draft_tokens=health.accepted_draft_tokens,
        )


def make_engines(launch: Launch, index: int) -> dict[str, Engine]:
    """Makes the worker's engine of each policy. Call it before the event loop starts."""
    engines = {}
    for name, plan in launch.run.policies.items():
        engine = engine_class(plan.engines[index].kind)(engine_spec(launch.of(name), index))
        if plan.is_colocated:
            engine = cast(Engine, TurnTaker(engine, plan.recipe.weights.timeout_s))
        engines[name] = engine
    return engines


async def start_engines(launch: Launch, index: int, engines: dict[str, Engine]) -> None:
    """Starts them, and gives a frozen policy's server its weights, since no sender will."""
    await run_together(each.start() for each in engines.values())
    for plan in launch.run.policies.values():
        if plan.frozen and not plan.engines[index].abilities.starts_loaded:
            folder = Path(tempfile.mkdtemp(dir=launch.scratch), "version-0")
            await engines[plan.policy].fetch(_first_version(plan.model, folder))
            await engines[plan.policy].switch(0)


def engine_spec(launch: Launch, index: int) -> EngineSpec:
    plan, placement = launch.plan, launch.plan.placement
    shared = any(each in placement.engines[index] for each in placement.trainers)
    others = plan.memory.trainer + plan.memory.beside_trainer
    if transport_of(launch).stages_on_device and not plan.sends_adapter:
        others += plan.memory.weights
    if plan.memory.gpu:
        others = plan.memory.others_beside(f"{plan.engines[index].kind} engine", "KV cache")
    return EngineSpec(
        index=index,
        engine=plan.engines[index],
        model=plan.model,
        lora=plan.lora if plan.sends_adapter else None,
        devices=placement.engines[index],
        reserved_bytes=others if shared else 0,
        colocated=plan.is_colocated,
        weights=replace(plan.recipe.weights, transport=placement.transport),
        threads=placement.threads,
        seed=derive_seed(plan.recipe.run.seed, "engine", index),
        scratch=tempfile.mkdtemp(prefix="", dir=launch.scratch),
        log=str(RunDir(launch.run_dir).log("engine", index)),
        columns=tuple(each.name for each in recorded_columns(plan.recipe, not plan.frozen)),
        sampling=plan.recipe.rollout.sampling,
        images=launch.images,
        has_turns=plan.recipe.agent.is_set,
    )


def _first_version(model: ModelPlan, folder: Path) -> WeightUpdate:
    """Writes the model's weights as version 0, since a running server may hold other weights."""
    decoder = Decoder(model, torch.device("cpu"), None)
    weights = FlatWeights.copy_of(decoder.parameters(), model.dtype, origin_of(model))
    return write_update(0, weights, folder)
