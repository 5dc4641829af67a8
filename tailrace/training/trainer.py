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
        if self._train().final:
            # The coordinator renames it, once everything else is in place.
            self._exporter.write(unpublished(self._run_dir.final))
        elif self._learner.version > 0:
            self._export()
        self._link.send(m.Exported())
        while True:
            self._link.receive()

    def _train(self) -> m.Export:
        """Steps until told to export, which may come at any time."""
        groups: list[Group] = []
        while isinstance(order := self._ask(m.Pull()), m.Lease):
            for micro_batch in self._learner.micro_batches(order.groups):
                if self._link.ready(0):
                    return _expect_export(self._link.receive())
                self._learner.backward(micro_batch)
                self._link.send(m.Working())
            groups += order.groups
            if order.last:
                if not isinstance(answer := self._commit(groups), m.Stage):
                    return _expect_export(answer)
                if answer.wanted:
                    self._stage()
                self._export_if_due()
                groups = []
        return _expect_export(order)

    def _commit(self, groups: list[Group]) -> m.Message:
        metrics = self._learner.step()
        if self._config.record_samples:
            append_lines(self._run_dir.samples, sample_lines(self._learner.version, groups))
        return self._ask(m.Commit(metrics))

    def _stage(self) -> None:
        self._staging.fill(self._parameters)
        self._link.send(m.Staged(self._learner.version, self._staging_path, self._staging.layout))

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


def _expect_export(message: m.Message) -> m.Export:
    if not isinstance(message, m.Export):
        raise ValueError(f"the trainer did not expect {type(message).__name__}")
    return message
