"""One policy's part of the coordinator: its groups, its stages, its engines and its trainer."""

from collections.abc import Iterator
from copy import deepcopy

from msgspec.structs import replace

from tailrace.core.checkpoint import encode_snapshot
from tailrace.core.metrics import Phase, PolicyStatus
from tailrace.core.roles import ROLES
from tailrace.dataflow import messages as m
from tailrace.dataflow.activity import Activity, Timeline, blocking_stage, describe_stages
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.engine_pool import EnginePool, Post
from tailrace.dataflow.groups import Groups, PolicyStart

TRAINER, SAVER = Peer("trainer"), Peer("trainer", incarnation="saver")


class PolicyCoordinator:
    """Coordinates one trained policy: its ledger, stored groups, stages, engines and trainer.

    It adds the policy's name to each outgoing address.
    """

    def __init__(self, start: PolicyStart, is_shared: bool, incarnation: str, post: Post) -> None:
        """`is_shared` says that other policies play in the same episodes."""
        self.plan, self.journal, snapshot = start
        self._post_to_any = post
        self.groups = Groups(*start, is_shared)
        self.pool = EnginePool(start, self.groups, incarnation, self._post)
        self.ledger = self.groups.ledger
        self.membership, self.versions = self.pool.membership, self.pool.versions
        self.handlers = m.handlers_of(self, self.pool)
        queues = self.groups.stages.items()
        self.activity = Activity(
            self.membership, {name: e for name, e in queues if ROLES[name].writes}
        )
        seconds = self.journal.totals.seconds
        self.timeline = Timeline(self.activity, self.ledger, self.versions, seconds)
        self.saved_version = snapshot.version
        self.is_diverging = False
        """Whether the last step's gradient was not finite."""
        self._halt_sent = False
        self._unread_state: Iterator[bytes] = iter(())

    def status(self, phase: Phase, now: float, quiet_s: float, training: list[str]) -> PolicyStatus:
        journal = self.journal
        new_steps, new_evals = journal.take_news()
        loaded = (n for n, each in self.versions.engines.items() if each.serving is not None)
        return PolicyStatus(
            phase=phase,
            still_training=training,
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
            serving=[index for index in loaded if index not in self.membership.draining],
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

    def holds(self, engine: int, oldest: int) -> bool:
        """Whether that engine serves this version or a later one."""
        state = self.versions.engines.get(engine)
        return state is not None and state.serving is not None and state.serving >= oldest

    # Messages of the trainer and the stages

    @m.handles(m.Pull)
    def _pull(self, peer: Peer, message: m.Pull, now: float) -> None:
        if peer.role != "trainer":
            self.groups.stages[peer.role].pulled()
        elif not self._halt_sent and self.activity.trainer != "exported":
            self.activity.trainer = "pulling"

    @m.handles(m.StageTask)
    def _stage_task(self, peer: Peer, task: m.StageTask, now: float) -> None:
        self.groups.stages[task.stage].add(task, worker=peer)

    @m.handles(m.StageResult)
    def _stage_result(self, peer: Peer, result: m.StageResult, now: float) -> None:
        worker, result = self.groups.stages[peer.role].finish(result)
        if worker:
            self._post(worker, result)
        else:
            self.groups.add_columns(peer.role, result.ticket, result.columns)

    @m.handles(m.Working)
    def _working(self, peer: Peer, message: m.Working, now: float) -> None:
        """Hearing it is progress enough."""

    @m.handles(m.Commit)
    def _commit(self, peer: Peer, message: m.Commit, now: float) -> None:
        self.groups.commit(message.metrics, now)
        self.is_diverging = message.metrics.nonfinite
        self.versions.published(self.ledger.version, last=False)
        self.activity.trainer = "halting" if self._halt_sent else "committed"

    @m.handles(m.Staged)
    def _staged(self, peer: Peer, message: m.Staged, now: float) -> None:
        self.pool.staged = message
        self.versions.staged()

    @m.handles(m.ReadState)
    def _read_state(self, peer: Peer, message: m.ReadState, now: float) -> None:
        self._post(SAVER, m.Part(next(self._unread_state, b"")))

    @m.handles(m.Saved)
    def _saved(self, peer: Peer, message: m.Saved, now: float) -> None:
        self.activity.saving, self._unread_state = False, iter(())

    @m.handles(m.Exported)
    def _exported(self, peer: Peer, message: m.Exported, now: float) -> None:
        if self.activity.trainer == "exporting":
            self.activity.trainer = "exported"

    @m.handles(m.Halted)
    def _halted(self, peer: Peer, message: m.Halted, now: float) -> None:
        self.activity.trainer = "pulling"

    # Orders

    def move_weights(self, now: float, needed: bool) -> None:
        """Has the trainer stage a new version, and the engines fetch it and switch to it.

        `needed` says that the engines have more to generate. After a commit the trainer waits for
        `StageWeights`, which is held back until the staging buffer is free.
        """
        state, wanted = self.activity.trainer, self.versions.wants_staging(needed)
        free = state in ("committed", "pulling", "exported")
        staging = self.pool.move_weights(now, can_stage=wanted and free)
        if staging or (state == "committed" and not wanted):
            self.activity.trainer = "exported" if state == "exported" else "publishing"
            self._post(TRAINER, self.pool.stage_order if staging else m.StageWeights(False))

    def feed_stages(self) -> None:
        for name, queue in self.groups.stages.items():
            if tasks := queue.lease():
                self.pool.tell(name, 0, m.StageBatch(tasks))

    def feed_trainer(self) -> None:
        free = self.activity.trainer == "pulling" and not self.ledger.done
        if free and (lease := self.groups.lease()):
            self.activity.trainer = "training"
            self._post(TRAINER, lease)

    def save(self, healthy: bool) -> None:
        """Takes a snapshot, and has the trainer write it out together with its weights."""
        due, done = deepcopy((self.versions.due, self.versions.done))
        snapshot = replace(self.groups.snapshot(), evaluations_due=due, evaluations_done=done)
        self._unread_state = encode_snapshot(snapshot)
        self.saved_version, self.activity.saving = snapshot.version, True
        # The pulls of a halted trainer are ignored, so it would stay "saving" for ever.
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
