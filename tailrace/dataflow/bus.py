"""The sockets of the bus: one hub in the coordinator, and a link in each other role.

A send costs far more than a message, so the messages that are at hand together go as one packet.
Within it the segments of all rollouts go as one batch. None is held back for a timer.

Queues are bounded. A link whose queue is full waits, which pushes back on generation. The hub
sends only what a role has room for (a free slot, a pull, a watch), so it waits only for a role
that has stopped reading, and not for long.

Packets are numbered in each direction. A repeat is dropped, and a gap, which only a broken
connection can cause, ends the link for good: its role is then replaced. So does a packet that
the hub cannot read, whose sender is told why.
"""

import asyncio
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import zmq

from tailrace.core.errors import RunError
from tailrace.core.plan import ControlEndpoint, Launch
from tailrace.core.records import DEFAULT_POLICY, SegmentRow
from tailrace.dataflow.messages import Append, Appends, Begin, Gap, Message, Working
from tailrace.dataflow.wire import MAX_FRAME_BYTES, REFUSAL, Codec, Frames, WireError

QUEUE_PACKETS = 512
ORDER_PACKETS = 4096
"""The hub's queue for one role. A frozen worker may be sent a packet for each of its slots."""
PACKET_BYTES = 256 << 10
"""A packet of this size takes no further message."""
RECEIVE_MESSAGES, RECEIVE_BYTES = 1024, 1 << 20
"""The hub stops reading once it has this much to deal with."""
_ROW_BYTES = 32
"""About what a segment takes in a batch, besides its arrays."""
SEND_TIMEOUT_S = 600.0
HUB_SEND_TIMEOUT_S = 30.0

# As plain numbers, since arithmetic on pyzmq's enums costs as much as a send.
_MORE, _EVENTS = int(zmq.SNDMORE), int(zmq.EVENTS)
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)


class Peer(NamedTuple):
    """The address of a process on the bus."""

    role: str
    number: int = 0
    incarnation: str = ""
    policy: str = DEFAULT_POLICY

    def __str__(self) -> str:
        return f"{self.role} {self.number}"


def peer_of(launch: Launch, role: str, number: int) -> Peer:
    return Peer(role, number, launch.incarnation, launch.plan.policy)


class Channel:
    """Makes and numbers the packets of one end of a connection, and checks those that it gets."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._sent, self._received = codec, 0, 0
        self._rows: list[SegmentRow] = []
        self._size = self._rows_size = 0
        self.is_empty = True

    def add(self, message: Message) -> bool:
        """Adds a message to the packet, and returns whether that is full.

        The policy's segments are gathered into one `Appends`, unless they have columns. A `Begin`
        may pass them, since they are of other trajectories. All else keeps its order.
        """
        if (
            type(message) is Append
            and (version := (segment := message.segment).version) is not None
            and (logprobs := segment.raw_logprobs) is not None
            and not segment.columns
        ):
            group, attempt, episode = message.group, message.attempt, message.episode
            trajectory, sequence, ids = message.trajectory, segment.sequence, segment.raw_tokens
            row = group, attempt, episode, trajectory, sequence, version, ids, logprobs
            self._rows.append(row)
            self._rows_size += 2 * len(ids) + _ROW_BYTES
        else:
            if self._rows and type(message) is not Begin:
                self._end_batch()
            self._size = self._codec.add(message)
        self.is_empty = False
        return self._size + self._rows_size >= PACKET_BYTES

    def pack(self, messages: Iterable[Message]) -> Iterator[Frames]:
        """Encodes messages as the fewest packets that hold them."""
        for message in messages:
            if self.add(message):
                yield self.seal()
        if not self.is_empty:
            yield self.seal()

    def seal(self) -> Frames:
        """Ends and numbers the packet."""
        if self._rows:
            self._end_batch()
        self._size, self.is_empty = 0, True
        self._sent += 1
        return self._codec.take(self._sent - 1)

    def unpack(self, frames: Frames) -> list[Message]:
        """A packet's messages; none if it is a repeat, and a `Gap` if one before it was lost."""
        number, messages = self._codec.read(frames)
        if number != self._received:
            return [Gap()] if number > self._received else []
        self._received += 1
        return messages

    def _end_batch(self) -> None:
        self._size = self._codec.add(Appends(self._rows))
        self._rows, self._rows_size = [], 0


