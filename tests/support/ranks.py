"""A trainer's ranks as real processes, which meet over gloo."""

import multiprocessing
import os

import torch

from tailrace.core.errors import RunError
from tailrace.training.learner import Learner
from tailrace.training.parallel.mesh import Mesh

# A fork would inherit this process's threads, and a spawn would import torch for each rank.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["tailrace.planning.planner", "tailrace.training.trainer", "tests.support.learning"]
)


def _rank(work, plan, rank, folder, arguments):
    torch.set_num_threads(1)
    train = plan.recipe.train
    mesh = Mesh(torch.device(plan.placement.trainers[rank]), rank, train.ranks)
    try:
        shard_size = train.shard_size or train.ranks
        mesh.init(str(folder / "store"), shard_size, train.timeout_s, train.context_parallel)
        with mesh.naming_the_missing():
            result = work(Learner(plan, mesh, str(folder)), mesh, *arguments)
    except RunError as error:
        result = str(error)
    torch.save(result, folder / f"result-{rank}")
    os._exit(0)


def on_ranks(work, plan, folder, *arguments, ranks=None):
    """Rank 0's result. The ranks start in reverse order, and find any images in `folder`."""
    ranks = reversed(range(ranks or plan.recipe.train.ranks))
    processes = [
        CONTEXT.Process(target=_rank, args=(work, plan, r, folder, arguments)) for r in ranks
    ]
    try:
        for process in processes:
            process.start()
        processes[-1].join(120)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return torch.load(folder / "result-0", weights_only=False)
