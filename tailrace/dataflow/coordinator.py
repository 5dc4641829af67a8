"""The coordinator: the one process that all roles talk to, and that decides what each does next.

Messages update its state. Then `_advance` decides: it moves new weights to the engines, assigns
groups to workers, and leases finished groups to the trainer. Each trained policy has a
`PolicyCoordinator` with its ledger; this file has what the policies share: the workers, checkpoints
and the run's phases. It has no socket and no clock; `service` supplies both.
"""

import logging
from collections.abc import Sequence
from itertools import groupby
from typing import cast

from msgspec.structs import replace

from tailrace.core.metrics import Phase, RunStatus
from tailrace.core.plan import RunPlan
from tailrace.core.roles import ROLES, role_of, split_role
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.groups import PolicyStart
from tailrace.dataflow.policy import SAVER, PolicyCoordinator
from tailrace.staleness.ledger import Assignment, State
from tailrace.staleness.saves import SaveSchedule

HAND_BACK_QUIET_S, HAND_BACK_S = 3.0, 15.0
"""A stop waits for the workers' unsent tokens until none has come for 3 s, and 15 s at most."""
_SUSPENDED_S = 1.0
"""A longer gap between two ticks means that the coordinator itself was held up."""
_WRITES = m.Write, m.Appends

Outbox = list[tuple[Peer, m.Message]]


