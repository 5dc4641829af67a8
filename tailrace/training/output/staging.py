"""The trainer's side of a weight update: it gathers the weights, and hands them to the sender."""

import torch

from tailrace.core.plan import Launch
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link
from tailrace.dataflow.weights.flat import create_staging, layout_of
from tailrace.dataflow.weights.transport import transport_of
from tailrace.models.devices import wait_for
from tailrace.training.network import Network
from tailrace.training.parallel.mesh import Mesh


class Stager:
    """Fills the staging buffer. Only rank 0 has a `link`, and a buffer."""

    def __init__(self, launch: Launch, network: Network, mesh: Mesh, link: Link | None) -> None:
        plan = self._plan = launch.plan
        self._network, self._link = network, link
        if link:
            layout = layout_of(network.tensors(not plan.sends_adapter), plan.model.dtype)
            on_device = transport_of(launch).stages_on_device and not plan.recipe.cluster.colocate
            device = mesh.device if on_device else torch.device("cpu")
            self._path, self._staging = create_staging(layout, device)

    def stage(self, version: int, with_probe: bool) -> None:
        """Copies the weights to the staging buffer. All ranks take part in gathering them."""
        plan = self._plan
        dtype = getattr(torch, plan.model.dtype)
        for name, tensor in self._network.weights(not plan.sends_adapter, dtype):
            if self._link:
                self._staging.tensors[name].copy_(tensor)
        needed = with_probe or not all(each.abilities.starts_loaded for each in plan.engines)
        # Servers are verified by a probe. Each version gets one, since a server may join at any.
        probe = self._network.probe() if plan.recipe.weights.verify and needed else None
        if self._link:
            wait_for(self._staging.data.device)  # The sender cannot tell when a GPU has copied.
            self._link.send(m.Staged(version, self._path, self._staging.layout, probe))
