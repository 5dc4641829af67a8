"""A version's way from the trainer to the sender: through the ring, the buffer, or both."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from tailrace.core.errors import RunError
from tailrace.core.plan import LOOPBACK
from tailrace.core.updates import WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.weights import broadcast, flat, staging
from tailrace.dataflow.weights.broadcast import Broadcaster
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.dataflow.weights.staging import Ring, StagedWeights, Staging, StreamedWeights
from tailrace.dataflow.weights.transport import Receiver
from tests.support.gpu import DEVICE

CPU, PIECE = torch.device("cpu"), 8192
# Tensors that are smaller than a piece, leave a gap, span many pieces, and end at a piece's end.
SHAPES = {"a": (7,), "b": (199, 301), "c": (), "d": (64, 64), "e": (3, 5), "f": (9000,)}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(flat, "PIECE_BYTES", {"cpu": PIECE, "cuda": PIECE})
    monkeypatch.setattr(flat, "BUCKET_BYTES", 20_000)
    monkeypatch.setattr(staging, "PATIENCE_S", 30)


class Trainer:
    """Stages random versions in a thread, from master weights in fp32."""

    def __init__(self, folder, dtype="bfloat16", device=CPU):
        self.layout = layout_of({name: torch.empty(each) for name, each in SHAPES.items()}, dtype)
        self.device, self.staging = device, Staging(self.layout, device, on_device=False)
        self.ring, self.pool = Ring(self.layout, device, str(folder)), ThreadPoolExecutor(1)
        self.staged = m.Staged(1, self.staging.path, self.layout, None)

    def begin(self, keep=False, before_last=lambda: None):
        """Begins to stream a version. `truth` is that version, and `done` gives its checksum."""
        tensors = {name: torch.randn(shape) for name, shape in SHAPES.items()}
        tensors["d"] = tensors["d"].T
        self.truth = FlatWeights.copy_of(tensors, self.layout.dtype)

        def gathered():
            for name, tensor in tensors.items():
                if name == "f":
                    before_last()
                yield name, tensor.to(self.device)

        self.stream = m.Stream(self.ring.path, self.ring.open())
        self.done = self.pool.submit(self.staging.fill, gathered(), self.ring, keep)

    def streamed(self, timeout_s=30):
        return StreamedWeights(self.staged, self.stream, self.device, timeout_s)

    def buffer(self):
        return StagedWeights(replace(self.staged, checksum=self.done.result(30)), self.device)


def joined(pieces):
    return torch.cat([each.to(CPU, copy=True) for each in pieces])


@pytest.mark.parametrize("lends", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stream_reaches_the_engines_without_touching_the_buffer(tmp_path, dtype, lends):
    trainer = Trainer(tmp_path, dtype)
    sender = Broadcaster("flat", {0: 1, 1: 1}, CPU, 30, LOOPBACK, lends)
    engines = [(Receiver(30), FlatWeights.allocate(trainer.layout, CPU)) for _ in range(2)]
    for version in (1, 2):
        trainer.begin()
        weights = trainer.streamed()
        sources = sender.offer(version, weights)
        with ThreadPoolExecutor() as pool:
            fetches = [
                pool.submit(each.fetch, WeightUpdate(version, weights.layout, None, sources[n]), to)
                for n, (each, to) in enumerate(engines)
            ]
            sender.send(weights)
        assert [each.result() for each in fetches] == [None, None]
        assert all(torch.equal(spare.data, trainer.truth.data) for _, spare in engines)
        assert trainer.done.result() == trainer.truth.checksum()
    assert not trainer.buffer().data.any()
    assert len(list(tmp_path.iterdir())) == 1, "an ended stream leaves no pipes"


def test_servers_get_buckets_while_the_last_tensor_is_still_to_be_gathered(tmp_path):
    trainer, first_has_gone = Trainer(tmp_path), threading.Event()
    trainer.begin(keep=True, before_last=lambda: first_has_gone.wait(30) or pytest.fail("late"))
    buckets = []
    for bucket in flat.server_buckets(trainer.streamed()):
        buckets.append(bucket)
        first_has_gone.set()
    announced = [names for names, _ in flat.announced_buckets(trainer.layout)]
    assert [list(each) for each in buckets] == announced
    # An audience that comes later gets the same from the buffer.
    for each in (buckets, flat.server_buckets(trainer.buffer())):
        sent = {name: tensor for bucket in each for name, tensor in bucket.items()}
        torch.testing.assert_close(sent, trainer.truth.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("taken", [0, 2, 6])
def test_the_trainer_leaves_a_slow_sender_behind_which_still_gets_all(tmp_path, monkeypatch, taken):
    monkeypatch.setattr(staging, "PATIENCE_S", 0.1)
    trainer = Trainer(tmp_path)
    for _ in range(2):
        trainer.begin()
        weights = trainer.streamed()
        pieces = weights.pieces(CPU)
        first = [next(pieces).clone() for _ in range(taken)]
        assert trainer.done.result(30) == trainer.truth.checksum()
        assert torch.equal(torch.cat([*first, joined(pieces)]), trainer.truth.data)
        assert weights.checksum() == trainer.truth.checksum()


def test_a_server_never_gets_the_last_bucket_of_a_version_that_was_overwritten(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(staging, "PATIENCE_S", 0)
    trainer = Trainer(tmp_path)
    trainer.begin(keep=True)
    outdated, stream, sent = (trainer.buffer(), trainer.streamed()), trainer.stream, set()
    trainer.begin(keep=True)
    trainer.done.result(30)
    for weights in outdated:
        with pytest.raises(RunError, match="changed while they were sent"):
            sent.update(name for bucket in flat.server_buckets(weights) for name in bucket)
    assert "a" in sent
    assert "f" not in sent
    with pytest.raises(RunError, match="ended its stream"):
        StreamedWeights(trainer.staged, stream, CPU, 30)


def test_lent_pieces_are_copied_from_the_ring_or_the_buffer_and_pass_no_socket(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(staging, "PATIENCE_S", 0)
    monkeypatch.delattr(broadcast._TorchGroup, "start")
    trainer, sender = Trainer(tmp_path), Broadcaster("flat", {0: 1}, CPU, 30, LOOPBACK, lends=True)
    receiver = Receiver(30)
    # The trainer is done first: three pieces lie in the ring, and the rest in the buffer.
    for keep, view in ((False, trainer.streamed), (True, trainer.buffer)):
        trainer.begin(keep)
        trainer.done.result(30)
        weights, spare = view(), FlatWeights.allocate(trainer.layout, CPU)
        update = WeightUpdate(1, trainer.layout, None, sender.offer(1, weights)[0])
        with ThreadPoolExecutor() as pool:
            fetch = pool.submit(receiver.fetch, update, spare)
            sender.send(weights)
        fetch.result()
        assert torch.equal(spare.data, trainer.truth.data)


def test_every_engine_notices_that_a_lending_sender_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "PATIENCE_S", 0)
    trainer = Trainer(tmp_path)
    sender = Broadcaster("flat", {0: 1, 1: 1, 2: 1}, CPU, 40, LOOPBACK, lends=True)
    trainer.begin(keep=True)
    weights, receivers = trainer.buffer(), [Receiver(40) for _ in range(3)]
    sources = sender.offer(1, weights)

    def fetch(number):
        update = WeightUpdate(1, trainer.layout, None, sources[number])
        receivers[number].fetch(update, FlatWeights.allocate(trainer.layout, CPU))

    with ThreadPoolExecutor(3) as pool:
        first = pool.map(fetch, range(3), timeout=30)
        sender.send(weights)
        assert list(first) == [None] * 3
        second = [pool.submit(fetch, number) for number in range(3)]
        del sender
        for each in second:
            with pytest.raises(RunError, match="receiving the weight broadcast failed"):
                each.result(20)


@pytest.mark.parametrize("lends", [False, True])
def test_a_stream_that_is_damaged_on_its_way_is_refused(tmp_path, lends):
    trainer, sender = Trainer(tmp_path), Broadcaster("flat", {0: 1}, CPU, 30, LOOPBACK, lends)
    trainer.begin()
    weights = trainer.streamed()
    update = WeightUpdate(1, trainer.layout, None, sender.offer(1, weights)[0])
    weights._ring[100] ^= 1
    with ThreadPoolExecutor() as pool:
        fetch = pool.submit(Receiver(30).fetch, update, FlatWeights.allocate(trainer.layout, CPU))
        sender.send(weights)
    with pytest.raises(RunError, match="arrived damaged"):
        fetch.result()


def test_no_offer_is_made_before_data_flows_and_the_wait_has_a_deadline(tmp_path):
    trainer = Trainer(tmp_path)
    trainer.stream = m.Stream(trainer.ring.path, trainer.ring.open())
    with pytest.raises(RunError, match=r"gathered no weights for 0.1 s \(weights.timeout_s\)"):
        Broadcaster("flat", {0: 1}, CPU, 30, LOOPBACK).offer(1, trainer.streamed(0.1))


def read_as_the_sender(staged, stream, results):
    """In a process of its own, since CUDA does not map a process's memory into itself."""
    flat.PIECE_BYTES = {"cpu": PIECE, "cuda": PIECE}
    device = torch.device(DEVICE)
    for weights in (StreamedWeights(staged, stream, device, 60), StagedWeights(staged, device)):
        weights.prepare(device)
        results.put(joined(weights.pieces(device)).numpy().tobytes())


@pytest.mark.gpu
def test_another_process_reads_the_ring_on_the_device_and_then_the_pinned_buffer(tmp_path):
    trainer = Trainer(tmp_path, device=torch.device(DEVICE))
    context = multiprocessing.get_context("spawn")
    trainer.begin(keep=True)
    results = context.Queue()
    arguments = trainer.staged, trainer.stream, results
    context.Process(target=read_as_the_sender, args=arguments, daemon=True).start()
    assert [results.get(timeout=90) for _ in range(2)] == [trainer.truth.data.numpy().tobytes()] * 2
    assert trainer.done.result() == trainer.truth.checksum()
