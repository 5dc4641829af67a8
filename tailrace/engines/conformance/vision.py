"""The bench's vision model, and what plain `transformers` makes of a sequence with images."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tailrace.core.plan import ModelPlan
from tailrace.core.records import ImageRef
from tailrace.models.processor import Processor, open_image

_MARKS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_WORDS = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz", *_MARKS.values()]
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "depth": 2,
    "num_heads": 2,
    "patch_size": 8,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
    "initializer_range": 0.15,
}
OPTIONS = {"size": {"shortest_edge": 32 * 32, "longest_edge": 48 * 64}}
"""The recipe's keywords for the processor. Its own settings give an image more tokens."""


def write_vision_model(folder: Path, text: dict[str, Any]) -> Path:
    """Writes a Qwen3-VL, whose positions have three dimensions, with this language model."""
    inner = Tokenizer(models.BPE({w: i for i, w in enumerate(_WORDS)}, [], unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    special = {f"{name}_token": _WORDS[id] for id, name in enumerate(("pad", "bos", "eos", "unk"))}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, extra_special_tokens=_MARKS, **special
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    config = AutoConfig.for_model(
        "qwen3_vl",
        text_config=text | {"rope_parameters": rope | {"mrope_interleaved": True}},
        vision_config=_TOWER | {"out_hidden_size": text["hidden_size"]},
        **{f"{name}_id": _WORDS.index(mark) for name, mark in _MARKS.items()},
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor = {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 8,
        "size": {"shortest_edge": 96 * 96, "longest_edge": 128 * 128},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


class Album:
    """The folder of a bench's images, and the model's processor for them."""

    def __init__(self, model: ModelPlan, folder: str, placeholder: int) -> None:
        self.placeholder, self._folder = placeholder, Path(folder)
        self._processor = Processor(model.folder, model.processor or {}, False)
        self._folder.mkdir(exist_ok=True)

    def add(self, seed: int, size: tuple[int, int]) -> str:
        """Stores an image of noise that is partly transparent, and returns its name."""
        pixels = random.Random(seed).randbytes(4 * size[0] * size[1])
        Image.frombytes("RGBA", size, pixels).save(self._folder / f"{seed}.png")
        return f"{seed}.png"

    def sequence(self, *parts: list[int] | str) -> tuple[list[int], tuple[ImageRef, ...]]:
        """Joins runs of ids, and images by their names, into the ids and images of a request."""
        ids: list[int] = []
        images = []
        for part in parts:
            if isinstance(part, list):
                ids += part
                continue
            expanded = self._inputs([part])["input_ids"][0].tolist()
            places = [at for at, id in enumerate(expanded, len(ids)) if id == self.placeholder]
            images.append(ImageRef(part, places[0], places[-1] + 1))
            ids += expanded
        return ids, tuple(images)

    @torch.no_grad()
    def logits(self, model: Any, ids: list[int], images: Sequence[ImageRef]) -> Tensor:
        """Those of plain `transformers`, for each of the ids."""
        tokens = torch.tensor([ids])
        shown = torch.zeros_like(tokens, dtype=torch.bool)
        for image in images:
            shown[0, image.start : image.stop] = True
        shown &= tokens == self.placeholder
        inputs = self._inputs([each.name for each in images])
        inputs.pop("attention_mask", None)
        inputs |= {name: shown.long() for name in inputs if name.endswith("token_type_ids")}
        # It would take any placeholder for an image's, so an unused id plays that part.
        stand_in = min(set(range(len(ids) + 1)) - set(ids))
        inputs["input_ids"] = tokens.masked_fill(shown, stand_in)
        holders = [each for each in (model.config, model.model) if hasattr(each, "image_token_id")]
        try:
            for holder in holders:
                holder.image_token_id = stand_in
            logits: Tensor = model(**inputs).logits[0]
            return logits
        finally:
            for holder in holders:
                holder.image_token_id = self.placeholder

    def _inputs(self, names: Sequence[str]) -> dict[str, Tensor]:
        return self._processor.inputs([open_image(self._folder / name) for name in names])
