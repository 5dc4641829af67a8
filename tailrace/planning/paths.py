"""Choosing a model's path, by comparing the fast one with plain `transformers` on a stand-in.

The stand-in has random weights, so `check` needs none of the model's. Its windows and other
lengths are cut down, so that short sequences show what long ones would.
"""

import copy
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from PIL import Image

from tailrace.core.errors import InputError, describe
from tailrace.core.plan import ModelPlan
from tailrace.core.records import ImageRef
from tailrace.engines.builtin.forward import PackedForward, decoded_logits
from tailrace.models.adapter import ModelAdapter, adapter_for
from tailrace.models.decoder import Decoder, Trial, quietly
from tailrace.models.packed.stand_in import stand_in
from tailrace.training.attention import TreeAttention
from tailrace.training.forward import packed_logits

_LENGTHS = re.compile(
    r"\w*window(_size)?|attention_chunk_size|floor_scale|index_topk|original_max_position_\w+"
)
"""The settings beyond which a model may treat a sequence differently."""
_SHORT = 6
_AGREES = "it agrees with transformers on a stand-in with random weights"
_CPU = torch.device("cpu")


def choose_path(
    adapter: ModelAdapter, model: ModelPlan, wanted: str | None, has_images: bool
) -> ModelPlan:
    """The plan with its path. `wanted` is the recipe's, and `has_images` is about its data."""
    if wanted == "general":
        return replace(model, path="general", path_reason="model.path asks for it")
    text_only = replace(model, processor=None)
    lengths = (each[name] for each, name in _lengths(adapter.text))
    limit = min((each for each in lengths if model.longest <= each), default=model.context)
    # A model may differ only in what this run does not need: images, or longer sequences.
    plans = [model, text_only] if wanted and not has_images and model != text_only else [model]
    plans += [replace(each, context=limit) for each in plans if limit < model.context]
    for plan in plans:
        if not (difference := _difference(adapter, plan)):
            limits = f", up to {limit:,} tokens" * (plan.context < model.context)
            limits += ", without images" * (plan.processor != model.processor)
            return replace(plan, path="fast", path_reason=_AGREES + limits)
    if wanted == "fast":
        raise InputError(f'model.path="fast" does not serve {adapter.name}: {difference}; unset it')
    return replace(model, path="general", path_reason=difference or "")


def _lengths(config: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Finds those settings, also in nested ones, each as a table and its key."""
    table = config if isinstance(config, dict) else vars(config)
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _lengths(value)
        elif type(value) is int and value > _SHORT and _LENGTHS.fullmatch(str(name)):
            yield table, name


def _difference(adapter: ModelAdapter, plan: ModelPlan) -> str | None:
    """How the trainer's or the engine's fast path differs from `transformers`, if one does."""
    config = copy.deepcopy(adapter.config)
    for table, name in _lengths(config.get_text_config()):
        table[name] = _SHORT if table[name] < plan.context else table[name]
    plan = replace(plan, dtype="float32", trains_vision=False, longest=2 * _SHORT, path="fast")
    try:
        with (
            quietly(),
            tempfile.TemporaryDirectory() as folder,
            stand_in(adapter_for(config, plan.trust_remote_code)) as model,
        ):
            decoder = Decoder(plan, _CPU, None, images=folder, model=model)
            kinds = decoder.adapter.layer_kinds(model, _CPU)
            trials = _with_image(decoder, Path(folder)) if decoder.vision else decoder.trials()
            expected = decoder.expected(trials)
            engine = PackedForward(decoder, kinds, len(trials), plan.context)
            ways = partial(packed_logits, decoder, TreeAttention), partial(decoded_logits, engine)
            found = next(
                filter(None, (decoder.difference(w, trials, expected) for w in ways)), None
            )
            return found and f"packed{' with images' * bool(decoder.vision)}, {found}"
    except NotImplementedError as error:
        return str(error)
    except Exception as error:  # A model's code may raise anything at inputs that surprise it.
        return f"packed, it raises {describe(error)[:200]}"


def _with_image(decoder: Decoder, folder: Path) -> list[Trial]:
    """The decoder's trials, with an image after the second token of the first."""
    assert decoder.vision
    image = Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 32).convert("RGB")
    image.save(folder / "trial.png")
    shown = decoder.vision.processor.inputs([image])["input_ids"][0]
    first, *_, last = (shown == decoder.vision.placeholder).nonzero().flatten().tolist() * 2
    (ids, _), *others = decoder.trials()
    place = ImageRef("trial.png", 2 + first, 3 + last)
    return [Trial([*ids[:2], *shown.tolist(), *ids[2:]], (place,)), *others]
