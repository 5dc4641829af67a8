"""The broadcast transport, "collective" in a recipe: NCCL between GPUs, gloo between CPUs.

Each kind of engine has its own protocol, its `Wire`, and so a broadcast group of its own:

    wire     the group               what is broadcast
    flat     a torch group           the flat buffer in pieces, and then its checksum
    sglang   a named torch group     buckets of whole tensors, without gaps
    vllm     a bare NCCL group       the same buckets

On the CPUs of one machine the flat wire **lends** its pieces, which already lie in shared memory.
The group is told only where each is, and the engines copy it from there and not through a socket.
"""

import ctypes
import functools
import os
import re
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_void_p
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed
from msgspec.structs import replace
from torch import Tensor

from tailrace.core.errors import InputError, RunError, describe
from tailrace.core.plan import LOOPBACK, EnginePlan, Launch, PolicyPlan
from tailrace.core.processes import address_towards
from tailrace.core.recipe.config import Recipe
from tailrace.core.updates import BroadcastSource
from tailrace.dataflow import messages as m
from tailrace.dataflow.weights import flat
from tailrace.dataflow.weights.flat import Checksum, FlatWeights, piece_bytes, server_buckets
from tailrace.dataflow.weights.memory import map_shared
from tailrace.dataflow.weights.staging import SLOTS
from tailrace.models.devices import REHEARSAL

SGLANG_GROUP = "tailrace"
_FLAT_LINKS = 2
"""Under gloo one connection keeps one core busy, so the two pieces on the wire have one each."""
_CACHED_BYTES = 4 << 20
"""So much of a lent piece is still in the processor's cache when it is summed."""
_NCCL_UINT8, _NCCL_FLOAT32, _NCCL_SUM = 1, 7, 0

# Which of its classes exist depends on the build of torch.
dist: Any = torch.distributed


