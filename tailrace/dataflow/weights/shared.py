"""Weights through shared memory: engines on the trainer's device copy its staging buffer."""

import socket
import tempfile
from collections.abc import Collection
from contextlib import suppress

from tailrace.core.errors import RunError
from tailrace.core.records import SharedSource
from tailrace.dataflow.weights.flat import FlatWeights
from tailrace.dataflow.weights.staging import map_staging


class Lender:
    """The sender's end. It only keeps the trainer from staging again while an engine copies."""

    def __init__(self, engines: Collection[int], path: str, scratch: str, timeout_s: float) -> None:
        folder, self._timeout_s = tempfile.mkdtemp(prefix="", dir=scratch), timeout_s
        self.sources = {engine: SharedSource(path, f"{folder}/{engine}") for engine in engines}
        self._listeners = {
            engine: socket.create_server(source.done, family=socket.AF_UNIX)
            for engine, source in self.sources.items()
        }

    def send(self, weights: FlatWeights) -> None:
        for engine, listener in self._listeners.items():
            listener.settimeout(self._timeout_s)
            try:
                listener.accept()[0].close()
            except TimeoutError:
                raise RunError(
                    f"engine {engine} did not copy the weights within {self._timeout_s:g} s "
                    "(weights.timeout_s)"
                ) from None


class Borrower:
    """An engine's end."""

    def __init__(self) -> None:
        self._mapped: dict[str, FlatWeights] = {}

    def receive(self, source: SharedSource, into: FlatWeights) -> None:
        try:
            if (path := source.path) not in self._mapped:
                self._mapped = {path: map_staging(into.layout, path, into.data.device)}
            into.data.copy_(self._mapped[path].data)
            into.wait()
        finally:
            # If the sender has gone, the checksum tells whether the copy is whole.
            with suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
                caller.connect(source.done)
