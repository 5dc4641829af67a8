"""Running a whole layer of Llama's kind as one kernel on a CPU.

In a pass of few tokens, the fifty torch calls of a layer take as long as reading its weights. This
is to a CPU what a CUDA graph is to a GPU. The engine compares the result with `transformers`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tailrace.engines.builtin.kernels import cpu
from tailrace.models.packed.attention import Scoring

FAMILIES = ("Llama", "Qwen2", "Qwen3", "Qwen3VLText")
"""Those whose layers differ only in biases, in norms of heads, and in their rotary angles."""
_LINEARS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_NORMS = ("before_attention", "before_mlp", "of_query", "of_key")
_Layer = cpu.structure(
    **dict.fromkeys(_LINEARS, cpu.Linear), **dict.fromkeys(_NORMS, cpu.Norm), heads=cpu.Heads
)


def fuse_layers(layers: list[nn.Module]) -> list["FusedLayer"]:
    """Replaces the forward pass of each layer that the kernel can run."""
    return [FusedLayer(layer) for layer in layers if _is_plain(layer)]


def _is_plain(layer: Any) -> bool:
    kind, named = type(layer), dict(layer.named_modules())
    return (
        kind.__module__.startswith("transformers.models.")
        and kind.__name__.removesuffix("DecoderLayer") in FAMILIES
        and all(type(named.get(name)) is nn.Linear for name in _LINEARS.values())  # So no LoRA.
        and layer.self_attn.config.hidden_act == "silu"
        and not getattr(layer.self_attn, "sliding_window", None)
    )


class FusedLayer:
    """Takes over a layer's passes whose attention is the kernels', and leaves it the others."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._own_forward, layer.forward = layer, layer.forward, self
        self._described: Any = None
        self._room = 2 * sum(layer.get_submodule(name).out_features for name in _LINEARS.values())

    def forget_addresses(self) -> None:
        """Must be called whenever the weights or the cache have moved."""
        self._described = None

    def __call__(self, hidden: Tensor, *others: Any, **keywords: Any) -> Any:
        attention = keywords.get("tailrace_attention")
        if isinstance(attention, cpu.KernelAttention):
            described = self._described = self._described or self._describe(attention)
            cos, sin = (each.contiguous() for each in keywords["position_embeddings"])
            tokens, size = attention.places.tokens, described.heads.key_size
            if cos.numel() == tokens * size and cos.dtype == hidden.dtype == torch.float32:
                hidden, room = hidden.contiguous().clone(), hidden.new_empty(tokens * self._room)
                cpu.call("llama_layer", described, attention.places, cos, sin, hidden, room)
                return hidden
        return self._own_forward(hidden, *others, **keywords)

    def _describe(self, attention: cpu.KernelAttention) -> Any:
        layer, own = self._layer, self._layer.self_attn
        linears = [cpu.linear_of(layer.get_submodule(name)) for name in _LINEARS.values()]
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [own.q_norm, own.k_norm] if hasattr(own, "q_norm") else []
        scales = [cpu.Norm(cpu.address(each.weight), each.variance_epsilon) for each in norms]
        heads = attention.heads(id(own), linears[0].outputs // own.head_dim, Scoring(own.scaling))
        return _Layer(*linears, *scales, heads=heads)
