"""A trainer rank's process: pull groups, step, stage the new weights, and go on.

Only rank 0 is on the bus and writes files. It shares each order with the others.
"""

import shutil
from pathlib import Path

import torch

from tailrace.core.plan import Launch
from tailrace.core.records import Group
from tailrace.core.rundir import RunDir, append_lines, unpublished
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer
from tailrace.dataflow.weights.flat import FlatWeights, create_shared_memory, layout_of
from tailrace.training.export import Exporter, sample_lines
from tailrace.training.learner import Learner
from tailrace.training.team import Team

LAST_PROBED_VERSION = 1
"""Version 0 shows that every tensor arrives, and version 1 that a change does."""


def run_trainer(launch: Launch, index: int) -> None:
    placement, train = launch.plan.placement, launch.plan.recipe.train
    torch.set_num_threads(placement.threads)
    team = Team(torch.device(placement.trainers[index]), index, train.ranks)
    if train.ranks > 1 or train.offload_optimizer:
        team.meet(f"{launch.scratch}/trainer", train.shard_size or train.ranks, train.timeout_s)
    with team.naming_the_missing():
        _Trainer(launch, team).run()


class _Trainer:
    def __init__(self, launch: Launch, team: Team) -> None:
        plan = self._plan = launch.plan
        self._team, self._config, self._run_dir = team, plan.recipe.run, RunDir(launch.run_dir)
        self._learner = Learner(plan, team)
        self._network = self._learner.network
        self._exporter = Exporter(self._network, plan)
        self._exported: int | None = None
        self._link = Link(launch.address, Peer("trainer")) if team.rank == 0 else None
        if self._link:
            layout = layout_of(self._network.tensors(not plan.sends_adapter), plan.model.dtype)
            self._staging_path = create_shared_memory(layout)
            self._staging = FlatWeights.shared(layout, self._staging_path)

    def run(self) -> None:
        self._export_if_due()
        if self._train().final:
            # The coordinator renames it, once everything else is in place.
            self._write(unpublished(self._run_dir.final))
        elif self._learner.version > 0:
            self._export()
        self._ask(m.Exported())
        while True:
            self._receive()

    def _train(self) -> m.Export:
        """Steps until told to export, which may come at any time."""
        groups: list[Group] = []
        order = self._ask(m.Pull())
        while not isinstance(order, m.Export):
            if isinstance(order, m.Stage):
                if order.wanted:
                    self._stage()
                self._export_if_due()
                order = self._ask(m.Pull())
                continue
            assert isinstance(order, m.Lease)
            for micro_batch in self._learner.micro_batches(order.groups):
                if isinstance(stop := self._receive(wait=False), m.Export):
                    return stop
                self._learner.backward(micro_batch)
                self._send(m.Working())
            groups += order.groups
            if order.last:
                order, groups = self._commit(groups), []
            else:
                order = self._ask(m.Pull())
        return order

    def _commit(self, groups: list[Group]) -> m.Message | None:
        metrics = self._learner.step()
        if self._config.record_samples and self._link:
            append_lines(self._run_dir.samples, sample_lines(self._learner.version, groups))
        return self._ask(m.Commit(metrics))

    def _stage(self) -> None:
        plan, version = self._plan, self._learner.version
        dtype = getattr(torch, plan.model.dtype)
        for name, tensor in self._network.weights(not plan.sends_adapter, dtype):
            if self._link:
                self._staging.tensors[name].copy_(tensor)
        needed = not all(each.abilities.starts_loaded for each in plan.engines)
        probed = needed and plan.recipe.weights.verify and version <= LAST_PROBED_VERSION
        probe = self._network.probe() if probed else None
        if self._link:
            self._link.send(m.Staged(version, self._staging_path, self._staging.layout, probe))

    def _send(self, message: m.Message) -> None:
        if self._link:
            self._link.send(message)

    def _receive(self, wait: bool = True) -> m.Message | None:
        link = self._link
        return self._team.share(link.receive() if link and (wait or link.ready(0)) else None)

    def _ask(self, message: m.Message) -> m.Message | None:
        self._send(message)
        return self._receive()

    def _export_if_due(self) -> None:
        every = self._config.export_every
        if every and self._learner.version % every == 0:
            self._export()

    def _export(self) -> None:
        if self._exported != self._learner.version:
            self._exported = self._learner.version
            folder = self._run_dir.export(self._exported)
            self._write(unpublished(folder))
            if self._link:
                # A start that ended before its first step may have left version 0.
                shutil.rmtree(folder, ignore_errors=True)
                unpublished(folder).rename(folder)

    def _write(self, folder: Path) -> None:
        self._exporter.write(folder if self._link else None)
