"""Faster linear layers for training in fp32 on a CPU with AVX-512.

torch multiplies by MKL, which leaves those units unused on AMD's processors. oneDNN uses them.
"""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

MIN_WEIGHTS = 1 << 16
"""For a smaller layer, oneDNN's planning for each new shape costs more than it saves."""
KEPT_PLANS = 64
"""Enough for a micro-batch. The next has other shapes, and the default of 1,024 costs gigabytes."""


def speed_up_linear_layers(model: nn.Module) -> None:
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if is_wide and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        # oneDNN's cache and torch's own, each of which reads its variable at the first product.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, str(KEPT_PLANS))
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= MIN_WEIGHTS:
                layer.forward = partial(linear, layer)  # type: ignore[method-assign]


def linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    product: Any = _Product
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs: Tensor = product.apply(rows, layer.weight).view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


class _Product(torch.autograd.Function):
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
