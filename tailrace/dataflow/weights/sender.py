"""The sender's process: it moves staged weights to the engines while the trainer goes on."""

from pathlib import Path

import torch

from tailrace.core.plan import Launch
from tailrace.core.records import FileSource, WeightUpdate
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer
from tailrace.dataflow.weights.collective import Broadcaster
from tailrace.dataflow.weights.files import write_weights
from tailrace.dataflow.weights.flat import FlatWeights


def run_sender(launch: Launch, index: int) -> None:
    torch.set_num_threads(1)
    placement = launch.plan.placement
    broadcaster = None
    if placement.transport == "collective":
        timeout_s = launch.plan.recipe.weights.timeout_s
        device = torch.device(placement.trainer)
        broadcaster = Broadcaster(len(placement.engines), device, timeout_s)
    link = Link(launch.address, Peer("sender", index))
    link.send(m.SenderReady())
    weights: FlatWeights | None = None
    file: Path | None = None
    while True:
        staged = link.receive()
        assert isinstance(staged, m.Staged)
        weights = weights or FlatWeights.shared(staged.layout, staged.path)
        version, checksum = staged.version, weights.checksum()
        if broadcaster:
            link.send(m.Fetch(WeightUpdate(version, staged.layout, checksum, broadcaster.source)))
            broadcaster.send(weights)
        else:
            if file:
                # Every engine has read it, or the next version would not have been sent.
                file.unlink()
            file = RunDir(launch.run_dir).weights / f"version-{version}.safetensors"
            write_weights(weights, file, checksum)
            source = FileSource(str(file))
            link.send(m.Fetch(WeightUpdate(version, staged.layout, checksum, source)))
        link.send(m.Sent())
