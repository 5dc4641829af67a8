"""The figures that a run reports. `docs/runs.md` defines each."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any, Literal

from msgspec import Struct

from tailrace.core.records import Example, Outcome, Passage, Sampling, StopReason


class UpdateMetrics(Struct, frozen=True, kw_only=True):
    """What the trainer measured in a step. A mean over no computed token is None."""

    loss: float | None
    grad_norm: float | None
    lr: float
    entropy: float | None
    kl: float | None
    clip_fraction: float
    logprob_gap: float | None
    computed_tokens: int
    micro_batches: int
    nonfinite: bool
    train_s: float
    zero_advantage_groups: int
    masked_fraction: float = 0.0


def breakdown(outcomes: list[Outcome]) -> dict[str, Any]:
    """The fields that steps and evaluations share. A mean is over the samples that have it."""
    scored = [(each, each.score.reward) for each in outcomes if each.score.reward is not None]
    return {
        "reward_extras": _means(pair for each, _ in scored for pair in each.score.extras.items()),
        "reward_by_source": _means((each.source, value) for each, value in scored if each.source),
        "stop_reasons": dict(Counter(each.stop_reason for each in outcomes)),
        "events": dict(sum((Counter(each.events) for each in outcomes if each.events), Counter())),
        "turns_mean": fmean(each.turns for each in outcomes),
    }


def _means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}


class StepMetrics(UpdateMetrics, frozen=True, kw_only=True):
    """A line of `metrics.jsonl`."""

    step: int
    elapsed_s: float
    step_s: float
    groups: int
    samples: int
    reward_mean: float
    reward_mean_unfiltered: float
    reward_extras: dict[str, float]
    reward_failures: int
    finished_fraction: float
    dropped_groups: int
    generated_tokens: int
    trained_tokens: int
    masked_tokens: int
    length_trained: float | None
    length_masked: float | None
    length_dropped: float | None
    staleness_max: int
    staleness_mean: float
    continued_trajectories: int
    weights_transport: str
    reward_by_source: dict[str, float] = {}
    stop_reasons: dict[str, int] = {}
    events: dict[str, int] = {}
    turns_mean: float = 1.0
    replayed_groups: list[int] = []
    replayed_tokens: int = 0
    replay_staleness_max: int | None = None


class EvalMetrics(Struct, frozen=True, kw_only=True):
    """A line of `evals.jsonl`."""

    name: str
    version: int
    reward_mean: float | None
    k: int
    avg_at_k: float
    pass_at_k: float
    rows: int
    reward_failures: int
    finished_fraction: float
    tokens_mean: float
    sampling: Sampling
    examples: list[Example]
    elapsed_s: float = 0.0
    skipped_rows: int = 0
    reward_extras: dict[str, float] = {}
    reward_by_source: dict[str, float] = {}
    stop_reasons: dict[str, int] = {}
    events: dict[str, int] = {}
    turns_mean: float = 1.0


class SampleLine(Struct, frozen=True):
    """A line of `examples.jsonl` or of `evals/`. With its row, it can be scored again."""

    step: int
    group: int
    row: int
    state: str
    """"trained", "evaluated", or why it was dropped."""
    prompt: str
    passages: list[Passage]
    reward: float | None
    extras: dict[str, float]
    finished: bool
    failure: str
    traceback: str = ""
    notes: dict[str, str] = {}
    set: str | None = None
    """The evaluation set that has the row."""
    source: str | None = None
    stop_reason: StopReason = "stop"
    text: str = ""
    tokens: list[int] = []
    messages: list[dict[str, Any]] = []
    info: dict[str, Any] = {}
    episode_score: dict[str, Any] | None = None
    """What the episode itself returned."""
    reward_before: float | None = None
    """Once it was scored again."""
    turns: int = 1
    transcript: str | None = None
    raw_text: str | None = None
    version: int = 0
    steps: int = 0
    steps_per_epoch: float = 1.0


class Span(Struct, frozen=True):
    """What a role did from one time to another, in seconds."""

    role: str
    index: int
    activity: str
    start: float
    end: float


Seconds = dict[str, dict[str, float]]
"""Time by role and activity, summed over a role's processes."""


def is_waiting(activity: str) -> bool:
    return activity == "idle" or activity.startswith("waiting")


class Totals(Struct):
    """Counts since the run began."""

    generated_tokens: int = 0
    trained_tokens: int = 0
    replayed_tokens: int = 0
    masked_tokens: int = 0
    eval_tokens: int = 0
    continued_trajectories: int = 0
    nonfinite_steps: int = 0
    retries: int = 0
    moved_groups: int = 0
    weight_syncs: int = 0
    weight_sync_s: float = 0.0
    engine_pause_s: float = 0.0
    seconds: Seconds = {}
    drops: dict[str, int] = {}
    reward_failures: dict[str, int] = {}
    token_ages: dict[int, int] = {}
    stop_reasons: dict[str, int] = {}
    events: dict[str, int] = {}


class RoleProcess(Struct, frozen=True):
    """An entry of `processes.json`."""

    role: str
    index: int
    pid: int
    host: str


class LostRole(Struct, frozen=True):
    """A role that the coordinator no longer listens to. Without a cause, it was drained."""

    role: str
    index: int
    incarnation: str
    cause: str


class Restart(Struct, frozen=True):
    """A line of `restarts.jsonl`."""

    role: str
    """The one that was replaced, or "all" after a rollback."""
    cause: str
    version: int
    """From which the run went on."""
    rolled_back_steps: int = 0
    rolled_back_tokens: int = 0


Phase = Literal["starting", "running", "finishing", "done", "stopped"]


class PolicyStatus(Struct, frozen=True):
    """The coordinator's view of one trained policy at one moment."""

    phase: Phase
    version: int
    all_trained: bool
    """No step is left: only the last checkpoint, export and evaluations."""
    groups: dict[str, int]
    totals: Totals
    stages: dict[str, str]
    """What each stage is doing or waiting for, in words."""
    new_steps: list[StepMetrics]
    new_evals: list[EvalMetrics]
    """The lines written since the previous status."""
    examples: list[Example]
    """Samples of the latest step."""
    first_examples: list[Example]
    first_reward_failure: str
    serving: list[int]
    """The engines that hold weights and are not being drained."""
    new_spans: list[Span]
    open_spans: list[Span]
    quiet_s: float
    """Since anything last moved."""
    blocking_stage: str
    """The stage that the others are waiting for."""
    still_training: list[str]
    """The policies of the run that have steps left."""
    crowding: str
    """A warning, once an engine has had to run fewer sequences than the recipe asks for."""
    first_evaluation: bool
    """Version 0 is being evaluated, which happens once."""


class RunStatus(Struct, frozen=True):
    """The coordinator's view of a run at one moment, which the supervisor polls."""

    phase: Phase
    failure: str
    """Why the coordinator is stopping the run, if it is."""
    fatal: bool
    """A restart would not help."""
    losses: list[LostRole]
    engines: list[RoleProcess]
    working: list[int]
    """The engines that have made tokens."""
    wanted_engines: int | None
    """Asked for since the previous status."""
    policies: dict[str, PolicyStatus]

    @property
    def lead(self) -> PolicyStatus:
        """The status of the first policy."""
        return next(iter(self.policies.values()))
