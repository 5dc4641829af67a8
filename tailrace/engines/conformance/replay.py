"""The log-probabilities that plain `transformers` gives an answer: afresh, or with a kept cache."""

import itertools
from collections.abc import Callable
from typing import Any

import torch


@torch.no_grad()
def plain_logprobs(
    model: Any, prompt: list[int], tokens: list[int], temperature: float = 1.0
) -> list[float]:
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return chosen(logits, tokens, temperature)


@torch.no_grad()
def kept_logprobs(
    model_of: Callable[[int], Any],
    prompt: list[int],
    tokens: list[int],
    versions: list[int],
    temperature: float = 1.0,
) -> list[float]:
    """Each token's version reads only the ids that are new to the cache which all of them share."""
    ids, read = prompt + tokens, 0
    cache: dict[str, Any] = {}
    found: list[float] = []
    for version, run in itertools.groupby(versions):
        count = len(list(run))
        stop = len(prompt) + len(found) + count - 1
        # With positions, since a vision model would shift them by its last call's images.
        new, places = torch.tensor([ids[read:stop]]), torch.arange(read, stop)[None]
        result = model_of(version)(new, position_ids=places, use_cache=True, **cache)
        found += chosen(result.logits[0, -count:], ids[stop - count + 1 : stop + 1], temperature)
        # Its name depends on the version of `transformers`.
        name = "cache" if "cache" in result else "past_key_values"
        cache, read = {name: result[name]}, stop
    return found


def chosen(logits: torch.Tensor, tokens: list[int], temperature: float) -> list[float]:
    logprobs = (logits / temperature).log_softmax(-1)
    return list(logprobs[range(len(tokens)), tokens].tolist())
