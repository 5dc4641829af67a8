"""A model's weights in one flat buffer, views of it by name, and the parts that it travels in.

A **piece** is a stretch of the buffer of a fixed size, which may cut through tensors. A **bucket**
is a run of whole tensors.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate, chain

import torch
from msgspec.structs import replace
from torch import Tensor

from tailrace.core.errors import RunError
from tailrace.core.updates import Origin, TensorInfo, WeightLayout
from tailrace.models.devices import lazy_zeros
from tailrace.models.published import published

BUCKET_BYTES = 256 << 20
PIECE_BYTES = {"cuda": 128 << 20, "cpu": 32 << 20}
"""Smaller pieces cost more calls, and larger ones more memory and a later start."""
_ALIGN_ELEMENTS = 64
_CHECKSUM_BLOCK_BYTES = 8192
_CPU = torch.device("cpu")


class FlatWeights:
    """Weights in one vector of bytes, `data`, whose gaps stay zero."""

    def __init__(self, layout: WeightLayout, data: torch.Tensor) -> None:
        self.layout, self.data = layout, data
        self.shared: dict[str, Tensor] = {}
        """By path, the memory that others can map, if all `pieces` on a CPU lie in that."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Views of `data`, by name."""
        values, places = self.data.view(_dtype(self.layout)), _places(self.layout)
        return {info.name: _shaped(values[start:end], info) for info, start, end in places}

    @classmethod
    def allocate(cls, layout: WeightLayout, device: torch.device) -> "FlatWeights":
        return cls(layout, lazy_zeros(device, torch.uint8, size_of(layout)))

    @classmethod
    def copy_of(
        cls, tensors: Mapping[str, torch.Tensor], dtype: str, origin: Origin | None = None
    ) -> "FlatWeights":
        """Copies these tensors into a new buffer on the CPU."""
        weights = cls.allocate(layout_of(tensors, dtype, origin), _CPU)
        weights.fill(tensors)
        return weights

    def named_as(self, origin: Origin | None) -> "FlatWeights":
        """The same buffer, for files and servers to get under the names of this origin."""
        return FlatWeights(replace(self.layout, origin=origin), self.data)

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, view in self.tensors.items():
            view.copy_(tensors[name])

    def checksum(self) -> int:
        checksum = Checksum()
        checksum.add(self.data)
        return checksum.value()

    def prepare(self, device: torch.device) -> None:
        """Returns when `pieces` can flow."""

    def pieces(self, device: torch.device) -> Iterator[Tensor]:
        """The buffer in pieces on the device. Each holds until two more have been asked for."""
        return (each.to(device, non_blocking=True) for each in self.data.split(piece_bytes(device)))


class Checksum:
    """A CRC of the sums of 8 KiB blocks: as fast as memory, and computed where the data is."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, piece: Tensor) -> None:
        self._sums.append(piece.view(torch.int64).view(-1, _CHECKSUM_BLOCK_BYTES // 8).sum(dim=1))

    def value(self) -> int:
        return zlib.crc32(torch.cat(self._sums).cpu().numpy().tobytes())


class Spool:
    """Reads a series of vectors as if they were one, to turn tensors into pieces and back."""

    def __init__(self, vectors: Iterator[Tensor]) -> None:
        self._vectors, self._rest = vectors, torch.empty(0)

    @classmethod
    def of_tensors(cls, layout: WeightLayout, tensors: Iterable[tuple[str, Tensor]]) -> "Spool":
        """The values of the flat buffer, gaps included, from the layout's tensors in its order."""

        def vectors() -> Iterator[Tensor]:
            for (info, start, end), (name, tensor) in zip(_places(layout), tensors, strict=True):
                assert (name, tuple(tensor.shape)) == (info.name, info.shape), name
                yield tensor.reshape(-1)
                if gap := end - start - tensor.numel():
                    yield tensor.new_zeros(gap)

        return cls(vectors())

    def read_into(self, target: Tensor) -> None:
        while wanted := target.numel():
            while not self._rest.numel():
                self._rest = next(self._vectors)
            count = min(wanted, self._rest.numel())
            target[:count].copy_(self._rest[:count])
            target, self._rest = target[count:], self._rest[count:]

    def finish(self) -> None:
        """Lets the source run to its end."""
        assert not any(each.numel() for each in self._vectors)


