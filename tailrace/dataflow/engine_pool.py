"""The coordinator's engines: their coming and going, and the versions that they hold."""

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
        """The first sign that an engine's KV cache keeps it from running all that it may."""

    def tell(self, role: str, number: int, message: m.Message) -> None:
        self._post(self.membership.address(role, number), message)

    def handle(self, peer: Peer, message: m.Message, now: float) -> None:
        engine, versions = peer.number, self.versions
        match message:
            case m.WorkerReady(slots, _, version, wire):
                self.membership.arrived(peer, message, now)
                versions.joined(engine, wire, version)
                if version is not None:
                    self._ledger.engine_joined(engine, version, slots)
            case m.SenderReady():
                self.membership.arrived(peer, message, now)
            case m.Fetch(to) if versions.offered(to):
                self.tell("rollout", to, message)
            case m.Sent():
                versions.sent()
            case m.Fetched(version):
                versions.fetched(engine, version)
                if not (versions.busy["awaiting"] or versions.busy["fetching"]):
                    self._journal.totals.weight_syncs += 1
                    self._journal.totals.weight_sync_s += now - self._send_began
            case m.FetchFailed(cause) if versions.fetch_failed(engine) >= MAX_FAILED_FETCHES:
                self.lose("rollout", engine, f"cannot take weights: {cause}")
            case m.Switched(version):
                if versions.engines[engine].serving is None:
                    self._ledger.engine_joined(
                        engine, version, self.membership.workers[engine].greeting.slots
                    )
                versions.switched(engine, version)
                self._ledger.engine_switched(engine, version)
            case m.Evaluated(metrics, failed, samples):
                for score in failed:
                    self._journal.scored(score)
                versions.evaluated(metrics.name)
                self._journal.evaluated(metrics, samples, now)
            case m.Leave():
                self.lose(peer.role, engine, "was asked to end by a signal")
            case m.Gap():
                self.lose(peer.role, engine, "lost a message on the bus")

    def resize(self, engine: int, load: m.Heartbeat) -> None:
        """Follows an engine's slots, which depend on how long its sequences are."""
        if load.slots:
            self._ledger.engine_resized(engine, load.slots)
        if load.crowded and not self.crowding:
            self.crowding = (
                f"engine {engine} runs {counted(load.crowded, 'sequence')} at once, fewer than "
                "engine.max_sequences, since its KV cache (engine.cache_tokens) is full"
            )

    def lose(self, role: str, number: int, cause: str) -> None:
        """Takes back all that the role held. Without a cause, it is not to be replaced."""
        if not self.membership.has(role, number):
            return
        self.membership.lose(role, number, cause)
        if role == "reference":
            self._groups.reference.release()
        elif role == "classifier":
            self._groups.classifying.queue.release()
        elif role == "sender":
            self.versions.sender_left()
        else:
            self._ledger.engine_left(number)
            if self.versions.left(number):
                # Its end closes the group, so that nobody waits in it for the timeout.
                self.lose("sender", 0, f"was broadcasting to rollout {number}")

    def check_heartbeats(self, now: float) -> None:
        updating = {index for index, each in self.versions.engines.items() if each.busy}
        for number, cause in self.membership.overdue(now, updating):
            self.lose("rollout", number, cause)

    def inquire(self, asked: m.GetWorkerState) -> m.WorkerState:
        membership, index = self.membership, asked.index
        if not membership.has("rollout", index):
            loss = membership.losses.get(Peer("rollout", index))
            drained = loss and not loss.cause and asked.incarnation in (None, loss.incarnation)
            return m.WorkerState("drained" if drained else "unknown")
        if asked.incarnation not in (None, membership.address("rollout", index).incarnation):
            return m.WorkerState("unknown")
        if asked.drain:
            staying = membership.workers.keys() - membership.draining - {index}
            if index < membership.own_engines and not any(
                n < membership.own_engines for n in staying
            ):
                return m.WorkerState("needed")
            if index in membership.workers:
                membership.draining.add(index)
            elif index >= membership.own_engines:
                self.lose("rollout", index, "")
        return m.WorkerState("working")

    def is_idle(self, index: int) -> bool:
        return not self._ledger.running_on(index) and self.versions.is_idle(index)

    def move_weights(self, now: float, can_stage: bool) -> bool:
        """Returns whether the trainer is to stage its weights."""
        can_send = Peer("sender") not in self.membership.absent
        commands = self.versions.advance(can_stage=can_stage, can_send=can_send)
        for command in commands:
            match command.kind:
                case "send":
                    assert self.staged is not None
                    self._send_began = now
                    ranks = {n: self.membership.workers[n].greeting.ranks for n in command.engines}
                    incarnations = [
                        self.membership.address("rollout", n).incarnation for n in command.engines
                    ]
                    wire = self.versions.engines[command.engines[0]].wire
                    self.tell("sender", 0, m.Send(self.staged, wire, ranks, incarnations))
                case "switch":
                    self.tell("rollout", command.engines[0], m.Switch(command.version))
                case "evaluate":
                    self.tell(
                        "rollout", command.engines[0], m.Evaluate(command.version, command.sets)
                    )
        return any(command.kind == "stage" for command in commands)
