import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from msgspec.structs import replace

from tailrace.core.errors import RunError
from tailrace.core.plan import LOOPBACK, Launch, RunPlan
from tailrace.core.updates import WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.weights import download, flat
from tailrace.dataflow.weights.broadcast import Broadcaster
from tailrace.dataflow.weights.files import write_update
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.dataflow.weights.memory import create_shared
from tailrace.dataflow.weights.transport import TRANSPORTS, Receiver
from tailrace.engines import Abilities
from tests.support.gpu import DEVICE
from tests.support.plans import plan_for

CPU = torch.device("cpu")


def weights(dtype="float32", fill=True, **shapes):
    tensors = {
        name: torch.randn(shape) for name, shape in (shapes or {"a": (99, 99), "b": 7}).items()
    }
    result = FlatWeights.allocate(layout_of(tensors, dtype), CPU)
    if fill:
        result.fill(tensors)
    return result


def as_file(sent, path):
    return write_update(1, sent, path, None)


def open_sender(name, plan, folder, layout):
    """The sending end for engines 0 and 1, and its staging buffer. Engine 1 is not in the plan."""
    path, data = create_shared(flat.size_of(layout), CPU)
    audience = TRANSPORTS[name].audience(plan.engines[0].abilities)
    order = m.Send(m.Staged(1, path, layout, None), audience, {0: 1, 1: 1}, {0: "", 1: ""})
    launch = Launch(RunPlan.of(plan), "", str(folder), str(folder), 0)
    return TRANSPORTS[name].sender(launch, order), FlatWeights(layout, data)


class Engine:
    """Receives as a worker and its built-in engine do, with the coordinator's part played here."""

    def __init__(self, transport, folder, index):
        self.weights, self.files_read = weights("bfloat16", fill=False), set()
        self._receiver, self._root = Receiver(30), folder / "weights"
        downloader = transport.downloader
        self._download = downloader and downloader(self._answer, folder / f"copies-{index}")

    async def _answer(self, read):
        self.files_read.add((read.version, read.name))
        self._download.parts.put_nowait(download.answer_read(self._root, read).data)

    def fetch(self, update):
        if self._download:
            update = replace(update, source=asyncio.run(self._download.fetch(update.version)))
        self._receiver.fetch(update, self.weights)


@pytest.mark.parametrize("name", TRANSPORTS)
def test_each_transport_delivers_every_version_exactly_and_detects_damage(
    name, tiny, tmp_path_factory, monkeypatch
):
    monkeypatch.setitem(flat.PIECE_BYTES, "cpu", 8192)
    monkeypatch.setattr(download, "PART_BYTES", 5000)
    folder, trained = tmp_path_factory.mktemp("t"), weights("bfloat16")
    sender, staged = open_sender(name, plan_for(tiny()), folder, trained.layout)
    engines = [Engine(TRANSPORTS[name], folder, index) for index in range(2)]

    def deliver(version, checksum):
        sources = sender.offer(version, staged)
        updates = [WeightUpdate(version, staged.layout, checksum, sources[n]) for n in range(2)]
        with ThreadPoolExecutor() as pool:
            fetches = list(map(pool.submit, [each.fetch for each in engines], updates))
            sender.send(staged)
        return [each.exception() for each in fetches]

    for version in (1, 2, 3):
        trained.tensors["a"][version] += 1
        staged.fill(trained.tensors)
        assert deliver(version, trained.checksum()) == [None, None]
        assert all(torch.equal(each.weights.data, trained.data) for each in engines)
    staged.tensors["b"][0] += 1
    for error in deliver(4, trained.checksum()):
        assert isinstance(error, RunError)
        assert "version 4 arrived damaged" in str(error)
    kept = [each.name for each in folder.glob("weights/*")]
    assert kept == (["version-4"] if name in ("file", "bus") else [])
    whole = {version for version, file in engines[1].files_read if file == "model.safetensors"}
    assert whole == ({1} if name == "bus" else set()), "later versions come as deltas"


