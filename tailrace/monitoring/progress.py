"""A policy's progress as the supervisor follows it, and its overview in `status.json`."""

import time
from collections import Counter, deque
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tailrace.core import metrics
from tailrace.core.errors import InputError
from tailrace.core.plan import Launch
from tailrace.core.rundir import FORMAT, RunDir, decoded, read_description, read_json, read_lines
from tailrace.monitoring.bottleneck import Shares, find_bottleneck, is_loading

STALE_S = 30.0
WINDOW_S, WINDOW_STEPS = 30.0, 3
"""Rates and shares cover this many seconds or this many steps, whichever is longer."""


class Overview(Struct, frozen=True, kw_only=True):
    """`status.json`: a run's latest state, for `tailrace status`, the dashboard and `/metrics`."""

    format: int = FORMAT
    phase: metrics.Phase | Literal["placing", "failed"]
    started_at: float
    """When the latest command started. Times are seconds since 1970."""
    earlier_s: float = 0.0
    """How long the run had taken before that."""
    updated_at: Annotated[
        float,
        metrics.metric(
            "When the run last reported.", kind="gauge", name="updated_timestamp_seconds"
        ),
    ]
    bottleneck: Annotated[
        str, metrics.metric("1 for what limits the run.", kind="gauge", by="stage")
    ] = ""
    summary: str = ""
    version: Annotated[int, metrics.metric("Steps committed.", kind="gauge")] = 0
    steps: Annotated[
        int, metrics.metric("Steps that the run is to have.", kind="gauge", name="steps_planned")
    ] = 0
    bound: Annotated[
        int, metrics.metric("Highest token age allowed.", kind="gauge", name="staleness_bound")
    ] = 0
    engines: Annotated[int, metrics.metric("Engines that are serving.", kind="gauge")] = 0
    max_engines: int = 0
    has_reward: bool = True
    """False in a pure distillation, where every reward is 0."""
    generated_per_s: float = 0.0
    trained_per_s: float = 0.0
    quiet_s: Annotated[
        float,
        metrics.metric(
            "Time since the run last made progress.", kind="gauge", name="quiet_seconds"
        ),
    ] = 0.0
    groups: Annotated[
        dict[str, int], metrics.metric("Groups in each state.", kind="gauge", by="state")
    ] = {}
    stages: dict[str, str] = {}
    """As in `PolicyStatus`: every part of the pipeline, not only the scoring stages."""
    shares: metrics.Seconds = {}
    """Each activity's share of each role's recent time."""
    doing: list[metrics.Span] = []
    counters: metrics.Totals = msgspec.field(default_factory=metrics.Totals)
    """Totals that include rolled-back work, and so never fall."""
    restarts: Annotated[
        dict[str, int],
        metrics.metric('Roles that were replaced; "all" is a rollback.', kind="counter", by="role"),
    ] = {}
    last_step: metrics.StepMetrics | None = None
    evals: Annotated[
        dict[str, float | None],
        metrics.metric(
            "Mean reward of the latest evaluation.", kind="gauge", name="eval_reward_mean", by="set"
        ),
    ] = {}

    @property
    def elapsed_s(self) -> float:
        """How long the run has taken, over all its commands."""
        return self.earlier_s + self.updated_at - self.started_at

    @property
    def has_ended(self) -> bool:
        return self.phase in ("done", "stopped", "failed")

    @property
    def is_silent(self) -> bool:
        """Whether the run has stopped reporting without having ended."""
        return not self.has_ended and time.time() - self.updated_at > STALE_S

    def as_ended(self, phase: Literal["done", "stopped", "failed"], summary: str) -> "Overview":
        """A copy for a run that has ended, with nothing under way."""
        idle = replace(self, doing=[], engines=0, generated_per_s=0.0, trained_per_s=0.0)
        return replace(idle, phase=phase, summary=summary, bottleneck="", quiet_s=0.0)

    def current_summary(self) -> str:
        """The summary, or a warning if the run has stopped reporting."""
        if not self.is_silent:
            return self.summary
        silence = time.time() - self.updated_at
        return f"No word for {silence:.0f} s: its command or coordinator is stuck or was killed."


def read_overview(run_dir: RunDir) -> Overview | None:
    try:
        return read_json(run_dir.status, Overview)
    except InputError:
        return None


def stored_overview(run_dir: RunDir) -> Overview:
    """`status.json`, or for a run without one what its other files tell. Raises InputError."""
    if run := read_overview(run_dir):
        return run
    stored, written_at = read_description(run_dir), run_dir.description.stat().st_mtime
    steps = list(decoded(read_lines(run_dir.metrics), metrics.StepMetrics))
    return Overview(
        phase="done" if run_dir.is_finished else "stopped",
        summary="Done." if run_dir.is_finished else "Stopped.",
        started_at=written_at,
        updated_at=written_at + (steps[-1].elapsed_s if steps else 0),
        version=len(steps),
        steps=stored.steps,
        bound=stored.recipe.staleness.bound,
        has_reward=stored.recipe.has_reward,
        counters=metrics.Totals(
            generated_tokens=run_dir.generated(),
            trained_tokens=sum(each.trained_tokens for each in steps),
        ),
        last_step=steps[-1] if steps else None,
    )


def elapsed_before(run_dir: RunDir) -> float:
    """How long a run has taken so far, also if it was killed before it could report that."""
    run = read_overview(run_dir)
    last = decoded(deque(read_lines(run_dir.metrics), maxlen=1), metrics.StepMetrics)
    return max([run.elapsed_s if run else 0.0, *(each.elapsed_s for each in last)])