def _unless_gap(message: Message) -> Message:
    if isinstance(message, Gap):
        raise RunError("a message from the coordinator was lost")
    return message


def _configure(socket: zmq.Socket[Any], queue: int, timeout_s: float) -> None:
    socket.sndhwm = socket.rcvhwm = queue
    socket.sndtimeo = int(timeout_s * 1000)
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.linger = 0


def _connect(
    socket: zmq.Socket[Any], address: str, peer: Peer, queue: int, key: str | None
) -> None:
    _configure(socket, queue, SEND_TIMEOUT_S)
    socket.routing_id = _identity(peer)
    if key:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = key.encode()
    socket.reconnect_ivl = 10
    socket.connect(address)


def _send(socket: zmq.Socket[bytes], frames: Frames) -> None:
    for frame in frames[:-1]:
        socket.send(frame, _MORE)
    socket.send(frames[-1])


def _receive(socket: zmq.Socket[bytes]) -> list[memoryview]:
    """The frames stay in ZeroMQ's memory, since decoding copies what it keeps."""
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return [each.buffer for each in frames]


def _is_readable(socket: zmq.Socket[bytes], timeout_s: float) -> bool:
    return bool(zmq.zmq_poll([(socket, _READABLE)], int(timeout_s * 1000)))


def _identity(peer: Peer) -> bytes:
    return f"{peer} {peer.incarnation} {peer.policy}".encode()


def _peer(identity: bytes) -> Peer:
    try:
        role, number, incarnation, policy = identity.decode().split(" ")
        return Peer(role, int(number), incarnation, policy)
    except ValueError:
        raise WireError(f"a peer calls itself {identity!r}, which names no role") from None


def _unread(reader: object) -> RunError:
    return RunError(f"{reader} has stopped reading from the bus")


class Hub:
    """The coordinator's socket, to which every other process connects."""

    def __init__(self, address: str, queue: int = QUEUE_PACKETS) -> None:
        self._channels: defaultdict[Peer, Channel] = defaultdict(partial(Channel, Codec()))
        self._peers: dict[bytes, Peer] = {}
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        _configure(self._socket, queue, HUB_SEND_TIMEOUT_S)
        self._socket.setsockopt(zmq.SNDHWM, ORDER_PACKETS)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        self._socket.bind(address)

    def open_endpoint(self, endpoint: ControlEndpoint) -> None:
        """Also listens on TCP, under CURVE. The handshake needs the public key, a secret here."""
        self._socket.curve_secretkey, self._socket.curve_server = endpoint.secret.encode(), True
        self._socket.bind(endpoint.address)

    def receive(self, timeout_s: float) -> list[tuple[Peer, list[Message]]]:
        """The packets that have come. It waits only for the first."""
        packets, count, size = [], 0, 0
        while count < RECEIVE_MESSAGES and size < RECEIVE_BYTES:
            if not _is_readable(self._socket, 0 if count else timeout_s):
                break
            identity, frames = self._socket.recv(), _receive(self._socket)
            peer = self._peers.get(identity)
            try:
                peer = self._peers[identity] = peer or _peer(identity)
                messages = self._channels[peer].unpack(frames)
            except WireError as error:
                self._refuse(identity, error)
                messages = [Gap()]
            if peer:
                packets.append((peer, messages))
            count += len(messages) or 1
            size += sum(map(len, frames))
        return packets

    def send(self, outbox: Iterable[tuple[Peer, Message]]) -> None:
        """Sends them all. One for a role that has gone is discarded: the launcher reports that."""
        by_peer = defaultdict(list)
        for peer, message in outbox:
            by_peer[peer].append(message)
        for peer, messages in by_peer.items():
            for frames in self._channels[peer].pack(messages):
                try:
                    _send(self._socket, [_identity(peer), *frames])
                except zmq.Again:
                    raise _unread(peer) from None
                except zmq.ZMQError as error:
                    if error.errno != zmq.EHOSTUNREACH:
                        raise

    def _refuse(self, identity: bytes, error: WireError) -> None:
        reason = f"the run's coordinator cannot read this process: {error}"
        print(f"refused the peer {identity!r}: {error}", file=sys.stderr)
        with suppress(zmq.ZMQError):
            self._socket.send_multipart([identity, REFUSAL + reason.encode()], zmq.NOBLOCK)

    def close(self) -> None:
        self._socket.close()


