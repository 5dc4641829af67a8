"""Typed messages between a process and its own child, over a socket pair.

Reading from a pipe whose other end has gone raises EOFError.
"""

import asyncio
import select
import socket
import struct
import threading
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")
_LENGTH = struct.Struct("<I")


def _frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Pipe(Generic[Incoming]):
    """The blocking end. Any thread may send."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setblocking(True)
        self._connection = connection
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.sendall(_frame(message))

    def ready(self, timeout_s: float = 0) -> bool:
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return bool(poller.poll(timeout_s * 1000))

    def receive(self) -> Incoming:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._decoder.decode(self._read(size))

    def close(self) -> None:
        self._connection.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                more = self._connection.recv(size - len(data), socket.MSG_WAITALL)
            except ConnectionError:
                raise EOFError from None
            if not more:
                raise EOFError
            data += more
        return data


class AsyncPipe(Generic[Incoming]):
    """The asyncio end."""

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
            self._writer.write(_frame(message))

    async def receive(self) -> Incoming:
        try:
            (size,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(size))
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.close()
