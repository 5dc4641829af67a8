"""Tiny random models with a real tokenizer, and plain `transformers` as the reference."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PAD, START, END = 0, 1, 2
WORDS = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", *"abcdefghijklmnopqrstuvwxyz"]
VOCABULARY = 40  # More than the tokenizer has, as in many real models.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)

SERVED_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
"""About the smallest Qwen3 that the servers' kernels take."""


def make_tokenizer(template: str | None = TEMPLATE, pad: str = "<pad>") -> Any:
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


def write_model(
    folder: Path,
    architecture: str,
    shape: Mapping[str, Any],
    template: str | None = TEMPLATE,
    pad: str = "<pad>",
) -> Path:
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
    config = AutoConfig.for_model(architecture, **settings | dict(shape))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(template, pad).save_pretrained(folder)
    return folder


def load_plain(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


@torch.no_grad()
def perturbed(model: Any, seed: int) -> Any:
    """A copy of the model with noise on every weight, as if after a large training step."""
    changed, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in changed.parameters():
        parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return changed


@torch.no_grad()
def plain_logprobs(
    model: Any, prompt: list[int], tokens: list[int], temperature: float = 1.0
) -> list[float]:
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    logprobs = (logits / temperature).log_softmax(-1)
    return list(logprobs[range(len(tokens)), tokens].tolist())
