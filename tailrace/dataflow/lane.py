"""One policy's part of the coordinator: its groups, its engines and its trainer."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import NamedTuple

from msgspec.structs import replace

from tailrace.core.checkpoint import Snapshot, encode_snapshot
from tailrace.core.metrics import Phase, Status
from tailrace.core.plan import Plan
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.fleet import Fleet
from tailrace.dataflow.groups import Groups
from tailrace.dataflow.journal import Journal
from tailrace.dataflow.stages import Activity, describe_stages, holdup
from tailrace.dataflow.timeline import Timeline

TRAINER, SAVER = Peer("trainer"), Peer("trainer", life="saver")


class Seed(NamedTuple):
    """What a lane starts from."""

    plan: Plan
    journal: Journal
    start: Snapshot


class Lane:
    """It knows its peers without their policy."""

    def __init__(self, seed: Seed, life: str, post: Callable[[Peer, m.Message], None]) -> None:
        self.plan, self.journal, start = seed
        self._post_to_any = post
        self.groups = Groups(*seed)
        self.fleet = Fleet(self.plan, self.groups, self.journal, start, life, self._post)
        self.ledger, self.roster, self.versions = (
            self.groups.ledger,
            self.fleet.roster,
            self.fleet.versions,
        )
        self.activity = Activity(self.roster, reference=self.groups.reference)
        seconds = self.journal.totals.seconds
        self.timeline = Timeline(self.activity, self.ledger, self.versions, seconds)
        self.saved_version = start.version
        self.is_diverging = False
        """The last step's gradient was not finite."""
        self._halt_sent = False
        self._unread_state: Iterator[bytes] = iter(())

    def status(self, phase: Phase, now: float, quiet_s: float) -> Status:
        journal, workers = self.journal, self.roster.workers
        new_steps, new_evals = journal.take_news()
        loaded = (n for n, each in self.versions.engines.items() if each.serving is not None)
        return Status(
            phase=phase,
            failure="",
            lasting=False,
            losses=list(self.roster.losses.values()),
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
            serving=[index for index in loaded if index not in self.roster.draining],
            wanted_engines=None,
            new_spans=self.timeline.take_closed(),
            open_spans=self.timeline.open_spans(now),
            quiet_s=quiet_s,
            holdup=self.holdup(),
            crowding=self.fleet.crowding,
            first_evaluation=bool(self.versions.evaluating) and not self.versions.evaluated_version,
        )

    def stages(self) -> dict[str, str]:
        return describe_stages(self.activity, self.ledger, self.versions)

    def holdup(self) -> str:
        return holdup(self.activity, self.versions)

    def time_to_start(self) -> float:
        """A server may take longer to start than any stall, and has a deadline of its own."""
        absent = [peer.number for peer in self.roster.absent if peer.role == "rollout"]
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
            case m.Load():
                self._post(peer, m.Noted())
                self.journal.totals.eval_tokens += message.eval_tokens
                before = self.roster.workers[peer.number].load
                self.journal.totals.engine_pause_s += message.paused_s - before.paused_s
                self.fleet.resize(peer.number, message)
                return self.roster.reported(peer.number, message, now)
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
                self.fleet.handle(peer, message, now)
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
                self.fleet.staged = message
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
        staging = self.fleet.move_weights(now, can_stage=wanted and free)
        if staging or (state == "committed" and not wanted):
            self.activity.trainer = "exported" if state == "exported" else "publishing"
            guests = (e for n, e in self.roster.workers.items() if n >= self.roster.own_engines)
            self._post(TRAINER, m.Stage(staging, any(e.greeting.version is None for e in guests)))

    def feed_stages(self) -> None:
        if requests := self.groups.classifying.lease():
            self.fleet.tell("classifier", 0, m.Batch(requests))
        if groups := self.groups.refer():
            self.fleet.tell("reference", 0, m.Refer(groups))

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