@pytest.mark.parametrize(
    ("name", "wire", "audience", "has_spare_buffer"),
    [
        ("collective", "flat", "flat", True),
        ("collective", "sglang", "sglang", False),
        ("collective", "vllm", "vllm", False),
        ("shared", "flat", "flat", True),
        ("file", "vllm", None, True),
        ("file", None, None, True),
        ("bus", "flat", None, True),
    ],
)
def test_only_a_server_in_a_broadcast_serves_what_it_receives(
    name, wire, audience, has_spare_buffer
):
    transport, abilities = TRANSPORTS[name], Abilities(broadcast=wire)
    assert transport.audience(abilities) == audience
    assert transport.has_spare_buffer(abilities) == has_spare_buffer


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_broadcast_reaches_every_engine_in_pieces_over_loopback(dtype, monkeypatch):
    monkeypatch.setitem(flat.PIECE_BYTES, "cpu", 8192)
    sender = Broadcaster("flat", {0: 1, 1: 1}, CPU, 30, LOOPBACK)
    receivers = {index: Receiver(30) for index in (1, 0)}
    for version in (1, 2):
        sent, targets = weights(dtype), [weights(dtype, fill=False) for _ in receivers]
        head = version, sent.layout, sent.checksum()
        with ThreadPoolExecutor() as pool:
            fetches = [
                pool.submit(each.fetch, WeightUpdate(*head, sender.sources[n]), targets[n])
                for n, each in receivers.items()
            ]
            sender.send(sent)
        assert [each.result() for each in fetches] == [None, None]
        assert all(torch.equal(each.data, sent.data) for each in targets)
    assert {each.laddr.ip for each in psutil.Process().net_connections()} <= {
        "127.0.0.1",
        "::ffff:127.0.0.1",
    }


def test_shared_weights_are_lent_until_every_engine_has_copied_them(tiny, tmp_path):
    sent, target = weights(), weights(fill=False)
    plan = plan_for(tiny(), weights__timeout_s=0.3)
    sender, staged = open_sender("shared", plan, tmp_path, sent.layout)
    staged.fill(sent.tensors)
    sources = sender.offer(1, staged)
    Receiver(1).fetch(WeightUpdate(1, sent.layout, sent.checksum(), sources[0]), target)
    assert torch.equal(target.data, sent.data)
    with pytest.raises(RunError, match="engine 1 did not copy"):
        sender.send(staged)
    staged.tensors["b"][0] += 1
    with pytest.raises(RunError, match="checksum"):
        Receiver(1).fetch(WeightUpdate(1, sent.layout, sent.checksum(), sources[1]), target)


def test_an_engine_that_never_joins_is_named():
    with pytest.raises(RunError, match="engine 0 did not join"):
        Broadcaster("flat", {0: 1}, CPU, 0.3, LOOPBACK).send(weights())


def test_an_engine_does_not_wait_for_a_sender_that_ended_before_it_could_join():
    target = weights()
    source = Broadcaster("flat", {0: 1}, CPU, 10, LOOPBACK).sources[0]
    with pytest.raises(RunError, match="cannot reach the sender"):
        Receiver(10).fetch(WeightUpdate(1, target.layout, None, source), target)


def test_a_file_with_one_wrong_bit_is_refused(tmp_path):
    sent, target = weights(), weights(fill=False)
    update = as_file(sent, tmp_path / "w")
    Receiver(1).fetch(update, target)
    assert torch.equal(target.data, sent.data)
    damaged = bytearray((tmp_path / "w/model.safetensors").read_bytes())
    damaged[-1000] ^= 1
    (tmp_path / "w/model.safetensors").write_bytes(damaged)
    with pytest.raises(RunError, match="checksum"):
        Receiver(1).fetch(update, target)
    (tmp_path / "w/model.safetensors").write_bytes(damaged[:-50])
    with pytest.raises(RunError, match="cannot read"):
        Receiver(1).fetch(update, target)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": 4}, "lack the tensor b"),
        ({"a": 4, "b": 4, "c": 4}, "unknown tensor c"),
        ({"a": 4, "b": (2, 2)}, "tensor b was sent as"),
    ],
)
def test_a_missing_unknown_or_misshapen_tensor_is_an_error(tmp_path, shapes, message):
    with pytest.raises(RunError, match=message):
        Receiver(1).fetch(as_file(weights(**shapes), tmp_path / "w"), weights(a=4, b=4))


@pytest.mark.gpu
@pytest.mark.parametrize("wire", ["flat", "sglang", "vllm"])
def test_each_wire_sets_up_nccl_and_sends(wire):
    # NCCL takes one rank a GPU, so the sender is alone.
    sender, sent = Broadcaster(wire, {}, torch.device(DEVICE), 60, LOOPBACK), weights("bfloat16")
    sender.send(sent)
    tensor = torch.arange(4.0, device=DEVICE)
    sender._group.start(tensor)()
    assert tensor.tolist() == [0, 1, 2, 3]
