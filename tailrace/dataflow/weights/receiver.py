"""The built-in engine's way to receive a version by any transport, and to verify it."""

from tailrace.core.errors import RunError
from tailrace.core.records import WeightLayout, WeightUpdate
from tailrace.dataflow.weights.flat import FlatWeights
from tailrace.dataflow.weights.transport import TRANSPORTS


class Receiver:
    """Holds a receiving end of each transport, and uses the one that an update's source names."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._ends = {name: each.receiver() for name, each in TRANSPORTS.items()}

    def fetch(self, update: WeightUpdate, into: FlatWeights) -> None:
        """Fills `into` with exactly the trainer's bytes, or raises."""
        if (into.layout.dtype, into.layout.tensors) != (update.layout.dtype, update.layout.tensors):
            raise RunError(_difference(into.layout, update.layout))
        end = self._ends[str(update.source.__struct_config__.tag)]
        end.receive(update.source, into, self._timeout_s)
        if into.checksum() != update.checksum:
            raise RunError(f"version {update.version} arrived damaged: its checksum differs")


def _difference(held: WeightLayout, offered: WeightLayout) -> str:
    ours, theirs = ({t.name: t.shape for t in each.tensors} for each in (held, offered))
    for name in [*ours, *theirs]:
        if name not in theirs:
            return f"the weights that were sent lack the tensor {name}"
        if name not in ours:
            return f"the weights that were sent have the unknown tensor {name}"
        if ours[name] != theirs[name]:
            return f"the tensor {name} was sent as {theirs[name]}, not {ours[name]}"
    return "the weights that were sent differ from the engine's in order or precision"
