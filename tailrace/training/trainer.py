"""A trainer rank's process: pull groups, train on them, step, stage the new weights, and repeat.

Only rank 0 hears the coordinator and writes exports. It broadcasts each order to the other ranks.
"""

import shutil
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import psutil
import torch
from msgspec.structs import replace

from tailrace.core.checkpoint import next_checkpoint, version_of
from tailrace.core.plan import Launch
from tailrace.core.records import Group
from tailrace.core.roles import held_by_trainer
from tailrace.core.rundir import RunDir, append_lines, unpublished
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer, start_keepalive
from tailrace.models.devices import Threads, limit_memory
from tailrace.training.learner import Learner
from tailrace.training.output.checkpoint import Saver, holds, load
from tailrace.training.output.export import Exporter, sample_lines
from tailrace.training.output.staging import Stager
from tailrace.training.parallel.mesh import Mesh
from tailrace.training.parallel.sharding import local
from tailrace.training.parking import Parking

_BUSY_BYTES = 1 << 20
_KEPT = 1900 << 20
"""A little under the freed bytes that glibc keeps: `trim_threshold` in `launch/spawn.py`."""


def run_trainer(launch: Launch, index: int) -> None:
    placement, train = launch.plan.placement, launch.plan.recipe.train
    mesh = Mesh(torch.device(placement.trainers[index]), index, train.ranks)
    limit_memory(mesh.device, launch.plan.memory.limit_of("trainer"))
    if index == 0:
        peer = Peer("trainer", 0, "keepalive", launch.plan.policy)
        start_keepalive(launch, peer, launch.plan.recipe.stall_timeout_s / 20, _activity_check())
    offloads = train.offload_optimizer or (
        train.offload_reference and held_by_trainer(launch.plan.recipe)
    )
    if train.ranks > 1 or offloads:
        store = f"{launch.shared or launch.scratch}/trainer-{launch.plan.policy}"
        mesh.init(store, train.shard_size or train.ranks, train.timeout_s, train.context_parallel)
    with mesh.naming_the_missing():
        _Trainer(launch, mesh).run()


def _activity_check() -> Callable[[], bool]:
    """Returns a check of whether this process has moved data since the check was last made.

    That counts as progress, since loading or saving a large model may outlast the stall timeout.
    """
    process, before = psutil.Process(), 0

    def has_moved() -> bool:
        nonlocal before
        files = process.io_counters() if hasattr(process, "io_counters") else None
        now = process.memory_info().rss + (files.read_chars + files.write_chars if files else 0)
        change, before = now - before, now
        return change > _BUSY_BYTES

    return has_moved


