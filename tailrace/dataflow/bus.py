"""The sockets of the bus: one hub in the coordinator, and a link in each other role.

Queues are bounded. A link whose queue is full waits, which pushes back on generation. The hub
sends only what a role has room for (a free slot, a pull, a watch), so it waits only for a role
that has stopped reading, and not for long.
"""

import asyncio
from typing import Any, NamedTuple

import zmq
import zmq.asyncio

from tailrace.core.errors import RunError
from tailrace.dataflow.messages import Message
from tailrace.dataflow.wire import MAX_FRAME_BYTES, Codec

QUEUE_MESSAGES = 4096
SEND_TIMEOUT_S = 600.0
HUB_SEND_TIMEOUT_S = 30.0


class Peer(NamedTuple):
    role: str
    number: int = 0

    def __str__(self) -> str:
        return f"{self.role} {self.number}"


def _configure(socket: zmq.Socket[Any], queue: int, timeout_s: float) -> None:
    socket.sndhwm = socket.rcvhwm = queue
    socket.sndtimeo = int(timeout_s * 1000)
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.linger = 0


def _connect(socket: zmq.Socket[Any], address: str, peer: Peer, queue: int) -> None:
    _configure(socket, queue, SEND_TIMEOUT_S)
    socket.routing_id = str(peer).encode()
    socket.reconnect_ivl = 10
    socket.connect(address)


def _unread(reader: object) -> RunError:
    return RunError(f"{reader} has stopped reading from the bus")


class Hub:
    def __init__(self, address: str, queue: int = QUEUE_MESSAGES) -> None:
        self._codec = Codec()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        _configure(self._socket, queue, HUB_SEND_TIMEOUT_S)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.bind(address)

    def receive(self, timeout_s: float) -> tuple[Peer, Message] | None:
        if not self._socket.poll(int(timeout_s * 1000)):
            return None
        name, *frames = self._socket.recv_multipart()
        role, number = name.decode().split()
        return Peer(role, int(number)), self._codec.decode(frames)

    def send(self, peer: Peer, message: Message) -> None:
        """A message for a role that has gone is discarded: the launcher reports its end."""
        try:
            self._socket.send_multipart([str(peer).encode(), *self._codec.encode(message)])
        except zmq.Again:
            raise _unread(peer) from None
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise

    def close(self) -> None:
        self._socket.close()


class Link:
    def __init__(self, address: str, peer: Peer, queue: int = QUEUE_MESSAGES) -> None:
        self._codec = Codec()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        _connect(self._socket, address, peer, queue)

    def send(self, message: Message) -> None:
        try:
            self._socket.send_multipart(self._codec.encode(message))
        except zmq.Again:
            raise _unread("the coordinator") from None

    def ready(self, timeout_s: float) -> bool:
        return bool(self._socket.poll(int(timeout_s * 1000)))

    def receive(self) -> Message:
        """Waits without a limit of its own: the coordinator times every stage of the run."""
        return self._codec.decode(self._socket.recv_multipart())

    def close(self) -> None:
        self._socket.close()


class AsyncLink:
    def __init__(self, address: str, peer: Peer, queue: int = QUEUE_MESSAGES) -> None:
        self._codec = Codec()
        self._socket = zmq.asyncio.Context.instance().socket(zmq.DEALER)
        _connect(self._socket, address, peer, queue)

    async def send(self, message: Message) -> None:
        """A message is delivered even if the sending task is cancelled while it waits."""
        try:
            await asyncio.shield(self._socket.send_multipart(self._codec.encode(message)))
        except zmq.Again:
            raise _unread("the coordinator") from None

    async def receive(self) -> Message:
        return self._codec.decode(await self._socket.recv_multipart())

    def close(self) -> None:
        self._socket.close()