class Link:
    """A role's blocking connection to the coordinator. Each message is sent at once."""

    def __init__(
        self, address: str, peer: Peer, queue: int = QUEUE_PACKETS, key: str | None = None
    ) -> None:
        self._channel = Channel(Codec())
        self._inbox: deque[Message] = deque()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        _connect(self._socket, address, peer, queue, key)

    def send(self, message: Message) -> None:
        (frames,) = self._channel.pack([message])
        try:
            _send(self._socket, frames)
        except zmq.Again:
            raise _unread("the coordinator") from None

    def ready(self, timeout_s: float) -> bool:
        return bool(self._inbox) or _is_readable(self._socket, timeout_s)

    def receive(self, timeout_s: float | None = None) -> Message:
        """Waits for a message. A role needs no timeout: the coordinator notices any stall."""
        while not self._inbox:
            if timeout_s is not None and not self.ready(timeout_s):
                raise RunError("the coordinator did not answer")
            self._inbox += self._channel.unpack(_receive(self._socket))
        return _unless_gap(self._inbox.popleft())

    def close(self) -> None:
        self._socket.close()


class AsyncLink:
    """A worker's connection to the coordinator, which sends a packet for each turn of its loop.

    It watches the socket itself, since `zmq.asyncio` costs several times what a send does. Make it
    in the event loop that uses it, and receive in only one task.
    """

    def __init__(
        self, address: str, peer: Peer, queue: int = QUEUE_PACKETS, key: str | None = None
    ) -> None:
        self._channel = Channel(Codec())
        self._inbox: deque[Message] = deque()
        self._held: deque[Frames] = deque()
        """The packets that the queue has had no room for. Each task that adds to them waits."""
        self._none_held, self._readable = asyncio.Event(), asyncio.Event()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        _connect(self._socket, address, peer, queue, key)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._serve)
        self._serve()

    async def send(self, message: Message) -> None:
        """A message is delivered even if the sending task is cancelled while it waits."""
        is_first = self._channel.is_empty
        if self._channel.add(message):
            self._flush()
        elif is_first:
            self._loop.call_soon(self._flush)
        if self._held:
            try:
                async with asyncio.timeout(SEND_TIMEOUT_S):
                    await self._none_held.wait()
            except TimeoutError:
                raise _unread("the coordinator") from None

    async def receive(self) -> Message:
        while not self._inbox:
            await self._readable.wait()
            self._inbox += self._channel.unpack(_receive(self._socket))
            self._serve()
        return _unless_gap(self._inbox.popleft())

    def close(self) -> None:
        self._flush()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _flush(self) -> None:
        if not self._channel.is_empty:
            self._held.append(self._channel.seal())
            self._none_held.clear()
            self._serve()

    def _serve(self) -> None:
        """Sends held packets and notes incoming ones.

        Call it after every use of the socket, since any use may consume ZeroMQ's wake-up signal.
        """
        while (events := cast(int, self._socket.get(_EVENTS))) & _WRITABLE and self._held:
            _send(self._socket, self._held.popleft())
        if not self._held:
            self._none_held.set()
        if events & _READABLE:
            self._readable.set()
        else:
            self._readable.clear()


def start_keepalive(
    launch: Launch, peer: Peer, every_s: float, is_due: Callable[[], bool] = lambda: True
) -> None:
    """Sends `Working` from a thread, for a role whose main thread may be busy for long.

    `peer` must differ from the role's own address, since the thread has a socket of its own.
    """

    def beat() -> None:
        link = Link(launch.address, peer, key=launch.key)
        while True:
            time.sleep(every_s)
            if is_due():
                link.send(Working())

    threading.Thread(target=beat, name="keepalive", daemon=True).start()