def piece_bytes(device: torch.device) -> int:
    return PIECE_BYTES[device.type]


def layout_of(
    tensors: Mapping[str, torch.Tensor], dtype: str, origin: Origin | None = None
) -> WeightLayout:
    infos = (TensorInfo(name, tuple(tensor.shape)) for name, tensor in tensors.items())
    return WeightLayout(dtype, tuple(infos), origin=origin)


def _offsets(layout: WeightLayout) -> list[int]:
    """Where each tensor starts, in elements, and then where the last one ends."""
    counts = (math.ceil(math.prod(each.shape) / _ALIGN_ELEMENTS) for each in layout.tensors)
    return [_ALIGN_ELEMENTS * each for each in accumulate(counts, initial=0)]


def size_of(layout: WeightLayout) -> int:
    """The buffer's size in bytes, which is a whole number of checksum blocks."""
    used = _offsets(layout)[-1] * _dtype(layout).itemsize
    return math.ceil(used / _CHECKSUM_BLOCK_BYTES) * _CHECKSUM_BLOCK_BYTES


def _places(layout: WeightLayout) -> Iterator[tuple[TensorInfo, int, int]]:
    """Each tensor with its start, in elements, and the end of the gap after it."""
    starts = _offsets(layout)[:-1]
    ends = [*starts[1:], size_of(layout) // _dtype(layout).itemsize]
    return zip(layout.tensors, starts, ends, strict=True)


def _shaped(values: Tensor, info: TensorInfo) -> Tensor:
    return values[: math.prod(info.shape)].view(info.shape)


def in_buckets(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    return batched(tensors.items(), BUCKET_BYTES)


def batched(tensors: Iterable[tuple[str, Tensor]], limit: float) -> Iterator[dict[str, Tensor]]:
    """Groups whole tensors into buckets of `limit` bytes. A larger one has a bucket to itself."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def server_buckets(
    weights: FlatWeights, device: torch.device = _CPU
) -> Iterator[dict[str, Tensor]]:
    """The buckets of a broadcast to servers, with the tensors as the model's files have them.

    A server compares no checksum, so the last bucket comes only if that of the pieces is right.
    """
    layout = weights.layout
    parameters = published(layout).convert(_tensors_in_pieces(weights, device))
    fixed = ((name, each.to(device, _dtype(layout))) for name, each in _fixed(layout))
    return batched(chain(parameters, fixed), BUCKET_BYTES)


def _tensors_in_pieces(weights: FlatWeights, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    dtype, checksum = _dtype(weights.layout), Checksum()

    def vectors() -> Iterator[Tensor]:
        for piece in weights.pieces(device):
            checksum.add(piece)
            yield piece.view(dtype)
        if checksum.value() != weights.checksum():
            raise RunError("the weights changed while they were sent: their checksum differs")

    values = Spool(vectors())
    for info, start, end in _places(weights.layout):
        values.read_into(padded := torch.empty(end - start, dtype=dtype, device=device))
        yield info.name, _shaped(padded, info)
    values.finish()


def announced_buckets(layout: WeightLayout) -> Iterator[tuple[list[str], list[list[int]]]]:
    """The names and shapes in each of `server_buckets`."""
    fixed = ((name, each.to("meta", _dtype(layout))) for name, each in _fixed(layout))
    for bucket in batched(chain(published(layout).shapes.items(), fixed), BUCKET_BYTES):
        yield list(bucket), [list(each.shape) for each in bucket.values()]


def _fixed(layout: WeightLayout) -> list[tuple[str, Tensor]]:
    """A broadcast has one precision. A server keeps its own copy of what that would round."""
    exact = {_dtype(layout), torch.bfloat16, *[torch.float16] * (layout.dtype == "float32")}
    return [(name, each) for name, each in published(layout).fixed.items() if each.dtype in exact]


def _dtype(layout: WeightLayout) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, layout.dtype)
    return dtype
