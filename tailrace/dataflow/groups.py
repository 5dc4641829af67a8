"""A policy's groups from admission to their end, with the ledger and the store kept in step.

A group is `started` on an engine, and grows by the worker's `write`s. When its last episode is
scored it is dropped by a filter, or passes through the stages and becomes ready. It is then leased
to the trainer, and removed when the step commits. Under bootstrap, windows of it may be leased
before that.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import NamedTuple

from tailrace.core.checkpoint import InFlightGroup, Snapshot
from tailrace.core.errors import FatalError
from tailrace.core.metrics import UpdateMetrics
from tailrace.core.plan import PolicyPlan
from tailrace.core.processes import available_memory
from tailrace.core.recipe.methods import WITHOUT_COMPARISON
from tailrace.core.records import EpisodeRecord, Group, Outcome, Payload, Rejection, Segment
from tailrace.core.roles import ROLES, stage_roles
from tailrace.dataflow import messages as m
from tailrace.dataflow.journal import Journal
from tailrace.dataflow.stages import StageQueue
from tailrace.staleness.bootstrap import BootstrapLedger, make_ledger
from tailrace.staleness.curriculum import Curriculum, Replay
from tailrace.staleness.filters import Streak, Streaks, Subset, rejection, score_failures
from tailrace.staleness.ledger import Assignment, State
from tailrace.staleness.sets_limit import SetsLimit
from tailrace.staleness.store import Store, keep_only_policy, masked, outcome_for_policy
from tailrace.staleness.windows import cut_window, oldest_untrained, take_back, unsettled

MAX_GROUPS_PER_LEASE = 256
FAILURES_IN_A_ROW, STEPS_OF_DROPS = 64, 4
"""By default a run ends after 64 failed groups in a row. Filtered or skipped ones end it only once
they are also as many as 4 steps take."""
_FAILURES = ("reward_failed", "error", "timeout")


class PolicyStart(NamedTuple):
    """What a `PolicyCoordinator` starts from."""

    plan: PolicyPlan
    journal: Journal
    snapshot: Snapshot


class Groups:
    """Applies what happens to each group to the ledger, the store and the run's files."""

    def __init__(
        self, plan: PolicyPlan, journal: Journal, start: Snapshot, is_shared: bool
    ) -> None:
        """`is_shared` says that other policies play in the same episodes."""
        recipe = self._recipe = plan.recipe
        self._plan, self._is_shared = plan, is_shared
        self.stages = {name: StageQueue() for name in stage_roles(plan)}
        replayable = list(start.replayable) if start.scoring in (None, plan.scoring) else []
        self._curriculum, self._replay = Curriculum(plan, start), Replay(recipe, replayable)
        self._subset = Subset(recipe.sampling)
        self.ledger = make_ledger(
            self._curriculum,
            recipe.staleness.straggler,
            groups_per_step=recipe.train.groups_per_step,
            bound=recipe.fresh_bound,
            steps=plan.steps,
            version=start.version,
            step_tokens=recipe.train.step_tokens,
        )
        self.store = Store()
        self._sets = SetsLimit(recipe, available_memory(), self.held)
        self.failure = ""
        """Why the run must end: too many drops, or an error in a function of the user's."""
        self._journal, self._drops, self._failures = journal, Streaks(), Streaks()
        self._has_rewards = start.version > 0
        self._leased: dict[int, Group] = {}
        self._windows: dict[int, Group] = {}
        """The windows in this step, by their group."""
        self._drops_after_step: dict[int, tuple[str, str]] = {}
        """A group's line says whether its window was trained, which only the commit settles."""
        self._replays: list[Group] | None = None
        self._catching_up: dict[int, Group] = {}
        """Replayable groups that wait for a stage which did not run when they were trained."""
        self._restore(start)
        for group in replayable:
            self._catch_up(group)

    def _restore(self, start: Snapshot) -> None:
        """Takes back a checkpoint's groups. Those that were leased are ready again."""
        dropped = sum(start.account.totals.drops.values())
        self.ledger.counts[State.DROPPED] = dropped
        self.ledger.counts[State.COMMITTED] = start.admitted - dropped - len(start.flights)
        for flight in start.flights:
            group = flight.group
            if self._is_scored_anew(group, start.scoring):
                _forget_scores(group)
            self.store.restore(group)
            whole = self.store.is_whole(group.id)
            self.ledger.restore(group.id, group.row, flight.deadline, flight.masked, whole)
            if whole:
                self._pass_on(group.id)

    def _is_scored_anew(self, group: Group, scoring: int | None) -> bool:
        """Whether a restored group is scored again; `scoring` is its old reward's fingerprint.

        Plain answers are, if the reward has changed or only some were scored (an outside judge may
        have changed too). An agent must run again to be scored, so its episodes are only if the
        reward has changed and the group is unfinished.
        """
        is_whole = all(each.outcome for each in group.episodes)
        if self._recipe.agent.is_set:
            return not is_whole and scoring != self._plan.scoring
        return not is_whole or scoring not in (None, self._plan.scoring)

    def in_flight(self) -> list[InFlightGroup]:
        """Copies of the groups in flight, as if nothing were leased in this step."""
        flights = []
        for id, entry in self.ledger.entries.items():
            group, deadline = self.store.copy(id), entry.deadline
            if window := self._windows.get(id):
                take_back(group, window)
                deadline = self.ledger.version
            if id in self._drops_after_step:
                _forget_scores(group)
            flights.append(InFlightGroup(group, deadline, entry.masked))
        return flights

    def held(self) -> list[Group]:
        """Those in flight, and those that may be trained again."""
        return [*(self.store[id] for id in self.ledger.entries), *self._replay.groups]

    def snapshot(self) -> Snapshot:
        """A copy of the state for a checkpoint, which later events do not change."""
        return Snapshot(
            version=self.ledger.version,
            admitted=self.ledger.admitted,
            flights=self.in_flight(),
            account=deepcopy(self._journal.state()),
            scoring=self._plan.scoring,
            planned=list(self._curriculum.planned),
            estimates=self._curriculum.estimates.saved(),
            replayable=list(self._replay.groups),
        )

    def started(self, assignment: Assignment) -> Group:
        """The group to send to its worker, with every token that is already stored of it."""
        if (id := assignment.group) not in self.store:
            greedy = self._recipe.algorithm.advantage == "remax"
            self.store.open(id, assignment.row, self._curriculum.sizes.pop(id), baseline=greedy)
        self.store[id].engine = assignment.engine
        self.failure = self.failure or self._curriculum.failure
        return self.store[id]

    def write(self, messages: Iterable[m.Write | m.Appends]) -> bool:
        """Stores a worker's writes, and returns whether a group has left its engine.

        No other write changes a decision. Those of an outdated attempt are ignored.
        """
        accepts, store, left = self.ledger.accepts, self.store, False
        for each in messages:
            # Not a `match`, which would cost more than most of these writes do.
            if isinstance(each, m.Appends):
                made = store.extend(each.rows, accepts, self._plan.policy)
                self._journal.totals.generated_tokens += made
            elif not accepts(group := each.group, each.attempt):
                continue
            elif type(each) is m.Begin:
                store.begin(
                    group, each.episode, each.trajectory, each.policy, each.prompt, each.images
                )
            elif type(each) is m.Scored:
                left |= self._score(group, each.episode, each.outcome, each.veto)
            elif type(each) is m.Append:
                self._append(group, each.episode, each.trajectory, each.segment)
            elif type(each) is m.Called:
                store.remember(group, each.episode, each.key, each.result)
            elif type(each) is m.Retract:
                store[group].episodes[each.episode].trajectories[each.trajectory].retract(each.kept)
            else:
                self._take_back(group, each)
                left = True
        return left

    def _append(self, group: int, episode: int, trajectory: int, segment: Segment) -> None:
        grown = self.store.append(group, episode, trajectory, segment)
        if grown and grown.policy == self._plan.policy and segment.version is not None:
            self._journal.totals.generated_tokens += segment.length
            if segment.columns:
                self.failure = self.failure or self._sets.failure_after(segment)

    def _score(self, group: int, episode: int, outcome: Outcome, veto: Rejection | None) -> bool:
        if self._is_shared:
            outcome = self._outcome_for_policy(outcome, self.store[group].episodes[episode])
        if self.store.score(group, episode, outcome) and outcome.score.failure:
            self._journal.reward_failed(outcome.score)
        if veto:
            self._drop(group, veto.reason, veto.detail)
        elif self.store.is_whole(group):
            self._finish(group)
        else:
            return False
        return True

    def _take_back(self, group: int, message: m.Write) -> None:
        """Handles a group that its worker has returned or abandoned: it waits, or is dropped."""
        match message:
            case m.Returned():
                self._journal.totals.moved_groups += 1
                self.ledger.interrupt(group)
            case m.Abandon(_, _, reason, detail, retry):
                entry = self.ledger.entries[group]
                entry.failures += 1
                if retry and entry.failures <= self._recipe.rollout.retries:
                    self._journal.totals.retries += 1
                    self.ledger.interrupt(group)
                else:
                    self._drop(group, reason, detail)

    def add_columns(self, stage: str, group: int, columns: dict[str, list[Payload]]) -> None:
        """Stores a stage's result, or ends the run if that does not fit the group's tokens."""
        replayable = self._catching_up.get(group)
        trajectories = (replayable or self.store[group]).trajectories()
        for column in ROLES[stage].columns(self._recipe):
            arrays = columns.get(column.name, [])
            if [len(e) for e in arrays] != [e.sampled * column.width for e in trajectories]:
                self.failure = self.failure or (
                    f"the stage {stage} must return the column {column.name!r} as an array for "
                    f"each trajectory, with {column.width} per token that the policy sampled"
                )
                return
            for trajectory, values in zip(trajectories, arrays, strict=True):
                trajectory.set_column(column.name, values)
        if replayable:
            self._catch_up(self._catching_up.pop(group))
        else:
            self._pass_on(group)

    def lease(self) -> m.Lease | None:
        """The next groups for the trainer, if any. Groups to train again go in the first lease."""
        if self._catching_up:
            return None
        version, leased, replays = self.ledger.version, {}, []
        oldest = version - self._recipe.fresh_bound
        for group in self.ledger.lease(MAX_GROUPS_PER_LEASE):
            whole, is_masked = self.store[group], self.ledger.entries[group].masked
            whole.value = self._curriculum.estimates.value(whole.row)
            leased[group] = masked(whole, oldest) if is_masked else unsettled(whole)
        self._leased |= leased
        if leased:
            self._journal.leased(version + 1, [self.store[each] for each in leased])
        leased = leased or self._cut_windows()
        if self._replays is None:
            with self._users_code():
                replays = self._replay.draw(version)
            self._replays = replays
        if not (leased or replays or self.ledger.step_is_whole):
            return None
        return m.Lease(version, list(leased.values()), self.ledger.step_is_whole, replays)

    def _cut_windows(self) -> dict[int, Group]:
        """The next windows of this step. They come last, since until then a group may finish."""
        ledger, recipe, windows = self.ledger, self._recipe, dict[int, Group]()
        if not isinstance(ledger, BootstrapLedger):
            return windows
        skips = recipe.reward.on_failure == "skip"
        for id in ledger.due():
            if len(windows) == MAX_GROUPS_PER_LEASE:
                break
            if window := cut_window(self.store[id], ledger.version, recipe.fresh_bound, skips):
                windows[id] = self._windows[id] = window
            ledger.postpone(id, oldest_untrained(self.store[id]), has_window=bool(window))
        return windows

    def commit(self, metrics: UpdateMetrics, now: float) -> None:
        """Ends a step: records its groups as trained, and lets the sampler learn from them."""
        ids = self.ledger.commit()
        groups, trained_as = list(map(self.store.remove, ids)), list(map(self._leased.pop, ids))
        version, replays, self._replays = self.ledger.version, self._replays or [], None
        windows, self._windows = list(self._windows.values()), {}
        self._journal.committed(version, groups, trained_as, windows, replays, metrics, now)
        while self._drops_after_step:
            id, why = self._drops_after_step.popitem()
            self._drop(id, *why)
        if isinstance(self.ledger, BootstrapLedger):
            self.ledger.discount(self.store.scored_share)
        # Sorted, so that the order in which groups finished does not affect later prompts.
        groups.sort(key=lambda each: each.id)
        for group in groups:
            self._curriculum.observe(group, version)
        self._replay.add(groups, version)
        for streaks in (self._drops, self._failures):
            streaks.forget(next(iter(self.ledger.entries), self.ledger.admitted))
        self._drop_stale()

    def _finish(self, group: int) -> None:
        """Drops a group whose episodes are all scored, or passes it on to be trained."""
        self.store.compact(group)
        self._drop_other_policies(group)
        whole = self.store[group]
        failure = self._score_failures(whole)
        rejected = rejection(whole, self._recipe.algorithm)
        if failure is not None and not (rejected and rejected.reason in _FAILURES):
            self._count_failure(group, failure, "failed")
        if rejected:
            self._drop(group, rejected.reason, rejected.detail)
        else:
            if self._recipe.sampling.keep:
                with self._users_code():
                    self._subset.choose(whole)
            self.ledger.generated(group)
            self._pass_on(group)

    def _score_failures(self, group: Group) -> str | None:
        """Gives failed episodes the lowest reward, and returns the first cause if all failed.

        A group in which all failed is left to be dropped, unless the advantage can learn from it.
        """
        scores = [each.outcome.score for each in group.episodes if each.outcome]
        failed = [each.reward for each in scores].count(None)
        self._has_rewards |= (has_rewards := failed < len(scores))
        if not failed:
            return None
        teaches = self._has_rewards and self._recipe.algorithm.advantage in WITHOUT_COMPARISON
        if self._recipe.reward.on_failure == "lowest" and (has_rewards or teaches):
            score_failures(group)
        return None if has_rewards else scores[0].detail

    def _outcome_for_policy(self, outcome: Outcome, episode: EpisodeRecord) -> Outcome:
        """The outcome with this policy's reward, unless the episode did not call this policy."""
        if all(t.policy != self._plan.policy for t in episode.trajectories):
            return outcome
        return outcome_for_policy(outcome, self._plan.reward_field, self._recipe.agent.limit_reward)

    def _drop_other_policies(self, group: int) -> None:
        if self._is_shared or self._recipe.agent.is_set:
            keep_only_policy(self.store[group], self._plan.policy)

    def _next_stage(self, group: Group) -> str | None:
        """The first stage with a column that the group lacks."""
        for stage in self.stages:
            for column in ROLES[stage].columns(self._recipe):
                if any(column.is_missing_in(e) for t in group.trajectories() for e in t.segments):
                    return stage
        return None

    def _catch_up(self, group: Group) -> None:
        """Sends a replayable group to the next stage that it needs, ahead of all new groups."""
        if stage := self._next_stage(group):
            self._catching_up[group.id] = group
            self.stages[stage].add(m.StageTask(stage, group.id, group))

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        """Turns an error in the user's code into an orderly end of the run, with a checkpoint."""
        try:
            yield
        except FatalError as error:
            self.failure = self.failure or str(error)

    def _pass_on(self, group: int) -> None:
        """A whole group goes to the next stage that it needs, and after the last is ready."""
        if stage := self._next_stage(self.store[group]):
            task = m.StageTask(stage, group, self.store[group])
            self.stages[stage].add(task, self.ledger.entries[group].deadline)
        else:
            is_masked, whole = self.ledger.entries[group].masked, self.store[group]
            tokens = whole.trained_tokens() if self._recipe.train.step_tokens else 0
            self.ledger.finish(group, whole.newest_version() if is_masked else 0, tokens)
            self._drop_stale()

    def _drop_stale(self) -> None:
        for group in self.ledger.stale():
            self._drop(group, "stale", "no token is within staleness.bound")

    def _drop(self, group: int, reason: str, detail: str) -> None:
        if group in self._windows:
            self.ledger.generated(group)
            self._drops_after_step[group] = reason, detail
            return
        self.ledger.drop(group)
        self._drop_other_policies(group)
        if reason == "filtered":
            self._curriculum.observe(self.store[group], self.ledger.version)
        else:
            self._curriculum.observe_waste(self.store[group], self.ledger.version)
        self._journal.dropped(self.ledger.version + 1, self.store.remove(group), reason, detail)
        if reason in _FAILURES:
            self._count_failure(group, detail, "were dropped")
        usual = max(FAILURES_IN_A_ROW, STEPS_OF_DROPS * self._recipe.train.groups_per_step)
        nothing_trained = self.ledger.done and self.ledger.version == 0
        streak = self._drops.add(group, detail)
        if streak.length >= (self._recipe.rollout.max_drops_in_a_row or usual) or nothing_trained:
            self._give_up(streak, "were dropped")

    def _count_failure(self, group: int, detail: str, fate: str) -> None:
        streak = self._failures.add(group, detail)
        if streak.length >= (self._recipe.rollout.max_drops_in_a_row or FAILURES_IN_A_ROW):
            self._give_up(streak, fate)

    def _give_up(self, streak: Streak, fate: str) -> None:
        counts = ", ".join(f"{n} {why}" for why, n in self._journal.totals.drops.items())
        whose = f" for {self._plan.policy}" * self._is_shared
        self.failure = self.failure or (
            f"{streak.length} groups in a row {fate}{whose} (in all: {counts or 'no drop'}); "
            f"first cause: {streak.cause}"
        )


def _forget_scores(group: Group) -> None:
    """Has the group's episodes run and scored again, but for those that a window has settled."""
    for episode in group.episodes:
        if not episode.settled:
            episode.outcome = None
            episode.use = "train" if episode.use == "spare" else episode.use
