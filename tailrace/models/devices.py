"""Using a GPU well: copies that do not hold up the loop that feeds it, and a fair share of it."""

import os
from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list or an array as a tensor on `device`.

    A plain copy to a GPU waits for all the work that is queued there. From pinned memory it is
    queued too, so Python can go on launching kernels.
    """
    host = torch.tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def wait_for(device: torch.device) -> None:
    """Returns when the work that this thread has queued on the device is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def limit_memory(device: torch.device, limit: int | None) -> None:
    """For a process whose tensors differ in size from batch to batch, before it makes any.

    Torch keeps the memory that it has freed until it runs out itself, which would starve the other
    processes on a GPU. This makes it run out, and so let go, at `limit` bytes.
    """
    if device.type != "cuda" or limit is None:
        return
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Fixed segments would fragment.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
