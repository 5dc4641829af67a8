"""Tiny random models of many architectures."""

import functools

from tailrace.engines.conformance.bench import TEMPLATE, load_plain, write_model

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ARCHITECTURES = {
    "llama": _SHAPE | {"tie_word_embeddings": True},
    "qwen3": _SHAPE | {"head_dim": 16, "tie_word_embeddings": False},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "mistral": _SHAPE | {"sliding_window": 6},
    "granite": _SHAPE | {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "qwen3_moe": _SHAPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": _SHAPE | {"head_dim": 8},
    "doge": _SHAPE,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "bert": {k: v for k, v in _SHAPE.items() if k != "num_key_value_heads"},
}


def make_model(folder, architecture="llama", template=TEMPLATE, pad="<pad>", **changes):
    return write_model(folder, architecture, ARCHITECTURES[architecture] | changes, template, pad)


cached_plain = functools.lru_cache(maxsize=64)(load_plain)
