"""A model's tensors as its checkpoint has them, which is how servers and files take them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tailrace.core.records import WeightLayout
from tailrace.dataflow.weights import flat


def as_in_checkpoint(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of the same memory. `transformers` fuses the experts that checkpoints keep apart."""
    views = {}
    for name, tensor in tensors.items():
        stem, _, last = name.rpartition(".")
        if stem.endswith(".experts") and last in ("gate_up_proj", "down_proj"):
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            for number, expert in enumerate(tensor):
                for part, view in zip(parts, expert.chunk(len(parts)), strict=True):
                    views[f"{stem}.{number}.{part}.weight"] = view
        else:
            views[name] = tensor
    return views


def in_buckets(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Runs of whole tensors. A tensor that is larger than a bucket has one to itself."""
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
    for bucket in in_buckets(as_in_checkpoint(tensors)):
        yield list(bucket), [list(each.shape) for each in bucket.values()]
