"""A vision model's processor, which turns images into placeholder tokens and pixel tensors."""

import importlib
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from torch import Tensor

from tailrace.core.errors import InputError, describe, suggestion
from tailrace.core.rundir import read_json
from tailrace.models.config import load_error

Size = tuple[int, int]
"""An image's width and height."""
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
            self.placeholder_id: int = self.inner.image_token_ids[0]
            self.placeholder: str = self.inner.tokenizer.convert_ids_to_tokens(self.placeholder_id)
            """The token that takes a piece of an image. In most models it is the `mark`."""
        except Exception as error:  # transformers has no common base for its errors.
            raise load_error("model.name", f"load the image processor of {folder}", error) from None
        self._options, self._lock = options, threading.Lock()
        self._expansions: dict[Size, str] = {}
        self._sizes: dict[int, Size] = {}

    def inputs(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        """The model's keywords for one sequence that has only these images, `input_ids` too."""
        options = {"add_special_tokens": False, "return_tensors": "pt", **self._options}
        text = "a".join([self.mark] * len(images))  # Qwen would take neighbours for one image.
        return dict(self.inner(text=[text], images=[list(images)], **options))

    def expansion(self, size: Size) -> str:
        """The text that replaces the mark of an image of this size. May raise ValueError."""
        if size not in self._expansions:
            with self._lock:
                if size not in self._expansions:
                    self._expansions[size] = self._expand(size)
        return self._expansions[size]

    def _expand(self, size: Size) -> str:
        try:
            ids = self.inputs([Image.new("RGB", size)])["input_ids"][0].tolist()
        except Exception as error:
            what = f"an image of {size[0]} by {size[1]} pixels"
            raise ValueError(f"the model's processor refuses {what}: {describe(error)}") from None
        return str(self.inner.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def like(self, size: Size) -> Size:
        """The first size seen that takes about as many tokens, so that few need be expanded."""
        with suppress(Exception):  # A processor need not have this shortcut.
            counts = self.inner._get_num_multimodal_tokens([size[::-1]], **self._options)
            return self._sizes.setdefault(int(counts.num_image_tokens[0]), size)
        return size

    def check_options(self) -> None:
        """Refuses the keywords that `transformers` would ignore, or cannot apply."""
        known = {*self.inner.image_processor.valid_kwargs.__annotations__} - {"return_tensors"}
        for name in self._options.keys() - known:
            hint = suggestion(name, known) or f"; it has {', '.join(sorted(known))}"
            raise InputError(f"model.processor.{name} is no keyword of its image processor{hint}")
        try:
            self.expansion((224, 224))
        except ValueError as error:
            raise InputError(f"model.processor: {error}") from None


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
            loader = _without_video(loader)
            absent["video_processor"] = False  # None would mean that it is to be loaded.
    return loader.from_pretrained(folder, trust_remote_code=trust_remote_code, **absent)


def _without_video(whole: Any) -> Any:
    """A subclass that takes False for its video processor."""
    parts = whole.get_attributes()

    def load_parts(*arguments: Any, **options: Any) -> list[Any]:
        """Called only by earlier versions of `transformers`, which load every part."""
        others = [each for each in parts if each != "video_processor"]
        loader: Any = type(whole.__name__, (whole,), {"get_attributes": lambda: others})
        loaded = iter(loader._get_arguments_from_pretrained(*arguments, **options))
        return [each in others and next(loaded) for each in parts]

    changes: dict[str, Any] = {"check_argument_for_proper_class": lambda *_: None}
    return type(whole.__name__, (whole,), changes | {"_get_arguments_from_pretrained": load_parts})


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
