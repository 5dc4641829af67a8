"""Weights by broadcast over `torch.distributed`: NCCL between GPUs, gloo between CPUs."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from tailrace.core.errors import RunError, describe
from tailrace.core.records import BroadcastSource
from tailrace.dataflow.weights.flat import FlatWeights

LOOPBACK = "127.0.0.1"

# Which of its classes exist depends on the build of torch.
dist: Any = torch.distributed


@contextmanager
def _naming(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"{action} failed: {describe(error)}") from error


def _join(store: Any, rank: int, size: int, device: torch.device, limit: timedelta) -> Any:
    # A bare backend needs no default group, so it cannot meet the trainer's own collectives.
    if device.type == "cuda":
        torch.cuda.set_device(device)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = limit
        return dist.ProcessGroupNCCL(store, rank, size, options)
    options = dist.ProcessGroupGloo._Options()
    options._timeout = limit
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
    return dist.ProcessGroupGloo(store, rank, size, options)


class Broadcaster:
    """Rank 0. The group is formed at the first send."""

    def __init__(self, engines: int, device: torch.device, timeout_s: float) -> None:
        # Given only a port, the store would listen on every interface.
        listener = socket.create_server((LOOPBACK, 0))
        self.source = BroadcastSource(LOOPBACK, listener.getsockname()[1], engines + 1)
        self._device, self._limit = device, timedelta(seconds=timeout_s)
        self._store = dist.TCPStore(
            LOOPBACK,
            self.source.port,
            is_master=True,
            timeout=self._limit,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._group: Any = None

    def send(self, weights: FlatWeights) -> None:
        if self._group is None:
            self._await_engines()
        with _naming("the weight broadcast"):
            if self._group is None:
                size = self.source.world_size
                self._group = _join(self._store, 0, size, self._device, self._limit)
            for bucket in weights.buckets():
                self._group.broadcast(bucket.to(self._device), 0).wait(self._limit)

    def _await_engines(self) -> None:
        keys = [f"engine {index}" for index in range(self.source.world_size - 1)]
        try:
            self._store.wait(keys)
        except RuntimeError:
            missing = ", ".join(key for key in keys if not self._store.check([key]))
            raise RunError(
                f"{missing} did not join the weight broadcast within "
                f"{self._limit.total_seconds():g} s (weights.timeout_s)"
            ) from None


class BroadcastReceiver:
    def __init__(
        self, source: BroadcastSource, engine: int, device: torch.device, timeout_s: float
    ) -> None:
        self.source = source
        self._limit = timedelta(seconds=timeout_s)
        with _naming("joining the weight broadcast"):
            store = dist.TCPStore(source.host, source.port, timeout=self._limit)
            store.set(f"engine {engine}", "here")
            self._group = _join(store, engine + 1, source.world_size, device, self._limit)

    def receive(self, into: FlatWeights) -> None:
        with _naming("receiving the weight broadcast"):
            for bucket in into.buckets():
                self._group.broadcast(bucket, 0).wait(self._limit)
