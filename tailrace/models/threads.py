"""torch's CPU threads, fitted to the cores that other processes leave.

Threads that share a core wait for each other at the end of every operation.
"""

import math
import os
import time
from typing import NamedTuple

import psutil
import torch

WINDOW_S = 0.5
"""Long enough for the kernel's count of idle time, which goes in hundredths of a second."""


class Reading(NamedTuple):
    clock_s: float
    available_s: float
    """The CPU time of this process, and the idle time of the cores that it may use."""


def threads_for(before: Reading, after: Reading, most: int) -> int:
    """At least half of `most`, which is a role's fair share."""
    cores = (after.available_s - before.available_s) / (after.clock_s - before.clock_s)
    return min(most, max(round(cores), math.ceil(most / 2)))


class Threads:
    """For the thread that computes."""

    def __init__(self, most: int) -> None:
        self._most, self._last = most, _read()
        torch.set_num_threads(most)

    def fit(self) -> None:
        """To be called often, between two pieces of work."""
        if self._most > 1 and time.monotonic() - self._last.clock_s >= WINDOW_S:
            before, self._last = self._last, _read()
            if (count := threads_for(before, self._last, self._most)) != torch.get_num_threads():
                torch.set_num_threads(count)


def _read() -> Reading:
    own, times = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
    idle = sum(each.idle + each.iowait for core, each in enumerate(times) if core in own)
    return Reading(time.monotonic(), time.process_time() + idle)
