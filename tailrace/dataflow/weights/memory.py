"""Memory that other processes can map by a path, on the host or on a GPU.

On the host it has no name in any file system, so it is freed with the last process that uses it,
and a container's small /dev/shm does not limit it. It costs nothing until it is written. On a GPU
its path holds the driver's IPC handle.
"""

import contextlib
import ctypes
import functools
import os
from types import SimpleNamespace

import torch
from torch import Tensor

from tailrace.core.errors import RunError, describe

_ON_GPU = "cuda-ipc:"


class _IpcHandle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


def create_shared(size: int, device: torch.device) -> tuple[str, Tensor]:
    """Returns the path of this many bytes, which last as long as this process, and the bytes."""
    if device.type == "cpu":
        descriptor = os.memfd_create("tailrace-staging")
        os.ftruncate(descriptor, size)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return path, map_shared(path, size, device)
    # Not from torch's allocator, since under some of its settings that memory cannot be shared.
    address, handle = ctypes.c_uint64(), _IpcHandle()
    _driver(device, "cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    _driver(device, "cuIpcGetMemHandle", ctypes.byref(handle), address)
    return _ON_GPU + bytes(handle).hex(), _at_address(address.value, size, device).zero_()


def map_shared(path: str, size: int, device: torch.device) -> Tensor:
    """Maps the trainer's memory. If that lies on a GPU, `device` is this process's name for it."""
    if path.startswith(_ON_GPU):
        address = ctypes.c_uint64()
        handle = _IpcHandle.from_buffer_copy(bytes.fromhex(path.removeprefix(_ON_GPU)))
        _driver(device, "cuIpcOpenMemHandle_v2", ctypes.byref(address), handle, 1)
        return _at_address(address.value, size, device)
    try:
        return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
    except RuntimeError as error:
        raise RunError(f"cannot map the trainer's weights: {describe(error)}") from error


def pin(data: Tensor, device: torch.device) -> None:
    """Lets a GPU copy to and from this host memory by itself. It must stay mapped from then on."""
    if data.device.type == "cpu" and device.type == "cuda":
        _register(data.data_ptr(), data.nbytes, device)


@functools.cache
def _register(address: int, size: int, device: torch.device) -> None:
    with contextlib.suppress(RunError):  # Where the host refuses, the copies are only slower.
        _driver(device, "cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(size), 0)


def _at_address(address: int, size: int, device: torch.device) -> Tensor:
    array = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)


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
