"""A stand-in for a model of any size: its own code and shapes, with cheap random weights.

It shows how a model computes, in seconds and without the model's files. Large weights are
overlapping views of one small vector, and a product with one goes through a few dimensions only.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tailrace.models.adapter import ModelAdapter, Unfilled

LARGE = 1 << 16
"""A weight with more values than this is a view."""
RANK = 16
_ATEN = torch.ops.aten
_WEIGHT_AT = {_ATEN.mm: 1, _ATEN.bmm: 1, _ATEN._grouped_mm: 1, _ATEN.addmm: 2, _ATEN.baddbmm: 2}
"""The matrix products, each with the place of its right-hand operand."""


@contextmanager
def stand_in(adapter: ModelAdapter, every_layer: bool = False) -> Iterator[Any]:
    """Gives the model on the CPU in fp32. It computes without gradients, and only in this block."""
    model, random = adapter.build(), torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    with Unfilled():
        model.initialize_weights()  # This computes the buffers, such as the rotary frequencies.
    large = [each.shape for each in model.parameters() if each.numel() > LARGE]
    shared = torch.randn(max(map(sum, large), default=0) + LARGE, generator=random) * RANK**-0.5
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.numel() > LARGE:
                offset = int(torch.randint(LARGE, (), generator=random))
                values = shared.as_strided(weight.shape, [1] * weight.ndim, offset)
            elif weight.ndim > 1:
                values = torch.randn(weight.shape, generator=random) * weight.shape[-1] ** -0.5
            else:
                is_gain = "weight" in name or "scal" in name
                values = torch.randn(weight.shape, generator=random) * 0.2 + is_gain
            module._parameters[name] = nn.Parameter(values, requires_grad=False)
    for blocks in adapter.tower_blocks(model):
        _skip_repeats(list(blocks), (), 1)
    if not every_layer:
        _skip_repeats(adapter.layers(model), getattr(adapter.text, "layer_types", None) or (), 2)
    with torch.no_grad(), _LowRank(shared) if large else nullcontext():
        yield model.eval()


def _skip_repeats(blocks: Sequence[nn.Module], kinds: Sequence[Any], most: int) -> None:
    """Computes only the first `most` blocks of each kind. Others repeat the output before them."""
    last: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for block, kind in zip_longest(blocks, kinds[: len(blocks)]):
        settings = [
            (name, value)
            for module in block.modules()
            for name, value in vars(module).items()
            if isinstance(value, int | str) and not re.search("idx|index|layer_(id|num)", name)
        ]
        seen[key := repr((kind, settings, [each.shape for each in block.parameters()]))] += 1
        if seen[key] > most:
            block.forward = lambda *_, **__: last["output"]
        block.register_forward_hook(lambda _, __, output: last.update(output=output))


class _LowRank(TorchDispatchMode):
    """Multiplies by the first rows of a large weight, after a random projection onto as many."""

    def __init__(self, shared: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._address = shared.data_ptr()
        self._projections: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = _WEIGHT_AT.get(func.overloadpacket)
        if at and args[at].untyped_storage().data_ptr() == self._address:
            inputs, weight = args[at - 1 : at + 1]
            size = inputs.shape[-1]
            if size not in self._projections:
                random = torch.Generator().manual_seed(size)
                projection = torch.randn(size, min(size, RANK), generator=random)
                self._projections[size] = projection * size**-0.5
            if func.overloadpacket is _ATEN._grouped_mm:  # One expert stands for all.
                return inputs @ self._projections[size] @ weight[0, :RANK]
            operands = inputs @ self._projections[size], weight[..., :RANK, :].contiguous()
            args = *args[: at - 1], *operands, *args[at + 1 :]
        return func(*args, **kwargs or {})
