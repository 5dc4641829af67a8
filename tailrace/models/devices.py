"""Using a device well: copies that do not block, a limit on GPU memory, and CPU thread counts."""

import math
import os
import time
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

WINDOW_S = 0.5
"""The least time between two readings. The kernel counts idle time in hundredths of a second."""


class Reading(NamedTuple):
    clock_s: float
    available_s: float
    """The CPU time of this process, and the idle time of the cores that it may use."""


def threads_for(before: Reading, after: Reading, most: int) -> int:
    """One thread per available core, but at least half of `most`: a role's fair share."""
    cores = (after.available_s - before.available_s) / (after.clock_s - before.clock_s)
    return min(most, max(round(cores), math.ceil(most / 2)))


class Threads:
    """Fits torch's CPU threads to the free cores, since threads that share one block each other."""

    def __init__(self, most: int) -> None:
        self._most, self._last = most, _read()
        torch.set_num_threads(most)

    def fit(self) -> None:
        """Adjusts the count. The computing thread calls it often, between pieces of work."""
        if self._most > 1 and time.monotonic() - self._last.clock_s >= WINDOW_S:
            before, self._last = self._last, _read()
            if (count := threads_for(before, self._last, self._most)) != torch.get_num_threads():
                torch.set_num_threads(count)


def _read() -> Reading:
    own, times = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
    idle = sum(each.idle + each.iowait for core, each in enumerate(times) if core in own)
    return Reading(time.monotonic(), time.process_time() + idle)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Makes a tensor on `device` from a list or an array, without waiting for the device.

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
    """Caps this process's GPU memory at `limit` bytes. Call it before making any tensor.

    Torch keeps the memory that it has freed until it runs out itself, which would starve the other
    processes on a GPU. With the cap it runs out, and so releases memory, sooner.
    """
    if device.type != "cuda" or limit is None:
        return
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Tensor sizes vary from batch to batch, so fixed segments would fragment.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
