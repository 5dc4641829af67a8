"""The coordinator's process: the loop that gives a `Coordinator` its socket and its clock."""

import gc
import threading
import time
from collections.abc import Iterator

from tailrace.core.checkpoint import read_snapshot
from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Hub
from tailrace.dataflow.coordinator import Coordinator
from tailrace.dataflow.groups import PolicyStart
from tailrace.dataflow.images import (
    SWEEP_EVERY_S,
    Sweeper,
    answer_read_image,
    names_in,
    write_image,
)
from tailrace.dataflow.journal import Journal
from tailrace.dataflow.weights.download import answer_read

TICK_S = 0.2
COLLECT_AFTER_OBJECTS = 100_000
"""Records form no cycles, yet at Python's default a fifth of the time goes to the collector."""
ABOUT_FILES = frozenset([m.Read, m.ReadImage, m.ImageFile])
"""The messages by which a remote worker reaches the run's disk."""


def run_coordinator(launch: Launch, index: int) -> None:
    # Monotonic from here on, so that a change of the wall clock does not look like a stall.
    origin = time.monotonic() - (time.time() - launch.origin)
    run_dir, ticked_at = RunDir(launch.run_dir), time.monotonic() - origin
    starts = [_start_of(launch.of(each.policy)) for each in launch.run.trained]
    coordinator = Coordinator(launch.run, starts, ticked_at, launch.incarnation)
    del starts  # It would keep the restored groups alive.
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    hub = Hub(launch.address)
    for endpoint in launch.endpoints:
        hub.open_endpoint(endpoint)
    sweeper, swept_at = Sweeper(run_dir), ticked_at
    while True:
        packets = hub.receive(TICK_S)
        now = time.monotonic() - origin
        for peer, messages in packets:
            if not ABOUT_FILES.isdisjoint(map(type, messages)):
                hub.send((peer, each) for each in _serve_files(run_dir, messages))
                messages = [each for each in messages if type(each) not in ABOUT_FILES]
            coordinator.hear(peer, messages, now)
        hub.send(coordinator.answer())
        if now - ticked_at >= TICK_S:
            ticked_at = now
            hub.send(coordinator.tick(now))
        if now - swept_at >= SWEEP_EVERY_S and run_dir.images.exists():
            swept_at = now
            in_use = names_in(e for policy in coordinator.policies for e in policy.groups.held())
            threading.Thread(target=sweeper.sweep, args=[in_use], daemon=True).start()


def _serve_files(run_dir: RunDir, messages: list[m.Message]) -> Iterator[m.Message]:
    for each in messages:
        if isinstance(each, m.Read):
            yield answer_read(run_dir.weights, each)
        elif isinstance(each, m.ReadImage):
            yield answer_read_image(run_dir.images, each)
        elif isinstance(each, m.ImageFile):
            write_image(run_dir.images, each.name, each.data)


def _start_of(launch: Launch) -> PolicyStart:
    plan, snapshot = launch.plan, read_snapshot(launch.checkpoint)
    return PolicyStart(plan, Journal(RunDir(launch.run_dir), plan, snapshot.account), snapshot)
