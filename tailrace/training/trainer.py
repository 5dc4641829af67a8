"""The trainer's process: pull groups, step, stage the new weights, and go on."""

import shutil

import torch

from tailrace.core.plan import Launch
from tailrace.core.records import Group
from tailrace.core.rundir import RunDir, append_lines, unpublished
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer
from tailrace.dataflow.weights.flat import FlatWeights, create_shared_memory, layout_of
from tailrace.training.export import Exporter, sample_lines
from tailrace.training.learner import Learner


def run_trainer(launch: Launch, index: int) -> None:
    torch.set_num_threads(launch.plan.placement.threads)
    _Trainer(launch, Link(launch.address, Peer("trainer", index))).run()


class _Trainer:
    def __init__(self, launch: Launch, link: Link) -> None:
        plan = launch.plan
        self._link, self._config, self._run_dir = link, plan.recipe.run, RunDir(launch.run_dir)
        self._learner = Learner(plan)
        self._exporter = Exporter(self._learner.decoder, plan.model)
        self._exported: int | None = None
        self._parameters = self._learner.decoder.parameters()
        layout = layout_of(self._parameters, plan.model.dtype)
        self._staging_path = create_shared_memory(layout)
        self._staging = FlatWeights.shared(layout, self._staging_path)

    def run(self) -> None:
        self._export_if_due()
        groups: list[Group] = []
        while isinstance(order := self._ask(m.Pull()), m.Lease):
            self._learner.accumulate(order.groups)
            groups += order.groups
            if order.last:
                self._commit(groups)
                self._export_if_due()
                groups = []
        assert isinstance(order, m.Export)
        if order.final:
            # The coordinator renames it, once everything else is in place.
            self._exporter.write(unpublished(self._run_dir.final))
        elif self._learner.version > 0:
            self._export()
        self._ask(m.Exported())

    def _commit(self, groups: list[Group]) -> None:
        metrics = self._learner.step()
        if self._config.record_samples:
            append_lines(self._run_dir.samples, sample_lines(self._learner.version, groups))
        stage = self._ask(m.Commit(metrics))
        assert isinstance(stage, m.Stage)
        if stage.wanted:
            self._staging.fill(self._parameters)
            layout = self._staging.layout
            self._link.send(m.Staged(self._learner.version, self._staging_path, layout))

    def _ask(self, message: m.Message) -> m.Message:
        self._link.send(message)
        return self._link.receive()

    def _export_if_due(self) -> None:
        every = self._config.export_every
        if every and self._learner.version % every == 0:
            self._export()

    def _export(self) -> None:
        if self._exported != self._learner.version:
            folder = self._run_dir.export(self._learner.version)
            self._exporter.write(unpublished(folder))
            # A start that ended before its first step may have left version 0.
            shutil.rmtree(folder, ignore_errors=True)
            unpublished(folder).rename(folder)
            self._exported = self._learner.version
