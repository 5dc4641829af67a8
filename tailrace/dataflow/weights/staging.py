"""The staging buffer: the trainer's memory, which the user's other processes map by a path.

On the host it has no name in any file system, so it goes with the last process that uses it and is
not limited by a container's small /dev/shm. On a GPU the path holds the driver's handle.
"""

import ctypes
import functools
import os
from types import SimpleNamespace

import torch

from tailrace.core.errors import RunError, describe
from tailrace.core.records import WeightLayout
from tailrace.dataflow.weights.flat import FlatWeights, size_of

_ON_GPU = "cuda-ipc:"


class _Handle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * 64)]


def create_staging(layout: WeightLayout, device: torch.device) -> tuple[str, FlatWeights]:
    """It lasts as long as this process."""
    if device.type == "cpu":
        descriptor = os.memfd_create("tailrace-staging")
        os.ftruncate(descriptor, size_of(layout))
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return path, map_staging(layout, path, device)
    # Past torch's allocator, whose memory cannot be shared under all of its settings.
    address, handle = ctypes.c_uint64(), _Handle()
    _driver(device, "cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size_of(layout)))
    _driver(device, "cuIpcGetMemHandle", ctypes.byref(handle), address)
    weights = _at(address.value, layout, device)
    weights.data.zero_()
    return _ON_GPU + bytes(handle).hex(), weights


def map_staging(layout: WeightLayout, path: str, device: torch.device) -> FlatWeights:
    """`device` is the trainer's, as this process knows it."""
    if path.startswith(_ON_GPU):
        address = ctypes.c_uint64()
        handle = _Handle.from_buffer_copy(bytes.fromhex(path.removeprefix(_ON_GPU)))
        _driver(device, "cuIpcOpenMemHandle_v2", ctypes.byref(address), handle, 1)
        return _at(address.value, layout, device)
    try:
        data = torch.from_file(path, shared=True, size=size_of(layout), dtype=torch.uint8)
    except RuntimeError as error:
        raise RunError(f"cannot map the trainer's weights: {describe(error)}") from error
    return FlatWeights(layout, data)


def _at(address: int, layout: WeightLayout, device: torch.device) -> FlatWeights:
    array = {"shape": (size_of(layout),), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = SimpleNamespace(__cuda_array_interface__=array)
    return FlatWeights(layout, torch.as_tensor(memory, device=device))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(device: torch.device, name: str, *arguments: object) -> None:
    torch.cuda.set_device(device)
    torch.cuda.synchronize()  # It gives this thread the device's context.
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise RunError(
            f"cannot share the weights on {device}: {(text.value or b'').decode()} ({name}); "
            'set weights.transport="file"'
        )
