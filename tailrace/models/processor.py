"""A vision model's processor, which turns images into placeholder tokens and pixel tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import AutoProcessor


def has_processor(folder: str) -> bool:
    names = ("processor_config.json", "preprocessor_config.json")
    return any(Path(folder, name).is_file() for name in names)


def open_image(path: str | Path) -> Image.Image:
    """A stored image as the model is shown it."""
    return Image.open(path).convert("RGB")


class Processor:
    """A model's processor from `transformers`, with the recipe's keywords for it."""

    def __init__(self, folder: str, options: Mapping[str, Any], trust_remote_code: bool) -> None:
        auto: Any = AutoProcessor
        self.inner = auto.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._options = options

    def inputs(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        """The model's keywords for one sequence that has only these images, `input_ids` too."""
        mark = (
            getattr(self.inner, "boi_token", None)
            if "Gemma3" in type(self.inner).__name__
            else None
        )
        text = str(mark or self.inner.image_token) * len(images)
        options = {"add_special_tokens": False, "return_tensors": "pt", **self._options}
        return dict(self.inner(text=[text], images=[list(images)], **options))
