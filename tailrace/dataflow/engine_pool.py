"""The coordinator's view of one policy's engines: which are there, and their weight updates."""

from collections.abc import Callable

from tailrace.core.checkpoint import Snapshot
from tailrace.core.errors import counted
from tailrace.core.plan import PolicyPlan
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.groups import Groups
from tailrace.dataflow.journal import Journal
from tailrace.dataflow.membership import Membership
from tailrace.staleness.versions import Versions

MAX_FAILED_FETCHES = 3


class EnginePool:
    """Passes workers' and the sender's messages to `Membership`, `Versions` and the ledger."""

    def __init__(
        self,
        plan: PolicyPlan,
        groups: Groups,
        journal: Journal,
        start: Snapshot,
        incarnation: str,
        post: Callable[[Peer, m.Message], None],
    ) -> None:
        self.membership = Membership(len(plan.engines), incarnation, plan.recipe.cluster)
        self.versions = Versions({each.name: each.every for each in plan.evals}, start)
        self.staged: m.Staged | None = None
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
        self.versions.joined(engine, message.audience, message.has_spare_buffer, version)
        if version is not None:
            self._ledger.engine_joined(engine, version, message.slots)

    @m.handles(m.SenderReady)
    def _sender_ready(self, peer: Peer, message: m.SenderReady, now: float) -> None:
        self.membership.arrived(peer, message, now)

    @m.handles(m.Heartbeat)
    def _heartbeat(self, peer: Peer, load: m.Heartbeat, now: float) -> bool:
        self._post(peer, m.Ack())
        engine, totals = peer.number, self._journal.totals
        totals.eval_tokens += load.eval_tokens
        totals.engine_pause_s += load.paused_s - self.membership.workers[engine].load.paused_s
        if load.slots:
            self._ledger.engine_resized(engine, load.slots)
        if load.crowded and not self.crowding:
            self.crowding = (
                f"engine {engine} runs {counted(load.crowded, 'sequence')} at once, fewer than "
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

    @m.handles(m.Evaluated)
    def _evaluated(self, peer: Peer, message: m.Evaluated, now: float) -> None:
        for score in message.failed:
            self._journal.scored(score)
        self.versions.evaluated(message.metrics.name)
        self._journal.evaluated(message.metrics, message.samples, now)

    @m.handles(m.Leave)
    def _leave(self, peer: Peer, message: m.Leave, now: float) -> None:
        self.lose(peer.role, peer.number, "was asked to end by a signal")

    @m.handles(m.Gap)
    def _gap(self, peer: Peer, message: m.Gap, now: float) -> None:
        self.lose(peer.role, peer.number, "lost a message on the bus")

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

    def move_weights(self, now: float, can_stage: bool) -> bool:
        """Gives the sender and the engines their next orders. Returns whether to stage now."""
        can_send = Peer("sender") not in self.membership.absent
        commands = self.versions.advance(can_stage=can_stage, can_send=can_send)
        for command in commands:
            engines = command.engines
            match command.kind:
                case "send":
                    assert self.staged is not None
                    self._send_began = now
                    audience = self.versions.engines[engines[0]].audience
                    ranks = {n: self.membership.workers[n].greeting.ranks for n in engines}
                    which = {n: self.membership.address("rollout", n).incarnation for n in engines}
                    self.tell("sender", 0, m.Send(self.staged, audience, ranks, which))
                case "switch":
                    self.tell("rollout", engines[0], m.Switch(command.version))
                case "evaluate":
                    self.tell("rollout", engines[0], m.Evaluate(command.version, command.sets))
        return any(command.kind == "stage" for command in commands)
