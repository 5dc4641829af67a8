"""The coordinator's queue for the reward models, from the worker that asks and back to it."""

import itertools

from msgspec.structs import replace

from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.staleness.queues import StageQueue

MAX_REQUESTS_PER_BATCH = 256


class Classifying:
    def __init__(self) -> None:
        self.queue = StageQueue()
        self._requests: dict[int, tuple[Peer, m.Classify]] = {}
        self._numbers = itertools.count()

    def asked(self, worker: Peer, request: m.Classify) -> None:
        number = next(self._numbers)
        self._requests[number] = worker, request
        self.queue.add(number, number)

    def lease(self) -> list[m.Classify]:
        """With tickets of its own, since those of two workers may be the same."""
        numbers = self.queue.lease(MAX_REQUESTS_PER_BATCH)
        return [replace(self._requests[number][1], ticket=number) for number in numbers]

    def answered(self, answer: m.Classified) -> tuple[Peer, m.Classified]:
        self.queue.done(answer.ticket)
        worker, request = self._requests.pop(answer.ticket)
        return worker, replace(answer, ticket=request.ticket)
