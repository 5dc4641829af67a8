"""The trainer's side of colocation: its tensors wait in host memory during the engines' turn."""

import os
import time
from collections.abc import Iterable

import torch
from torch import Tensor

from tailrace.models.devices import REHEARSAL, release_freed_memory, wait_for
from tailrace.training.parallel.sharding import local

ROOM_TIMEOUT_S = 60.0
"""A lost engine frees its memory only once its process has been killed."""


class Parking:
    """Takes the memory from under tensors and gives it back, so all that refer to them stay valid.

    On a CPU there is nothing to free, and it does nothing unless a GPU is being rehearsed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._parked: list[tuple[torch.UntypedStorage, Tensor]] = []

    def park(self, tensors: Iterable[Tensor]) -> None:
        if not self._on_gpu and REHEARSAL not in os.environ:
            return
        storages = (local(each.detach()).untyped_storage() for each in tensors)
        for storage in {each.data_ptr(): each for each in storages}.values():
            if storage.device == self._device and storage.resizable():
                # Torch keeps pinned memory, so only the first turn pays for allocating it.
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=self._on_gpu)
                self._parked.append((storage, copy.copy_(_bytes_of(storage), non_blocking=True)))
        wait_for(self._device)
        for storage, _ in self._parked:
            storage.resize_(0)
        release_freed_memory()

    def restore(self) -> None:
        """Does nothing if no tensor is parked."""
        if self._parked and self._on_gpu:
            self._await_room(sum(len(copy) for _, copy in self._parked))
        for storage, copy in self._parked:
            storage.resize_(len(copy))
            _bytes_of(storage).copy_(copy, non_blocking=True)
        self._parked = []

    def _await_room(self, size: int) -> None:
        """After the deadline it goes on, since running out of memory gives the better error."""
        deadline = time.monotonic() + ROOM_TIMEOUT_S
        while torch.cuda.mem_get_info(self._device)[0] < size and time.monotonic() < deadline:
            time.sleep(0.1)


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
