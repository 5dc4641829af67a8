from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tailrace.core.errors import RunError
from tailrace.core.records import FileSource, WeightUpdate
from tailrace.dataflow.weights import flat
from tailrace.dataflow.weights.collective import Broadcaster
from tailrace.dataflow.weights.files import write_weights
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.dataflow.weights.receiver import Receiver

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
    write_weights(sent, path, sent.checksum())
    return WeightUpdate(1, sent.layout, sent.checksum(), FileSource(str(path)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_broadcast_reaches_every_engine_in_buckets_over_loopback(dtype, monkeypatch):
    monkeypatch.setattr(flat, "BUCKET_BYTES", 8192)
    sender = Broadcaster(2, CPU, timeout_s=30)
    receivers = [Receiver(index, 30) for index in (1, 0)]
    for version in (1, 2):
        sent, targets = weights(dtype), [weights(dtype, fill=False) for _ in receivers]
        update = WeightUpdate(version, sent.layout, sent.checksum(), sender.source)
        with ThreadPoolExecutor() as pool:
            fetches = [
                pool.submit(r.fetch, update, t) for r, t in zip(receivers, targets, strict=True)
            ]
            sender.send(sent)
        assert [each.result() for each in fetches] == [None, None]
        assert all(torch.equal(each.data, sent.data) for each in targets)
    assert {each.laddr.ip for each in psutil.Process().net_connections()} <= {
        "127.0.0.1",
        "::ffff:127.0.0.1",
    }


def test_an_engine_that_never_joins_is_named():
    with pytest.raises(RunError, match="engine 0 did not join"):
        Broadcaster(1, CPU, timeout_s=0.3).send(weights())


def test_a_file_with_one_wrong_bit_is_refused(tmp_path):
    sent, target = weights(), weights(fill=False)
    update = as_file(sent, tmp_path / "w")
    Receiver(0, 1).fetch(update, target)
    assert torch.equal(target.data, sent.data)
    damaged = bytearray((tmp_path / "w").read_bytes())
    damaged[-1000] ^= 1
    (tmp_path / "w").write_bytes(damaged)
    with pytest.raises(RunError, match="checksum"):
        Receiver(0, 1).fetch(update, target)
    (tmp_path / "w").write_bytes(damaged[:-50])
    with pytest.raises(RunError, match="cannot read"):
        Receiver(0, 1).fetch(update, target)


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
        Receiver(0, 1).fetch(as_file(weights(**shapes), tmp_path / "w"), weights(a=4, b=4))
