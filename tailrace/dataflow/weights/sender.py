"""The sender's process, which delivers staged weights to the engines while the trainer goes on."""

import torch

from tailrace.core.plan import Launch
from tailrace.core.records import WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, peer_of
from tailrace.dataflow.weights.flat import FlatWeights, map_staging
from tailrace.dataflow.weights.transport import TRANSPORTS, SendingEnd, transport_of


def run_sender(launch: Launch, index: int) -> None:
    """Obeys each `Send`. A failure ends the process, which frees all that wait in a broadcast."""
    torch.set_num_threads(1)
    link = Link(launch.address, peer_of(launch, "sender", index), key=launch.key)
    device = torch.device(launch.plan.placement.trainers[0])
    ends: dict[frozenset[tuple[int, str]], SendingEnd] = {}
    weights: FlatWeights | None = None
    link.send(m.SenderReady())
    while True:
        order = link.receive()
        assert isinstance(order, m.Send)
        staged, members = order.staged, frozenset(order.incarnations.items())
        weights = weights or map_staging(staged.layout, staged.path, device)
        if members not in ends:
            # An engine belongs to one end at a time.
            ends = {old: ends[old] for old in ends if order.engines.keys().isdisjoint(dict(old))}
            transport = transport_of(launch) if order.audience else TRANSPORTS["file"]
            ends[members] = transport.sender(launch, order)
        sources = ends[members].offer(staged.version, weights)
        checksum = weights.checksum()
        for engine, source in sources.items():
            update = WeightUpdate(staged.version, staged.layout, checksum, source, staged.probe)
            link.send(m.Fetch(engine, update))
        ends[members].send(weights)
        link.send(m.Sent())
