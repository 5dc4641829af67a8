"""One kernel for each RMS norm on a GPU, in place of the eight that `transformers` launches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Faster linear layers for the few tokens of a decode step on an x86 CPU.
#
# A BLAS copies the right-hand matrix into its own layout on every call, and for a few tokens that
# copy of the weights costs more than the product. Computed as `(W x^T)^T` by oneDNN, it is the
# tokens that are copied, and the weights are read once where they lie.


MAX_TOKENS = 128
_VECTOR = 8


def speed_up_linear_layers(model: nn.Module) -> None:
    """For inference only. Layers that the faster product cannot serve are left as they are."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_linear_forward, layer)  # type: ignore[method-assign]


def _linear_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = rows.shape[0]
    if not 0 < count <= MAX_TOKENS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    if count > 1 and count % _VECTOR:
        # A whole vector register is faster than a part of one.
        rows = torch.constant_pad_nd(rows, (0, 0, 0, -count % _VECTOR))
    transposed = torch.ops.mkldnn._linear_pointwise(layer.weight, rows, None, "none", [], "")
    outputs: Tensor = transposed.T[:count].contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)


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
                norm.forward = partial(_norm_forward, norm, epsilon)


def _norm_forward(norm: nn.Module, epsilon: float, inputs: Tensor) -> Tensor:
    weight: Any = norm.weight
    return nn.functional.rms_norm(inputs, weight.shape, weight.to(inputs.dtype), epsilon)


def _agrees(norm: nn.Module, shape: torch.Size, epsilon: float) -> bool:
    inputs, weight = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    try:
        own = torch.func.functional_call(norm, {"weight": weight}, inputs[None])
    except (TypeError, RuntimeError):
        return False
    return torch.allclose(own[0], nn.functional.rms_norm(inputs, shape, weight, epsilon), 1e-4)
