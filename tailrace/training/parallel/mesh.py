"""A trainer's ranks: their groups, and their collectives."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from tailrace.core.errors import RunError, describe
from tailrace.dataflow.messages import Message
from tailrace.dataflow.wire import Codec
from tailrace.training.parallel.context import ALONE, Context

dist: Any = torch.distributed
_FOREVER = timedelta(days=3650)
_ROLL_CALL_S = 2.0


class Mesh:
    """One rank's view of the trainer's ranks, which are grouped in two independent ways.

    Each run of `shard_size` ranks holds the model once, and the other runs are its replicas.
    Each run of `context_size` ranks computes the same micro-batches, and splits their tokens.
    """

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.data_index, self.data_size = rank, size
        """Which share of the micro-batches this rank computes, and how many shares there are."""
        self.context = ALONE
        self.shards: Any = None
        """The device mesh of the ranks that hold this copy of the model, or None before `init`."""
        self.background: Any = None
        """A process group for the thread that writes checkpoints."""
        self._replicas: Any = None

    def init(self, path: str, shard_size: int, timeout_s: float, context_size: int = 1) -> None:
        """Forms the process groups through a file. A lone rank needs them only to offload."""
        self._limit, self._codec = timedelta(seconds=timeout_s), Codec()
        self._store = dist.FileStore(path, self.size)
        self._store.set_timeout(self._limit)  # torch does that only for a store of its own making.
        self._store.set(f"joined {self.rank}", "")
        with contextlib.suppress(RuntimeError):
            self._store.wait([f"joined {rank}" for rank in range(self.size)], self._limit)
        if missing := self._silent("joined"):
            raise RunError(f"{missing} did not join in {timeout_s:g} s (train.timeout_s)")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        options: dict[str, Any] = {"backend": "gloo"}
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # Without `device_id`, NCCL may guess the device from the rank.
            options = {"backend": "cpu:gloo,cuda:nccl", "device_id": self.device}
        dist.init_process_group(
            store=self._store, rank=self.rank, world_size=self.size, timeout=self._limit, **options
        )
        self.form_groups(shard_size, context_size, self._limit)
        # The others wait as long as rank 0 waits for rollouts, which the coordinator times.
        # These inherit `device_id`, and so need "gloo": "cpu:gloo" has no backend for that device.
        self._orders = dist.new_group(backend="gloo", timeout=_FOREVER)
        self.background = dist.new_group(backend="gloo", timeout=_FOREVER)
        if self.size > 1:
            threading.Thread(target=self._answer_roll_call, daemon=True).start()

    def form_groups(self, shard_size: int, context_size: int, limit: timedelta) -> None:
        """Divides the default process group. Every rank must call it."""

        def own_among(rows: Tensor) -> Any:
            # Not `init_device_mesh`: its groups have no timeout, and a GPU makes them otherwise.
            return dist.new_subgroups_by_enumeration(rows.tolist(), timeout=limit)[0]

        ranks, shards = torch.arange(self.size), dist.group.WORLD
        if shard_size < self.size:
            copies = ranks.view(-1, shard_size)
            shards, self._replicas = own_among(copies), own_among(copies.T)
        self.shards = dist.DeviceMesh.from_group(shards, self.device.type)
        if context_size > 1:
            self.data_index, index = divmod(self.rank, context_size)
            self.data_size = self.size // context_size
            self.context = Context(index, context_size, own_among(ranks.view(-1, context_size)))

    def broadcast(self, message: Message | None) -> Message | None:
        """Returns rank 0's message on every rank."""
        if self.size == 1:
            return message
        frames = self._codec.encode(message) if message else []
        count = self._broadcast(torch.tensor([len(frames)]))
        if count == 0:
            return None
        sizes = self._broadcast(torch.tensor([len(f) for f in frames] or [0] * int(count)))
        data = bytearray(b"".join(frames)) or bytearray(int(sizes.sum()))
        parts = self._broadcast(torch.frombuffer(data, dtype=torch.uint8)).split(sizes.tolist())
        return message or self._codec.decode([part.numpy().tobytes() for part in parts])

    def all_reduce(self, values: list[float]) -> list[float]:
        """Sums each value over all ranks."""
        sums = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(sums)
        return sums.tolist()

    def add_replicas(self, gradients: list[Tensor]) -> int:
        """Sums each shard over the replicas, once a step, and returns their number."""
        if self._replicas is None:
            return 1
        for work in [dist.all_reduce(g, group=self._replicas, async_op=True) for g in gradients]:
            work.wait()
        return int(self._replicas.size())

    @contextlib.contextmanager
    def naming_the_missing(self) -> Iterator[None]:
        """Turns a failed collective into an error that names the ranks that do not answer."""
        try:
            yield
        except RuntimeError as error:
            words = str(error).lower()
            if self.size == 1 or not any(w in words for w in ("gloo", "nccl", "timed out")):
                raise
            self._store.set("roll call", "")
            time.sleep(_ROLL_CALL_S)
            missing = self._silent("present") or "another rank"
            raise RunError(
                f"{missing} did not take part in a collective (train.timeout_s): "
                f"{describe(error)[:200]}"
            ) from error

    def _broadcast(self, tensor: Tensor) -> Tensor:
        work = dist.broadcast(tensor, 0, group=self._orders, async_op=True)
        work.wait(_FOREVER if self.rank else self._limit)
        return tensor

    def _answer_roll_call(self) -> None:
        while not self._store.check(["roll call"]):
            time.sleep(_ROLL_CALL_S / 4)
        self._store.set(f"present {self.rank}", "")

    def _silent(self, key: str) -> str:
        ranks = [rank for rank in range(self.size) if not self._store.check([f"{key} {rank}"])]
        return ", ".join(f"trainer {rank}" for rank in ranks)
