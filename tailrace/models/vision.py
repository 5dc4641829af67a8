"""Giving images to a model: as embeddings among packed tokens, or as `transformers` takes them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from boltons.cacheutils import LRU
from numpy.typing import NDArray
from torch import Tensor

from tailrace.core.errors import FatalError
from tailrace.core.plan import ModelPlan
from tailrace.core.records import ImageRef
from tailrace.models.adapter import ModelAdapter, PackedInputs, arguments_of
from tailrace.models.devices import to_device
from tailrace.models.processor import Processor, open_image

KEPT_BYTES = 256 << 20
"""The host memory for the embeddings of the images that were used last."""
_KEPT_GRIDS = 1 << 14


class Stretch(NamedTuple):
    """Positions `start` to `stop` of a sequence with images, which lie from `at` on in a pack."""

    at: int
    start: int
    stop: int
    images: tuple[ImageRef, ...]


def common_prefix(first: Any, second: Any, limit: int) -> int:
    """How many ids two arrays have in common at their start, up to `limit`."""
    differs = np.asarray(first)[:limit] != np.asarray(second)[:limit]
    return int(differs.argmax()) if differs.any() else limit


def same_until(first: Sequence[ImageRef], second: Sequence[ImageRef], length: int) -> int:
    """How many of `length` equal ids also show the same images in both sequences."""
    return min([length, *(each.start for each in set(first) ^ set(second))])


class _Encoded(NamedTuple):
    """What the language model is given for one image."""

    rows: NDArray[np.int64]
    """Which of the image's tokens are placeholders. Others, such as line breaks, are text."""
    layers: Tensor
    """`[placeholders, layers, width]`: the embeddings, then any that Qwen3-VL adds to the output of
    its first layers."""
    grid: NDArray[np.int64] | None
    """`[axes, tokens]`: positions from the image's start, if the model has several axes."""


