"""One policy's part of the coordinator: its groups, its engines and its trainer."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import NamedTuple

from msgspec.structs import replace

from tailrace.core.checkpoint import Snapshot, encode_snapshot
from tailrace.core.metrics import Phase, Status
from tailrace.core.plan import PolicyPlan
from tailrace.dataflow import messages as m
from tailrace.dataflow.activity import Activity, Timeline, blocking_stage, describe_stages
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.engine_pool import EnginePool
from tailrace.dataflow.groups import Groups
from tailrace.dataflow.journal import Journal

TRAINER, SAVER = Peer("trainer"), Peer("trainer", incarnation="saver")


class PolicyStart(NamedTuple):
    """What a lane starts from."""

    plan: PolicyPlan
    journal: Journal
    start: Snapshot


class PolicyCoordinator:
    """It knows its peers without their policy."""

    def __init__(
        self, seed: PolicyStart, incarnation: str, post: Callable[[Peer, m.Message], None]
    ) -> None:
        self.plan, self.journal, start = seed
        self._post_to_any = post
        self.groups = Groups(*seed)
        self.pool = EnginePool(self.plan, self.groups, self.journal, start, incarnation, self._post)
        self.ledger, self.membership, self.versions = (
            self.groups.ledger,
            self.pool.membership,
            self.pool.versions,
        )
        self.activity = Activity(self.membership, reference=self.groups.reference)
        seconds = self.journal.totals.seconds
        self.timeline = Timeline(self.activity, self.ledger, self.versions, seconds)
        self.saved_version = start.version
        self.is_diverging = False
        """The last step's gradient was not finite."""
        self._halt_sent = False
        self._unread_state: Iterator[bytes] = iter(())

    def status(self, phase: Phase, now: float, quiet_s: float) -> Status:
        journal, workers = self.journal, self.membership.workers
        new_steps, new_evals = journal.take_news()
        loaded = (n for n, each in self.versions.engines.items() if each.serving is not None)
        return Status(
            phase=phase,
            failure="",
            fatal=False,
            losses=list(self.membership.losses.values()),
            working=[n for n, each in workers.items() if each.load.work_done],
            version=self.ledger.version,
            all_trained=self.ledger.done,
            groups={state.value: count for state, count in self.ledger.counts.items()},
            totals=journal.totals,
            stages=self.stages(),
            new_steps=new_steps,
            new_evals=new_evals,
            examples=journal.examples,
            first_examples=journal.first_examples,
            first_reward_failure=journal.first_reward_failure,
            engines=[process for each in workers.values() for process in each.greeting.processes],
            serving=[index for index in loaded if index not in self.membership.draining],
            wanted_engines=None,
            new_spans=self.timeline.take_closed(),
            open_spans=self.timeline.open_spans(now),
            quiet_s=quiet_s,
            blocking_stage=self.blocking_stage(),
            crowding=self.pool.crowding,
            first_evaluation=bool(self.versions.evaluating) and not self.versions.evaluated_version,
        )

    def stages(self) -> dict[str, str]:
        return describe_stages(self.activity, self.ledger, self.versions)

    def blocking_stage(self) -> str:
        return blocking_stage(self.activity, self.versions)

    def time_to_start(self) -> float:
        """A server may take longer to start than any stall, and has a deadline of its own."""
        absent = [peer.number for peer in self.membership.absent if peer.role == "rollout"]
        engines = (each.engines[number] for number in absent for each in self.plan.cast)
        return max((e.start_timeout_s for e in engines if not e.abilities.starts_loaded), default=0)

    def holds(self, engine: int, oldest: int) -> bool:
        """Whether that engine serves this version or a later one."""
        state = self.versions.engines.get(engine)
        return state is not None and state.serving is not None and state.serving >= oldest

    # Events

    def from_role(self, peer: Peer, message: m.Message, now: float) -> bool:
        """Returns whether that was progress."""
        match message:
            case m.Heartbeat():
                self._post(peer, m.Ack())
                self.journal.totals.eval_tokens += message.eval_tokens
                before = self.membership.workers[peer.number].load
                self.journal.totals.engine_pause_s += message.paused_s - before.paused_s
                self.pool.resize(peer.number, message)
                return self.membership.reported(peer.number, message, now)
            case m.Pull() if peer.role == "classifier":
                self.groups.classifying.queue.pulled()
            case m.Classify():
                self.groups.classifying.asked(peer, message)
            case m.Classified():
                self._post(*self.groups.classifying.answered(message))
            case m.Pull():
                self.groups.reference.pulled()
            case m.Referred(group, logprobs):
                self.groups.referred(group, logprobs)
            case _:
                self.pool.handle(peer, message, now)
        return True

    def from_trainer(self, message: m.Message, now: float) -> None:
        activity = self.activity
        match message:
            case m.Pull() if not self._halt_sent and activity.trainer != "exported":
                activity.trainer = "pulling"
            case m.Halted():
                activity.trainer = "pulling"
            case m.Commit(metrics):
                self.groups.commit(metrics, now)
                self.is_diverging = metrics.nonfinite
                self.versions.published(self.ledger.version, last=False)
                activity.trainer = "halting" if self._halt_sent else "committed"
            case m.Staged():
                self.pool.staged = message
                self.versions.staged()
            case m.ReadState():
                self._post(SAVER, m.Part(next(self._unread_state, b"")))
            case m.Saved():
                activity.saving, self._unread_state = False, iter(())
            case m.Exported() if activity.trainer == "exporting":
                activity.trainer = "exported"

    # Orders

    def move_weights(self, now: float, needed: bool) -> None:
        """`needed` says that the engines have more to generate."""
        state, wanted = self.activity.trainer, self.versions.wants_staging(needed)
        free = state in ("committed", "pulling", "exported")
        staging = self.pool.move_weights(now, can_stage=wanted and free)
        if staging or (state == "committed" and not wanted):
            self.activity.trainer = "exported" if state == "exported" else "publishing"
            remotes = (
                e for n, e in self.membership.workers.items() if n >= self.membership.own_engines
            )
            self._post(
                TRAINER, m.StageWeights(staging, any(e.greeting.version is None for e in remotes))
            )

    def feed_stages(self) -> None:
        if requests := self.groups.classifying.lease():
            self.pool.tell("classifier", 0, m.Batch(requests))
        if groups := self.groups.refer():
            self.pool.tell("reference", 0, m.Refer(groups))

    def feed_trainer(self) -> None:
        free = self.activity.trainer == "pulling" and not self.ledger.done
        if free and (lease := self.groups.lease()):
            self.activity.trainer = "training"
            self._post(TRAINER, lease)

    def save(self, healthy: bool) -> None:
        due, done = deepcopy((self.versions.due, self.versions.done))
        snapshot = replace(self.groups.snapshot(), evaluations_due=due, evaluations_done=done)
        self._unread_state = encode_snapshot(snapshot)
        self.saved_version, self.activity.saving = snapshot.version, True
        # One that is halted will not be heard to pull again.
        self.activity.trainer = "pulling" if self._halt_sent else "saving"
        self._post(TRAINER, m.Save(snapshot.version, healthy))

    def export(self, final: bool) -> None:
        self.activity.trainer = "exporting"
        self._post(TRAINER, m.Export(final))

    def halt(self) -> None:
        if not self._halt_sent:
            self._halt_sent, self.activity.trainer = True, "halting"
            self._post(TRAINER, m.Halt())

    def _post(self, peer: Peer, message: m.Message) -> None:
        self._post_to_any(peer._replace(policy=self.plan.policy), message)
