"""An engine's end of each transport."""

from tailrace.core.errors import RunError
from tailrace.core.records import FileSource, SharedSource, WeightUpdate
from tailrace.dataflow.weights.collective import BroadcastReceiver
from tailrace.dataflow.weights.files import read_weights
from tailrace.dataflow.weights.flat import FlatWeights, check_same_layout
from tailrace.dataflow.weights.shared import Borrower


class Receiver:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._broadcast: BroadcastReceiver | None = None
        self._borrower = Borrower()

    def fetch(self, update: WeightUpdate, into: FlatWeights) -> None:
        """Fills `into` with exactly the trainer's bytes, or raises."""
        check_same_layout(into.layout, update.layout)
        source = update.source
        if isinstance(source, FileSource):
            read_weights(source.path, into)
        elif isinstance(source, SharedSource):
            self._borrower.receive(source, into)
        else:
            if self._broadcast is None or self._broadcast.source != source:
                self._broadcast = BroadcastReceiver(source, into.data.device, self._timeout_s)
            self._broadcast.receive(into)
        if into.checksum() != update.checksum:
            raise RunError(f"version {update.version} arrived damaged: its checksum differs")
