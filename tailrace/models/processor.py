"""A vision model's processor, which turns images into placeholder tokens and pixel tensors."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from torch import Tensor

from tailrace.core.errors import InputError, describe
from tailrace.core.rundir import read_json

_FILES = ("processor_config.json", "preprocessor_config.json")


def has_processor(folder: str) -> bool:
    return any(Path(folder, name).is_file() for name in _FILES)


def open_image(path: str | Path) -> Image.Image:
    """A stored image as the model is shown it."""
    with Image.open(path) as image:
        return image.convert("RGB")


class Processor:
    """A model's processor from `transformers`, with the recipe's keywords for it."""

    def __init__(self, folder: str, options: Mapping[str, Any], trust_remote_code: bool) -> None:
        try:
            self.inner = _load(folder, trust_remote_code)
            self.mark = str(self.inner.image_token)
            """What a chat template writes for an image, and the processor then expands."""
        except Exception as error:  # transformers has no common base for its errors.
            problem = f"cannot load the image processor of {folder}: {describe(error)[:300]}"
            raise InputError(f"model.name: {problem}") from None
        self._options = options

    def inputs(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        """The model's keywords for one sequence that has only these images, `input_ids` too."""
        options = {"add_special_tokens": False, "return_tensors": "pt", **self._options}
        text = "a".join([self.mark] * len(images))  # Qwen would take neighbours for one image.
        return dict(self.inner(text=[text], images=[list(images)], **options))


def _load(folder: str, trust_remote_code: bool) -> Any:
    """Loads a processor without its part for videos, which would need torchvision."""
    settings = [read_json(path, dict) for name in _FILES if (path := Path(folder, name)).is_file()]
    name = next(filter(None, (each.get("processor_class") for each in settings)), "")
    is_remote = trust_remote_code and any("auto_map" in each for each in settings)
    loader: Any = transformers.AutoProcessor
    absent = {}
    if hasattr(transformers, name) and not is_remote:
        loader = _processor_class(name)
        if "video_processor" in loader.get_attributes():
            loader = type(name, (loader,), {"check_argument_for_proper_class": lambda *_: None})
            absent["video_processor"] = False  # None would mean that it is to be loaded.
    return loader.from_pretrained(folder, trust_remote_code=trust_remote_code, **absent)


def _processor_class(name: str) -> Any:
    """The class of that name, even if `transformers` withholds it for want of torchvision.

    Its module then imports a helper from the image processor's, whose twin for PIL has it too.
    """
    if not getattr(found := getattr(transformers, name), "is_dummy", False):
        return found
    module = f"transformers.{transformers._class_to_module[name]}"
    twin = importlib.import_module(module.replace(".processing_", ".image_processing_pil_"))
    sys.modules[needed := module.replace(".processing_", ".image_processing_")] = twin
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        del sys.modules[needed]