def advanced(total: Any, now: Any, before: Any) -> Any:
    """`total + now - before`, for numbers and for dicts and structs of them."""
    if isinstance(now, Struct):
        fields = map(msgspec.structs.astuple, (total, now, before))
        return type(now)(*map(advanced, *fields))
    if isinstance(now, dict):
        total, before = total or {}, before or {}
        return total | {key: advanced(total.get(key), now[key], before.get(key)) for key in now}
    return (total or 0) + (now - (before or 0))


class Progress:
    """Gathers one policy's statuses into counters, rates and its first and latest results."""

    def __init__(self, earlier: Overview | None = None) -> None:
        self.status: metrics.PolicyStatus | None = None
        self.stopping = False
        self.first_step: metrics.StepMetrics | None = None
        self.last_step: metrics.StepMetrics | None = None
        self.recent: deque[metrics.StepMetrics] = deque(maxlen=40)
        self.steps_with_signal = 0
        self.first_evals: dict[str, metrics.EvalMetrics] = {}
        self.last_evals: dict[str, metrics.EvalMetrics] = {}
        self.restarts = Counter(earlier.restarts if earlier else {})
        self.counters = earlier.counters if earlier else metrics.Totals()
        self._training: metrics.Seconds = {}
        """The time spent in steady training; see `shares_of_training`."""
        self._training_steps = 0
        self._totals: metrics.Totals | None = None if earlier else metrics.Totals()
        self._window: deque[tuple[float, metrics.Totals]] = deque()

    def recall(self, run_dir: RunDir) -> None:
        """Reads the results so far from the run's files, on a resume or after a rollback."""
        self.first_evals, self.last_evals, self.first_step, self.last_step = {}, {}, None, None
        if self.status:
            self._totals = None
        for line in deque(read_lines(run_dir.metrics), maxlen=1):
            self.first_step = self.last_step = msgspec.json.decode(line, type=metrics.StepMetrics)
            self.steps_with_signal += has_signal(self.last_step)
        for line in read_lines(run_dir.evals):
            self._evaluated(msgspec.json.decode(line, type=metrics.EvalMetrics))

    def _evaluated(self, result: metrics.EvalMetrics) -> None:
        self.first_evals.setdefault(result.name, result)
        self.last_evals[result.name] = result

    def update(self, status: metrics.PolicyStatus, stopping: bool) -> None:
        was_training, spent = self.status and _is_training(self.status), self.counters.seconds
        self.status, self.stopping = status, stopping
        for step in status.new_steps:
            self.first_step, self.last_step = self.first_step or step, step
            self.recent.append(step)
            self.steps_with_signal += has_signal(step)
        for result in status.new_evals:
            self._evaluated(result)
        self.counters = advanced(self.counters, status.totals, self._totals or status.totals)
        self._totals = status.totals
        if was_training and _is_training(status) and not stopping:
            self._training = advanced(self._training, self.counters.seconds, spent)
            self._training_steps += len(status.new_steps)
        now, window = time.monotonic(), self._window
        if is_loading(status) or status.first_evaluation:
            window.clear()
        elif not window or now - window[-1][0] >= 1:
            window.append((now, self.counters))
            while now - window[0][0] > max(WINDOW_S, WINDOW_STEPS * self._step_s):
                window.popleft()

    def shares_of_training(self) -> Shares:
        """The shares without loading, the first evaluation and the end; empty after few steps."""
        return Shares(self._training if self._training_steps >= WINDOW_STEPS else {}, {})

    @property
    def _step_s(self) -> float:
        return self.last_step.step_s if self.last_step else 0.0

    def overview(self, launch: Launch) -> Overview:
        status, counters, plan = self.status, self.counters, launch.plan
        assert status is not None
        began, before = self._window[0] if self._window else (0.0, counters)
        seconds = max(time.monotonic() - began, 1.0)
        shares = Shares(counters.seconds, before.seconds)
        # Until its first step a trainer waits for rollouts, whatever limits the run later.
        usable = shares if self.recent else Shares({}, {})
        bottleneck = find_bottleneck(status, usable, self._step_s)
        return Overview(
            phase=status.phase,
            started_at=launch.started_at,
            earlier_s=launch.earlier_s,
            updated_at=time.time(),
            bottleneck=bottleneck.stage,
            summary="Stopping with a checkpoint." if self.stopping else bottleneck.sentence,
            version=status.version,
            steps=plan.steps,
            bound=plan.recipe.staleness.bound,
            engines=len(status.serving),
            max_engines=plan.placement.max_engines,
            has_reward=plan.recipe.has_reward,
            generated_per_s=(counters.generated_tokens - before.generated_tokens) / seconds,
            trained_per_s=(counters.trained_tokens - before.trained_tokens) / seconds,
            quiet_s=status.quiet_s,
            groups=status.groups,
            stages=status.stages,
            shares=shares.by_role,
            doing=[since_1970(each, launch) for each in status.open_spans],
            counters=counters,
            restarts=dict(self.restarts),
            last_step=self.last_step,
            evals={name: each.reward_mean for name, each in self.last_evals.items()},
        )


def has_signal(step: metrics.StepMetrics) -> bool:
    """Whether the step had anything to learn from."""
    return step.zero_advantage_groups < step.groups or step.teacher_kl is not None


def _is_training(status: metrics.PolicyStatus) -> bool:
    return not (is_loading(status) or status.first_evaluation or status.all_trained)


def since_1970(span: metrics.Span, launch: Launch) -> metrics.Span:
    return replace(span, start=launch.origin + span.start, end=launch.origin + span.end)
