"""A model's weights in one flat buffer, which other processes can map, and views of it by name.

On the host the staging buffer has no name in any file system, so it is freed with the last process
that uses it, and a container's small /dev/shm does not limit it. On a GPU its path holds the
driver's IPC handle.
"""

import contextlib
import ctypes
import math
import mmap
import os
import zlib
from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import SimpleNamespace

import torch
from torch import Tensor

from tailrace.core.errors import RunError, describe
from tailrace.core.records import TensorInfo, WeightLayout
from tailrace.models.adapter import ADAPTERS, ModelAdapter

BUCKET_BYTES = 256 << 20
_ALIGN_ELEMENTS = 64
_CHECKSUM_BLOCK_BYTES = 8192
_ON_GPU = "cuda-ipc:"


class FlatWeights:
    """Weights in one vector of bytes, `data`, whose gaps stay zero. `tensors` are views of it."""

    def __init__(self, layout: WeightLayout, data: torch.Tensor) -> None:
        self.layout, self.data = layout, data
        values = data.view(getattr(torch, layout.dtype))
        self.tensors = {
            info.name: values[start : start + math.prod(info.shape)].view(info.shape)
            for info, start in zip(layout.tensors, _offsets(layout)[:-1], strict=True)
        }

    @classmethod
    def allocate(cls, layout: WeightLayout, device: torch.device) -> "FlatWeights":
        size = _size_of(layout)
        if device.type != "cpu":
            return cls(layout, torch.zeros(size, dtype=torch.uint8, device=device))
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            # A decode step reads all of it, and large pages spare most of the TLB misses.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return cls(layout, torch.frombuffer(memory, dtype=torch.uint8))

    @classmethod
    def copy_of(
        cls, tensors: Mapping[str, torch.Tensor], dtype: str, model_type: str = ""
    ) -> "FlatWeights":
        """Copies these tensors into a new buffer on the CPU."""
        weights = cls.allocate(layout_of(tensors, dtype, model_type), torch.device("cpu"))
        weights.fill(tensors)
        return weights

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, view in self.tensors.items():
            view.copy_(tensors[name])

    def checksum(self) -> int:
        """A CRC of the sums of 8 KiB blocks: as fast as memory, and computed where the data is."""
        sums = self.data.view(torch.int64).view(-1, _CHECKSUM_BLOCK_BYTES // 8).sum(dim=1)
        return zlib.crc32(sums.cpu().numpy().tobytes())


def layout_of(
    tensors: Mapping[str, torch.Tensor], dtype: str, model_type: str = ""
) -> WeightLayout:
    infos = (TensorInfo(name, tuple(tensor.shape)) for name, tensor in tensors.items())
    return WeightLayout(dtype, tuple(infos), model_type)


def _offsets(layout: WeightLayout) -> list[int]:
    """Where each tensor starts, in elements, and then where the last one ends."""
    counts = (math.ceil(math.prod(each.shape) / _ALIGN_ELEMENTS) for each in layout.tensors)
    return [_ALIGN_ELEMENTS * each for each in accumulate(counts, initial=0)]


def _size_of(layout: WeightLayout) -> int:
    """The buffer's size in bytes, which is a whole number of checksum blocks."""
    used: int = _offsets(layout)[-1] * getattr(torch, layout.dtype).itemsize
    return math.ceil(used / _CHECKSUM_BLOCK_BYTES) * _CHECKSUM_BLOCK_BYTES


class _IpcHandle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


def create_staging(layout: WeightLayout, device: torch.device) -> tuple[str, FlatWeights]:
    """Returns a staging buffer that lasts as long as this process, and the path to map it by."""
    if device.type == "cpu":
        descriptor = os.memfd_create("tailrace-staging")
        os.ftruncate(descriptor, _size_of(layout))
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return path, map_staging(layout, path, device)
    # Not from torch's allocator, since under some of its settings that memory cannot be shared.
    address, handle = ctypes.c_uint64(), _IpcHandle()
    _driver(device, "cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(_size_of(layout)))
    _driver(device, "cuIpcGetMemHandle", ctypes.byref(handle), address)
    weights = _at_address(address.value, layout, device)
    weights.data.zero_()
    return _ON_GPU + bytes(handle).hex(), weights


def map_staging(layout: WeightLayout, path: str, device: torch.device) -> FlatWeights:
    """Maps the staging buffer. `device` is the trainer's, as this process numbers it."""
    if path.startswith(_ON_GPU):
        address = ctypes.c_uint64()
        handle = _IpcHandle.from_buffer_copy(bytes.fromhex(path.removeprefix(_ON_GPU)))
        _driver(device, "cuIpcOpenMemHandle_v2", ctypes.byref(address), handle, 1)
        return _at_address(address.value, layout, device)
    try:
        data = torch.from_file(path, shared=True, size=_size_of(layout), dtype=torch.uint8)
    except RuntimeError as error:
        raise RunError(f"cannot map the trainer's weights: {describe(error)}") from error
    return FlatWeights(layout, data)


def _at_address(address: int, layout: WeightLayout, device: torch.device) -> FlatWeights:
    array = {"shape": (_size_of(layout),), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = SimpleNamespace(__cuda_array_interface__=array)
    return FlatWeights(layout, torch.as_tensor(memory, device=device))


def _driver(device: torch.device, name: str, *arguments: object) -> None:
    library = ctypes.CDLL("libcuda.so.1")
    torch.cuda.set_device(device)
    torch.cuda.synchronize()  # It gives this thread the device's context.
    if status := getattr(library, name)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise RunError(
            f"cannot share the weights on {device}: {(text.value or b'').decode()} ({name}); "
            'set weights.transport="file"'
        )


def as_in_checkpoint(tensors: Mapping[str, Tensor], layout: WeightLayout) -> dict[str, Tensor]:
    return ADAPTERS.get(layout.model_type, ModelAdapter).checkpoint_tensors(tensors)


def in_buckets(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Groups whole tensors into buckets. A tensor that is larger has a bucket to itself."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        needed = tensor.numel() * tensor.element_size()
        if bucket and size + needed > BUCKET_BYTES:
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
