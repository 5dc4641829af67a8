"""Puts a request's images at given places in its ids. It runs in SGLang, without Tailrace.

    SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE=tailrace_sglang

The request's `custom_params` hold `tailrace_starts` and `tailrace_stops`: the spans that run from
each image's first placeholder to its last.
"""

from typing import Any

import torch
from sglang.srt.managers.multimodal_processor import PROCESSOR_MAPPING
from sglang.srt.multimodal.processors.transformers_auto import TransformersAutoMultimodalProcessor

Span = tuple[int, int]


def place(output: Any, ids: list[int], spans: list[Span]) -> None:
    """Changes the processor's output for the images alone into that for the whole prompt."""
    runs = sorted(run for item in output.mm_items for run in item.offsets)
    moved: dict[Span, Span] = {}
    sources = []
    for start, stop in spans:
        first = runs[0][0] if runs else len(output.input_ids)
        source = slice(first, first + stop - start)
        own = [run for run in runs if run[0] < source.stop]
        if list(output.input_ids[source]) != ids[start:stop] or own[-1][1] != source.stop - 1:
            raise _mismatch()
        moved |= {run: (run[0] - first + start, run[1] - first + start) for run in own}
        runs = runs[len(own) :]
        sources.append(source)
    if runs:
        raise _mismatch()
    for item in output.mm_items:
        item.offsets = [moved[run] for run in item.offsets]
        item.set_pad_value()
    if output.mrope_positions is not None:
        blocks = [output.mrope_positions[:, source] for source in sources]
        output.mrope_positions = positions = _positions(blocks, spans, len(ids))
        output.mrope_position_delta = (positions.max() + 1 - len(ids)).view(1, 1)
    output.input_ids = ids
    # Otherwise some models would search the ids for their images.
    output.padded_input_ids = output.build_padded_input_ids(ids, output.mm_items)


def _mismatch() -> ValueError:
    return ValueError(
        "its processor expands an image to tokens that differ from those in the prompt; "
        "it must have the keywords of model.processor"
    )


def _positions(blocks: list[torch.Tensor], spans: list[Span], length: int) -> torch.Tensor:
    """Positions in three dimensions: text counts on, and each image keeps its own grid."""
    positions = torch.arange(length).repeat(3, 1)
    for block, (start, stop) in zip(blocks, spans, strict=True):
        positions[:, start:stop] = grid = block - block.min() + positions[0, start]
        positions[:, stop:] = grid.max() + 1 + torch.arange(length - stop)
    return positions


def _wrap(processor_class: Any) -> None:
    plain = processor_class.process_mm_data_async

    async def process(self: Any, *args: Any, **kwargs: Any) -> Any:
        request, ids = kwargs.get("request_obj"), kwargs.get("input_text")
        given = (getattr(request, "sampling_params", None) or {}).get("custom_params") or {}
        if "tailrace_starts" not in given or not isinstance(ids, list):
            return await plain(self, *args, **kwargs)
        if isinstance(self, TransformersAutoMultimodalProcessor):
            raise ValueError(
                "it has no code of its own for this model, and would take a sampled placeholder "
                "for an image's"
            )
        spans = list(zip(given["tailrace_starts"], given["tailrace_stops"], strict=True))
        # With text around each mark, since SGLang finds images as runs of placeholders.
        text = "a" + f"{self.mm_tokens.image_token}a" * len(spans)
        output = await plain(self, *args, **kwargs | {"input_text": text})
        place(output, ids, spans)
        return output

    processor_class.process_mm_data_async = process


for each in {*PROCESSOR_MAPPING.values(), TransformersAutoMultimodalProcessor}:
    _wrap(each)
