"""Tiny random models with a real tokenizer, and plain `transformers` as the reference."""

import functools

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PAD, START, END, UNKNOWN = 0, 1, 2, 3
WORDS = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", *"abcdefghijklmnopqrstuvwxyz"]
VOCABULARY = 40  # More than the tokenizer has, as in many real models.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)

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


def make_tokenizer(template=TEMPLATE, pad="<pad>"):
    inner = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=pad,
        unk_token="<unk>",
        chat_template=template,
    )


def make_model(folder, architecture="llama", template=TEMPLATE, pad="<pad>", **changes):
    torch.manual_seed(0)
    settings = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 128,
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": WORDS.index(pad),
        # Large enough that a token's neighbours and position show in its log-probability.
        "initializer_range": 0.15,
    }
    config = AutoConfig.for_model(architecture, **settings | ARCHITECTURES[architecture] | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(template, pad).save_pretrained(folder)
    return folder


def load_plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


cached_plain = functools.lru_cache(maxsize=64)(load_plain)


@torch.no_grad()
def plain_logprobs(model, prompt, tokens, temperature=1.0):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()
