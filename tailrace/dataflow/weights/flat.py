"""A model's weights in one flat buffer."""

import contextlib
import math
import mmap
import zlib
from collections.abc import Mapping

import torch

from tailrace.core.errors import RunError
from tailrace.core.records import TensorInfo, WeightLayout
from tailrace.models.devices import wait_for

BUCKET_BYTES = 256 << 20
_ALIGN_ELEMENTS = 64
_CHECKSUM_BLOCK_BYTES = 8192


def layout_of(tensors: Mapping[str, torch.Tensor], dtype: str) -> WeightLayout:
    infos = (TensorInfo(name, tuple(tensor.shape)) for name, tensor in tensors.items())
    return WeightLayout(dtype, tuple(infos))


def check_same_layout(held: WeightLayout, offered: WeightLayout) -> None:
    if held == offered:
        return
    ours, theirs = ({t.name: t.shape for t in each.tensors} for each in (held, offered))
    for name in [*ours, *theirs]:
        if name not in theirs:
            raise RunError(f"the weights that were sent lack the tensor {name}")
        if name not in ours:
            raise RunError(f"the weights that were sent have the unknown tensor {name}")
        if ours[name] != theirs[name]:
            raise RunError(f"the tensor {name} was sent as {theirs[name]}, not {ours[name]}")
    raise RunError("the weights that were sent differ from the engine's in order or precision")


def _offsets(layout: WeightLayout) -> tuple[list[int], int]:
    """Where each tensor starts, in elements, and the buffer's size in bytes."""
    starts, end = [], 0
    for info in layout.tensors:
        starts.append(end)
        end += math.ceil(math.prod(info.shape) / _ALIGN_ELEMENTS) * _ALIGN_ELEMENTS
    blocks = math.ceil(end * getattr(torch, layout.dtype).itemsize / _CHECKSUM_BLOCK_BYTES)
    return starts, blocks * _CHECKSUM_BLOCK_BYTES


def size_of(layout: WeightLayout) -> int:
    """In bytes."""
    return _offsets(layout)[1]


class FlatWeights:
    """`tensors` are views of `data`, a vector of bytes whose gaps stay zero."""

    def __init__(self, layout: WeightLayout, data: torch.Tensor) -> None:
        self.layout, self.data = layout, data
        values = data.view(getattr(torch, layout.dtype))
        self.tensors = {
            info.name: values[start : start + math.prod(info.shape)].view(info.shape)
            for info, start in zip(layout.tensors, _offsets(layout)[0], strict=True)
        }

    @classmethod
    def allocate(cls, layout: WeightLayout, device: torch.device) -> "FlatWeights":
        size = size_of(layout)
        if device.type != "cpu":
            return cls(layout, torch.zeros(size, dtype=torch.uint8, device=device))
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            # A decode step reads all of it, and large pages spare most of the TLB misses.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return cls(layout, torch.frombuffer(memory, dtype=torch.uint8))

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, view in self.tensors.items():
            view.copy_(tensors[name])

    def wait(self) -> None:
        """Until this thread's copies on the device are done, which other processes cannot tell."""
        wait_for(self.data.device)

    def buckets(self) -> tuple[torch.Tensor, ...]:
        return torch.split(self.data, BUCKET_BYTES)

    def checksum(self) -> int:
        """A CRC of the sums of 8 KiB blocks: as fast as memory, and computed where the data is."""
        sums = self.data.view(torch.int64).view(-1, _CHECKSUM_BLOCK_BYTES // 8).sum(dim=1)
        return zlib.crc32(sums.cpu().numpy().tobytes())
