"""The sender's process: it moves staged weights to the engines while the trainer goes on."""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from tailrace.core.plan import Launch
from tailrace.core.records import FileSource, Source, WeightUpdate, Wire
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, peer_of
from tailrace.dataflow.weights.collective import Broadcaster
from tailrace.dataflow.weights.delta import delta_name, make_delta
from tailrace.dataflow.weights.files import weights_file, write_weights
from tailrace.dataflow.weights.flat import FlatWeights
from tailrace.dataflow.weights.shared import Lender
from tailrace.dataflow.weights.staging import map_staging
from tailrace.models.description import load_config
from tailrace.models.lora import adapter_config


def run_sender(launch: Launch, index: int) -> None:
    torch.set_num_threads(1)
    _Sender(launch, Link(launch.address, peer_of(launch, "sender", index), key=launch.key)).run()


class _Sender:
    def __init__(self, launch: Launch, link: Link) -> None:
        plan = self._plan = launch.plan
        self._launch, self._link, self._run_dir = launch, link, RunDir(launch.run_dir)
        self._device = torch.device(plan.placement.trainers[0])
        self._groups: dict[frozenset[tuple[int, str]], Broadcaster | Lender] = {}
        self._written: int | None = None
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
            weights = weights or map_staging(order.staged.layout, order.staged.path, self._device)
            if order.wire:
                # A failure ends this process, which closes the group for all that wait in it.
                group = self._group(order, order.wire)
                self._offer(order.staged, weights, group.sources)
                group.send(weights)
            else:
                source = FileSource(str(self._write(order, weights)))
                self._offer(order.staged, weights, dict.fromkeys(order.engines, source))
            self._link.send(m.Sent())

    def _group(self, order: m.Send, wire: Wire) -> Broadcaster | Lender:
        members = frozenset(zip(order.engines, order.incarnations, strict=True))
        if members not in self._groups:
            # An engine is in one group at a time.
            self._groups = {
                key: each
                for key, each in self._groups.items()
                if not each.sources.keys() & order.engines.keys()
            }
            launch, timeout_s = self._launch, self._plan.recipe.weights.timeout_s
            self._groups[members] = (
                Lender(order.engines, order.staged.path, launch.scratch, timeout_s)
                if self._plan.placement.transport == "shared"
                else Broadcaster(wire, order.engines, self._device, timeout_s, launch.host)
            )
        return self._groups[members]

    def _write(self, order: m.Send, weights: FlatWeights) -> Path:
        version, folder = order.staged.version, self._folder(order.staged.version)
        if folder.exists():
            return folder
        # Only an engine that came later can be on another host, and read over the bus.
        came_later = max(order.engines) >= len(self._plan.engines)
        base = self._written if came_later and weights.layout.dtype != "float32" else None
        self._remove_all_but(base)
        write_weights(weights, folder, self._config)
        if base is not None:
            old, new = (weights_file(self._folder(n), weights.layout) for n in (base, version))
            with contextlib.suppress(OSError):  # Then they read the whole.
                if delta := make_delta(old, new):
                    (folder / delta_name(new.name, base)).write_bytes(delta)
            self._remove_all_but(version)
        self._written = version
        return folder

    def _folder(self, version: int) -> Path:
        return self._run_dir.weights / f"version-{version}"

    def _remove_all_but(self, version: int | None) -> None:
        """No engine will read an older one again, or this would not have been sent."""
        for folder in self._run_dir.weights.glob("*"):
            if version is None or folder != self._folder(version):
                shutil.rmtree(folder, ignore_errors=True)

    def _offer(self, staged: m.Staged, weights: FlatWeights, sources: Mapping[int, Source]) -> None:
        checksum = weights.checksum()
        for engine, source in sources.items():
            update = WeightUpdate(staged.version, staged.layout, checksum, source, staged.probe)
            self._link.send(m.Fetch(engine, update))
