"""The memory that a model's layers allocate, measured by running them on meta tensors.

Meta tensors have shapes and no values, so this takes a moment for any size, needs no weights, and
holds for whatever a layer computes.
"""

import copy
import math
import weakref
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.pytorch_utils import Conv1D

from tailrace.core.plan import LoraPlan
from tailrace.models.adapter import Mixers, ModelAdapter, PackedInputs, arguments_of
from tailrace.models.lora import add_lora
from tailrace.models.packed.attention import ATTENTION_NAME, Scoring
from tailrace.models.packed.delta_net import convolve, replace_delta_nets
from tailrace.models.packed.delta_rule import MAX_CHUNK, ChunkedDeltaRule, DeltaInputs


class Footprint(NamedTuple):
    """The bytes that one layer allocates for a batch of tokens, its input included."""

    kept: int
    """From the forward pass until the backward pass."""
    training: int
    """At the peak of both passes."""
    inference: int
    """At the peak of a forward pass without gradients."""
    cached: int
    """The keys and values that a KV cache would hold."""


class LayerGroup:
    """The `count` layers of a model that have equal shapes. One of them is measured for all."""

    def __init__(
        self, adapter: ModelAdapter, number: int, count: int, lora: LoraPlan | None, packed: bool
    ) -> None:
        layer, self._number, self._packed = adapter.layers(adapter.skeleton)[number], number, packed
        self.count, self._adapter, self._layer = count, adapter, copy.deepcopy(layer)
        replace_delta_nets(self._layer)
        if lora and any(n.rpartition(".")[2] in lora.targets for n, _ in layer.named_modules()):
            add_lora(self._layer, replace(lora, excluded=()))
        elif lora:
            self._layer.requires_grad_(False)
        for module in self._layer.modules():
            if config := getattr(module, "config", None):
                config._attn_implementation = ATTENTION_NAME
        matrices = (m.weight for m in self._layer.modules() if isinstance(m, nn.Linear | Conv1D))
        self.parameters = sum(each.numel() for each in self._layer.parameters())
        self.learning = sum(p.numel() for p in self._layer.parameters() if p.requires_grad)
        self.learning_in_matrices = sum(each.numel() for each in matrices if each.requires_grad)
        """The parameters of which autocast makes a copy."""
        self._measured: dict[tuple[int, torch.dtype, bool, int], Footprint] = {}

    def footprint(
        self, tokens: int, compute: torch.dtype, masters: bool, ways: int = 1
    ) -> Footprint:
        """Measures a layer on one rank's `tokens`, of a pack that is split so many `ways`.

        With `masters`, trainable weights are fp32 and have gradients.
        """
        if not self._packed:  # Such a layer may loop over its tokens, which would take minutes.
            return self._guess(tokens, compute)
        if (key := (tokens, compute, masters, ways)) not in self._measured:
            try:
                self._measured[key] = self._measure(*key)
            except Exception:  # A model's code may raise anything where it needs values.
                self._measured[key] = self._guess(tokens, compute)
        return self._measured[key]

    def _measure(self, tokens: int, compute: torch.dtype, masters: bool, ways: int) -> Footprint:
        for each in self._layer.parameters():
            learns = masters and each.requires_grad
            each.grad, each.data = None, each.data.to(torch.float32 if learns else compute)
            each.grad = torch.empty_like(each) if learns else None
        whole = masters and self.learning == self.parameters
        stream = torch.float32 if whole else compute
        attention = _Mixer(ways)
        hidden, rest, options = _inputs(self._adapter, self._number, tokens, stream, attention)

        def forward() -> Tensor:
            with _Autocast(compute):
                output = self._layer(hidden.clone(), *rest, **options)
            first: Tensor = tree_leaves(output)[0]
            return first

        with _Allocations() as inference, torch.no_grad():
            forward()
        with _Allocations() as training:
            output = forward()
            kept = training.live - output.nbytes
            output.backward(torch.empty_like(output))
        return Footprint(kept, training.peak, inference.peak, attention.cached)

    def _guess(self, tokens: int, compute: torch.dtype) -> Footprint:
        """A generous fp32 estimate for a layer that needs real values, as some routers do."""
        kept = 4 * tokens * self._adapter.guess_activations()
        cached = 2 * tokens * self._adapter.key_heads * self._adapter.head_size * compute.itemsize
        return Footprint(kept, 2 * kept, kept, cached)


