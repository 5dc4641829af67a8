"""The coordinator: it turns messages into the ledger's events, and decisions into messages.

It has no socket and no clock; `service` supplies both.
"""

from tailrace.core.metrics import Phase, Status
from tailrace.core.plan import Plan
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.journal import Journal
from tailrace.dataflow.stages import Activity, describe_stages, holdup
from tailrace.staleness.filters import rejection
from tailrace.staleness.ledger import Ledger
from tailrace.staleness.sampler import Sampler
from tailrace.staleness.store import Store
from tailrace.staleness.versions import Versions

TRAINER, SENDER, REFERENCE = Peer("trainer"), Peer("sender"), Peer("reference")
MAX_GROUPS_PER_LEASE = 256

Outbox = list[tuple[Peer, m.Message]]


class Coordinator:
    def __init__(self, plan: Plan, journal: Journal, now: float) -> None:
        """Times are seconds since the command started."""
        recipe = self._recipe = plan.recipe
        sampler = Sampler(
            plan.rows, epochs=plan.epochs, shuffle=recipe.data.shuffle, seed=recipe.run.seed
        )
        self.ledger = Ledger(
            sampler,
            groups_per_step=recipe.train.groups_per_step,
            bound=recipe.staleness.bound,
            steps=plan.steps,
        )
        self.store = Store(recipe.rollout.group_size)
        self.versions = Versions(
            [each.abilities for each in plan.engines],
            plan.placement.transport,
            {each.name: each.every for each in plan.evals},
        )
        self.phase: Phase = "starting"
        self._journal = journal
        self._workers = [Peer("rollout", index) for index in range(len(plan.engines))]
        self._greetings: dict[int, m.WorkerReady] = {}
        self._activity = Activity(absent={SENDER, *self._workers})
        self._start_timeout_s = max(
            each.start_timeout_s * (not each.abilities.starts_loaded) for each in plan.engines
        )
        self._staged: m.Staged | None = None
        self._stopping = self._export_ordered = False
        self._failure = ""
        self._first_drop = ""
        self._now = self._progress_at = self._send_began = now
        self._outbox: Outbox = []

    def handle(self, peer: Peer, message: m.Message, now: float) -> Outbox:
        """Takes in one message and returns those to send."""
        self._now = now
        if peer.role == "command":
            self._from_command(peer, message)
        elif isinstance(message, m.Working):
            self._progress_at = now
        elif isinstance(message, m.Load):
            self._note_load(peer.number, message)
        else:
            self._progress_at = now
            if isinstance(message, m.Write):
                self._write(message)
            elif peer == TRAINER:
                self._from_trainer(message)
            elif peer == REFERENCE:
                self._from_reference(message)
            else:
                self._from_weight_path(peer, message)
        # Tokens change no decision, and are most of the traffic.
        if not isinstance(message, m.Begin | m.Append):
            self._advance()
        return self._take_outbox()

    def tick(self, now: float) -> Outbox:
        """Fails the run if nothing has moved for too long."""
        limit = self._recipe.run.stall_timeout_s
        if self._activity.absent - {SENDER} and not self._stopping:
            # A server may take longer to start than any stall, and has a deadline of its own.
            limit += self._start_timeout_s
        if now - self._progress_at > limit and self.phase not in ("done", "stopped"):
            stage = holdup(self._activity, self.ledger, self.versions)
            self._fail(f"no progress for {limit:g} s (run.stall_timeout_s), stalled in {stage}")
            if stage.startswith("trainer"):
                # No weights will come from it.
                self.phase = "stopped"
            self._progress_at = now
            self._advance()
        return self._take_outbox()

    def _take_outbox(self) -> Outbox:
        outbox, self._outbox = self._outbox, []
        return outbox

    def _fail(self, cause: str) -> None:
        self._failure, self._stopping = self._failure or cause, True

    def status(self) -> Status:
        new_steps, new_evals = self._journal.take_news()
        return Status(
            phase=self.phase,
            failure=self._failure,
            version=self.ledger.version,
            groups={state.value: count for state, count in self.ledger.counts.items()},
            totals=self._journal.totals,
            stages=describe_stages(self._activity, self.ledger, self.versions),
            new_steps=new_steps,
            new_evals=new_evals,
            examples=self._journal.examples,
            first_examples=self._journal.first_examples,
            first_reward_failure=self._journal.first_reward_failure,
            engines=[each for hello in self._greetings.values() for each in hello.processes],
        )

    # Events

    def _from_command(self, peer: Peer, message: m.Message) -> None:
        if isinstance(message, m.Stop):
            self._stopping = True
        else:
            self._outbox.append((peer, m.Report(self.status())))

    def _note_load(self, engine: int, load: m.Load) -> None:
        loads = self._activity.loads
        if engine not in loads or loads[engine].work_done != load.work_done:
            self._progress_at = self._now
        loads[engine] = load
        self._journal.totals.eval_tokens = sum(each.eval_tokens for each in loads.values())

    def _write(self, message: m.Write) -> None:
        group = message.group
        if not self.ledger.accepts(group, message.attempt):
            return
        match message:
            case m.Begin(_, _, episode, trajectory, policy, prompt):
                self.store.begin(group, episode, trajectory, policy, prompt)
            case m.Append(_, _, episode, trajectory, segment):
                new = self.store.append(group, episode, trajectory, segment)
                if new and segment.version is not None:
                    self._journal.totals.generated_tokens += len(segment.tokens)
            case m.Scored(_, _, episode, outcome):
                if self.store.score(group, episode, outcome):
                    self._journal.scored(outcome.score)
                if self.store.is_whole(group):
                    self._finish(group)
            case m.Abandon(_, attempt, reason, detail, retry):
                if retry and attempt <= self._recipe.rollout.retries:
                    self._journal.totals.retries += 1
                    self.ledger.interrupt(group)
                else:
                    self._drop(group, reason, detail)

    def _finish(self, group: int) -> None:
        if rejected := rejection(self.store[group], self._recipe.algorithm.filter):
            self._drop(group, rejected.reason, rejected.detail)
        elif self._recipe.algorithm.kl_coef:
            self.ledger.generated(group)
            self._activity.reference.add(group, self.ledger.entries[group].deadline)
        else:
            self.ledger.finish(group)

    def _drop(self, group: int, reason: str, detail: str) -> None:
        if self.ledger.drops_in_a_row == 0:
            self._first_drop = detail
        self.ledger.drop(group)
        self._journal.dropped(self.store.remove(group), reason, detail)
        drops = self.ledger.drops_in_a_row
        nothing_trained = self.ledger.done and self.ledger.version == 0
        if drops >= self._recipe.rollout.max_drops_in_a_row or nothing_trained:
            counts = ", ".join(f"{n} {why}" for why, n in self._journal.totals.drops.items())
            self._fail(
                f"{drops} groups in a row were dropped (in all: {counts}); "
                f"first cause: {self._first_drop}"
            )

    def _from_reference(self, message: m.Message) -> None:
        if isinstance(message, m.Referred):
            self.store.refer(message.group, message.logprobs)
            self._activity.reference.done(message.group)
            self.ledger.finish(message.group)
        else:
            self._activity.reference.pulled()

    def _from_trainer(self, message: m.Message) -> None:
        match message:
            case m.Pull() if self.versions.unstaged == 0:
                self._activity.trainer = "committed"
            case m.Pull():
                self._activity.trainer = "pulling"
            case m.Commit(metrics):
                groups = [self.store.remove(group) for group in self.ledger.commit()]
                self._journal.committed(self.ledger.version, groups, metrics, self._now)
                self._activity.trainer = "committed"
                if not self.versions.published(
                    self.ledger.version, last=self.ledger.done, generating=self.ledger.needs_engines
                ):
                    self._answer_commit(wanted=False)
            case m.Staged():
                self._staged = message
                self.versions.staged()
            case m.Exported():
                self._activity.trainer = "exported"

    def _from_weight_path(self, peer: Peer, message: m.Message) -> None:
        match message:
            case m.WorkerReady(slots):
                self._greetings[peer.number] = message
                self._activity.absent.discard(peer)
                if self.versions.engines[peer.number].serving == 0:
                    self.ledger.engine_joined(peer.number, 0, slots)
            case m.SenderReady():
                self._activity.absent.discard(peer)
            case m.Fetch(engine):
                self._outbox.append((self._workers[engine], message))
            case m.Sent():
                self.versions.sent()
            case m.Fetched(version):
                self.versions.fetched(peer.number, version)
                if not any(engine.busy == "fetching" for engine in self.versions.engines):
                    self._journal.totals.weight_syncs += 1
                    self._journal.totals.weight_sync_s += self._now - self._send_began
            case m.Switched(version):
                if self.versions.engines[peer.number].serving is None:
                    slots = self._greetings[peer.number].slots
                    self.ledger.engine_joined(peer.number, version, slots)
                self.versions.switched(peer.number, version)
                self.ledger.engine_switched(peer.number, version)
            case m.Evaluated(metrics, failed):
                for score in failed:
                    self._journal.scored(score)
                self.versions.evaluated(metrics.name)
                self._journal.evaluated(metrics, self._now)

    # Decisions

    def _advance(self) -> None:
        if self.phase in ("done", "stopped"):
            return
        if self._stopping:
            self._wind_down()
        elif not self._activity.absent:
            if self.phase == "starting":
                self.phase = "running"
                self._journal.start(self._now)
            if self.ledger.done:
                self._finish_run()
            else:
                self._assign()
                self._refer()
                self._lease()
            self._move_weights()

    def _assign(self) -> None:
        for assignment in self.ledger.assign():
            group = self.store.open(assignment.group, assignment.row)
            group.engine, worker = assignment.engine, self._workers[assignment.engine]
            self._outbox.append((worker, m.Assign(group, assignment.attempt)))

    def _refer(self) -> None:
        if groups := self._activity.reference.lease(MAX_GROUPS_PER_LEASE):
            self._outbox.append((REFERENCE, m.Refer([self.store[group] for group in groups])))

    def _lease(self) -> None:
        if self._activity.trainer == "pulling":
            groups = [self.store[group] for group in self.ledger.lease(MAX_GROUPS_PER_LEASE)]
            last = self.ledger.step_is_whole
            if groups or last:
                self._activity.trainer = "training"
                self._outbox.append((TRAINER, m.Lease(self.ledger.version, groups, last)))

    def _move_weights(self) -> None:
        for command in self.versions.advance(can_stage=self._activity.trainer == "committed"):
            worker = self._workers[command.engines[0] if command.engines else 0]
            match command.kind:
                case "stage":
                    self._answer_commit(wanted=True)
                case "send":
                    assert self._staged is not None
                    self._send_began = self._now
                    ranks = {engine: self._greetings[engine].ranks for engine in command.engines}
                    self._outbox.append((SENDER, m.Send(self._staged, ranks)))
                case "switch":
                    self._outbox.append((worker, m.Switch(command.version)))
                case "evaluate":
                    self._outbox.append((worker, m.Evaluate(command.version, command.sets)))

    def _answer_commit(self, wanted: bool) -> None:
        self._activity.trainer = "publishing"
        self._outbox.append((TRAINER, m.Stage(wanted)))

    def _order_export(self, final: bool) -> None:
        if not self._export_ordered and self._activity.trainer != "loading":
            self._export_ordered = True
            self._activity.trainer = "exporting"
            self._outbox.append((TRAINER, m.Export(final)))

    def _finish_run(self) -> None:
        self.versions.schedule_evaluations(self.ledger.version, last=True)
        if self._activity.trainer == "pulling":
            self.phase = "finishing"
            self._order_export(final=True)
        if self._activity.trainer == "exported" and self.versions.evaluations_done:
            self._journal.publish_final()
            self.phase = "done"

    def _wind_down(self) -> None:
        self._order_export(final=False)
        if self._activity.trainer in ("exported", "loading"):
            if self.phase == "finishing":
                self._journal.publish_final()
            self.phase = "stopped"
