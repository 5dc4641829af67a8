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
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain
from types import SimpleNamespace

import torch
from msgspec.structs import replace
from torch import Tensor

from tailrace.core.errors import RunError, describe
from tailrace.core.records import Origin, TensorInfo, WeightLayout
from tailrace.models.published import published

BUCKET_BYTES = 256 << 20
_ALIGN_ELEMENTS = 64
_CHECKSUM_BLOCK_BYTES = 8192
_ON_GPU = "cuda-ipc:"


class FlatWeights:
    """Weights in one vector of bytes, `data`, whose gaps stay zero. `tensors` are views of it."""

    def __init__(self, layout: WeightLayout, data: torch.Tensor) -> None:
        self.layout, self.data = layout, data
        values = data.view(_dtype(layout))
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
        cls, tensors: Mapping[str, torch.Tensor], dtype: str, origin: Origin | None = None
    ) -> "FlatWeights":
        """Copies these tensors into a new buffer on the CPU."""
        weights = cls.allocate(layout_of(tensors, dtype, origin), torch.device("cpu"))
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
        """A CRC of the sums of 8 KiB blocks: as fast as memory, and computed where the data is."""
        sums = self.data.view(torch.int64).view(-1, _CHECKSUM_BLOCK_BYTES // 8).sum(dim=1)
        return zlib.crc32(sums.cpu().numpy().tobytes())


def layout_of(
    tensors: Mapping[str, torch.Tensor], dtype: str, origin: Origin | None = None
) -> WeightLayout:
    infos = (TensorInfo(name, tuple(tensor.shape)) for name, tensor in tensors.items())
    return WeightLayout(dtype, tuple(infos), origin=origin)


def _offsets(layout: WeightLayout) -> list[int]:
    """Where each tensor starts, in elements, and then where the last one ends."""
    counts = (math.ceil(math.prod(each.shape) / _ALIGN_ELEMENTS) for each in layout.tensors)
    return [_ALIGN_ELEMENTS * each for each in accumulate(counts, initial=0)]


def _size_of(layout: WeightLayout) -> int:
    """The buffer's size in bytes, which is a whole number of checksum blocks."""
    used = _offsets(layout)[-1] * _dtype(layout).itemsize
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


def server_buckets(weights: FlatWeights) -> Iterator[dict[str, Tensor]]:
    """The buckets of a broadcast to servers, with the tensors as the model's files have them."""
    parameters = published(weights.layout).convert(weights.tensors.items())
    fixed = ((name, each.to(_dtype(weights.layout))) for name, each in _fixed(weights.layout))
    return batched(chain(parameters, fixed), BUCKET_BYTES)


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
