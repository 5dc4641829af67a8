import asyncio
import random
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import zmq

from tailrace.core.errors import RunError
from tailrace.core.records import EpisodeRecord, Group, Outcome, Payload, Score, Segment, Trajectory
from tailrace.dataflow import bus
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import PACKET_BYTES, AsyncLink, Channel, Hub, Link, Peer
from tailrace.dataflow.wire import MAX_FRAME_BYTES, OWN_FRAME_BYTES, VERSION, Codec, WireError

WORKER = Peer("rollout", 2)
LARGE = Payload(random.Random(0).randbytes(OWN_FRAME_BYTES))


def append(sequence, tokens=3):
    arrays = b"\5\0\0\0" * tokens, b"\0\0\xc0\xbf" * tokens
    return m.Append(3, 1, 0, 0, Segment(sequence, 2, *arrays))


def batch(*appends):
    rows = []
    for each in appends:
        place, segment = (each.group, each.attempt, each.episode, each.trajectory), each.segment
        arrays = segment.tokens.data, segment.logprobs.data
        rows.append((*place, segment.sequence, segment.version, *arrays))
    return m.Appends(rows)


@pytest.fixture
def address(tmp_path):
    return f"ipc://{tmp_path}/bus"


def heard(hub, count):
    """With each batch of segments taken apart again."""
    messages = []
    while len(messages) < count:
        packets = hub.receive(30)
        assert {peer for peer, _ in packets} == {WORKER}
        for each in (message for _, packet in packets for message in packet):
            if isinstance(each, m.Appends):
                messages += (m.Append(*row[:4], Segment(*row[4:])) for row in each.rows)
            else:
                messages.append(each)
    return messages


# The wire


def test_arrays_travel_as_raw_bytes_and_a_large_one_as_a_frame():
    message = m.StageResult(0, {"reference": [Payload.of_ids([5, 6]), LARGE]})
    head, array = frames = Codec().encode(message)
    assert bytes([5, 0, 0, 0, 6, 0, 0, 0]) in head
    assert array == LARGE.data
    assert Codec().decode(frames) == message