def layer_groups(adapter: ModelAdapter, lora: LoraPlan | None, packed: bool) -> list[LayerGroup]:
    layers = adapter.layers(adapter.skeleton)
    shapes = [tuple(each.shape for each in layer.parameters()) for layer in layers]
    counts = Counter(shapes).items()
    return [LayerGroup(adapter, shapes.index(kind), n, lora, packed) for kind, n in counts]


def _inputs(
    adapter: ModelAdapter, number: int, tokens: int, dtype: torch.dtype, mixer: "_Mixer"
) -> tuple[Tensor, Any, dict[str, Any]]:
    """What the model passes to a layer: the hidden states, further arguments, and keywords."""
    model, ids = adapter.skeleton, torch.zeros(tokens, dtype=torch.long, device="meta")
    inputs = PackedInputs(ids, ids, model.get_input_embeddings()(ids).detach().to(dtype))
    adapter.make_packed(model)
    layers = adapter.layers(model)
    with ExitStack() as stack, torch.no_grad():
        for earlier in layers[:number]:
            stack.enter_context(patch.object(earlier, "forward", lambda hidden, *_, **__: hidden))
        call = partial(adapter.hidden, model, inputs, Mixers(mixer, mixer))
        (hidden, *rest), options = arguments_of(layers[number], call)
    return hidden.to(dtype).requires_grad_(), rest, options


class _Mixer:
    """Stands in for the trainer's attention, which pads its inputs and calls a fused kernel, and
    for its recurrence on one long sequence."""

    def __init__(self, ways: int) -> None:
        self._ways, self.cached = ways, 0

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        fused: Any = _FusedAttention
        # Trading tokens for heads changes no size, except that it may repeat the key heads.
        if (copies := self._ways // math.gcd(self._ways, key.shape[1])) > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        padded = [
            each.to(value.dtype).clone(memory_format=torch.contiguous_format)
            for each in (query, key, value)
        ]
        self.cached = padded[1].nbytes + padded[2].nbytes
        output: Tensor = fused.apply(*padded)
        return output.transpose(1, 2).contiguous()

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        return convolve(nn.functional.pad(inputs, (0, 0, len(weight) - 1, 0)), weight)

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        # As runs of one chunk each, which take as much as one run but need no loop.
        count = -(-len(inputs.key) // MAX_CHUNK)
        lengths = [min(MAX_CHUNK, len(inputs.key) - n * MAX_CHUNK) for n in range(count)]
        states = inputs.decay.new_zeros(count, *inputs.key.shape[1:], inputs.value.shape[-1])
        return ChunkedDeltaRule(lengths, states.device).in_torch(inputs, states, True)[0]


class _FusedAttention(torch.autograd.Function):
    """Allocates what a fused kernel does: it keeps its inputs, its output and a sum per row."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        sums = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(each) for each in ctx.saved_tensors[:3])


class _Autocast(TorchFunctionMode):
    """Casts the operands of matrix products as `torch.autocast` would, which skips meta tensors."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.functional.linear, torch.addmm, torch.bmm, torch.matmul):
            args = tree_map_only(Tensor, lambda each: each.to(self._dtype), args)
        return func(*args, **kwargs or {})


class _Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside it, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._grouped_mm.default:
            # On meta tensors it takes only bf16, although the real one takes fp32 too.
            halves = (torch.empty_like(each, dtype=torch.bfloat16) for each in args[:2])
            result = func(*halves, *args[2:], **kwargs or {}).to(args[0].dtype)
        else:
            result = func(*args, **kwargs or {})
        given = {id(each) for each in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given:
                given.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor)]
