"""The configs of well-known models, which are all that their memory depends on."""

from transformers import AutoConfig

_KEYS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
_SHAPES = {
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 151936, True),
    "Qwen3-1.7B": ("qwen3", 2048, 6144, 28, 16, 8, 151936, True),
    "Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 151936, False),
    "Qwen3-32B": ("qwen3", 5120, 25600, 64, 64, 8, 151936, False),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, False),
    "Qwen2.5-1.5B": ("qwen2", 1536, 8960, 28, 12, 2, 151936, True),
    "Qwen2.5-7B": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False),
    "Qwen2.5-32B": ("qwen2", 5120, 27648, 64, 40, 8, 152064, False),
}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3 = [name for name in _SHAPES if name.startswith("Qwen3")]


def config_of(name, **changes):
    values = dict(zip(_KEYS, _SHAPES[name], strict=True))
    values |= _EXPERTS if values["model_type"] == "qwen3_moe" else {}
    return AutoConfig.for_model(
        **values | {"head_dim": 128, "max_position_embeddings": 40960} | changes
    )
