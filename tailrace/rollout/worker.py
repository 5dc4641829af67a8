"""The rollout worker: it runs the groups that it is assigned on the engines that it owns."""

import asyncio
import gc
import socket
import tempfile
from pathlib import Path

import torch
from msgspec.structs import replace

from tailrace.core.errors import InputError, KilledError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch, ModelPlan, derive_seed
from tailrace.core.processes import STOP_SIGNALS
from tailrace.core.records import DEFAULT_POLICY, FileSource, WeightUpdate
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import peer_of, start_keepalive
from tailrace.dataflow.weights.files import write_weights
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.engines.protocol import Engine, EngineSpec, engine_class
from tailrace.models.decoder import Decoder
from tailrace.models.description import load_config
from tailrace.rollout.controller import EngineController, link_of
from tailrace.rollout.episodes import EpisodeRunner
from tailrace.rollout.evaluation import data_fingerprints
from tailrace.rollout.groups import GroupRunner
from tailrace.rollout.rewards.relay import Relay
from tailrace.rollout.tasks import run_together, task_group

# A worker's engines: one for each policy.


def make_engines(launch: Launch, index: int) -> dict[str, Engine]:
    """By policy. It must be called before the event loop starts."""
    return {
        plan.policy: engine_class(plan.engines[index].kind)(
            engine_spec(launch.of(plan.policy), index)
        )
        for plan in launch.plan.cast
    }


async def start_engines(launch: Launch, index: int, engines: dict[str, Engine]) -> None:
    """A frozen policy's engine then serves its model, since nobody will send it weights."""
    await run_together(each.start() for each in engines.values())
    for plan in launch.plan.cast:
        if plan.frozen and not plan.engines[index].abilities.starts_loaded:
            folder = Path(tempfile.mkdtemp(dir=launch.scratch), "version-0")
            await engines[plan.policy].fetch(_first_version(plan.model, folder))
            await engines[plan.policy].switch(0)


def engine_spec(launch: Launch, index: int) -> EngineSpec:
    plan, placement = launch.plan, launch.plan.placement
    shared = any(each in placement.engines[index] for each in placement.trainers)
    staging = plan.memory.weights * (placement.transport == "shared" and not plan.sends_adapter)
    others = plan.memory.trainer + plan.memory.beside_trainer + staging
    if plan.memory.gpu:
        others = plan.memory.others_beside(f"{plan.engines[index].kind} engine", "KV cache")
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
        scratch=tempfile.mkdtemp(prefix="", dir=launch.scratch),
        log=str(RunDir(launch.run_dir).log("engine", index)),
    )


def _first_version(model: ModelPlan, folder: Path) -> WeightUpdate:
    """A running server may hold other weights, so it is sent these as in a run."""
    cpu = torch.device("cpu")
    tensors = Decoder(model, cpu, None).parameters()
    weights = FlatWeights.allocate(layout_of(tensors, model.dtype), cpu)
    weights.fill(tensors)
    config = load_config(model.folder, model.overrides)
    config.dtype = model.dtype
    write_weights(weights, folder, config)
    return WeightUpdate(0, weights.layout, weights.checksum(), FileSource(str(folder)))


_COLLECT_AFTER_OBJECTS = 100_000
"""A collection walks the tokens of every episode in flight, so a large job can afford few."""
_LAST_WORDS_S = 0.2
"""For the last tokens to be sent, and for a signal that has ended the engine to arrive here too."""
_DISMISSAL_S = 20.0
"""A worker that has left is killed once the coordinator has read all that it sent."""


def run_worker(launch: Launch, index: int) -> None:
    engines = make_engines(launch, index)
    gc.set_threshold(_COLLECT_AFTER_OBJECTS)
    # Thousands of long answers that end together keep the event loop from reporting.
    every_s = min(1.0, launch.plan.recipe.cluster.heartbeat_timeout_s / 4)
    start_keepalive(launch, peer_of(launch, "pulse", index), every_s)

    async def serve() -> None:
        await Worker(launch, index, engines).run()

    asyncio.run(serve())


class Worker:
    """It has a link for each trained policy. Groups go over that of the run's own."""

    def __init__(self, launch: Launch, index: int, engines: dict[str, Engine]) -> None:
        plan, recipe = launch.plan, launch.plan.recipe
        self._launch, self._index, self._engines = launch, index, engines
        self._running: dict[tuple[int, int], asyncio.Task[None]] = {}
        links = {each.policy: link_of(launch.of(each.policy), index) for each in plan.trained}
        self._link, self._relay = links[DEFAULT_POLICY], Relay(links[DEFAULT_POLICY].send)
        self._runner = runner = EpisodeRunner(plan, self._relay.classify)
        prompts = runner.prompts(None, recipe.rollout.max_new_tokens)
        for key, fingerprint in data_fingerprints(recipe, prompts.dataset).items():
            if fingerprint != plan.fingerprints[key]:
                raise InputError(f"{key} has other contents than when the run began; restore it")
        generators = runner.generators(engines)
        self._groups = GroupRunner(recipe, runner, generators, prompts, self._link.send)
        self._hosts = [
            EngineController(launch.of(n), index, each, runner, engines)
            for n, each in links.items()
        ]

    async def run(self) -> None:
        """Serves until something fails for good, and raises that first cause.

        A stop signal may also have reached the engine, a reward's processes or a tool's, whose
        results are then not to be trusted. So the worker sends its tokens, and leaves.
        """
        serving, signalled = asyncio.create_task(self._serve()), asyncio.Event()

        def leave() -> None:
            if not signalled.is_set():
                signalled.set()
                serving.cancel()

        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, leave)
        await asyncio.wait([serving])
        await asyncio.sleep(_LAST_WORDS_S)
        if not signalled.is_set():
            return serving.result()
        await self._link.send(m.Leave())
        await asyncio.sleep(_DISMISSAL_S)
        raise KilledError("it was asked to end by a signal")

    async def _serve(self) -> None:
        engines, machine = self._engines.values(), socket.gethostname()
        try:
            starting = start_engines(self._launch, self._index, self._engines)
            await run_together([starting, self._runner.start()])
            pids = (pid for each in engines for pid in each.pids())
            processes = [RoleProcess("engine", self._index, pid, machine) for pid in pids]
            await run_together(host.greet(processes) for host in self._hosts)
            loops = [
                *map(self._take_orders, self._hosts),
                *map(EngineController.report_load, self._hosts),
            ]
            await run_together([*(each.watch() for each in engines), *loops])
        finally:
            await self._runner.close()

    async def _take_orders(self, host: EngineController) -> None:
        async with task_group() as tasks:
            while True:
                match await host.link.receive():
                    case m.Assign(group, attempt) as assign:
                        self._start(
                            (group.id, attempt), tasks.create_task(self._groups.run(assign))
                        )
                    case m.Recall(group, attempt):
                        tasks.create_task(self._hand_back(group, attempt))
                    case m.Classified() as answer:
                        self._relay.deliver(answer)
                    case order:
                        host.obey(order, tasks)

    def _start(self, key: tuple[int, int], task: asyncio.Task[None]) -> None:
        self._running[key] = task
        task.add_done_callback(lambda _: self._running.pop(key))

    async def _hand_back(self, group: int, attempt: int) -> None:
        if task := self._running.get((group, attempt)):
            task.cancel()  # Its episodes store the tokens that they have.
            await asyncio.wait([task])
        await self._link.send(m.Returned(group, attempt))
