"""Puts a request's images at given places in given ids. It runs in vLLM, without Tailrace.

    --middleware tailrace_vllm.PlaceImages

The request's own prompt has one mark for each image. Its `extra_args` hold the real `ids`, and
the `spans` that run from each image's first placeholder to its last.
"""

from typing import Any

from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.engine.async_llm import AsyncLLM


def place(prompt: dict[str, Any], ids: list[int], spans: list[list[int]]) -> dict[str, Any]:
    made, ranges = prompt["prompt_token_ids"], []
    for found, (start, stop) in zip(prompt["mm_placeholders"]["image"], spans, strict=True):
        # A range may include wrapper tokens, which `is_embed` tells from the placeholders.
        mask, first, last = found.is_embed, 0, found.length - 1
        if mask is not None:
            first, last = mask.nonzero()[[0, -1], 0].tolist()
            mask = mask[first : last + 1]
        if made[found.offset + first : found.offset + last + 1] != ids[start:stop]:
            raise ValueError(
                f"its processor expands an image to {last + 1 - first} tokens that differ from "
                f"the {stop - start} in the prompt; it must have the keywords of model.processor"
            )
        ranges.append(PlaceholderRange(start, stop - start, mask))
    return prompt | {"prompt_token_ids": ids, "mm_placeholders": {"image": ranges}}


def _generate(self: Any, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
    if placing := (sampling_params.extra_args or {}).pop("tailrace", None):
        prompt = place(prompt, **placing)
    return _plain_generate(self, prompt, sampling_params, *args, **kwargs)


_plain_generate, AsyncLLM.generate = AsyncLLM.generate, _generate


class PlaceImages:
    """A middleware that does nothing. Naming it makes vLLM's HTTP process import this module."""

    def __new__(cls, app: Any) -> Any:
        return app
