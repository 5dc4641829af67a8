"""Stages: processes that score finished episodes between generation and training.

The coordinator queues tasks for each stage. The stage's process pulls a batch, scores it and
sends a result for each task. If it dies, its tasks return to the queue for its replacement.

A task comes from one of two places. The coordinator itself asks for a whole group's token columns,
such as the reference policy's, and the group is ready to train once it has them all. A rollout
worker asks a reward model for scores, and the result is passed back to that worker.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from tailrace.core.plan import Launch
from tailrace.dataflow.bus import Link, Peer, peer_of
from tailrace.dataflow.messages import Pull, StageBatch, StageResult, StageTask

MAX_TASKS_PER_BATCH = 256


class Stage(Protocol):
    """What a stage implements. It is made from a `Launch`, in the stage's own process."""

    def score(self, tasks: list[StageTask]) -> Iterable[StageResult]:
        """A result for each task, with the task's ticket. Each is sent as soon as it is yielded."""


def run_stage(name: str, make: Callable[[Launch], Stage], launch: Launch, index: int) -> None:
    """The main loop of a stage's process."""
    stage = make(launch)
    link = Link(launch.address, peer_of(launch, name, index), key=launch.key)
    while True:
        link.send(Pull())
        batch = link.receive()
        assert isinstance(batch, StageBatch)
        for result in stage.score(batch.tasks):
            link.send(result)


class _Queued(NamedTuple):
    priority: tuple[int, int]
    ticket: int
    """The queue's own, since the tickets of two workers may be equal."""
    task: StageTask
    worker: Peer | None


class StageQueue:
    """The coordinator's queue of tasks for one stage, which leases them in batches."""

    def __init__(self) -> None:
        self._waiting: list[_Queued] = []
        self._leased: dict[int, _Queued] = {}
        self._tickets = itertools.count()
        self._is_pulling = False

    def __len__(self) -> int:
        return len(self._waiting) + len(self._leased)

    def add(self, task: StageTask, deadline: int = 0, worker: Peer | None = None) -> None:
        """Groups are leased earliest deadline first, and a `worker`'s tasks as they came."""
        priority = deadline, task.group.id if task.group else 0
        heapq.heappush(self._waiting, _Queued(priority, next(self._tickets), task, worker))

    def pulled(self) -> None:
        self._is_pulling = True

    def lease(self) -> list[StageTask]:
        """The next batch; empty unless the stage has asked for one."""
        count = min(MAX_TASKS_PER_BATCH, len(self._waiting)) if self._is_pulling else 0
        batch = [heapq.heappop(self._waiting) for _ in range(count)]
        self._leased |= {each.ticket: each for each in batch}
        self._is_pulling &= not batch
        return [replace(each.task, ticket=each.ticket) for each in batch]

    def finish(self, result: StageResult) -> tuple[Peer | None, StageResult]:
        """Ends a lease. Returns the worker that asked, if any, and the result with its ticket."""
        queued = self._leased.pop(result.ticket)
        return queued.worker, replace(result, ticket=queued.task.ticket)

    def release(self) -> None:
        """Takes back the leases of a stage whose process is gone."""
        for each in self._leased.values():
            heapq.heappush(self._waiting, each)
        self._leased, self._is_pulling = {}, False
