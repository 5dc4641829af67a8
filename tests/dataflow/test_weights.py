from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tailrace.core.errors import RunError
from tailrace.core.records import FileSource, WeightUpdate
from tailrace.dataflow.weights import flat
from tailrace.dataflow.weights.collective import Broadcaster
from tailrace.dataflow.weights.files import write_weights
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.dataflow.weights.receiver import Receiver
from tailrace.dataflow.weights.shared import Lender
from tailrace.dataflow.weights.staging import create_staging
from tailrace.engines.conformance.bench import file_update
from tailrace.engines.conformance.models import load_plain
from tests.support.gpu import DEVICE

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
    write_weights(sent, path)
    return WeightUpdate(1, sent.layout, sent.checksum(), FileSource(str(path)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_broadcast_reaches_every_engine_in_buckets_over_loopback(dtype, monkeypatch):
    monkeypatch.setattr(flat, "BUCKET_BYTES", 8192)
    sender = Broadcaster("flat", {0: 1, 1: 1}, CPU, timeout_s=30)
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


def test_shared_weights_are_lent_until_every_engine_has_copied_them(tmp_path):
    sent, target = weights(), weights(fill=False)
    path, staging = create_staging(sent.layout, CPU)
    staging.fill(sent.tensors)
    lender = Lender([0, 1], path, str(tmp_path), timeout_s=0.3)
    Receiver(1).fetch(WeightUpdate(1, sent.layout, sent.checksum(), lender.sources[0]), target)
    assert torch.equal(target.data, sent.data)
    with pytest.raises(RunError, match="engine 1 did not copy"):
        lender.send(staging)
    staging.tensors["b"][0] += 1
    with pytest.raises(RunError, match="checksum"):
        Receiver(1).fetch(WeightUpdate(1, sent.layout, sent.checksum(), lender.sources[1]), target)


def test_an_engine_that_never_joins_is_named():
    with pytest.raises(RunError, match="engine 0 did not join"):
        Broadcaster("flat", {0: 1}, CPU, timeout_s=0.3).send(weights())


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


def test_fused_experts_are_written_as_transformers_saves_them(tiny, tmp_path):
    model = load_plain(tiny("qwen3_moe"))
    update = file_update(model, 1, tmp_path / "w")
    ours, theirs = (
        load_file(each / "model.safetensors") for each in (tmp_path / "w", tiny("qwen3_moe"))
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    Receiver(1).fetch(update, FlatWeights.allocate(update.layout, CPU))


@pytest.mark.gpu
@pytest.mark.parametrize("wire", ["flat", "sglang", "vllm"])
def test_each_wire_sets_up_nccl_and_sends(wire):
    # NCCL takes one rank a GPU, so the sender is alone.
    sender, sent = Broadcaster(wire, {}, torch.device(DEVICE), timeout_s=60), weights("bfloat16")
    sender.send(sent)
    tensor = torch.arange(4.0, device=DEVICE)
    sender._group.broadcast(tensor)
    assert tensor.tolist() == [0, 1, 2, 3]
