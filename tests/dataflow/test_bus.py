import random
import threading
from contextlib import closing

import pytest

from tailrace.core.records import Payload, Segment
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Hub, Link, Peer
from tailrace.dataflow.wire import MAX_FRAME_BYTES, Codec, WireError


def append(sequence, tokens=(5, 6, 7)):
    logprobs = Payload.of_floats([-1.5] * len(tokens))
    return m.Append(3, 1, 0, 0, Segment(sequence, 2, Payload.of_ids(tokens), logprobs))


def test_token_arrays_travel_as_raw_frames():
    frames = Codec().encode(append(0))
    assert frames[1] == bytes([5, 0, 0, 0, 6, 0, 0, 0, 7, 0, 0, 0])
    assert Codec().decode(frames) == append(0)


def test_another_version_and_an_oversized_frame_are_refused():
    header, *payloads = Codec().encode(append(0))
    with pytest.raises(WireError, match="another version"):
        Codec().decode([b"\x02" + header[1:], *payloads])
    with pytest.raises(WireError, match="limit"):
        Codec().encode(m.Begin(0, 1, 0, 0, "policy", Payload(bytes(MAX_FRAME_BYTES + 4))))


def test_damaged_bytes_give_a_message_or_a_wire_error():
    rng, codec = random.Random(0), Codec()
    header, *payloads = codec.encode(append(0))
    refused = 0
    for _ in range(3000):
        damaged = bytearray(header[: rng.randint(len(header) - 2, len(header))])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            assert isinstance(codec.decode([bytes(damaged), *payloads]), m.Message)
        except WireError:
            refused += 1
    assert refused > 1500


def test_a_full_queue_pushes_back_and_loses_nothing(tmp_path):
    address, count = f"ipc://{tmp_path}/bus", 400
    tokens = list(range(8000))

    def produce(link):
        for sequence in range(count):
            link.send(append(sequence, tokens))

    with (
        closing(Hub(address, queue=4)) as hub,
        closing(Link(address, Peer("rollout", 2), queue=4)) as link,
    ):
        producer = threading.Thread(target=produce, args=[link])
        producer.start()
        producer.join(1)
        assert producer.is_alive()
        received = [hub.receive(30) for _ in range(count)]
        producer.join()
    assert {peer for peer, _ in received} == {Peer("rollout", 2)}
    assert [message.segment.sequence for _, message in received] == list(range(count))
