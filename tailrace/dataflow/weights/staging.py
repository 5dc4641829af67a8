"""How a version passes from the trainer's first rank to the sender, which shares its device.

There are two ways, and a version may take either or both:

- The **staging buffer** holds a whole version, mostly in the host's memory, for as long as engines
  may need it.
- A **stream** passes a version piece by piece through a ring of a few slots on the device, so that
  the sender broadcasts one piece while the ranks gather the next.

For each piece of a stream the trainer writes a note of one byte to a pipe, and after the last the
checksum. The sender writes a byte to another pipe for each slot that it has finished with. Once the
trainer has waited `PATIENCE_S` for slots, a piece that finds none goes to the staging buffer, and
its note says so. So a sender that is slow or dead cannot hold the trainer up for longer.
"""

import functools
import os
import select
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import cycle

import torch
from torch import Tensor

from tailrace.core.errors import RunError, describe
from tailrace.core.updates import WeightLayout
from tailrace.dataflow import messages as m
from tailrace.dataflow.weights.flat import Checksum, FlatWeights, Spool, piece_bytes, size_of
from tailrace.dataflow.weights.memory import create_shared, map_shared, pin
from tailrace.models.devices import wait_for

SLOTS = 3
"""The sender has up to two pieces on the wire, while the trainer fills the third."""
PATIENCE_S = 5.0
_IN_SLOT, _IN_BUFFER = b"s", b"b"
_CHECKSUM_BYTES = 4


def _ring_bytes(layout: WeightLayout, device: torch.device) -> int:
    return SLOTS * min(piece_bytes(device), size_of(layout))


class Staging:
    """The trainer's end. It owns the staging buffer, which others can map at `path`."""

    def __init__(self, layout: WeightLayout, device: torch.device, on_device: bool) -> None:
        """`on_device` puts the buffer on the trainer's `device`, and not in the host's memory."""
        self.layout, self._device = layout, device
        place = device if on_device else torch.device("cpu")
        self.path, self._buffer = create_shared(size_of(layout), place)

    @torch.no_grad()
    def fill(
        self, tensors: Iterable[tuple[str, Tensor]], ring: "Ring | None" = None, keep: bool = True
    ) -> int:
        """Writes a version as its tensors are gathered, and returns its checksum.

        With an open `ring` it is streamed, and the buffer holds all of it only if `keep` is set.
        """
        device, checksum = self._device, Checksum()
        values = Spool.of_tensors(self.layout, tensors)
        if keep:
            pin(self._buffer, device)  # That takes long, so it comes before any server pauses.
        for home in self._buffer.split(piece_bytes(device)):
            piece = slot = ring.free_slot(len(home)) if ring else None
            if piece is None:
                piece = home if home.device == device else torch.empty_like(home, device=device)
            values.read_into(piece.view(getattr(torch, self.layout.dtype)))
            checksum.add(piece)
            if ring and slot is not None:
                ring.note(_IN_SLOT)
            if piece is not home and (keep or slot is None):
                pin(self._buffer, device)
                home.copy_(piece, non_blocking=True)
            if ring and slot is None:
                ring.note(_IN_BUFFER)
        values.finish()
        wait_for(device)  # Other processes cannot tell when a GPU has copied.
        total = checksum.value()
        if ring:
            ring.note(total.to_bytes(_CHECKSUM_BYTES))
        return total


class Ring:
    """The trainer's end of the slots, which others can map at `path`, and of a stream's pipes."""

    def __init__(self, layout: WeightLayout, device: torch.device, scratch: str) -> None:
        self._device, self._scratch, self._folder = device, scratch, ""
        self._notes = self._releases = -1
        self.path, self._data = create_shared(_ring_bytes(layout, device), device)

    def open(self) -> str:
        """Ends the last stream and begins one. Returns the folder of its pipes."""
        if self._folder:
            os.close(self._notes)
            os.close(self._releases)
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = tempfile.mkdtemp(prefix="", dir=self._scratch)
        self._notes, self._releases = map(self._pipe, ("notes", "releases"))
        self._slots, self._free = cycle(self._data.chunk(SLOTS)), SLOTS
        self._patience_s = PATIENCE_S
        return self._folder

    def free_slot(self, size: int) -> Tensor | None:
        if not self._free:
            began = time.monotonic()
            if _readable(self._releases, self._patience_s):
                self._free = len(os.read(self._releases, SLOTS))
            self._patience_s = max(0, self._patience_s - (time.monotonic() - began))
        if not self._free:
            return None
        self._free -= 1
        return next(self._slots)[:size]

    def note(self, note: bytes) -> None:
        """Tells the sender of what has been written, once the device has done so."""
        wait_for(self._device)
        with suppress(BlockingIOError):  # A pipe is full only if its reader is long gone.
            os.write(self._notes, note)

    def _pipe(self, name: str) -> int:
        os.mkfifo(path := f"{self._folder}/{name}")
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)  # So it works without its other end.


def _readable(pipe: int, timeout_s: float) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(1000 * timeout_s))


_mapped = functools.cache(map_shared)
"""A sender maps the buffer and the ring once, and never lets go of them."""


class StagedWeights(FlatWeights):
    """The sender's view of a version in the staging buffer, with the trainer's checksum."""

    def __init__(self, staged: m.Staged, device: torch.device) -> None:
        super().__init__(staged.layout, _mapped(staged.path, size_of(staged.layout), device))
        self._checksum, self.shared[staged.path] = staged.checksum, self.data

    def prepare(self, device: torch.device) -> None:
        pin(self.data, device)

    def checksum(self) -> int:
        return self._checksum


class StreamedWeights(StagedWeights):
    """A version that is being gathered. Only its `pieces`, once, and then its `checksum` hold."""

    def __init__(
        self, staged: m.Staged, stream: m.Stream, device: torch.device, timeout_s: float
    ) -> None:
        super().__init__(staged, device)
        self._timeout_s = timeout_s
        self._ring = _mapped(stream.ring, _ring_bytes(self.layout, device), device)
        self.shared[stream.ring] = self._ring
        try:
            self._notes = os.open(f"{stream.pipes}/notes", os.O_RDONLY | os.O_NONBLOCK)
            self._releases = os.open(f"{stream.pipes}/releases", os.O_RDWR | os.O_NONBLOCK)
        except OSError as error:
            raise RunError(f"the trainer has ended its stream: {describe(error)}") from error

    def prepare(self, device: torch.device) -> None:
        self._wait()

    def pieces(self, device: torch.device) -> Iterator[Tensor]:
        slots, lent = cycle(self._ring.chunk(SLOTS)), deque[bytes]()
        for home in self.data.split(piece_bytes(device)):
            if len(lent) == 2 and lent.popleft() == _IN_SLOT:
                wait_for(device)
                os.write(self._releases, _IN_SLOT)
            lent.append(self._read(1))
            if lent[-1] == _IN_SLOT:
                yield next(slots)[: len(home)]
            else:
                pin(self.data, device)
                yield home.to(device, non_blocking=True)
        self._checksum = int.from_bytes(self._read(_CHECKSUM_BYTES))
        os.close(self._notes)
        os.close(self._releases)

    def _read(self, size: int) -> bytes:
        self._wait()
        if not (data := os.read(self._notes, size)):
            raise RunError("the trainer has ended its stream")
        return data

    def _wait(self) -> None:
        if not _readable(self._notes, self._timeout_s):
            raise RunError(
                f"the trainer gathered no weights for {self._timeout_s:g} s (weights.timeout_s)"
            )
