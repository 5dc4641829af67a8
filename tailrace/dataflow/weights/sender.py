"""The sender's process: it moves staged weights to the engines while the trainer goes on."""

import shutil
from pathlib import Path

import torch

from tailrace.core.plan import Launch
from tailrace.core.records import BroadcastSource, FileSource, WeightUpdate
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer
from tailrace.dataflow.weights.collective import Broadcaster
from tailrace.dataflow.weights.files import write_weights
from tailrace.dataflow.weights.flat import FlatWeights
from tailrace.models.description import load_config
from tailrace.models.lora import adapter_config


def run_sender(launch: Launch, index: int) -> None:
    torch.set_num_threads(1)
    _Sender(launch, Link(launch.address, Peer("sender", index))).run()


class _Sender:
    def __init__(self, launch: Launch, link: Link) -> None:
        plan = self._plan = launch.plan
        self._link, self._run_dir = link, RunDir(launch.run_dir)
        self._broadcasters: dict[tuple[int, ...], Broadcaster] = {}
        self._folder: Path | None = None
        if plan.lora and plan.sends_adapter:
            self._config = adapter_config(plan.lora, plan.model.folder)
        else:
            self._config = load_config(plan.model.folder, plan.model.overrides)
            self._config.dtype = plan.model.dtype

    def run(self) -> None:
        self._link.send(m.SenderReady())
        weights: FlatWeights | None = None
        while True:
            order = self._link.receive()
            assert isinstance(order, m.Send)
            weights = weights or FlatWeights.shared(order.staged.layout, order.staged.path)
            if self._plan.placement.transport == "collective":
                self._broadcast(order, weights)
            else:
                self._write(order, weights)
            self._link.send(m.Sent())

    def _broadcast(self, order: m.Send, weights: FlatWeights) -> None:
        audience = tuple(order.engines)
        if audience not in self._broadcasters:
            wire = self._plan.engines[audience[0]].abilities.broadcast
            assert wire is not None
            device = torch.device(self._plan.placement.trainers[0])
            timeout_s = self._plan.recipe.weights.timeout_s
            self._broadcasters[audience] = Broadcaster(wire, order.engines, device, timeout_s)
        broadcaster = self._broadcasters[audience]
        self._offer(order.staged, weights, {**broadcaster.sources})
        broadcaster.send(weights)

    def _write(self, order: m.Send, weights: FlatWeights) -> None:
        if self._folder:
            # No engine will read it again, or the next version would not have been sent.
            shutil.rmtree(self._folder)
        self._folder = self._run_dir.weights / f"version-{order.staged.version}"
        write_weights(weights, self._folder, self._config)
        source = FileSource(str(self._folder))
        self._offer(order.staged, weights, dict.fromkeys(order.engines, source))

    def _offer(
        self,
        staged: m.Staged,
        weights: FlatWeights,
        sources: dict[int, FileSource | BroadcastSource],
    ) -> None:
        checksum = weights.checksum()
        for engine, source in sources.items():
            update = WeightUpdate(staged.version, staged.layout, checksum, source, staged.probe)
            self._link.send(m.Fetch(engine, update))
