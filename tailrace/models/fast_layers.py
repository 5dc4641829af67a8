"""Faster forward functions for a model's linear layers on x86 CPUs, and for its norms on GPUs.

torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors; oneDNN uses it.
"""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

MIN_TRAINING_WEIGHTS = 1 << 16
"""For a smaller layer, oneDNN's planning for each new shape costs more than it saves."""
KEPT_PLANS = 64
"""Enough oneDNN plans for one micro-batch's shapes. The default of 1,024 costs gigabytes."""
MAX_DECODING_TOKENS = 128
_VECTOR = 8


def speed_up_linear_layers(model: nn.Module, *, training: bool) -> None:
    """Makes a model that computes in fp32 on a CPU multiply by oneDNN, where that is faster."""
    is_wide = torch.backends.cpu.get_cpu_capability().startswith("AVX512" if training else "AVX")
    if not (is_wide and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    if training:
        # oneDNN's cache and torch's own, each of which reads its variable at the first product.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, str(KEPT_PLANS))
    forward, least = (training_linear, MIN_TRAINING_WEIGHTS) if training else (decoding_linear, 0)
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= least:
            layer.forward = partial(forward, layer)  # type: ignore[method-assign]


def decoding_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Computes `(W x^T)^T`, without gradients.

    A BLAS copies its right-hand matrix on every call. For a few tokens, copying the weights would
    cost more than the product; this way the tokens are copied instead.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = rows.shape[0]
    if not 0 < count <= MAX_DECODING_TOKENS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    if count > 1 and count % _VECTOR:
        # A whole vector register is faster than a part of one.
        rows = torch.constant_pad_nd(rows, (0, 0, 0, -count % _VECTOR))
    transposed = torch.ops.mkldnn._linear_pointwise(layer.weight, rows, None, "none", [], "")
    outputs: Tensor = transposed.T[:count].contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)


def training_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    product: Any = _Product
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs: Tensor = product.apply(rows, layer.weight).view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


class _Product(torch.autograd.Function):
    """A matrix product whose forward and backward passes both use oneDNN."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        # A frozen layer need not keep its input.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _times(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        return (
            _times(gradient, weight) if ctx.needs_input_grad[0] else None,
            None if rows is None else _times(gradient.T, rows),
        )


def _times(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


@torch.no_grad()
def fuse_norms(model: nn.Module) -> None:
    """Runs each RMS norm as one kernel instead of eight, unless its formula differs (Gemma's)."""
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
