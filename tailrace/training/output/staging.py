"""The trainer's side of a weight update: it gathers the weights, and hands them to the sender."""

from collections import deque

import torch
from msgspec.structs import replace

from tailrace.core.plan import Launch
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link
from tailrace.dataflow.weights.flat import layout_of
from tailrace.dataflow.weights.staging import Ring, Staging
from tailrace.dataflow.weights.transport import transport_of
from tailrace.training.network import Network
from tailrace.training.parallel.mesh import Mesh


class Stager:
    """Stages each version as it is ordered to. Only rank 0 has a `link`, a buffer and a ring."""

    def __init__(self, launch: Launch, network: Network, mesh: Mesh, link: Link | None) -> None:
        plan = self._plan = launch.plan
        self._network, self._link = network, link
        if link:
            layout = layout_of(network.tensors(not plan.sends_adapter), plan.model.dtype)
            transport = transport_of(launch)
            self._staging = Staging(layout, mesh.device, transport.buffer_is_on_device(plan))
            self._ring = Ring(layout, mesh.device, launch.scratch) if transport.streams else None

    def stage(self, version: int, order: m.StageWeights) -> None:
        """All ranks take part, in making the probe and in gathering the weights."""
        plan = self._plan
        # First, since the engines get it with the offer, before any weights.
        probe = self._network.probe() if order.probe and plan.recipe.weights.verify else None
        tensors = self._network.weights(not plan.sends_adapter, getattr(torch, plan.model.dtype))
        if not self._link:
            deque(tensors, maxlen=0)
            return
        staged = m.Staged(version, self._staging.path, self._staging.layout, probe)
        if ring := self._ring if order.stream else None:
            self._link.send(m.Streaming(staged, m.Stream(ring.path, ring.open())))
        self._link.send(replace(staged, checksum=self._staging.fill(tensors, ring, order.keep)))