def test_small_arrays_may_add_up_to_more_than_a_frame():
    small = Payload(LARGE.data[4:])
    message = m.StageResult(0, {"reference": [small] * (MAX_FRAME_BYTES // len(small.data) + 1)})
    frames = Codec().encode(message)
    assert max(map(len, frames)) <= MAX_FRAME_BYTES
    assert Codec().decode(frames) == message


def test_another_version_is_refused():
    (head,) = Codec().encode(append(0))
    with pytest.raises(WireError, match="another version"):
        Codec().decode([b"\x01" + head[1:]])


@pytest.mark.parametrize(
    "large",
    [
        lambda: m.StageResult(
            0, {"reference": [LARGE, Payload(bytes(MAX_FRAME_BYTES + 4)), LARGE]}
        ),
        lambda: m.Assign(Group(0, 0, [EpisodeRecord(results={"call": "x" * (9 << 20)})] * 16), 1),
    ],
)
def test_a_message_of_any_size_crosses_a_socket(address, large):
    messages = [append(0), large(), m.StageResult(1, {"reference": [LARGE]})]
    with closing(Hub(address)) as hub, closing(Link(address, WORKER)) as link:
        for message in messages:
            link.send(message)
        assert heard(hub, 3) == messages


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 4, 1000])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(data)


def test_any_bytes_give_messages_or_a_wire_error():
    rng, codec = random.Random(0), Codec()
    outcome = Outcome(Score(1.0, {"a": 2.0}), True, readable=Payload(b"{}  "))
    episode = EpisodeRecord([Trajectory("policy", LARGE, [append(0).segment])], outcome)
    samples = [
        append(1),
        m.Scored(3, 1, 0, outcome),
        m.Lease(0, [Group(0, 0, [episode])], True, []),
    ]
    (packet,) = Channel(codec).pack(samples)
    head, array = map(bytes, packet)
    refused = 0
    for _ in range(4000):
        noise = rng.randbytes(rng.choice([0, 1, 8, 64, 1000]))
        for frames in (
            [noise] * rng.randint(0, 2),
            [VERSION + noise],
            [head[: rng.randrange(len(head))] + noise, array],
            [head[:18] + noise[:1] * 5000],
            [damaged(rng, head), *rng.choice([[], [array], [array], [noise]])],
        ):
            try:
                assert all(isinstance(each, m.Message) for each in codec.read(frames)[1])
            except WireError:
                refused += 1
    assert 15_000 < refused < 20_000
    assert codec.read(packet) == (0, [batch(samples[0]), *samples[1:]])


def test_a_repeat_is_dropped_and_all_after_a_loss_is_a_gap():
    sender, receiver = Channel(Codec()), Channel(Codec())
    first, _, third, fourth = (p for n in range(4) for p in sender.pack([append(n), m.Pull()]))
    assert receiver.unpack(first) == [batch(append(0)), m.Pull()]
    assert receiver.unpack(first) == []
    assert receiver.unpack(third) == receiver.unpack(fourth) == [m.Gap()]


def test_segments_go_as_a_batch_that_only_a_begin_may_pass():
    begin, returned = m.Begin(3, 1, 1, 0, "policy", Payload.of_ids([1])), m.Returned(3, 1)
    other = m.Append(4, 2, 1, 0, Segment.of(0, 3, [7], [-1]))
    context = m.Append(3, 1, 0, 0, Segment.of(2, None, [7], None))
    with_column = m.Append(3, 1, 0, 0, Segment.of(4, 2, [7], [-1], {"kept": Payload.of_ids([1])}))
    first, second, third, fourth = map(append, [0, 1, 3, 5])
    sent = [first, other, begin, second, context, third, with_column, fourth, returned]
    (packet,) = Channel(Codec()).pack(sent)
    assert Channel(Codec()).unpack(packet) == [
        *(begin, batch(first, other, second), context),
        *(batch(third), with_column, batch(fourth), returned),
    ]


@pytest.mark.parametrize("tokens", [1, 64, 4000])
def test_a_batch_is_cut_where_its_packet_is_full(tokens):
    messages = [append(n, tokens) for n in range(3 * PACKET_BYTES // (8 * tokens + 20))]
    packets, receiver = list(Channel(Codec()).pack(messages)), Channel(Codec())
    assert 3 <= len(packets) <= 5
    assert max(len(head) for (head,) in packets) < PACKET_BYTES + 8 * tokens + 100
    rows = [row for each in packets for row in receiver.unpack(each)[0].rows]
    assert rows == batch(*messages).rows


# The sockets


@pytest.mark.parametrize(
    ("identity", "frame", "error"),
    [
        (b"rollout 2  policy", VERSION + b"nonsense, mostly", "malformed message"),
        (b"rollout 2  policy", b"", "another version"),
        (b"rollout 2  policy", b"\x02" + bytes(13), "another version"),
        (b"rollout two  policy", b"", "calls itself b'rollout two  policy', which names no role"),
        (b"\xff", b"", "names no role"),
    ],
)
def test_a_peer_that_cannot_be_read_is_told_why_and_the_hub_goes_on(
    address, identity, frame, error
):
    with closing(Hub(address)) as hub, zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.routing_id, socket.linger, socket.rcvtimeo = identity, 0, 30_000
        socket.connect(address)
        socket.send(frame)
        assert hub.receive(30) == ([] if "names no role" in error else [(WORKER, [m.Gap()])])
        with pytest.raises(WireError, match=f"coordinator cannot read .*{error}"):
            Codec().read(socket.recv_multipart())
        with closing(Link(address, Peer("sender"))) as link:
            link.send(m.Pull())
            assert hub.receive(30) == [(Peer("sender"), [m.Pull()])]


def test_a_link_is_ready_until_a_packet_is_read_to_its_end(address):
    with closing(Hub(address)) as hub, closing(Link(address, WORKER)) as link:
        link.send(m.Pull())
        heard(hub, 1)
        hub.send([(WORKER, m.Switch(1)), (Peer("gone"), m.Ack()), (WORKER, m.Switch(2))])
        assert link.receive(30) == m.Switch(1)
        assert link.ready(0)
        assert link.receive(0) == m.Switch(2)
        assert not link.ready(0)


def test_the_hub_does_not_wait_for_a_frozen_worker_with_many_slots(address, monkeypatch):
    monkeypatch.setattr(bus, "HUB_SEND_TIMEOUT_S", 5)
    orders = [m.Assign(Group(n, n, [EpisodeRecord()] * 8), 1) for n in range(3000)]
    with closing(Hub(address)) as hub, closing(Link(address, WORKER, queue=1)) as link:
        link.send(m.Pull())
        heard(hub, 1)
        for order in orders:
            hub.send([(WORKER, order)])
        assert [link.receive(30) for _ in orders] == orders


def test_a_full_queue_pushes_back_and_loses_nothing(address):
    messages = [append(sequence, tokens=8000) for sequence in range(400)]
    with closing(Hub(address, queue=4)) as hub, closing(Link(address, WORKER, queue=4)) as link:
        producer = threading.Thread(target=lambda: list(map(link.send, messages)))
        producer.start()
        producer.join(0.5)
        assert producer.is_alive()
        assert heard(hub, len(messages)) == messages
        producer.join()


def test_what_tasks_send_in_one_turn_is_one_packet(address):
    messages, orders = [append(n) for n in range(50)], [m.Switch(n) for n in range(3)]

    async def talk(hub):
        with closing(AsyncLink(address, WORKER)) as link:
            await asyncio.gather(*map(link.send, messages))
            assert await asyncio.to_thread(hub.receive, 30) == [(WORKER, [batch(*messages)])]
            hub.send((WORKER, each) for each in orders[:2])
            hub.send([(WORKER, orders[2])])
            assert [await link.receive() for _ in orders] == orders

    with closing(Hub(address)) as hub:
        asyncio.run(talk(hub))


def test_a_task_waits_at_a_full_queue_and_its_message_outlives_it(address):
    sent = []

    async def produce(link):
        for sequence in range(200):
            sent.append(append(sequence, PACKET_BYTES // 16))
            await link.send(sent[-1])

    async def talk(hub):
        with closing(AsyncLink(address, WORKER, queue=2)) as link:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(produce(link), 0.3)
            assert await asyncio.to_thread(heard, hub, len(sent)) == sent

    with closing(Hub(address, queue=2)) as hub:
        asyncio.run(talk(hub))


def test_a_task_does_not_wait_for_ever(address, monkeypatch):
    monkeypatch.setattr(bus, "SEND_TIMEOUT_S", 0.05)

    async def talk():
        with closing(AsyncLink(address, WORKER, queue=2)) as link:
            for sequence in range(10):
                await link.send(append(sequence))
                await asyncio.sleep(0)

    with pytest.raises(RunError, match="the coordinator has stopped reading"):
        asyncio.run(talk())


def test_the_benchmark_s_trajectories_cross_the_real_coordinator_intact():
    """Its consumer compares every byte, and counts each trajectory once."""
    code = "from benchmarks.bus.compare import *; assert through_tailrace(200, 64, 3, 0.1)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