class Vision:
    """Reads a run's images from `folder`, and runs the model's processor and tower on them."""

    def __init__(self, adapter: ModelAdapter, model: Any, plan: ModelPlan, folder: str) -> None:
        self._adapter, self._model, self._folder = adapter, model, Path(folder)
        self.processor = Processor(plan.folder, plan.processor or {}, plan.trust_remote_code)
        self.placeholder: int = adapter.config.image_token_id
        self._learns, self._dtype = plan.trains_vision, getattr(torch, plan.dtype)
        self._kept: dict[str, _Encoded] = {}
        self._grids: dict[str, NDArray[np.int64] | None] = LRU(_KEPT_GRIDS)

    def weights_changed(self) -> None:
        if self._learns:
            self._kept.clear()

    def positions(self, plain: Sequence[int], stretches: Iterable[Stretch]) -> NDArray[np.int64]:
        """The rotary positions of packed tokens: `[tokens]`, or `[axes, tokens]` among images.

        An image on a grid takes fewer positions than it has tokens, which shifts all that follows.
        """
        positions = np.array(plain, np.int64)[None]
        for at, start, stop, images in stretches:
            shift = 0
            for image in (each for each in images if each.start < stop):
                if (grid := self._grid(image)) is None:
                    continue
                if inside := range(max(start, image.start), min(stop, image.stop)):
                    positions = np.repeat(positions, len(grid) // len(positions), 0)
                    tokens = np.array(inside)
                    own = grid[:, tokens - image.start] + image.start + shift
                    positions[:, tokens + at - start] = own
                saved = grid.shape[1] - int(grid.max()) - 1
                positions[:, at + max(image.stop - start, 0) : at + stop - start] -= saved
                shift -= saved
        return positions if len(positions) > 1 else positions[0]

    def pack(self, ids: Tensor, plain: Sequence[int], stretches: Sequence[Stretch]) -> PackedInputs:
        """The inputs of packed tokens, with the images' embeddings in place of placeholders."""
        encoded: dict[str, _Encoded] = {}
        rows, layers = [], []
        for at, start, stop, images in stretches:
            for image in (each for each in images if each.start < stop and start < each.stop):
                own = encoded[image.name] = encoded.get(image.name) or self._encoded(image)
                first, last = np.searchsorted(own.rows + image.start, [start, stop])
                rows.append(own.rows[first:last] + image.start + at - start)
                layers.append(own.layers[first:last].to(ids.device))
        positions = to_device(self.positions(plain, stretches), ids.device)
        if not rows:
            return PackedInputs(ids, positions)
        shown = torch.zeros_like(ids, dtype=torch.bool)
        shown[to_device(np.concatenate(rows), ids.device)] = True
        # Some models have no embedding for their placeholder.
        ids = ids.masked_fill(shown, self._adapter.setting("pad_token_id") or 0)
        text = self._model.get_input_embeddings()(ids)
        vectors, *deeper = torch.cat(layers).to(text.dtype).unbind(1)
        added = {"visual_pos_masks": shown[None], "deepstack_visual_embeds": deeper}
        embeddings = text.masked_scatter(shown[:, None], vectors)
        return PackedInputs(ids, positions, embeddings, added if deeper else None)

    def keywords(self, ids: Tensor, images: Sequence[ImageRef]) -> tuple[dict[str, Any], Tensor]:
        """What the whole model takes beside `ids`, and which of those stand for an image."""
        shown = torch.zeros_like(ids, dtype=torch.bool)
        if not images:
            return {}, shown
        for image in images:
            shown[:, image.start : image.stop] = True
        shown &= ids == self.placeholder
        inputs = self._inputs(images, ids.device)
        alone = inputs.pop("input_ids")
        for name, each in inputs.items():
            is_per_token = each.shape[:2] == alone.shape and not each.is_floating_point()
            if is_per_token and not each.equal((alone == self.placeholder).to(each)):
                raise NotImplementedError(f"its processor's {name} cannot be made for an answer")
        return inputs | {n: shown.long() for n in inputs if n.endswith("token_type_ids")}, shown

    def _inputs(self, images: Sequence[ImageRef], device: torch.device) -> dict[str, Any]:
        inputs = self.processor.inputs([open_image(self._folder / each.name) for each in images])
        return {
            name: each.to(device, self._dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
            if name != "attention_mask" and isinstance(each, Tensor)
        }

    def _grid(self, image: ImageRef) -> NDArray[np.int64] | None:
        return self._grids[image.name] if image.name in self._grids else self._encoded(image).grid

    def _encoded(self, image: ImageRef) -> _Encoded:
        if self._learns and not torch.is_inference_mode_enabled():
            return self._encode(image)  # A trainer's tower changes, and needs its gradient.
        if (encoded := self._kept.pop(image.name, None)) is None:
            with torch.no_grad():
                encoded = self._encode(image)
            encoded = encoded._replace(layers=encoded.layers.cpu())
            while sum(each.layers.nbytes for each in self._kept.values()) > KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
        self._kept[image.name], self._grids[image.name] = encoded, encoded.grid
        return encoded

    def _encode(self, image: ImageRef) -> _Encoded:
        """Calls the whole model on the image alone, up to where it calls its language model."""
        inputs = self._inputs([image], self._model.get_input_embeddings().weight.device)
        rows = np.flatnonzero(inputs["input_ids"][0].cpu().numpy() == self.placeholder)
        if (count := rows[-1] + 1 - rows[0]) != image.stop - image.start:
            raise FatalError(
                f"the image {image.name} has {image.stop - image.start} tokens in its prompt, but "
                f"the model's processor now gives it {count}"
            )
        text_model = self._adapter.text_model(self._model)
        _, given = arguments_of(text_model, lambda: self._model(**inputs, use_cache=False))
        vectors = given["inputs_embeds"][0, rows.tolist()]
        layers = torch.stack([vectors, *(given.get("deepstack_visual_embeds") or ())], 1)
        grid = given.get("position_ids")
        if grid is not None and grid.ndim == 3:
            grid = grid[-3:, 0, rows[0] : rows[-1] + 1].cpu().numpy() - rows[0]
        else:
            grid = None
        self._grids[image.name] = grid
        return _Encoded(rows - rows[0], layers, grid)
