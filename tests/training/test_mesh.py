"""How ranks meet, and when they have enough to compute, without starting them."""

import random
from datetime import timedelta
from unittest.mock import patch

import torch

from tailrace.core.records import Group
from tailrace.training.learner import Learner
from tailrace.training.parallel.mesh import Mesh
from tests.support.learning import accumulate, episode
from tests.support.plans import plan_for


def test_a_rank_names_its_own_gpu_and_its_store_waits_as_long_as_asked(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    device = torch.device("cuda:3")
    with patch("tailrace.training.parallel.mesh.dist") as dist, patch("torch.cuda.set_device"):
        dist.FileStore = torch.distributed.FileStore
        Mesh(device).init(str(tmp_path / "store"), 1, 900)
    given = dist.init_process_group.call_args.kwargs
    assert given["device_id"] == device
    assert given["store"].timeout == given["timeout"] == timedelta(seconds=900)


def test_groups_that_come_one_by_one_give_none_of_16_ranks_a_dummy_before_the_last(tiny):
    rng = random.Random(0)

    def answer(prompt, reward):
        length = min(60, int(rng.lognormvariate(2, 1)) + 1)
        return episode(prompt, [(rng.choices(range(3, 40), k=length), [-3.0] * length)], reward)

    groups = [Group(n, n, [answer([3 + n, 4], r) for r in range(8)]) for n in range(36)]
    # The last rank is the first to be left without work.
    mesh = Mesh(torch.device("cpu"), 15, 16)
    learner = Learner(plan_for(tiny(), train__micro_batch_tokens=64), mesh)
    computed = [accumulate(learner, [group], last=False) for group in groups]
    assert not any(computed[:4])
    packs = [each for lease in computed for each in lease]
    assert len(packs) >= 3
    assert all(packs)
