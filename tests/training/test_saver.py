"""Checkpoints that real ranks write while they go on training."""

import os
import queue
import time
from unittest import mock

import pytest
import torch

from tailrace.cluster.damage import find_damage
from tailrace.core import checkpoint
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.engines.conformance.bench import load_plain
from tailrace.training.output import checkpoint as tensors
from tailrace.training.parallel.sharding import local
from tests.support.gpu import KIND
from tests.support.learning import accumulate, awkward_groups
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks


class Bus(queue.Queue):
    """In the place of the saver's link."""

    send = queue.Queue.put

    def receive(self):
        return m.Part(b"")

    def until_saved(self):
        return next(e for e in iter(lambda: self.get(timeout=60), None) if isinstance(e, m.Saved))


def save_and_train_on(learner, mesh, groups, run_dir):
    bus, folder = Bus(), run_dir.checkpoints / "0001-version-1"
    saver = tensors.Saver(run_dir, mesh, 2, bus)
    accumulate(learner, groups)
    learner.step()
    before = {name: local(each).clone() for name, each in learner.state().items()}
    accumulate(learner, groups)

    # The copy is late, and the optimizer's step comes at once.
    copy, read = tensors._Copier.finish_plan, mock.Mock(wraps=checkpoint.size_and_crc)
    tensors._Copier.finish_plan = lambda *each: time.sleep(0.5) or copy(*each)
    checkpoint.size_and_crc = read
    saver.save(learner.state(), folder, healthy=True)
    learner.step()
    if mesh.rank == 0:
        assert bus.until_saved().failure == ""
        assert {call.args[0].name for call in read.mock_calls} == {".metadata", "state.msgpack"}
    saver._thread.join()
    mesh.all_reduce([0])
    assert not any(torch.equal(local(e), before[n]) for n, e in learner.state().items())
    tensors.load(learner.state(), str(folder), mesh)
    torch.testing.assert_close(
        {name: local(each) for name, each in learner.state().items()}, before, atol=0, rtol=0
    )

    if mesh.rank == mesh.size - 1:
        os.fsync = mock.Mock(side_effect=OSError("the last rank's disk fails"))
    saver.save(learner.state(), run_dir.checkpoints / "0002-version-1", healthy=True)
    saver.wait_for_copy()
    saver._thread.join()
    return bus.until_saved().failure if mesh.rank == 0 else None


@pytest.mark.parametrize(
    "train", [{"ranks": 4, "shard_size": 2}, pytest.param({"ranks": 1}, marks=pytest.mark.gpu)]
)
def test_a_save_holds_its_version_and_each_ranks_checksum_or_failure(tiny, tmp_path, train):
    model = {"device": KIND if train["ranks"] == 1 else "cpu", "dtype": "float32"}
    plan, run_dir = plan_for(tiny(), train=train | {"lr": 1e-3}, model=model), RunDir(tmp_path)
    groups = awkward_groups(load_plain(tiny()))
    failure = on_ranks(save_and_train_on, plan, tmp_path, groups, run_dir)
    assert failure.endswith("the last rank's disk fails")
    (folder,) = run_dir.checkpoints.iterdir()
    assert find_damage(folder) is None

    files = sorted(folder.glob("*.distcp"))
    sizes = [each.stat().st_size for each in files]
    assert len(sizes) == train["ranks"]
    assert min(sizes) > max(sizes) / 2, "replicas share the work"
    files[-1].write_bytes(files[-1].read_bytes()[::-1])
    assert find_damage(folder) == f"{files[-1].name} is not as it was written"
