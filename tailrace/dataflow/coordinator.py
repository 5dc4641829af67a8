"""The coordinator: it turns messages into events, and decisions into messages.

It has no socket and no clock; `service` supplies both. This file
has what they share: the workers, the start of each group, checkpoints and the run's phases.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import cast

from msgspec.structs import replace

from tailrace.core.metrics import Phase, Status
from tailrace.core.records import DEFAULT_POLICY, role_of, split_role
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.policy import PolicyCoordinator, PolicyStart
from tailrace.staleness.ledger import Assignment

CHECKPOINT_EVERY_S = 600.0
"""Unless `checkpoint.every` is set."""
HAND_BACK_QUIET_S, HAND_BACK_S = 3.0, 15.0
"""A stop waits for the tokens that workers have not sent yet: until none has come for the first
time, and for the second at most."""
_OWN_PAUSE_S = 1.0

Outbox = list[tuple[Peer, m.Message]]


class Coordinator:
    def __init__(self, seeds: Sequence[PolicyStart], now: float, incarnation: str = "") -> None:
        """The first is the run's own policy. Times are seconds since the command started."""
        self.phase: Phase = "starting"
        self._outbox: Outbox = []
        self.lanes = [PolicyCoordinator(seed, incarnation, self._post) for seed in seeds]
        self._main, self._recipe = self.lanes[0], seeds[0].plan.recipe
        self._by_policy = {lane.plan.policy: lane for lane in self.lanes}
        self._wanted_engines: int | None = None
        self._failure, self._fatal = "", False
        self._stop: m.Stop | None = None
        self._last_save_sent = self._undecided = False
        self._reporters: set[int] = set()
        """The workers that may have changed what they do since the last answer."""
        self._now = self._progress_at = self._ticked_at = self._saved_at = self._stopped_at = now

    def handle(self, peer: Peer, message: m.Message, now: float) -> Outbox:
        """Takes in one message and returns those to send."""
        self.hear(peer, [message], now)
        return self.answer()

    def hear(self, peer: Peer, messages: Sequence[m.Message], now: float) -> None:
        """Takes them in, and leaves the decisions to `answer`."""
        self._now = now
        if peer.role == "command":
            for message in messages:
                self._from_command(peer, message)
        elif peer.role == "pulse":
            for each in self.lanes:
                each.membership.heard(Peer("rollout", peer.number, peer.incarnation), now)
        elif lane := self._by_policy.get(peer.policy):
            if peer.role == "trainer":
                for message in messages:
                    self._from_trainer(lane, message)
            else:
                self._from_role(lane, Peer(peer.role, peer.number, peer.incarnation), messages)

    def answer(self) -> Outbox:
        """Decides once on all that it has heard, so a backlog makes each message cheaper."""
        if self._undecided or self._reporters:
            if self._undecided:
                self._advance()
            for lane in self.lanes:
                lane.timeline.note(self._now, self._reporters)
            self._reporters.clear()
        return self._take_outbox()

    def tick(self, now: float) -> Outbox:
        """Gives up silent workers, and stops the run if nothing has moved for too long."""
        pause, self._now, self._ticked_at = now - self._ticked_at, now, now
        if self.phase in ("done", "stopped"):
            return []
        # While the coordinator was itself suspended or busy, it could hear nobody.
        deaf_s = pause if pause > _OWN_PAUSE_S else 0
        self._progress_at = min(now, self._progress_at + deaf_s)
        self._stopped_at = min(now, self._stopped_at + deaf_s)
        for lane in self.lanes:
            lane.membership.excuse(deaf_s, now)
            lane.pool.check_heartbeats(now)
        starting = 0 if self._stop else self._main.time_to_start()
        if now - self._progress_at > self._recipe.stall_timeout_s + starting:
            self._stalled()
        self._advance()
        for lane in self.lanes:
            lane.timeline.settle(now)
        return self._take_outbox()

    def status(self) -> Status:
        quiet_s = self._now - self._progress_at
        others = {n: e.status(self.phase, self._now, quiet_s) for n, e in self._by_policy.items()}
        own, wanted, self._wanted_engines = others.pop(DEFAULT_POLICY), self._wanted_engines, None
        losses = [
            replace(loss, role=role_of(loss.role, name))
            for name, each in others.items()
            for loss in each.losses
            if loss.role != "rollout"
        ]
        return replace(
            own,
            failure=self._failure,
            fatal=self._fatal,
            losses=own.losses + losses,
            wanted_engines=wanted,
            others=others,
        )

    def _post(self, peer: Peer, message: m.Message) -> None:
        self._outbox.append((peer, message))

    def _take_outbox(self) -> Outbox:
        for lane in self.lanes:
            lane.journal.flush()
        outbox, self._outbox = self._outbox, []
        return outbox

    def _stalled(self) -> None:
        lane = next((each for each in self.lanes if each.blocking_stage() != "rollout"), self._main)
        limit, stage = self._recipe.stall_timeout_s, lane.blocking_stage()
        where = f"{role_of(stage, lane.plan.policy)}: {lane.stages()[stage]}"
        if stage == "trainer" or self._stop:
            self.phase = "stopped"  # No checkpoint will come.
        self._fail(f"no progress for {limit:g} s (run.stall_timeout_s), stalled in {where}", False)
        self._progress_at = self._now

    def _fail(self, cause: str, fatal: bool) -> None:
        self._failure, self._fatal = self._failure or cause, self._fatal or fatal
        self._begin_stop(m.Stop(export=fatal))

    def _begin_stop(self, stop: m.Stop) -> None:
        if self._stop is None:
            self._stop, self._stopped_at = stop, self._now

    # Events

    def _from_command(self, peer: Peer, message: m.Message) -> None:
        self._undecided = True
        match message:
            case m.Stop():
                self._begin_stop(message)
            case m.Watch():
                self._post(peer, m.Report(self.status()))
            case m.Replace(name, index, incarnation):
                role, policy = split_role(name)
                for lane in self.lanes if role == "rollout" else [self._by_policy[policy]]:
                    lane.pool.lose(role, index, "has ended")
                    lane.membership.expect(role, index, incarnation)
            case m.StartWithout(engine):
                for lane in self.lanes:
                    lane.membership.absent.discard(Peer("rollout", engine))
            case m.Join():
                place, *_ = [lane.membership.welcome() for lane in self.lanes]
                self._post(peer, m.Welcome(self._main.plan, place.number, place.incarnation))
            case m.Scale(engines):
                self._wanted_engines = engines
                self._post(peer, m.Ack())
            case m.GetWorkerState():
                over = self.phase == "done"
                self._post(
                    peer, m.WorkerState("over") if over else self._main.pool.inquire(message)
                )

    def _from_trainer(self, lane: PolicyCoordinator, message: m.Message) -> None:
        lane.from_trainer(message, self._now)
        if isinstance(message, m.Saved) and message.failure:
            self._last_save_sent, self._stop = True, m.Stop(export=False)
            self._fail(message.failure, fatal=True)
        self._progress_at, self._undecided = self._now, True

    def _from_role(
        self, lane: PolicyCoordinator, peer: Peer, messages: Sequence[m.Message]
    ) -> None:
        for kind, run in groupby(messages, type):
            if not issubclass(kind, m.Write):
                for message in run:
                    self._hear_report(lane, peer, message)
            elif lane.membership.knows(peer):
                self._progress_at, writes = self._now, cast("list[m.Write]", list(run))
                # Each stores the whole of a group, until it has ended and needs no replay.
                for each in self.lanes:
                    self._undecided |= each.groups.write(writes)

    def _hear_report(self, lane: PolicyCoordinator, peer: Peer, message: m.Message) -> None:
        if not lane.membership.knows(peer):
            return
        if lane.from_role(peer, message, self._now):
            self._progress_at = self._now
        self._undecided |= not isinstance(message, m.Heartbeat | m.Fetch)
        if peer.role == "rollout":
            self._reporters.add(peer.number)
        # At once, or the policies would disagree on whose writes count.
        self._share_losses()

    # Decisions

    def _advance(self) -> None:
        self._undecided = False
        for lane in self.lanes:
            if lane.groups.failure:
                self._fail(lane.groups.failure, fatal=True)
        if self.phase in ("done", "stopped"):
            return
        self._share_losses()
        if self._stop:
            self._wind_down(self._stop)
            return
        if self.phase == "starting":
            if any(lane.membership.absent for lane in self.lanes):
                return
            self.phase = "running"
            for lane in self.lanes:
                lane.journal.start(self._now)
        self._drain()
        over = self._is_over()
        self._move_weights(over)
        if over:
            self._finish_run()
        elif active := [lane for lane in self.lanes if not lane.ledger.done]:
            self._assign(active)
            self._lead_trainers(active[0])
        for lane in self.lanes:
            lane.feed_stages()

    def _share_losses(self) -> None:
        """A worker that one policy has given up is lost to all."""
        for lane in self.lanes if len(self.lanes) > 1 else ():
            for loss in [
                each for each in lane.membership.losses.values() if each.role == "rollout"
            ]:
                for other in self.lanes:
                    other.pool.lose(loss.role, loss.index, loss.cause)

    def _drain(self, everyone: bool = False) -> None:
        """Recalls the groups of draining workers, and lets go of those that hold nothing."""
        membership = self._main.membership
        for index in sorted(membership.workers if everyone else membership.draining):
            self._recall([each for lane in self.lanes for each in lane.ledger.drain(index)])
            if index in membership.draining and all(
                lane.pool.is_idle(index) for lane in self.lanes
            ):
                for lane in self.lanes:
                    lane.pool.lose("rollout", index, "")

    def _recall(self, assignments: list[Assignment]) -> None:
        for each in dict.fromkeys(assignments):
            self._main.pool.tell("rollout", each.engine, m.Recall(each.group, each.attempt))

    def _is_over(self) -> bool:
        """All steps are done, and the last evaluations would meet each policy's last version."""
        if not all(lane.ledger.done for lane in self.lanes):
            return False
        if len(self.lanes) == 1 or not self._main.plan.evals:
            return True
        return all(
            lane.holds(index, lane.ledger.version)
            for lane in self.lanes
            for index in lane.versions.engines or [0]
        )

    def _move_weights(self, over: bool) -> None:
        needed = any(lane.ledger.needs_engines for lane in self.lanes)
        needed |= len(self.lanes) > 1 and bool(self._main.plan.evals)
        for lane in self.lanes:
            if over:
                lane.versions.published(lane.ledger.version, last=True)
            # A worker that has just started may still have another policy's first weights.
            lane.versions.unfit = {
                index
                for other in self.lanes
                for index in (lane.versions.engines if other is not lane else ())
                if not other.holds(index, other.ledger.version - other.plan.recipe.fresh_bound - 1)
            }
            lane.move_weights(self._now, needed)

    def _assign(self, active: list[PolicyCoordinator]) -> None:
        lead = active[0]
        for each in lead.ledger.assign([lane.ledger for lane in self.lanes if lane is not lead]):
            group, *_ = [lane.groups.started(each) for lane in active]
            self._main.pool.tell("rollout", each.engine, m.Assign(group, each.attempt))
        if len(self.lanes) == 1:
            self._recall(lead.ledger.rebalance())

    def _lead_trainers(self, lead: PolicyCoordinator) -> None:
        every, version = self._recipe.checkpoint.every, lead.ledger.version
        if every is None:
            due = self._now - self._saved_at > CHECKPOINT_EVERY_S
        else:
            due = every > 0 and version % every == 0
        if due and version != lead.saved_version:
            # Trainers wait for the one before, rather than keep two copies in memory.
            if self._trainers_rest("pulling"):
                self._save()
        else:
            for lane in self.lanes:
                lane.feed_trainer()

    def _trainers_rest(self, *states: str) -> bool:
        activities = (lane.activity for lane in self.lanes)
        return all(each.trainer in states and not each.saving for each in activities)

    def _save(self) -> None:
        """All policies at one moment, so that their checkpoints agree on every group."""
        self._saved_at = self._now
        is_further = any(lane.ledger.version != lane.saved_version for lane in self.lanes)
        in_trouble = self._failure or any(lane.is_diverging for lane in self.lanes)
        for lane in self.lanes:
            lane.save(healthy=is_further and not in_trouble)

    def _finish_run(self) -> None:
        lanes = self.lanes
        unsaved = any(lane.ledger.version != lane.saved_version for lane in lanes)
        if unsaved and self._recipe.checkpoint.every != 0:
            if self._trainers_rest("pulling"):
                self._save()
        elif all(lane.activity.trainer == "pulling" for lane in lanes):
            self.phase = "finishing"
            for lane in lanes:
                lane.export(final=True)
        elif self._trainers_rest("exported") and not any(lane.versions.due for lane in lanes):
            for lane in reversed(lanes):
                lane.journal.publish_final()
            self.phase = "done"

    def _wind_down(self, stop: m.Stop) -> None:
        """Halt, take back what the workers hold, checkpoint, export."""
        self._drain(everyone=True)
        if self.phase == "starting" or any(e.activity.trainer == "loading" for e in self.lanes):
            self.phase = "stopped"
            return
        for lane in self.lanes:
            lane.halt()
        if not self._trainers_rest("pulling", "exported"):
            return
        unexported = [e for e in self.lanes if e.ledger.version and e.activity.trainer == "pulling"]
        if not self._last_save_sent:
            held = any(any(map(e.ledger.running_on, e.membership.workers)) for e in self.lanes)
            quiet_s = self._now - max(self._stopped_at, self._progress_at)
            waited_s = self._now - self._stopped_at
            if not held or quiet_s > HAND_BACK_QUIET_S or waited_s > HAND_BACK_S:
                self._last_save_sent = True
                self._save()
        elif stop.export and unexported:
            for lane in unexported:
                lane.export(final=False)
        else:
            self.phase = "stopped"
