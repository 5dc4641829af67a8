"""One kernel for each RMS norm on a GPU, in place of the eight that `transformers` launches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@torch.no_grad()
def fuse_norms(model: nn.Module) -> None:
    """A class of norm is left as it is unless it computes just that, which Gemma's does not."""
    agrees: dict[type, bool] = {}
    for norm in model.modules():
        weight, epsilon = getattr(norm, "weight", None), getattr(norm, "variance_epsilon", None)
        if type(norm).__name__.endswith("RMSNorm") and epsilon and weight is not None:
            if type(norm) not in agrees:
                agrees[type(norm)] = _agrees(norm, weight.shape, epsilon)
            if agrees[type(norm)]:
                norm.forward = partial(_forward, norm, epsilon)


def _forward(norm: nn.Module, epsilon: float, inputs: Tensor) -> Tensor:
    weight: Any = norm.weight
    return nn.functional.rms_norm(inputs, weight.shape, weight.to(inputs.dtype), epsilon)


def _agrees(norm: nn.Module, shape: torch.Size, epsilon: float) -> bool:
    inputs, weight = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    try:
        own = torch.func.functional_call(norm, {"weight": weight}, inputs[None])
    except (TypeError, RuntimeError):
        return False
    return torch.allclose(own[0], nn.functional.rms_norm(inputs, shape, weight, epsilon), 1e-4)
