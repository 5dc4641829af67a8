"""Rank 0 of vLLM's broadcast group, which is a bare NCCL communicator and no torch group.

It calls the library itself, since `torch.cuda.nccl.init_rank` fails before Python 3.13.
"""

import ctypes
import functools
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

_UINT8, _FLOAT32, _SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


@functools.cache
def _library() -> Any:
    library = ctypes.CDLL("libnccl.so.2")  # The one that torch has loaded.
    library.ncclGetErrorString.restype = ctypes.c_char_p
    library.ncclCommInitRank.argtypes = (c_void_p, c_int, _UniqueId, c_int)
    # Source, target, count, type, operation or root, communicator, stream.
    collective = (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
    library.ncclAllReduce.argtypes = library.ncclBroadcast.argtypes = collective
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name}: {_library().ncclGetErrorString(status).decode()}")


def unique_id() -> bytes:
    made = _UniqueId()
    _call("ncclGetUniqueId", ctypes.byref(made))
    return bytes(made)


class BareGroup:
    """It has no timeout, so it is the engine that reports a silence."""

    def __init__(self, nccl_id: bytes, size: int, device: torch.device) -> None:
        self._stream, self._communicator = torch.cuda.current_stream(device), c_void_p()
        greeting = torch.zeros(1, device=device)
        meeting = _UniqueId.from_buffer_copy(nccl_id)
        _call("ncclCommInitRank", ctypes.byref(self._communicator), size, meeting, 0)
        # vLLM's workers begin with this.
        self._run("ncclAllReduce", greeting, 1, _FLOAT32, _SUM)

    def broadcast(self, tensor: Tensor) -> None:
        self._run("ncclBroadcast", tensor, tensor.nbytes, _UINT8, 0)

    def _run(self, name: str, tensor: Tensor, *arguments: int) -> None:
        address = tensor.data_ptr()
        _call(name, address, address, *arguments, self._communicator, self._stream.cuda_stream)
        self._stream.synchronize()
