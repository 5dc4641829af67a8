"""Choosing a model's path, by comparing the fast one with plain `transformers` on a stand-in.

The stand-in has random weights, so `check` needs none of the model's. Its windows and other
lengths are cut down, so that short sequences show what long ones would.
"""

import copy
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from PIL import Image

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.plan import ModelPlan
from tailrace.core.records import ImageRef
from tailrace.engines.builtin.forward import PackedForward, decoded_logits
from tailrace.models.adapter import ModelAdapter, adapter_for
from tailrace.models.decoder import Decoder, Trial, quietly
from tailrace.models.packed.stand_in import stand_in
from tailrace.planning.memory import layer_kinds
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
    reason = "model.path asks for it"
    if wanted != "general":
        lengths = (each[name] for each, name in _lengths(adapter.text))
        limit = min((each for each in lengths if model.longest <= each), default=model.context)
        # A model may differ only in what this run can do without: images, or longer sequences.
        plans = [model]
        if wanted and not has_images and model.processor is not None:
            plans.append(replace(model, processor=None))
        plans += [replace(each, context=limit) for each in plans if limit < model.context]
        for plan in plans:
            if not (reason := _on_stand_in(adapter, plan, _packed_difference)):
                limits = f", up to {limit:,} tokens" * (plan.context < model.context)
                limits += ", without images" * (plan.processor != model.processor)
                return replace(plan, path_reason=_AGREES + limits)
    if wanted == "fast":
        raise InputError(f'model.path="fast" does not serve {adapter.name}: {reason}; unset it')
    model = replace(model, path="general", path_reason=reason)
    if model.processor is None or not (problem := _on_stand_in(adapter, model, _image_difference)):
        return model
    if has_images:
        raise adapter.refusal(f"with images, {problem}")
    return replace(model, processor=None)


def check_context_parallel(adapter: ModelAdapter, model: ModelPlan, size: int) -> None:
    """Refuses a `train.context_parallel` of this size, if it cannot serve the model.

    The fast path has shown that tokens meet only in attention and in recurrent layers.
    """
    if size == 1:
        return
    remedy = "set it to 1"
    if model.path == "general":
        cause = f"it runs on the general path, which splits no sequence ({model.path_reason})"
    elif (kinds := layer_kinds(adapter)).recurrent:
        cause = "its recurrent layers need a whole sequence on one rank"
    elif (common := math.gcd(*kinds.query_heads)) % size:
        heads = " and ".join(map(str, sorted(kinds.query_heads)))
        cause = f"the ranks cannot share its {heads} query heads equally"
        sizes = ", ".join(str(each) for each in range(1, common + 1) if common % each == 0)
        remedy = f"take one of {sizes} that divides train.ranks"
    else:
        return
    raise InputError(
        f"train.context_parallel={size} does not serve {adapter.name}: {cause}; {remedy}"
    )


def _lengths(config: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Finds those settings, also in nested ones, each as a table and its key."""
    table = config if isinstance(config, dict) else vars(config)
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _lengths(value)
        elif type(value) is int and value > _SHORT and _LENGTHS.fullmatch(str(name)):
            yield table, name


def _on_stand_in(
    adapter: ModelAdapter, plan: ModelPlan, compare: Callable[[Decoder, list[Trial]], str | None]
) -> str:
    """The difference that `compare` finds, or nothing."""
    config = copy.deepcopy(adapter.config)
    for table, name in _lengths(config.get_text_config()):
        table[name] = _SHORT if table[name] < plan.context else table[name]
    plan = replace(plan, dtype="float32", trains_vision=False, longest=2 * _SHORT)
    try:
        with (
            quietly(),
            tempfile.TemporaryDirectory() as folder,
            stand_in(adapter_for(config, plan.trust_remote_code)) as model,
        ):
            decoder = Decoder(plan, _CPU, None, images=folder, model=model)
            trials = _with_image(decoder, Path(folder)) if decoder.vision else decoder.trials()
            return compare(decoder, trials) or ""
    except NotImplementedError as error:
        return str(error)
    except Exception as error:  # A model's code may raise anything at inputs that surprise it.
        return f"its stand-in raises {shorten(describe(error), 160)}"


def _packed_difference(decoder: Decoder, trials: list[Trial]) -> str | None:
    """How the trainer's or the engine's fast path differs from `transformers`."""
    kinds, expected = decoder.adapter.layer_kinds(decoder.model, _CPU), decoder.expected(trials)
    engine = PackedForward(decoder, kinds, len(trials), decoder.plan.context)
    for run in partial(packed_logits, decoder, TreeAttention), partial(decoded_logits, engine):
        if found := decoder.difference(run, trials, expected):
            return f"when packed{' with images' * bool(decoder.vision)}, {found}"
    return None


def _image_difference(decoder: Decoder, trials: list[Trial]) -> str | None:
    """Whether text after an image changes what came before it, so that it cannot be trained."""
    run = partial(packed_logits, decoder, TreeAttention)
    return decoder.difference(run, trials[:1], decoder.expected(trials[:1]))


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
