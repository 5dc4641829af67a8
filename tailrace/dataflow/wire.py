"""A message as ZeroMQ frames: a versioned msgpack header, then each payload as it is."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import msgspec

from tailrace.core.errors import RunError
from tailrace.core.records import Payload
from tailrace.dataflow import messages
from tailrace.dataflow.messages import Message

VERSION = b"\x01"
MAX_FRAME_BYTES = 64 << 20

_KINDS = [
    kind
    for kind in vars(messages).values()
    if isinstance(kind, type) and issubclass(kind, Message) and not kind.__subclasses__()
]


class WireError(RunError):
    """Bytes that are no message of this version, or a message too large to send."""


class Codec:
    """For one thread."""

    def __init__(self) -> None:
        self._frames: list[bytes] = []
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._lift)
        self._decoder = msgspec.msgpack.Decoder(
            functools.reduce(operator.or_, _KINDS), dec_hook=self._resolve
        )

    def encode(self, message: Message) -> list[bytes]:
        frames = self._frames = [b""]
        frames[0] = VERSION + self._encoder.encode(message)
        if (size := max(map(len, frames))) > MAX_FRAME_BYTES:
            name = type(message).__name__
            raise WireError(f"{name} has a frame of {size} bytes; the limit is {MAX_FRAME_BYTES}")
        return frames

    def decode(self, frames: Sequence[bytes]) -> Message:
        if not frames or frames[0][:1] != VERSION:
            raise WireError("a peer speaks another version of the bus protocol")
        self._frames = list(frames)
        try:
            message: Message = self._decoder.decode(memoryview(frames[0])[1:])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"malformed message: {error}") from None
        return message

    def _lift(self, value: Any) -> int:
        if not isinstance(value, Payload):
            raise NotImplementedError(f"{type(value).__name__} cannot cross the bus")
        self._frames.append(value.data)
        return len(self._frames) - 1

    def _resolve(self, kind: type, index: Any) -> Payload:
        if type(index) is not int or not 0 < index < len(self._frames):
            raise ValueError("a payload's frame is missing")
        if len(self._frames[index]) % 4:
            raise ValueError("a payload is no array of 4-byte numbers")
        return Payload(self._frames[index])
