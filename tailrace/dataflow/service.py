"""The coordinator's process."""

import time

from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir
from tailrace.dataflow.bus import Hub
from tailrace.dataflow.coordinator import Coordinator
from tailrace.dataflow.journal import Journal


def run_coordinator(launch: Launch, index: int) -> None:
    # Monotonic from here on, so that a change of the wall clock is no stall.
    origin = time.monotonic() - (time.time() - launch.started_at)
    journal = Journal(RunDir(launch.run_dir), launch.plan.placement.transport)
    coordinator = Coordinator(launch.plan, journal, time.monotonic() - origin)
    hub = Hub(launch.address)
    while True:
        received = hub.receive(timeout_s=0.5)
        now = time.monotonic() - origin
        outbox = coordinator.handle(*received, now) if received else []
        for peer, message in outbox + coordinator.tick(now):
            hub.send(peer, message)
