"""The reference stage: the starting model's log-probabilities, for the KL term."""

from collections.abc import Iterator

import numpy as np
import torch

from tailrace.core.plan import Launch
from tailrace.core.records import Group, Payload
from tailrace.dataflow.messages import StageResult, StageTask
from tailrace.models.devices import limit_memory
from tailrace.training.network import Network
from tailrace.training.packing import Sequence, pack
from tailrace.training.parallel.mesh import Mesh


class ReferenceStage:
    """Holds a frozen copy of the starting model, and writes the column "reference"."""

    def __init__(self, launch: Launch) -> None:
        plan, train = launch.plan, launch.plan.recipe.train
        torch.set_num_threads(plan.placement.threads)
        mesh = Mesh(torch.device(plan.placement.trainers[-1]))
        limit_memory(mesh.device, plan.memory.limit_of("reference"))
        if train.offload_reference:
            store = f"{launch.scratch}/reference-{plan.policy}{launch.incarnation}"
            mesh.init(store, 1, train.timeout_s)
        self._network = Network(plan, mesh, launch.images, frozen=True)

    def score(self, tasks: list[StageTask]) -> Iterator[StageResult]:
        for task in tasks:
            assert task.group
            logprobs = group_logprobs(self._network, task.group, self._network.max_tokens)
            yield StageResult(task.ticket, {"reference": logprobs})


def group_logprobs(network: Network, group: Group, max_tokens: int) -> list[Payload]:
    """For each of the group's trajectories, the log-probabilities of the policy's tokens."""
    values = {Sequence.of(each): b"" for each in group.trajectories()}
    for packed in pack(values, max_tokens):
        logprobs = network.logprobs(packed).cpu().numpy()
        ends = np.cumsum([len(each.trained) for each in packed.sequences])
        for sequence, part in zip(packed.sequences, np.split(logprobs, ends[:-1]), strict=True):
            values[sequence] = part.tobytes()
    return [Payload(each) for each in values.values()]
