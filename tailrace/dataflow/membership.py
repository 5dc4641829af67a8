"""Membership: which workers, senders and stages belong to the run, and whether they are alive.

A process that replaces another has the same role and number, and a new incarnation. Messages from
earlier incarnations are ignored, so a process that was presumed dead can do no harm.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tailrace.core.metrics import LostRole
from tailrace.core.recipe.config import ClusterConfig
from tailrace.core.roles import stage_roles
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer

_SILENT_S = 5.0
_NO_LOAD = m.Heartbeat(0, 0, 0, 0, 0, 0, 0, 0, 0, 0)


@dataclass(slots=True)
class WorkerInfo:
    """What the coordinator last heard from a rollout worker, and when."""

    greeting: m.WorkerReady
    heard_at: float
    worked_at: float
    """When its engine last made a token, or had none to make."""
    load: m.Heartbeat

    @property
    def has_requests(self) -> bool:
        return self.load.running + self.load.queued > 0


class Membership:
    """The current incarnation of each replaceable role, and each worker's load."""

    def __init__(self, engines: int, incarnation: str, config: ClusterConfig) -> None:
        """`incarnation` is that of the coordinator, and of the roles that start with it."""
        self.own_engines, self._incarnation, self._config = engines, incarnation, config
        self.absent = {Peer("sender"), *(Peer("rollout", index) for index in range(engines))}
        """The planned workers, and the sender, while they have yet to report."""
        self.workers: dict[int, WorkerInfo] = {}
        self.draining: set[int] = set()
        self.silent: set[int] = set()
        """Workers that have missed several heartbeats, but are not given up yet."""
        # Sums over the workers' loads, kept so that a heartbeat costs the same with any number.
        self.requests = self.scoring = self.acting = 0
        self.losses: dict[Peer, LostRole] = {}
        self._incarnations = dict.fromkeys([*self.absent, *map(Peer, stage_roles())], incarnation)
        self._next_index = engines

    def knows(self, peer: Peer) -> bool:
        """Whether this is the current incarnation of its role."""
        return self._incarnations.get(Peer(peer.role, peer.number)) == peer.incarnation

    def address(self, role: str, number: int = 0) -> Peer:
        return Peer(role, number, self._incarnations[Peer(role, number)])

    def has(self, role: str, number: int = 0) -> bool:
        """Whether the role has a current incarnation, started or not."""
        return Peer(role, number) in self._incarnations

    def expect(self, role: str, number: int, incarnation: str) -> None:
        self._incarnations[Peer(role, number)] = incarnation
        self.losses.pop(Peer(role, number), None)

    def welcome(self) -> Peer:
        """Gives an added worker its number."""
        self.expect("rollout", self._next_index, self._incarnation)
        self._next_index += 1
        return self.address("rollout", self._next_index - 1)

    def arrived(self, peer: Peer, greeting: m.Message, now: float) -> None:
        self.absent.discard(Peer(peer.role, peer.number))
        if isinstance(greeting, m.WorkerReady):
            self.workers[peer.number] = WorkerInfo(greeting, now, now, _NO_LOAD)

    def lose(self, role: str, number: int, cause: str) -> None:
        place = Peer(role, number)
        self.losses[place] = LostRole(role, number, self._incarnations.pop(place), cause)
        if role == "rollout" and number in self.workers:
            self._recount(self.workers.pop(number).load, _NO_LOAD)
            self.draining.discard(number)
            self.silent.discard(number)
        if cause and (role == "sender" or (role == "rollout" and number < self.own_engines)):
            self.absent.add(place)

    def reported(self, number: int, load: m.Heartbeat, now: float) -> bool:
        """Notes a heartbeat, and returns whether work was done since the last."""
        worker = self.workers[number]
        before, worker.load, worker.heard_at = worker.load, load, now
        self._recount(before, load)
        self.silent.discard(number)
        if load.work_done != before.work_done or not worker.has_requests:
            worker.worked_at = now
        return (load.work_done, load.scored) != (before.work_done, before.scored)

    def heard(self, peer: Peer, now: float) -> None:
        """Notes that a worker's process lives, though its event loop may be too busy to report."""
        if self.knows(peer) and peer.number in self.workers:
            self.workers[peer.number].heard_at = now
            self.silent.discard(peer.number)

    def extend_deadlines(self, seconds: float, now: float) -> None:
        """Makes up for a time in which the coordinator was held up, and could hear nobody."""
        for worker in self.workers.values() if seconds else ():
            worker.heard_at = min(now, worker.heard_at + seconds)
            worker.worked_at = min(now, worker.worked_at + seconds)

    def overdue(self, now: float, updating: set[int]) -> Iterator[tuple[int, str]]:
        """The workers to give up, with the cause. An engine may pause while it is `updating`."""
        silence, idleness = self._config.heartbeat_timeout_s, self._config.progress_timeout_s
        for number, worker in list(self.workers.items()):
            if number in updating:
                worker.worked_at = now
            if now - worker.heard_at > _SILENT_S:
                self.silent.add(number)
            if now - worker.heard_at > silence:
                yield number, f"sent no heartbeat for {silence:g} s (cluster.heartbeat_timeout_s)"
            elif now - worker.worked_at > idleness:
                yield number, f"made no token for {idleness:g} s (cluster.progress_timeout_s)"

    def _recount(self, before: m.Heartbeat, after: m.Heartbeat) -> None:
        self.requests += after.running + after.queued - before.running - before.queued
        self.scoring += after.scoring - before.scoring
        self.acting += after.acting - before.acting
