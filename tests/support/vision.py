"""Tiny random vision models, each with a tokenizer, a chat template and a processor.

A token is one ASCII character. The templates differ as published ones do: those of `idefics3`
and `llava` take only lists of parts, and Qwen's write tools and calls.
"""

import json
import random
import string

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_QWEN_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "depth": 2,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 8,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INTERLEAVED = _ROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
_GEMMA_TEXT = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}

_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\n"
    'Call one as <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n{% endif %}'
)
_CALLS = (
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "{{ '\\n' }}</tool_call>{% endfor %}"
)


def template(mark, parts_only=False, tools=False):
    """A chat template that writes `mark` for an image."""
    parts = (
        "{% for part in m.content or [] %}{% if part.type == 'image' %}" + mark
        + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    )  # fmt: skip
    either = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return (
        f"{_TOOLS * tools}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{parts if parts_only else either}{_CALLS * tools}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _qwen(processor, text, tower):
    return {
        "tokens": {
            "image_token": "<|image_pad|>",
            "video_token": "<|video_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
        "template": template("<|vision_start|><|image_pad|><|vision_end|>", tools=True),
        "config": {"text_config": text, "vision_config": _QWEN_TOWER | tower},
        "processor": {"processor_class": processor},
        "images": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 8,
            "size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64},
        },
    }


# Each of `tokens` gives the config its id, under the same name with `_id` or `_index`.
FAMILIES = {
    "idefics3": {
        "tokens": {"image_token": "<image>"},
        "others": [
            "<fake_token_around_image>",
            "<global-img>",
            "<end_of_utterance>",
            *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
        ],
        "template": template("<image>", parts_only=True),
        "config": {"text_config": {"model_type": "llama"}, "vision_config": _TOWER},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
    },
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VLProcessor",
        {"head_dim": 8, "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
        {"fullatt_block_indexes": [1], "window_size": 32},
    ),
    "qwen3_vl": _qwen(
        "Qwen3VLProcessor",
        {"rope_parameters": _INTERLEAVED},
        {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    ),
    "qwen3_5": _qwen(
        "Qwen3VLProcessor",
        {
            "rope_parameters": _INTERLEAVED
            | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        {"num_position_embeddings": 16},
    ),
    "gemma3": {
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "template": template("<start_of_image>"),
        "config": {"text_config": _GEMMA_TEXT, "vision_config": _TOWER, "mm_tokens_per_image": 4},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        "images": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 32, "width": 32},
        },
    },
    "gemma4": {
        "tokens": {
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        "others": ["<|video|>"],
        "template": template("<|image|>"),
        "config": {
            "text_config": _GEMMA_TEXT
            | {
                "global_head_dim": 32,
                "hidden_size_per_layer_input": 8,
                "vocab_size_per_layer_input": 128,
            },
            "vision_config": {
                **{key: value for key, value in _TOWER.items() if key != "image_size"},
                "num_key_value_heads": 2,
                "head_dim": 16,
                "position_embedding_size": 128,
            },
        },
        "processor": {
            "processor_class": "Gemma4Processor",
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        },
        "images": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 8,
            "max_soft_tokens": 70,
        },
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]"},
        "others": ["[IMG_BREAK]", "[IMG_END]"],
        "template": template("[IMG]"),
        "config": {
            "text_config": {"model_type": "mistral"},
            "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
        },
        "processor": {
            "processor_class": "PixtralProcessor",
            "patch_size": 8,
            "spatial_merge_size": 2,
        },
        "images": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 8,
            "size": {"longest_edge": 64},
        },
    },
    "llava": {
        "tokens": {"image_token": "<image>"},
        "template": template("<image>\n", parts_only=True),
        "config": {
            "text_config": {"model_type": "llama"},
            "vision_config": _TOWER | {"model_type": "clip_vision_model"},
            "vision_feature_layer": -1,
        },
        "processor": {
            "processor_class": "LlavaProcessor",
            "patch_size": 8,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "images": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 32},
            "crop_size": {"height": 32, "width": 32},
        },
    },
}


def _tokenizer(family, chat_template):
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((letters, _),) = split.pre_tokenize_str(string.printable[:95] + "\n")
    marks = ["<|im_start|>", *family["tokens"].values(), *family.get("others", ())]
    words = ["<|im_end|>", "<unk>", "<pad>", *marks, *letters]
    core = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = split, decoders.ByteLevel()
    core.add_special_tokens(marks)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        unk_token="<unk>",
        pad_token="<pad>",
        extra_special_tokens=family["tokens"],
        chat_template=chat_template or family["template"],
    )


def build(folder, model_type, chat_template=None, **text_settings):
    """Saves a model of one of `FAMILIES`. `text_settings` change its language model's config."""
    family = FAMILIES[model_type]
    tokenizer = _tokenizer(family, chat_template)
    ends = {"vocab_size": len(tokenizer), "eos_token_id": 0, "bos_token_id": None}
    text = _SMALL | ends | {"pad_token_id": 2} | family["config"]["text_config"] | text_settings
    settings = family["config"] | {"text_config": text}
    settings["vision_config"] = dict(settings["vision_config"])
    known = transformers.AutoConfig.for_model(model_type).to_dict()
    for name, token in family["tokens"].items():
        key = f"{name}_index" if f"{name}_index" in known else f"{name}_id"
        settings[key] = tokenizer.convert_tokens_to_ids(token)
    if "pad_token_id" in known:
        settings["pad_token_id"] = 2
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        # As initialized, attention is flat and some projections are zero, which hides mistakes.
        weight.data += torch.randn_like(weight) * (0.03 if "embed" in name else 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(family["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(family["images"]))
    return folder


def picture(seed, size=(48, 32)):
    """An image of noise, which differs for each seed."""
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))
