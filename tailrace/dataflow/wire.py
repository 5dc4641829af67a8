"""A packet of messages as ZeroMQ frames.

The first frame has the protocol's version, the packet's number and a msgpack list of the messages,
with their arrays as raw bytes. A large `Payload` is a further frame instead, named by its place.
A list that is too long for one frame goes on in the packet's last frames, so a message may have
any size.
"""

import functools
import operator
import struct
from collections.abc import Sequence
from types import GenericAlias
from typing import Any

import msgspec

from tailrace.core.errors import RunError
from tailrace.core.records import Payload
from tailrace.dataflow import messages
from tailrace.dataflow.messages import Message

VERSION = b"\x08"
REFUSAL = b"\x00"
"""In every version, a frame that begins so tells a peer in words why it is not heard."""
MAX_FRAME_BYTES = 64 << 20
OWN_FRAME_BYTES = 32 << 10
"""An array that is smaller costs less to copy than a frame costs to send."""

_START = struct.Struct(">cQIBI")
"""The version, the number, and how many frames continue the first; then msgpack's mark of a list,
and the list's length."""
_LIST, _CONTINUED_AT, _LIST_AT = 0xDD, 9, 13
_NO_ARRAY = "a payload is no array of 4-byte numbers"

Frames = Sequence[bytes | bytearray | memoryview]

_KINDS = [
    kind
    for kind in vars(messages).values()
    if isinstance(kind, type) and issubclass(kind, Message) and not kind.__subclasses__()
]


class WireError(RunError):
    """Bytes that are no message of this version."""


class Codec:
    """Encodes messages into packets, one packet at a time, and decodes them. Not thread-safe."""

    def __init__(self) -> None:
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._lift).encode_into
        kinds = GenericAlias(list, functools.reduce(operator.or_, _KINDS))
        self._decoder = msgspec.msgpack.Decoder(kinds, dec_hook=self._resolve)
        self._received: Frames = ()
        self._begin()

    def add(self, message: Message) -> int:
        """Adds a message to the packet, and returns its size. A failure leaves it intact."""
        start = len(head := self._head)
        try:
            self._encode(message, head, start)
        except BaseException:
            del head[start:]
            raise
        self._count += 1
        return len(head) + self._array_bytes

    def take(self, number: int) -> Frames:
        """Ends the packet, and returns its frames."""
        head, size = self._head, MAX_FRAME_BYTES
        rest = [head[at : at + size] for at in range(size, len(head), size)]
        del head[size:]
        _START.pack_into(head, 0, VERSION, number, len(rest), _LIST, self._count)
        frames: Frames = [head, *self._arrays, *rest]
        self._begin()
        return frames

    def read(self, frames: Frames) -> tuple[int, list[Message]]:
        """A packet's number and its messages."""
        if not frames or frames[0][:1] != VERSION:
            if frames and frames[0][:1] == REFUSAL:
                raise WireError(bytes(frames[0][1:300]).decode(errors="replace"))
            raise WireError("another version of the bus protocol; install the run's Tailrace")
        head, self._received = memoryview(frames[0]), frames
        if continued := int.from_bytes(head[_CONTINUED_AT:_LIST_AT]):
            head = memoryview(b"".join([frames[0], *frames[1:][-continued:]]))
        try:
            found = self._decoder.decode(head[_LIST_AT:])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"malformed message: {error}") from None
        finally:
            self._received = ()
        if any(map(_has_broken_array, found)):
            raise WireError(f"malformed message: {_NO_ARRAY}")
        return int.from_bytes(head[1:_CONTINUED_AT]), found

    def encode(self, message: Message) -> list[bytes]:
        """A packet of one message, for a carrier other than the bus."""
        self.add(message)
        return list(map(bytes, self.take(0)))

    def decode(self, frames: Frames) -> Message:
        _, found = self.read(frames)
        if len(found) != 1:
            raise WireError(f"expected one message, and got {len(found)}")
        return found[0]

    def _begin(self) -> None:
        self._head = bytearray(_START.size)
        self._arrays: list[bytes] = []
        self._count = self._array_bytes = 0

    def _lift(self, value: Any) -> bytes | int:
        if type(value) is not Payload:
            raise NotImplementedError(f"{type(value).__name__} cannot cross the bus")
        size = len(data := value.data)
        if not OWN_FRAME_BYTES <= size <= MAX_FRAME_BYTES:
            return data
        self._arrays.append(data)
        self._array_bytes += size
        return len(self._arrays)

    def _resolve(self, kind: type, data: Any) -> Payload:
        if type(data) is not bytes:
            if type(data) is not int or not 0 < data < len(self._received):
                raise ValueError("a payload's frame is missing")
            data = bytes(self._received[data])
        if len(data) % 4:
            raise ValueError(_NO_ARRAY)
        return Payload(data)


def _has_broken_array(message: Message) -> bool:
    """A worker's segments hold plain bytes, which `Codec._resolve` never sees."""
    bits = 0
    if type(message) is messages.Appends:
        for row in message.rows:
            bits |= len(row[6]) | len(row[7])
    elif type(message) is messages.Append:
        bits = len(message.segment.raw_tokens) | len(message.segment.raw_logprobs or b"")
    return bits % 4 != 0