class _Trainer:
    """Obeys the coordinator's orders. The `Learner` does the training itself."""

    def __init__(self, launch: Launch, mesh: Mesh) -> None:
        plan = self._plan = launch.plan
        self._mesh, self._config, self._run_dir = mesh, plan.recipe.run, RunDir(launch.run_dir)
        self._threads = Threads(plan.placement.threads)
        self._learner = Learner(plan, mesh, launch.images)
        self._network = self._learner.network
        # A layer that is computed again must round as it did, or an expert may get other tokens.
        refits = mesh.device.type == "cpu" and not plan.recipe.train.activation_checkpointing
        for each in self._learner.batches.networks if refits else ():
            self._threads.fit_at(each.decoder.adapter.layers(each.decoder.model))
        self._exporter = Exporter(self._network, plan)
        self._exported: dict[Path, int] = {}
        self._groups: list[Group] = []
        self._parking = Parking(mesh.device)
        self._early: list[m.Lease] = []
        """Under colocation, the leases that came before the trainer's turn."""
        self._restore(launch)
        connect = partial(Link, launch.address, key=launch.key)
        saves = connect(Peer("trainer", mesh.rank, "saver", plan.policy))  # For the saver's thread.
        self._saver = Saver(self._run_dir, mesh, plan.recipe.checkpoint.keep, saves)
        self._link = connect(Peer("trainer", policy=plan.policy)) if mesh.rank == 0 else None
        self._stager = Stager(launch, self._network, mesh, self._link)

    def run(self) -> None:
        self._export_if_due()
        self._send(m.Pull())
        if self._mesh.device.type == "cpu":
            self._touch_memory()
        order = self._receive()
        while True:
            if m.needs_device(order):
                self._parking.restore()
            match order:
                case m.Lease() if self._plan.is_colocated and not order.last:
                    self._early.append(order)
                case m.Lease():
                    order = self._train(self._with_early(order))
                    continue
                case m.Sleep():
                    self._sleep()
                    order = self._ask(m.Asleep())  # Its last `Pull` still stands.
                    continue
                case m.StageWeights(wanted):
                    if wanted:
                        self._stager.stage(self._learner.version, order)
                    self._export_if_due()
                case m.Save(_, healthy, folder):
                    self._saver.save(self._learner.state(), Path(folder), healthy)
                case m.Export(final):
                    self._export_last(final)
                    self._send(m.Exported())
                case m.Halt():
                    self._send(m.Halted())
            order = self._ask(m.Pull())

    def _touch_memory(self) -> None:
        """While the first groups are generated, gets the pages that the first step will need.

        They are as many as the gradients and Adam's two moments take, and glibc keeps them.
        """
        sizes = [local(each).nbytes for each in self._learner.weights().values()] * 3
        kept = (size for size, end in zip(sizes, accumulate(sizes), strict=True) if end < _KEPT)
        room = [torch.zeros(size, dtype=torch.uint8) for size in kept]
        del room

    def _with_early(self, lease: m.Lease) -> m.Lease:
        leases, self._early = [*self._early, lease], []
        groups = [group for each in leases for group in each.groups]
        return replace(lease, groups=groups, replays=[e for each in leases for e in each.replays])

    def _sleep(self) -> None:
        """Leaves the GPU to the engines, and returns once all ranks have."""
        self._saver.wait_for_copy()
        held = (each for one in self._learner.batches.networks for each in one.held_tensors())
        self._parking.park([*self._learner.state().values(), *held])
        self._mesh.all_reduce([0.0])

    def _train(self, lease: m.Lease) -> m.Message | None:
        """Trains on a lease, steps if it is the step's last, and returns the next order."""
        self._threads.fit()
        for _ in self._learner.learn(lease.groups, lease.last, lease.replays):
            self._threads.fit()
            if self._learner.can_abandon and (halt := self._receive(wait=False)):
                return halt
            self._send(m.Working())
        if self._config.record_samples:
            self._groups += lease.groups
        if not lease.last:
            return self._ask(m.Pull())
        metrics, groups, self._groups = self._learner.step(), self._groups, []
        if self._config.record_samples and self._link:
            append_lines(self._run_dir.samples, sample_lines(self._learner.version, groups))
        return self._ask(m.Commit(metrics))

    def _restore(self, launch: Launch) -> None:
        """Loads the checkpoint to resume from, or only the weights of `checkpoint.start_from`."""
        start_from = launch.plan.recipe.checkpoint.start_from
        if launch.checkpoint:
            load(self._learner.state(), launch.checkpoint, self._mesh)
            self._learner.version = version_of(launch.checkpoint)
        elif start_from:
            weights, critic = self._learner.weights(), self._learner.critic
            if critic and holds(start_from, critic.weights()):
                weights |= critic.weights()
            load(weights, start_from, self._mesh)

    def _send(self, message: m.Message) -> None:
        if self._link:
            self._link.send(message)

    def _receive(self, wait: bool = True) -> m.Message | None:
        """The coordinator's next order, on every rank; without `wait`, None if there is none."""
        link = self._link
        order = link.receive() if link and (wait or link.ready(0)) else None
        if isinstance(order, m.Save):
            order = replace(order, folder=str(next_checkpoint(self._run_dir, order.version)))
        return self._mesh.broadcast(order)

    def _ask(self, message: m.Message) -> m.Message | None:
        self._send(message)
        return self._receive()

    def _export_if_due(self) -> None:
        """Exports at `run.export_every`, and each version that `run.keep_best` may choose."""
        version, every = self._learner.version, self._config.export_every
        if every and version % every == 0:
            self._export(self._run_dir.exports)
        for each in self._plan.evals:
            due = version == 0 or (each.every and version % each.every == 0)
            if each.name == self._config.keep_best and due:
                self._export(self._run_dir.candidates)

    def _export_last(self, final: bool) -> None:
        if not final:
            self._export(self._run_dir.exports)
            return
        if self._config.keep_best:
            self._export(self._run_dir.candidates)
        # The coordinator renames it, once everything else is in place.
        self._exporter.write(unpublished(self._run_dir.final) if self._link else None)

    def _export(self, parent: Path) -> None:
        if self._exported.get(parent) != self._learner.version:
            self._exported[parent] = self._learner.version
            folder = parent / f"version-{self._learner.version}"
            self._exporter.write(unpublished(folder) if self._link else None)
            if self._link:
                # A run that resumes from this version may have it already.
                shutil.rmtree(folder, ignore_errors=True)
                unpublished(folder).rename(folder)
