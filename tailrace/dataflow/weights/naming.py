"""Weights as servers and files take them: under their checkpoint's names, and in buckets."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tailrace.core.records import WeightLayout
from tailrace.dataflow.weights import flat
from tailrace.models.adapter import ADAPTERS, ModelAdapter


def as_in_checkpoint(tensors: Mapping[str, Tensor], layout: WeightLayout) -> dict[str, Tensor]:
    return ADAPTERS.get(layout.model_type, ModelAdapter).checkpoint_tensors(tensors)


def in_buckets(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Groups whole tensors into buckets. A tensor that is larger has a bucket to itself."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        needed = tensor.numel() * tensor.element_size()
        if bucket and size + needed > flat.BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += needed
    if bucket:
        yield bucket


def announced_buckets(layout: WeightLayout) -> Iterator[tuple[list[str], list[list[int]]]]:
    """The names and shapes in each bucket of a broadcast to servers."""
    dtype = getattr(torch, layout.dtype)
    tensors = {t.name: torch.empty(t.shape, dtype=dtype, device="meta") for t in layout.tensors}
    for bucket in in_buckets(as_in_checkpoint(tensors, layout)):
        yield list(bucket), [list(each.shape) for each in bucket.values()]
