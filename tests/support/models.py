"""Tiny random models of many architectures."""

import functools

from safetensors.torch import load_file, save_file

from tailrace.engines.conformance.bench import TEMPLATE, load_plain, write_model

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWS = _SHAPE | {
    "head_dim": 16,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
}
_HYBRID = _SHAPE | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
ARCHITECTURES = {
    "llama": _SHAPE | {"tie_word_embeddings": True},
    "qwen2": _SHAPE,
    "qwen3": _SHAPE | {"head_dim": 16, "tie_word_embeddings": False},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "mistral": _SHAPE | {"sliding_window": 6},
    "granite": _SHAPE | {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "qwen3_moe": _SHAPE | _EXPERTS,
    "gemma2": _WINDOWS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma4_text": _WINDOWS | {"global_head_dim": 32, "hidden_size_per_layer_input": 0},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _HYBRID | {"rope_parameters": _MROPE},
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": _SHAPE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},
    "doge": _SHAPE,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "bert": {k: v for k, v in _SHAPE.items() if k != "num_key_value_heads"},
}


def make_model(folder, architecture="llama", template=TEMPLATE, pad="<pad>", **changes):
    write_model(folder, architecture, ARCHITECTURES[architecture] | changes, template, pad)
    if "linear_key_head_dim" in ARCHITECTURES[architecture]:
        # As initialized, a state decays so fast that a leak would not show.
        weights = load_file(path := folder / "model.safetensors")
        slow = {name: each * 0 - 3 for name, each in weights.items() if name.endswith("A_log")}
        save_file(weights | slow, path, {"format": "pt"})
    return folder


cached_plain = functools.lru_cache(maxsize=64)(load_plain)
