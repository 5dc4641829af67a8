"""A trainer's ranks: their named mesh, and their collectives."""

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

dist: Any = torch.distributed
_DIMENSIONS = ("replicate", "shard", "context")
_CONTEXT_SIZE = 1
_FOREVER = timedelta(days=3650)
_ROLL_CALL_S = 2.0


class Mesh:
    """One rank's view of the trainer's ranks, which form a grid with three named dimensions.

    The ranks along "shard" hold the model once between them, and "replicate" repeats that. Ranks
    along "context" would split a micro-batch's tokens; that dimension has size 1.
    """

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.data_index, self.data_size = rank // _CONTEXT_SIZE, size // _CONTEXT_SIZE
        """Which share of the micro-batches this rank computes, and how many shares there are."""
        self.shards: Any = None
        """The "shard" dimension, or None before `init`."""
        self.background: Any = None
        """A process group for the thread that writes checkpoints."""
        self._replicas: Any = None

    def init(self, path: str, shard_size: int, timeout_s: float) -> None:
        """Forms the process groups through a file. A lone rank needs them only to offload."""
        self._limit, self._codec = timedelta(seconds=timeout_s), Codec()
        self._store = dist.FileStore(path, self.size)
        self._store.set(f"joined {self.rank}", "")
        with contextlib.suppress(RuntimeError):
            self._store.wait([f"joined {rank}" for rank in range(self.size)], self._limit)
        if missing := self._silent("joined"):
            raise RunError(f"{missing} did not join in {timeout_s:g} s (train.timeout_s)")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = "gloo"
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            backend = "cpu:gloo,cuda:nccl"
        dist.init_process_group(
            backend, store=self._store, rank=self.rank, world_size=self.size, timeout=self._limit
        )
        shape = self.data_size // shard_size, shard_size, _CONTEXT_SIZE
        grid = dist.init_device_mesh(self.device.type, shape, mesh_dim_names=_DIMENSIONS)
        for group in grid.get_all_groups():
            group.set_timeout(self._limit)  # They do not inherit it.
        self.shards, self._replicas = grid["shard"], grid.get_group("replicate")
        # The others wait as long as rank 0 waits for rollouts, which the coordinator times.
        self._orders = dist.new_group(backend="gloo", timeout=_FOREVER)
        self.background = dist.new_group(backend="gloo", timeout=_FOREVER)
        if self.size > 1:
            threading.Thread(target=self._answer_roll_call, daemon=True).start()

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
        if self._replicas is None or self._replicas.size() == 1:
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