class Coordinator:
    """The hub of a run. Call `hear` with what arrives, then send what `answer` returns.

    Times are the run's elapsed seconds, which go on across a resume.
    """

    def __init__(
        self, run: RunPlan, starts: Sequence[PolicyStart], now: float, incarnation: str = ""
    ) -> None:
        self.phase: Phase = "starting"
        self._outbox: Outbox = []
        self._run, self._recipe, is_shared = run, run.recipe, len(run.policies) > 1
        self.policies = [PolicyCoordinator(e, is_shared, incarnation, self._post) for e in starts]
        self._by_name = {policy.plan.policy: policy for policy in self.policies}
        self._lead = self.policies[0]
        """Every policy knows every worker. Groups travel on the workers' links to this one."""
        self._handlers = m.handlers_of(self)
        self._wanted_engines: int | None = None
        self._failure, self._fatal = "", False
        self._stop: m.Stop | None = None
        self._last_save_sent = self._must_decide = False
        self._reporting: set[int] = set()
        """The workers heard since the last answer, whose timelines need an update."""
        self._now = self._progress_at = self._ticked_at = self._stopped_at = now
        self._saves = SaveSchedule(self._recipe.checkpoint.every, now)

    def hear(self, peer: Peer, messages: Sequence[m.Message], now: float) -> None:
        """Updates the state from one peer's messages, and leaves the decisions to `answer`."""
        self._now = now
        if peer.role == "command":
            self._must_decide = True
            for message in messages:
                _handler(self._handlers, message)(peer, message)
        elif peer.role == "keepalive":
            for each in self.policies:
                each.membership.heard(Peer("rollout", peer.number, peer.incarnation), now)
        elif policy := self._by_name.get(peer.policy):
            if peer.role == "trainer":
                for message in messages:
                    self._from_trainer(policy, peer, message)
            else:
                self._from_role(policy, Peer(peer.role, peer.number, peer.incarnation), messages)

    def answer(self) -> Outbox:
        """Decides once on all that it has heard, and returns the messages to send."""
        if self._must_decide or self._reporting:
            if self._must_decide:
                self._advance()
            for policy in self.policies:
                policy.timeline.note(self._now, self._reporting)
            self._reporting.clear()
        return self._take_outbox()

    def tick(self, now: float) -> Outbox:
        """Gives up silent workers, and stops the run if nothing has moved for too long."""
        pause, self._now, self._ticked_at = now - self._ticked_at, now, now
        if self.phase in ("done", "stopped"):
            return []
        # While the coordinator was itself suspended or busy, it could hear nobody.
        deaf_s = pause if pause > _SUSPENDED_S else 0
        self._progress_at = min(now, self._progress_at + deaf_s)
        self._stopped_at = min(now, self._stopped_at + deaf_s)
        self._saves.tick(now, deaf_s, self._recipe.stall_timeout_s)
        for policy in self.policies:
            policy.membership.extend_deadlines(deaf_s, now)
            policy.pool.check_heartbeats(now)
        starting = 0 if self._stop else self._time_to_start()
        if now - self._progress_at > self._recipe.stall_timeout_s + starting:
            self._stalled()
        self._advance()
        for policy in self.policies:
            policy.timeline.settle(now)
        return self._take_outbox()

    def status(self) -> RunStatus:
        wanted, self._wanted_engines = self._wanted_engines, None
        workers, quiet_s = self._lead.membership.workers, self._now - self._progress_at
        training = [name for name, each in self._by_name.items() if not each.ledger.done]
        return RunStatus(
            phase=self.phase,
            failure=self._failure,
            fatal=self._fatal,
            losses=[
                replace(loss, role=role_of(loss.role, name))
                for name, each in self._by_name.items()
                for loss in each.membership.losses.values()
                if ROLES[loss.role].per_policy or each is self._lead
            ],
            engines=[process for each in workers.values() for process in each.greeting.processes],
            working=[index for index, each in workers.items() if each.load.work_done],
            wanted_engines=wanted,
            warnings=list(self._saves.warnings.values()),
            policies={
                name: each.status(self.phase, self._now, quiet_s, training)
                for name, each in self._by_name.items()
            },
        )

    def _time_to_start(self) -> float:
        """A server may take longer to start than any stall, and has a deadline of its own."""
        absent = [peer.number for peer in self._lead.membership.absent if peer.role == "rollout"]
        engines = (each.engines[n] for n in absent for each in self._run.policies.values())
        return max((e.start_timeout_s for e in engines if not e.abilities.starts_loaded), default=0)

    def _post(self, peer: Peer, message: m.Message) -> None:
        self._outbox.append((peer, message))

    def _take_outbox(self) -> Outbox:
        for policy in self.policies if self._outbox else ():
            policy.journal.flush()
        outbox, self._outbox = self._outbox, []
        return outbox

    def _stalled(self) -> None:
        """Stops the run with an error that names the part that the others are waiting for."""
        policy = next((e for e in self.policies if e.blocking_stage() != "rollout"), self._lead)
        limit, stage = self._recipe.stall_timeout_s, policy.blocking_stage()
        where = f"{role_of(stage, policy.plan.policy)}: {policy.stages()[stage]}"
        if stage == "trainer" or self._stop:
            self.phase = "stopped"  # No checkpoint will come.
        self._fail(f"no progress for {limit:g} s (run.stall_timeout_s), stalled in {where}", False)
        self._progress_at = self._now

    def _fail(self, cause: str, fatal: bool) -> None:
        """Stops the run. No restart follows a `fatal` fault, so then the weights are exported."""
        self._failure, self._fatal = self._failure or cause, self._fatal or fatal
        self._begin_stop(m.Stop(export=fatal))

    def _begin_stop(self, stop: m.Stop) -> None:
        if self._stop is None:
            self._stop, self._stopped_at = stop, self._now

    # Messages of the supervisor and of other commands

    @m.handles(m.Watch)
    def _watch(self, peer: Peer, message: m.Watch) -> None:
        self._post(peer, m.Report(self.status()))

    @m.handles(m.Stop)
    def _stop_asked(self, peer: Peer, message: m.Stop) -> None:
        self._begin_stop(message)
        for policy in self.policies:
            # A server may start for minutes, and the last checkpoint needs its GPUs.
            for number in policy.turns.starting if policy.turns else ():
                policy.pool.lose("rollout", number, "was still starting when the run stopped")

    @m.handles(m.Replace)
    def _replace(self, peer: Peer, message: m.Replace) -> None:
        role, name = split_role(message.role)
        for policy in [self._by_name[name]] if ROLES[role].per_policy else self.policies:
            policy.pool.lose(role, message.index, "has ended")
            policy.membership.expect(role, message.index, message.incarnation)

    @m.handles(m.StartWithout)
    def _start_without(self, peer: Peer, message: m.StartWithout) -> None:
        for policy in self.policies:
            policy.membership.absent.discard(Peer("rollout", message.engine))

    @m.handles(m.Join)
    def _join(self, peer: Peer, message: m.Join) -> None:
        worker, *_ = [policy.membership.welcome() for policy in self.policies]
        self._post(peer, m.Welcome(self._run, worker.number, worker.incarnation))

    @m.handles(m.Scale)
    def _scale(self, peer: Peer, message: m.Scale) -> None:
        self._wanted_engines = message.engines
        self._post(peer, m.Ack())

    @m.handles(m.GetWorkerState)
    def _worker_state(self, peer: Peer, message: m.GetWorkerState) -> None:
        over = self.phase == "done"
        self._post(peer, m.WorkerState("over") if over else self._lead.pool.worker_state(message))

    # Messages of the roles

    def _from_trainer(self, policy: PolicyCoordinator, peer: Peer, message: m.Message) -> None:
        _handler(policy.handlers, message)(peer, message, self._now)
        if peer.incarnation == SAVER.incarnation:
            self._saves.heard(self._now, message.held_s if isinstance(message, m.Saved) else 0)
        if isinstance(message, m.Saved) and message.failure:
            self._last_save_sent, self._stop = True, m.Stop(export=False)
            self._fail(message.failure, fatal=True)
        self._progress_at, self._must_decide = self._now, True

    def _from_role(
        self, policy: PolicyCoordinator, peer: Peer, messages: Sequence[m.Message]
    ) -> None:
        """Takes the messages of a worker, a sender or a stage, unless it has been replaced."""
        for kind, run in groupby(messages, type):
            if not issubclass(kind, _WRITES):
                for message in run:
                    self._hear_report(policy, peer, message)
            elif policy.membership.knows(peer):
                self._progress_at, writes = self._now, cast("list[m.Write | m.Appends]", list(run))
                # Every policy stores all of a group, since a rerun needs the others' turns too.
                for each in self.policies:
                    self._must_decide |= each.groups.write(writes)

    def _hear_report(self, policy: PolicyCoordinator, peer: Peer, message: m.Message) -> None:
        if not policy.membership.knows(peer):
            return
        if _handler(policy.handlers, message)(peer, message, self._now) is not False:
            self._progress_at = self._now
        self._must_decide |= not isinstance(message, m.Heartbeat | m.Fetch)
        if peer.role == "rollout":
            self._reporting.add(peer.number)
        # Not left to `_advance`, or the policies would disagree on whose writes count.
        self._share_losses()

    # Decisions

    def _advance(self) -> None:
        """Makes every decision that the present state allows."""
        self._must_decide = False
        self._decide()
        for policy in self.policies if self.phase not in ("done", "stopped") else ():
            policy.take_turns(self._engines_are_needed(), self._stop is not None)

    def _decide(self) -> None:
        for policy in self.policies:
            if policy.groups.failure:
                self._fail(policy.groups.failure, fatal=True)
        if self.phase in ("done", "stopped"):
            return
        self._share_losses()
        self._observe_saves(waiting=False)
        if self._stop:
            self._wind_down(self._stop)
            return
        if self.phase == "starting":
            if any(policy.membership.absent for policy in self.policies):
                for policy in self.policies:
                    if policy.turns and policy.turns.is_trainers:
                        policy.move_weights(self._now, needed=True)
                return
            self.phase = "running"
            for policy in self.policies:
                policy.journal.start(self._now)
        self._drain()
        over = self._is_over()
        self._move_weights(over)
        if over:
            self._finish_run()
        elif active := [policy for policy in self.policies if not policy.ledger.done]:
            self._assign(active)
            self._feed_trainers(active[0])
        for policy in self.policies:
            policy.feed_stages()

    def _share_losses(self) -> None:
        """Has every policy give up the workers that any one of them has lost."""
        for policy in self.policies if len(self.policies) > 1 else ():
            for loss in list(policy.membership.losses.values()):
                for other in self.policies if loss.role == "rollout" else ():
                    other.pool.lose(loss.role, loss.index, loss.cause)

    def _drain(self, everyone: bool = False) -> None:
        """Recalls the groups of draining workers, and lets go of those that hold nothing."""
        membership = self._lead.membership
        for index in sorted(membership.workers if everyone else membership.draining):
            self._recall([each for policy in self.policies for each in policy.ledger.drain(index)])
            if index in membership.draining and all(e.pool.is_idle(index) for e in self.policies):
                for policy in self.policies:
                    policy.pool.lose("rollout", index, "")

    def _recall(self, assignments: list[Assignment]) -> None:
        for each in dict.fromkeys(assignments):
            self._lead.pool.tell("rollout", each.engine, m.Recall(each.group, each.attempt))

    def _is_over(self) -> bool:
        """Whether all steps are done, and the last evaluations would see the last versions."""
        if not all(policy.ledger.done for policy in self.policies):
            return False
        if len(self.policies) == 1 or not self._lead.plan.evals:
            return True
        return all(
            policy.holds(index, policy.ledger.version)
            for policy in self.policies
            for index in policy.versions.engines or [0]
        )

    def _engines_are_needed(self) -> bool:
        """Whether they may have more to generate. Any policy's evaluation needs all policies."""
        if self.phase == "starting" or (len(self.policies) > 1 and self._lead.plan.evals):
            return True
        return any(policy.ledger.needs_engines for policy in self.policies)

    def _move_weights(self, over: bool) -> None:
        needed = self._engines_are_needed()
        for policy in self.policies:
            if over:
                policy.versions.published(policy.ledger.version, last=True)
            # No evaluation may begin on a new worker whose engine for another policy is still
            # further behind than training ever leaves one: the bound, plus the update under way.
            policy.versions.unfit = {
                index
                for other in self.policies
                for index in (policy.versions.engines if other is not policy else ())
                if not other.holds(index, other.ledger.version - other.plan.recipe.fresh_bound - 1)
            }
            policy.move_weights(self._now, needed)

    def _assign(self, active: list[PolicyCoordinator]) -> None:
        """Sends workers the groups that the ledger admits or continues."""
        first = active[0]
        for each in first.ledger.assign([e.ledger for e in self.policies if e is not first]):
            group, *_ = [policy.groups.started(each) for policy in active]
            self._lead.pool.tell("rollout", each.engine, m.Assign(group, each.attempt))
        if len(self.policies) == 1:
            self._recall(first.ledger.rebalance())

    def _feed_trainers(self, first: PolicyCoordinator) -> None:
        """Leases ready groups to the trainers, unless a checkpoint comes first."""
        if self._save_first(first):
            self._observe_saves(waiting=True)
        else:
            for policy in self.policies:
                policy.feed_trainer()

    def _save_first(self, first: PolicyCoordinator) -> bool:
        """Starts a checkpoint that is due. Returns whether the trainers must wait for it."""
        version = first.ledger.version
        if version == first.saved_version or not self._saves.is_due(self._now, version):
            return False
        is_timed = self._recipe.checkpoint.every is None
        if is_timed and first.turns and not first.turns.trainer_has_gpus:
            return False  # A timed one waits for the trainer's next turn.
        urgent = self._saves.is_urgent(self._now, version)
        # Between two steps, the copy to the host has a whole step's passes to hide behind.
        if self._trainers_are("pulling") and (urgent or not first.ledger.counts[State.LEASED]):
            self._save()
            return True
        return urgent

    def _observe_saves(self, waiting: bool) -> None:
        """`waiting` says that no trainer gets a lease, because a checkpoint comes first."""
        held = ("saving", "pulling") if waiting else ("saving",)
        self._saves.observe(
            self._now,
            writing=any(each.activity.saving for each in self.policies),
            holding=any(
                each.activity.trainer in held and each.ledger.counts[State.READY]
                for each in self.policies
            ),
        )

    def _trainers_are(self, *states: str) -> bool:
        """Whether every trainer is in one of these states, and none is writing a checkpoint."""
        activities = (policy.activity for policy in self.policies)
        return all(each.trainer in states and not each.saving for each in activities)

    def _save(self) -> None:
        """Checkpoints all policies at one moment, so that they agree on every group."""
        is_further = any(policy.ledger.version != policy.saved_version for policy in self.policies)
        in_trouble = self._failure or any(policy.is_diverging for policy in self.policies)
        for policy in self.policies:
            policy.save(healthy=is_further and not in_trouble)
        self._saves.began(self._now, max(policy.saved_version for policy in self.policies))

    def _finish_run(self) -> None:
        """Takes the next step of a normal end: checkpoint, export, and last evaluations."""
        policies = self.policies
        unsaved = any(policy.ledger.version != policy.saved_version for policy in policies)
        if unsaved and self._recipe.checkpoint.every != 0:
            if self._trainers_are("pulling"):
                self._save()
        elif all(policy.activity.trainer == "pulling" for policy in policies):
            self.phase = "finishing"
            for policy in policies:
                policy.export(final=True)
        elif self._trainers_are("exported") and not any(each.versions.due for each in policies):
            for policy in reversed(policies):
                policy.journal.publish_final()
            self.phase = "done"

    def _wind_down(self, stop: m.Stop) -> None:
        """Takes the next step of an early stop: halt, recall the groups, checkpoint, export."""
        self._drain(everyone=True)
        if self.phase == "starting" or any(e.activity.trainer == "loading" for e in self.policies):
            self.phase = "stopped"
            return
        for policy in self.policies:
            policy.halt()
        if not self._trainers_are("pulling", "exported"):
            return
        unexported = [
            e for e in self.policies if e.ledger.version and e.activity.trainer == "pulling"
        ]
        if not self._last_save_sent:
            held = any(any(map(e.ledger.running_on, e.membership.workers)) for e in self.policies)
            quiet_s = self._now - max(self._stopped_at, self._progress_at)
            waited_s = self._now - self._stopped_at
            if not held or quiet_s > HAND_BACK_QUIET_S or waited_s > HAND_BACK_S:
                self._last_save_sent = True
                self._save()
        elif stop.export and unexported:
            for policy in unexported:
                policy.export(final=False)
        else:
            self.phase = "stopped"


def _handler(handlers: dict[type[m.Message], m.Handler], message: m.Message) -> m.Handler:
    """The message's handler. A stray message is only logged, since it must not end the run."""
    if handler := handlers.get(type(message)):
        return handler
    return lambda peer, *_: logging.warning("ignored a stray %s from %s", type(message), peer)
