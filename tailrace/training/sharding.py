"""Spreading a model over ranks with FSDP2, and gathering its weights again."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from tailrace.dataflow.weights.naming import in_buckets
from tailrace.models.description import layers_of
from tailrace.training.team import Team


class Root(nn.Module):
    """FSDP acts when its root is called, and the model is only ever used in parts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def shard(root: Root, team: Team, compute: torch.dtype, offload: bool) -> None:
    """Moves the model to the device a layer at a time, so that it is never there whole.

    With `offload` the shards, their gradients and so the optimizer stay on the host.
    """
    pinned = team.device.type == "cuda"
    options = {
        "mesh": team.shards,
        "mp_policy": MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pinned) if offload else OffloadPolicy(),
    }
    for module in [*layers_of(root.model), root]:
        for parameter in module.parameters():
            if parameter.requires_grad and not isinstance(parameter, DTensor):
                parameter.data = parameter.data.float()
        unit = fully_shard(module, **options)
        # A sum, not a mean: the step divides once, by its tokens.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather(
    tensors: Mapping[str, Tensor], team: Team, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor whole, on every rank. One bucket is on the device at a time."""
    for bucket in in_buckets(tensors):
        if team.shards is None or team.shards.size() == 1:
            yield from ((name, local(each.detach())) for name, each in bucket.items())
        else:
            yield from _gather_bucket(bucket, team, dtype)


def _gather_bucket(
    bucket: Mapping[str, Tensor], team: Team, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    # FSDP cuts along the first dimension, and the last shards may be short or empty.
    count = team.shards.size()
    sizes = [-(-len(each) // count) * each.shape[1:].numel() for each in bucket.values()]
    own = torch.zeros(sum(sizes), dtype=dtype, device=team.device)
    for place, tensor in zip(own.split(sizes), bucket.values(), strict=True):
        values = local(tensor.detach()).flatten()
        place[: len(values)] = values
    everyone = own.new_empty(count, len(own))
    torch.distributed.all_gather(list(everyone), own, team.shards.get_group())
    for (name, tensor), shards in zip(bucket.items(), everyone.split(sizes, 1), strict=True):
        yield name, shards.flatten()[: tensor.numel()].view(tensor.shape)
