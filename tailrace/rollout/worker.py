"""The rollout worker: it runs the groups that it is assigned on the engines that it owns."""

import asyncio
import gc
import socket

from tailrace.core.errors import InputError, KilledError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch
from tailrace.core.processes import STOP_SIGNALS
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import peer_of, start_keepalive
from tailrace.engines.protocol import Engine
from tailrace.rollout.controller import EngineController, link_of, make_engines, start_engines
from tailrace.rollout.episodes import EpisodeRunner
from tailrace.rollout.evaluation import data_fingerprints
from tailrace.rollout.groups import GroupRunner
from tailrace.rollout.rewards.stage import RewardModelClient
from tailrace.rollout.tasks import run_together, task_group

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
        links = {each.policy: link_of(launch.of(each.policy), index) for each in launch.run.trained}
        self._link = links[plan.policy]
        self._reward_models = RewardModelClient(self._link.send)
        self._runner = runner = EpisodeRunner(launch.run, self._reward_models.classify)
        prompts = runner.prompts(None, recipe.rollout.max_new_tokens)
        for key, fingerprint in data_fingerprints(recipe, prompts.dataset).items():
            if fingerprint != plan.fingerprints[key]:
                raise InputError(f"{key} has other contents than when the run began; restore it")
        generators = runner.generators(engines)
        self._groups = GroupRunner(recipe, runner, generators, prompts, self._link.send)
        self._controllers = [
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
            await run_together(each.greet(processes) for each in self._controllers)
            loops = [
                *map(self._take_orders, self._controllers),
                *map(EngineController.report_load, self._controllers),
            ]
            await run_together([*(each.watch() for each in engines), *loops])
        finally:
            await self._runner.close()

    async def _take_orders(self, controller: EngineController) -> None:
        """Obeys each order of one link in a task of its own. The tasks start in order."""
        handlers = m.handlers_of(self, controller, self._reward_models)
        async with task_group() as tasks:
            while True:
                order = await controller.link.receive()
                tasks.create_task(handlers[type(order)](order))

    @m.handles(m.Assign)
    async def _run_group(self, assign: m.Assign) -> None:
        key, task = (assign.group.id, assign.attempt), asyncio.current_task()
        assert task
        self._running[key] = task
        try:
            await self._groups.run(assign)
        finally:
            del self._running[key]

    @m.handles(m.Recall)
    async def _hand_back(self, recall: m.Recall) -> None:
        group, attempt = recall.group, recall.attempt
        if task := self._running.get((group, attempt)):
            task.cancel()  # Its episodes store the tokens that they have.
            await asyncio.wait([task])
        await self._link.send(m.Returned(group, attempt))