class Broadcaster:
    """The sender's end: rank 0 of one broadcast group, which forms at the first send."""

    def __init__(
        self,
        wire: str,
        engines: Mapping[int, int],
        device: torch.device,
        timeout_s: float,
        host: str,
        lends: bool = False,
    ) -> None:
        """`engines` gives each engine's number of ranks; they reach this process at `host`."""
        self._wire, self._device, self._host, self._lends = wire, device, host, lends
        self._limit = timedelta(seconds=timeout_s)
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        self._nccl_id = _unique_id() if on_gpu and wire == "vllm" else None
        # Given only a port, the store would listen on every interface.
        listener = socket.create_server((host, 0))
        port, self._size = listener.getsockname()[1], 1 + sum(engines.values())
        self._store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=self._limit,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self.sources: dict[int, BroadcastSource] = {}
        rank = 1
        for engine, ranks in engines.items():
            self.sources[engine] = BroadcastSource(
                host, port, self._size, rank, "nccl" if on_gpu else "gloo", self._nccl_id
            )
            rank += ranks
        self._group: _TorchGroup | _BareGroup | None = None

    def offer(self, version: int, weights: FlatWeights) -> dict[int, BroadcastSource]:
        weights.prepare(self._device)  # A server pauses as soon as it hears of the offer.
        lent = {path: len(each) for path, each in weights.shared.items() if self._lends}
        return {engine: replace(each, lent=lent) for engine, each in self.sources.items()}

    def send(self, weights: FlatWeights) -> None:
        with _failing_as(f"the weight broadcast to engine {', '.join(map(str, self.sources))}"):
            self._group = self._group or self._form_group()
            if self._lends and weights.shared:
                assert isinstance(self._group, _TorchGroup)
                _lend(self._group, weights)
            else:
                deque(_overlapped(self._group, self._parts(weights)), maxlen=0)

    def _form_group(self) -> "_TorchGroup | _BareGroup":
        keys = {f"engine {engine}": f"rank {each.rank}" for engine, each in self.sources.items()}
        try:
            self._store.wait(list(keys.values()))
        except RuntimeError:
            missing = ", ".join(name for name, key in keys.items() if not self._store.check([key]))
            raise RunError(
                f"{missing} did not join the weight broadcast within "
                f"{self._limit.total_seconds():g} s (weights.timeout_s)"
            ) from None
        if self._nccl_id:
            return _BareGroup(self._nccl_id, self._size, self._device)
        store = self._store
        if self._wire == "sglang":
            # The prefixes that SGLang, and torch below it, put before a named group's keys.
            store = dist.PrefixStore(f"{SGLANG_GROUP}/{SGLANG_GROUP}//{self._device.type}/", store)
        links = _FLAT_LINKS if self._wire == "flat" else 1
        return _TorchGroup(store, 0, self._size, self._device, self._limit, [self._host] * links)

    def _parts(self, weights: FlatWeights) -> Iterator[Tensor]:
        if self._wire == "flat":
            yield from weights.pieces(self._device)
            yield torch.tensor([weights.checksum()], device=self._device)
            return
        for bucket in server_buckets(weights, self._device):
            tensors = [each.reshape(-1).view(torch.uint8) for each in bucket.values()]
            yield torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _overlapped(group: "_TorchGroup | _BareGroup", parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """Broadcasts each part, and yields it once that is done. The next is on the wire by then."""
    before = None
    for part in parts:
        started = part, group.start(part)
        if before:
            before[1]()
            yield before[0]
        before = started
    if before:
        before[1]()
        yield before[0]


def _lend(group: "_TorchGroup", weights: FlatWeights) -> None:
    """Says where each piece lies, and then the checksum.

    An engine takes part in a round only once it has copied the piece of the round before. So a
    piece is free by the time that two more have been asked for.
    """
    starts = [each.untyped_storage().data_ptr() for each in weights.shared.values()]
    for piece in weights.pieces(torch.device("cpu")):
        group.tell(starts.index(piece.untyped_storage().data_ptr()), int(piece.storage_offset()))
    group.tell(weights.checksum())


def open_group(launch: Launch, order: m.Send) -> Broadcaster:
    plan, device = launch.plan, torch.device(launch.plan.placement.trainers[0])
    timeout_s, wire = plan.recipe.weights.timeout_s, str(order.audience)
    on_these_cpus = device.type == "cpu" and plan.recipe.cluster.launcher == "local"
    lends = wire == "flat" and on_these_cpus and REHEARSAL not in os.environ
    return Broadcaster(wire, order.engines, device, timeout_s, launch.host, lends)


def announce(source: BroadcastSource, timeout_s: float) -> Any:
    """Tells the sender that an engine is about to join, and returns the sender's store."""
    try:
        # A sender listens before it offers. If it has ended, torch would try for the whole timeout.
        socket.create_connection((source.host, source.port), timeout_s).close()
    except OSError as error:
        raise RunError(f"cannot reach the sender of the weights: {describe(error)}") from None
    with _failing_as("joining the weight broadcast"):
        store = dist.TCPStore(source.host, source.port, timeout=timedelta(seconds=timeout_s))
        store.set(f"rank {source.rank}", "here")
        store.get(f"rank {source.rank}")  # `set` alone does not wait for the store.
        return store


class BroadcastReceiver:
    """The built-in engine's end. It joins a new group whenever the source changes."""

    def __init__(self) -> None:
        self._joined: BroadcastSource | None = None
        self._mapped = functools.cache(map_shared)

    def receive(self, source: BroadcastSource, into: FlatWeights, timeout_s: float) -> None:
        device = into.data.device
        if (group := replace(source, lent={})) != self._joined:
            store, limit = announce(source, timeout_s), timedelta(seconds=timeout_s)
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with _failing_as("joining the weight broadcast"):
                hosts, size = [address_towards(source.host)] * _FLAT_LINKS, source.world_size
                self._group = _TorchGroup(store, source.rank, size, device, limit, hosts)
            self._joined = group
        checksum, pieces = Checksum(), into.data.split(piece_bytes(device))
        lent = [self._mapped(path, size, device) for path, size in source.lent.items()]
        with _failing_as("receiving the weight broadcast"):
            expected = self._copy(lent, pieces, checksum) if lent else self._take(pieces, checksum)
        if checksum.value() != expected:
            raise RunError("the weight broadcast arrived damaged: its checksum differs")

    def _take(self, pieces: Sequence[Tensor], checksum: Checksum) -> int:
        """Fills the pieces from the wire, sums them, and returns the sender's checksum."""
        expected = pieces[0].new_zeros(1, dtype=torch.int64)
        for part in _overlapped(self._group, [*pieces, expected]):
            if part is not expected:
                checksum.add(part)
        return int(expected)

    def _copy(self, lent: Sequence[Tensor], pieces: Sequence[Tensor], checksum: Checksum) -> int:
        """Like `_take`, for pieces that the sender lends."""
        for piece in pieces:
            memory, start = self._group.tell(0, 0)
            values = lent[memory][start : start + len(piece)]
            for part, own in zip(*(e.split(_CACHED_BYTES) for e in (values, piece)), strict=True):
                checksum.add(own.copy_(part))
        return self._group.tell(0)[0]


def gpu_load(plan: PolicyPlan, update_bytes: int, largest: int) -> dict[str, int]:
    # The ring, and as many pieces on their way from the staging buffer.
    load = 2 * SLOTS * min(flat.PIECE_BYTES["cuda"], update_bytes)
    if any(each.abilities.broadcast != "flat" for each in plan.engines):
        # Buckets on the wire and in the making, and a tensor before and after it is converted.
        load += 4 * min(flat.BUCKET_BYTES, update_bytes) + 2 * largest
    return {"sender": load}


def obstacle(recipe: Recipe, engines: Sequence[EnginePlan], gpus: int) -> tuple[str, str] | None:
    if recipe.cluster.colocate:
        cause = "cannot serve cluster.colocate, since NCCL refuses two ranks on one GPU"
        return cause, "give the engines GPUs of their own"
    if gpus == 1 and not all(each.url for each in engines):
        return "needs two GPUs, since NCCL refuses two ranks on one", "give the run a second GPU"
    for engine in engines:
        if engine.abilities.broadcast is None:
            return f"is not offered by engine.kind={engine.kind}", "choose another engine"
        if engine.url and urlsplit(engine.url).hostname not in ("localhost", LOOPBACK, "::1"):
            cause = f"stays on this machine, and cannot reach {engine.url}"
            return cause, 'have Tailrace start the servers, with cluster.launcher="ray"'
    for python, kind in {e.python: e.kind for e in engines if e.python and gpus}.items():
        if (ours := _nccl_version(None)) and (theirs := _nccl_version(python)) and ours != theirs:
            return (
                f"needs one version of NCCL, and {python} has {theirs}, not {ours}",
                f"install Tailrace and the server in one environment (pip install "
                f"'/path/to/clone[{kind}]'), run it from there and unset engine.python",
            )
    return None


def _nccl_version(python: str | None) -> str | None:
    versions = (installed_version(python, f"nvidia-nccl-cu{cuda}") for cuda in (13, 12))
    return next(filter(None, versions), None)


def installed_version(python: str | None, package: str) -> str | None:
    """The version of a package in that interpreter's environment, or else in ours."""
    python = python or sys.executable
    code = "import importlib.metadata as m, sys; print('version', m.version(sys.argv[1]))"
    try:
        done = subprocess.run(
            [python, "-P", "-c", code, package], capture_output=True, text=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else "it does not answer"
        raise InputError(
            f"engine.python: cannot run {python}: {cause}; name an environment's bin/python"
        ) from None
    found = re.search(r"^version (\S+)$", done.stdout, re.MULTILINE)
    return found[1] if found else None


@contextmanager
def _failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"{action} failed: {describe(error)}") from error


class _TorchGroup:
    """A broadcast group on a torch backend alone, which cannot clash with a default group."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        device: torch.device,
        limit: timedelta,
        hosts: list[str],
    ) -> None:
        """`hosts` has this process's own address, once for each connection that gloo is to use."""
        self._limit = limit
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = limit
            self._backend = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            options = dist.ProcessGroupGloo._Options()
            options._timeout = limit
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=e) for e in hosts]
            self._backend = dist.ProcessGroupGloo(store, rank, size, options)

    def start(self, tensor: Tensor) -> Callable[[], object]:
        """Begins a broadcast, and returns a function that waits for it."""
        return functools.partial(self._backend.broadcast(tensor, 0).wait, self._limit)

    def tell(self, *numbers: int) -> list[int]:
        """Gives each rank the numbers of rank 0, once all have come. Only for gloo.

        The others wait only for rank 0, so each notices at once if that ends. In a collective they
        would also wait for each other, until the timeout.
        """
        backend, told, here = self._backend, torch.tensor(numbers), torch.zeros(1)
        if backend.rank():
            backend.send([here], 0, 0).wait(self._limit)
            backend.recv([told], 0, 0).wait(self._limit)
        else:
            for call, tensor in ((backend.recv, here), (backend.send, told)):
                for rank in range(1, backend.size()):
                    call([tensor], rank, 0).wait(self._limit)
        return told.tolist()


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


