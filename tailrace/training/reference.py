"""The reference stage's process: the starting model's log-probabilities, for the KL term."""

import numpy as np
import torch

from tailrace.core.plan import Launch
from tailrace.core.records import Group, Payload
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, peer_of
from tailrace.models.devices import limit_memory
from tailrace.training.mesh import Mesh
from tailrace.training.network import Network
from tailrace.training.packing import Sequence, pack


def run_reference(launch: Launch, index: int) -> None:
    plan, train = launch.plan, launch.plan.recipe.train
    torch.set_num_threads(plan.placement.threads)
    mesh = Mesh(torch.device(plan.placement.trainers[-1]))
    limit_memory(mesh.device, plan.memory.limit_of("reference"))
    if train.offload_reference:
        mesh.init(
            f"{launch.scratch}/reference-{plan.policy}{launch.incarnation}", 1, train.timeout_s
        )
    network = Network(plan, mesh, frozen=True)
    link = Link(launch.address, peer_of(launch, "reference", index), key=launch.key)
    while True:
        link.send(m.Pull())
        order = link.receive()
        assert isinstance(order, m.Refer)
        for group in order.groups:
            link.send(m.Referred(group.id, refer(network, group, plan.micro_batch_tokens)))


def refer(network: Network, group: Group, max_tokens: int) -> list[Payload]:
    """An array for each of the group's trajectories."""
    trajectories = [each for episode in group.episodes for each in episode.trajectories]
    values = {Sequence.of(each, 0.0): b"" for each in trajectories}
    for packed in pack(values, max_tokens):
        logprobs = network.logprobs(packed).cpu().numpy()
        ends = np.cumsum([len(each.trained) for each in packed.sequences])
        for sequence, part in zip(packed.sequences, np.split(logprobs, ends[:-1]), strict=True):
            values[sequence] = part.tobytes()
    return [Payload(each) for each in values.values()]
