"""The coordinator's view of one policy's roles: which are alive, and their weight updates.

A process that replaces another has the same role and number, and a new incarnation. Messages from
earlier incarnations are ignored, so a process that was presumed dead can do no harm.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tailrace.core.errors import counted
from tailrace.core.metrics import LostRole
from tailrace.core.recipe.config import ClusterConfig
from tailrace.core.roles import stage_roles
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.groups import Groups, PolicyStart
from tailrace.staleness.bootstrap import BootstrapLedger
from tailrace.staleness.versions import Command, Versions

_SILENT_S = 5.0
_NO_LOAD = m.Heartbeat(0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
Post = Callable[[Peer, m.Message], None]
MAX_FAILED_FETCHES = 3
_PROBES = 2
"""A server is verified at its first versions only, and a probe costs the trainer a forward pass."""
_DEPARTURES = {m.Leave: "was asked to end by a signal", m.Gap: "lost a message on the bus"}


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


class EnginePool:
    """Passes workers' and the sender's messages to `Membership`, `Versions` and the ledger."""

    def __init__(self, start: PolicyStart, groups: Groups, incarnation: str, post: Post) -> None:
        plan, journal, snapshot = start
        self.membership = Membership(len(plan.engines), incarnation, plan.recipe.cluster)
        self.versions = Versions({each.name: each.every for each in plan.evals}, snapshot)
        self.staged: m.Staged | None = None
        self.stage_order = m.StageWeights(True)
        """The trainer's order, once `move_weights` has said to stage."""
        self._unprobed = {n for n, each in enumerate(plan.engines) if each.abilities.starts_loaded}
        # In the engines' turn, the trainer could not make a probe for a server that comes late.
        self.versions.always_probes = plan.is_colocated
        self.versions.switches_together = plan.is_colocated
        self._groups, self._ledger, self._journal, self._post = groups, groups.ledger, journal, post
        self._send_began = 0.0
        self.crowding = ""
        """A warning about the first engine whose full KV cache has limited its batch, if any."""

    def tell(self, role: str, number: int, message: m.Message) -> None:
        self._post(self.membership.address(role, number), message)

    # Messages. Each counts as progress of the run, unless its handler returns False.

    @m.handles(m.WorkerReady)
    def _worker_ready(self, peer: Peer, message: m.WorkerReady, now: float) -> None:
        self.membership.arrived(peer, message, now)
        engine, version = peer.number, message.version
        probes = _PROBES if version is None and engine not in self._unprobed else 0
        self.versions.joined(engine, message.audience, message.has_spare_buffer, version, probes)
        if version is not None:
            self._ledger.engine_joined(engine, version, message.slots)

    @m.handles(m.SenderReady)
    def _sender_ready(self, peer: Peer, message: m.SenderReady, now: float) -> None:
        self.membership.arrived(peer, message, now)
        self.versions.streams = message.streams

    @m.handles(m.Streaming)
    def _streaming(self, peer: Peer, message: m.Streaming, now: float) -> None:
        if command := self.versions.streaming():
            self._send(command, message.staged, now, message.stream)

    @m.handles(m.Heartbeat)
    def _heartbeat(self, peer: Peer, load: m.Heartbeat, now: float) -> bool:
        self._post(peer, m.Ack())
        engine, totals = peer.number, self._journal.totals
        totals.eval_tokens += load.eval_tokens
        before = self.membership.workers[engine].load
        totals.engine_pause_s += load.paused_s - before.paused_s
        self._journal.drafts_accepted(load.accepted_draft_tokens - before.accepted_draft_tokens)
        if load.slots:
            self._ledger.engine_resized(engine, load.slots)
        if load.cache_limit and not self.crowding:
            self.crowding = (
                f"engine {engine} runs {counted(load.cache_limit, 'sequence')} at once, fewer than "
                "engine.max_sequences, since its KV cache (engine.cache_tokens) is full"
            )
        return self.membership.reported(engine, load, now)

    @m.handles(m.Fetch)
    def _fetch(self, peer: Peer, message: m.Fetch, now: float) -> None:
        if self.versions.offered(message.engine):
            self.tell("rollout", message.engine, message)

    @m.handles(m.Sent)
    def _sent(self, peer: Peer, message: m.Sent, now: float) -> None:
        self.versions.sent()

    @m.handles(m.Fetched)
    def _fetched(self, peer: Peer, message: m.Fetched, now: float) -> None:
        self.versions.fetched(peer.number, message.version)
        if not (self.versions.busy["awaiting"] or self.versions.busy["fetching"]):
            self._journal.totals.weight_syncs += 1
            self._journal.totals.weight_sync_s += now - self._send_began

    @m.handles(m.FetchFailed)
    def _fetch_failed(self, peer: Peer, message: m.FetchFailed, now: float) -> None:
        if self.versions.fetch_failed(peer.number) >= MAX_FAILED_FETCHES:
            self.lose("rollout", peer.number, f"cannot take weights: {message.cause}")

    @m.handles(m.Switched)
    def _switched(self, peer: Peer, message: m.Switched, now: float) -> None:
        engine, version = peer.number, message.version
        if self.versions.engines[engine].serving is None:
            slots = self.membership.workers[engine].greeting.slots
            self._ledger.engine_joined(engine, version, slots)
        self.versions.switched(engine, version)
        self._ledger.engine_switched(engine, version)

    @m.handles(m.Flushed)
    def _flushed(self, peer: Peer, message: m.Flushed, now: float) -> None:
        assert isinstance(self._ledger, BootstrapLedger)
        self._ledger.flushed(peer.number, message.version)

    @m.handles(m.Evaluated)
    def _evaluated(self, peer: Peer, message: m.Evaluated, now: float) -> None:
        for score in message.failed:
            self._journal.reward_failed(score)
        self.versions.evaluated(message.metrics.name)
        self._journal.evaluated(message.metrics, message.samples, now)

    @m.handles(*_DEPARTURES)
    def _departed(self, peer: Peer, message: m.Message, now: float) -> None:
        self.lose(peer.role, peer.number, _DEPARTURES[type(message)])

    # Decisions

    def lose(self, role: str, number: int, cause: str) -> None:
        """Gives up a role, and takes back its work. It is replaced unless `cause` is empty."""
        if not self.membership.has(role, number):
            return
        self.membership.lose(role, number, cause)
        if role in self._groups.stages:
            self._groups.stages[role].release()
        elif role == "sender":
            self.versions.sender_left()
        elif role == "rollout":
            self._ledger.engine_left(number)
            if self.versions.left(number):
                # Ending the sender closes the broadcast, so that nobody waits for the timeout.
                self.lose("sender", 0, f"was broadcasting to rollout {number}")

    def check_heartbeats(self, now: float) -> None:
        updating = {index for index, each in self.versions.engines.items() if each.busy}
        for number, cause in self.membership.overdue(now, updating):
            self.lose("rollout", number, cause)

    def worker_state(self, asked: m.GetWorkerState) -> m.WorkerState:
        """Says how a worker stands, and begins to drain it if that is asked for and allowed."""
        membership, index = self.membership, asked.index
        if not membership.has("rollout", index):
            loss = membership.losses.get(Peer("rollout", index))
            drained = loss and not loss.cause and asked.incarnation in (None, loss.incarnation)
            return m.WorkerState("drained" if drained else "unknown")
        if asked.incarnation not in (None, membership.address("rollout", index).incarnation):
            return m.WorkerState("unknown")
        if asked.drain:
            staying = membership.workers.keys() - membership.draining - {index}
            original = range(membership.own_engines)
            if index in original and staying.isdisjoint(original):
                return m.WorkerState("needed")
            if index in membership.workers:
                membership.draining.add(index)
            elif index not in original:
                self.lose("rollout", index, "")
        return m.WorkerState("working")

    def is_idle(self, index: int) -> bool:
        return not self._ledger.running_on(index) and self.versions.is_idle(index)

    def move_weights(self, now: float, can_stage: bool, can_send: bool = True) -> bool:
        """Gives the sender and the engines their next orders. Returns whether to stage now."""
        can_send &= Peer("sender") not in self.membership.absent
        commands = self.versions.advance(can_stage=can_stage, can_send=can_send)
        for command in commands:
            engines = command.engines
            match command.kind:
                case "stage":
                    how = command.probe, bool(engines), command.keep
                    self.stage_order = m.StageWeights(True, *how)
                case "send":
                    assert self.staged is not None
                    self._send(command, self.staged, now)
                case "switch":
                    self.tell("rollout", engines[0], m.Switch(command.version))
                case "evaluate":
                    self.tell("rollout", engines[0], m.Evaluate(command.version, command.sets))
        return any(command.kind == "stage" for command in commands)

    def _send(
        self, command: Command, staged: m.Staged, now: float, stream: m.Stream | None = None
    ) -> None:
        self._send_began, engines = now, command.engines
        audience = self.versions.engines[engines[0]].audience
        ranks = {n: self.membership.workers[n].greeting.ranks for n in engines}
        which = {n: self.membership.address("rollout", n).incarnation for n in engines}
        self.tell("sender", 0, m.Send(staged, audience, ranks, which, stream))