def _unique_id() -> bytes:
    made = _UniqueId()
    _call("ncclGetUniqueId", ctypes.byref(made))
    return bytes(made)


class _BareGroup:
    """Rank 0 of vLLM's group, a bare NCCL communicator. It has no timeout; the engine has one.

    It calls the library itself, since `torch.cuda.nccl.init_rank` fails before Python 3.13.
    """

    def __init__(self, nccl_id: bytes, size: int, device: torch.device) -> None:
        self._stream, self._communicator = torch.cuda.Stream(device), c_void_p()
        first = torch.zeros(1, device=device)
        unique_id = _UniqueId.from_buffer_copy(nccl_id)
        _call("ncclCommInitRank", ctypes.byref(self._communicator), size, unique_id, 0)
        wait = self._run("ncclAllReduce", first, 1, _NCCL_FLOAT32, _NCCL_SUM)
        wait()  # vLLM's workers begin so.

    def start(self, tensor: Tensor) -> Callable[[], object]:
        return self._run("ncclBroadcast", tensor, tensor.nbytes, _NCCL_UINT8, 0)

    def _run(self, name: str, tensor: Tensor, *arguments: int) -> Callable[[], object]:
        """Queues a collective on a stream of its own, so that the next bucket is made meanwhile."""
        address = tensor.data_ptr()
        self._stream.wait_stream(torch.cuda.current_stream(tensor.device))
        _call(name, address, address, *arguments, self._communicator, self._stream.cuda_stream)
        wait: Callable[[], object] = self._stream.record_event().synchronize
        return wait
