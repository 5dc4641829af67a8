"""Typed messages between a process and its child, over a socket pair.

Either end may be blocking or asyncio. Reading after the other end has gone raises EOFError.
"""

import asyncio
import os
import socket
import struct
import threading
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")
_LENGTH = struct.Struct("!i")  # The header that Connection puts before each message.


class Pipe(Generic[Incoming]):
    """The blocking end of a pipe. Any thread may send."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setblocking(True)
        # A copy of the descriptor, so that the caller can still wait on its socket.
        self._socket, self._connection = connection, Connection(os.dup(connection.fileno()))
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def ready(self, timeout_s: float = 0) -> bool:
        return self._connection.poll(timeout_s)

    def receive(self) -> Incoming:
        try:
            return self._decoder.decode(self._connection.recv_bytes())
        except OSError:  # A reset, or an end in the middle of a message.
            raise EOFError from None

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


class AsyncPipe(Generic[Incoming]):
    """The asyncio end of a pipe."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any
    ) -> None:
        self._reader, self._writer = reader, writer
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    @classmethod
    async def open(cls, connection: socket.socket, incoming: Any) -> "AsyncPipe[Incoming]":
        return cls(*await asyncio.open_unix_connection(sock=connection), incoming)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            body = msgspec.msgpack.encode(message)
            self._writer.write(_LENGTH.pack(len(body)) + body)

    async def receive(self) -> Incoming:
        try:
            (size,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(size))
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.close()
