"""What a run reports: the metrics of its steps and evaluations, its totals, and its status.

A metric is declared once, as a field with `metric(...)`. The totals, Prometheus, the loggers and
the tables in docs/runs.md and docs/monitoring.md all follow from these declarations.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from statistics import fmean
from typing import Annotated, Any, Literal, get_type_hints

from msgspec import Struct, defstruct
from msgspec.structs import replace

from tailrace.core.records import Example, Outcome, Passage, Sampling, StopReason

Phase = Literal["starting", "running", "finishing", "done", "stopped"]
Seconds = dict[str, dict[str, float]]
"""Time by role and activity, summed over a role's processes."""


class metric(Struct, frozen=True):
    """Declares a field as a metric: `Annotated[int, metric("What it is.", kind="counter")]`."""

    text: str
    kind: Literal["counter", "gauge", "summary", "histogram"] | None = None
    """Its type in Prometheus, if it is exported. A step's counter is also summed in `Totals`."""
    name: str = ""
    """Its name in Prometheus, if that is not the field's."""
    by: str = ""
    """For a dict: what its keys are. This is its label in Prometheus, and its loggers' prefix."""
    logged_as: str = ""
    """The loggers' prefix, if that is not `by`."""
    total: str = ""
    """Its field in `Totals`, if that has another name."""


@cache
def declared(record: type) -> dict[str, metric]:
    """The metrics of a record by field, each with its `name` filled in."""
    return {
        field: replace(each, name=each.name or each.total or field)
        for field, hint in get_type_hints(record, include_extras=True).items()
        for each in getattr(hint, "__metadata__", ())
    }


class UpdateMetrics(Struct, frozen=True, kw_only=True):
    """What the trainer measured in a step. A mean over no computed token is None."""

    loss: Annotated[float | None, metric("The value of the loss.")]
    grad_norm: Annotated[
        float | None,
        metric("Gradient norm before clipping, as a mean over the step's updates.", kind="gauge"),
    ]
    lr: Annotated[float, metric("The learning rate.")]
    entropy: Annotated[
        float | None, metric("Mean negative log-probability of the sampled tokens.", kind="gauge")
    ]
    kl: Annotated[
        float | None,
        metric("Mean estimate of the divergence from the reference policy.", kind="gauge"),
    ]
    clip_fraction: Annotated[
        float, metric("Share of the trained tokens whose gradient a clip removed.", kind="gauge")
    ]
    logprob_gap: Annotated[
        float | None,
        metric("Mean absolute gap between trainer and engine log-probabilities.", kind="gauge"),
    ]
    computed_tokens: Annotated[int, metric("Tokens that went through the model, prompts included.")]
    micro_batches: Annotated[int, metric("Micro-batches that went through the model.")]
    nonfinite: Annotated[
        bool,
        metric(
            "The gradient was not finite, so the step did not change the weights.",
            kind="counter",
            total="nonfinite_steps",
        ),
    ]
    train_s: Annotated[float, metric("Seconds that the trainer computed, as a mean over ranks.")]
    zero_advantage_groups: Annotated[int, metric("Trained groups whose rewards were all equal.")]
    teacher_kl: Annotated[
        float | None,
        metric("Mean estimate of the divergence from the teacher, when sampled.", kind="gauge"),
    ] = None
    masked_fraction: Annotated[
        float, metric("Share of the computed tokens that a correction or a mask left out.")
    ] = 0.0
    value_loss: Annotated[
        float | None,
        metric("Half the critic's mean squared error; null without a critic.", kind="gauge"),
    ] = None
    explained_variance: Annotated[
        float | None,
        metric("Share of the returns' variance that the critic foresaw; 1 at best.", kind="gauge"),
    ] = None


# Steps and evaluations share these. Prometheus gets those of the steps.
_Finished = Annotated[float, metric("Share of the samples that ended by themselves.")]
_Turns = Annotated[float, metric("Mean number of turns in an episode.")]
_EXTRAS = metric(
    "Mean of each of the reward's other numbers.",
    kind="gauge",
    name="reward_extra_mean",
    by="name",
    logged_as="reward",
)
_SOURCES = metric(
    "Mean reward of each data_source.", kind="gauge", name="source_reward_mean", by="source"
)
_STOPS = metric("Episodes, by what ended them.", kind="counter", name="episodes", by="stop_reason")
_EVENTS = metric(
    "Events in episodes, such as tool calls.", kind="counter", name="episode_events", by="event"
)


class StepMetrics(UpdateMetrics, frozen=True, kw_only=True):
    """A line of `metrics.jsonl`. A new field needs a default, since stored lines lack it."""

    step: Annotated[int, metric("The step's number, from 1.")]
    elapsed_s: Annotated[float, metric("Seconds that the run has taken, over all its commands.")]
    step_s: Annotated[float, metric("Seconds since the step before.")]
    groups: Annotated[int, metric("Groups trained.")]
    samples: Annotated[int, metric("Samples trained.")]
    reward_mean: Annotated[float, metric("Mean reward of the trained samples.", kind="gauge")]
    reward_mean_unfiltered: Annotated[
        float, metric("Mean reward, with the filtered groups too.", kind="gauge")
    ]
    reward_extras: Annotated[dict[str, float], _EXTRAS]
    reward_failures: Annotated[int, metric("Failed calls of the reward in the trained groups.")]
    finished_fraction: _Finished
    dropped_groups: Annotated[int, metric("Groups dropped since the step before.")]
    generated_tokens: Annotated[int, metric("Tokens stored since the step before.")]
    trained_tokens: Annotated[int, metric("Tokens trained.", kind="counter")]
    masked_tokens: Annotated[int, metric("Tokens of stragglers, too old to train.", kind="counter")]
    length_trained: Annotated[float | None, metric("Mean episode length in fully trained groups.")]
    length_masked: Annotated[float | None, metric("Mean episode length in partly trained groups.")]
    length_dropped: Annotated[float | None, metric("Mean episode length in dropped groups.")]
    staleness_max: Annotated[int, metric("Age of the oldest trained token.")]
    staleness_mean: Annotated[float, metric("Mean age of the trained tokens.")]
    continued_trajectories: Annotated[
        int, metric("Trained trajectories with tokens of more than one version.", kind="counter")
    ]
    weights_transport: Annotated[str, metric("The weight transport in use.")]
    reward_by_source: Annotated[dict[str, float], _SOURCES] = {}
    stop_reasons: Annotated[dict[str, int], _STOPS] = {}
    events: Annotated[dict[str, int], _EVENTS] = {}
    turns_mean: _Turns = 1.0
    unfinished_tokens: Annotated[
        int, metric("Tokens trained before their episode had a reward.", kind="counter")
    ] = 0
    accepted_draft_tokens: Annotated[
        int,
        metric("Tokens for training that came from a draft, and so took no pass.", kind="counter"),
    ] = 0
    replayed_groups: Annotated[list[int], metric("The ids of the replayed groups.")] = []
    replayed_tokens: Annotated[int, metric("Tokens trained again in replays.", kind="counter")] = 0
    replay_staleness_max: Annotated[int | None, metric("Age of the oldest replayed token.")] = None


class EvalMetrics(Struct, frozen=True, kw_only=True):
    """A line of `evals.jsonl`: the result of one evaluation set for one version."""

    name: Annotated[str, metric("The evaluation set.")]
    version: Annotated[int, metric("The one version that made every token.")]
    reward_mean: Annotated[float | None, metric("Mean reward; null if every call failed.")]
    k: Annotated[int, metric("Samples of each row.")]
    avg_at_k: Annotated[float, metric("Share of the samples that passed.")]
    pass_at_k: Annotated[float, metric("Share of the rows with a sample that passed.")]
    rows: Annotated[int, metric("Rows evaluated.")]
    reward_failures: Annotated[int, metric("Failed calls of the reward.")]
    finished_fraction: _Finished
    tokens_mean: Annotated[float, metric("Mean number of tokens generated for a sample.")]
    sampling: Annotated[Sampling, metric("The temperature, top_p and top_k that were used.")]
    examples: Annotated[list[Example], metric("Three prompts with an answer and its reward.")]
    elapsed_s: Annotated[float, metric("The run's elapsed seconds when it ended.")] = 0.0
    skipped_rows: Annotated[int, metric("Rows skipped for being too long.")] = 0
    reward_extras: Annotated[dict[str, float], _EXTRAS] = {}
    reward_by_source: Annotated[dict[str, float], _SOURCES] = {}
    stop_reasons: Annotated[dict[str, int], _STOPS] = {}
    events: Annotated[dict[str, int], _EVENTS] = {}
    turns_mean: _Turns = 1.0


def breakdown(outcomes: list[Outcome]) -> dict[str, Any]:
    """Computes the fields that steps and evaluations share. A mean skips unscored samples."""
    scored = [(each, each.score.reward) for each in outcomes if each.score.reward is not None]
    return {
        "reward_extras": _means(pair for each, _ in scored for pair in each.score.extras.items()),
        "reward_by_source": _means((each.source, value) for each, value in scored if each.source),
        "stop_reasons": dict(Counter([each.stop_reason for each in outcomes])),
        "events": dict(sum((Counter(each.events) for each in outcomes if each.events), Counter())),
        "turns_mean": fmean([each.turns for each in outcomes]),
    }


def _means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}


STEP_COUNTERS = {f: each for f, each in declared(StepMetrics).items() if each.kind == "counter"}


def _summed_fields() -> Iterator[tuple[str, Any, Any]]:
    """The name, type and zero of each step counter's field in `Totals`."""
    types = get_type_hints(StepMetrics)
    for field, each in STEP_COUNTERS.items():
        summed = int if types[field] is bool else types[field]
        yield each.total or field, Annotated[summed, each], summed()


class Totals(defstruct("StepSums", _summed_fields()), Struct):  # type: ignore[misc]
    """Counts since the run began: the sum of each of `STEP_COUNTERS`, and these."""

    generated_tokens: Annotated[int, metric("Tokens generated for training.", kind="counter")] = 0
    eval_tokens: Annotated[int, metric("Tokens generated for evaluation.", kind="counter")] = 0
    retries: Annotated[int, metric("Groups retried after an engine's error.", kind="counter")] = 0
    moved_groups: Annotated[
        int, metric("Groups that an engine handed back unfinished.", kind="counter")
    ] = 0
    weight_syncs: int = 0
    """The count that goes with the summary below."""
    weight_sync_s: Annotated[
        float,
        metric(
            "From the start of a send of weights until its engines have them.",
            kind="summary",
            name="weight_sync_seconds",
        ),
    ] = 0.0
    engine_pause_s: Annotated[
        float,
        metric(
            "Time in which updates kept engines from decoding.",
            kind="counter",
            name="engine_pause_seconds",
        ),
    ] = 0.0
    seconds: Annotated[
        Seconds,
        metric(
            "Time of a role, summed over its processes.",
            kind="counter",
            name="role_seconds",
            by="role, state, activity",
        ),
    ] = {}
    drops: Annotated[
        dict[str, int],
        metric("Groups not trained.", kind="counter", name="dropped_groups", by="reason"),
    ] = {}
    reward_failures: Annotated[
        dict[str, int], metric("Failed calls of the reward.", kind="counter", by="kind")
    ] = {}
    token_ages: Annotated[
        dict[int, int],
        metric("Trained tokens by age.", kind="histogram", name="token_age_versions"),
    ] = {}


class SampleLine(Struct, frozen=True):
    """A sample as text in `examples.jsonl` or `evals/`, with all that rescoring it needs."""

    step: int
    group: int
    row: int
    state: str
    """"trained", "evaluated", "leased" until its step commits, or why it was dropped."""
    prompt: str
    passages: list[Passage]
    reward: float | None
    extras: dict[str, float]
    finished: bool
    failure: str
    traceback: str = ""
    notes: dict[str, str] = {}
    set: str | None = None
    """The evaluation set that the row belongs to."""
    source: str | None = None
    stop_reason: StopReason = "stop"
    text: str = ""
    tokens: list[int] = []
    messages: list[dict[str, Any]] = []
    info: dict[str, Any] = {}
    episode_score: dict[str, Any] | None = None
    """The score that the agent or environment itself returned."""
    reward_before: float | None = None
    """The original reward of a sample that was rescored."""
    turns: int = 1
    transcript: str | None = None
    raw_text: str | None = None
    version: int = 0
    steps: int = 0
    steps_per_epoch: float = 1.0
    images: list[str] = []
    """The files in the run's `images/` that the episode's policies were shown, in order."""
    answer: str | None = None
    """The row's right answer, as text."""


class Span(Struct, frozen=True):
    """What a role did from one time to another, in seconds."""

    role: str
    index: int
    activity: str
    start: float
    end: float


def is_waiting(activity: str) -> bool:
    return activity in ("idle", "asleep") or activity.startswith("waiting")


class RoleProcess(Struct, frozen=True):
    """A live process of the run, as listed in `processes.json`."""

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
    """A replaced role or a rollback, as a line of `restarts.jsonl`."""

    role: str
    """The role that was replaced, or "all" after a rollback."""
    cause: str
    version: int
    """The version from which the run went on."""
    rolled_back_steps: int = 0
    rolled_back_tokens: int = 0


class PolicyStatus(Struct, frozen=True):
    """The coordinator's view of one trained policy at one moment."""

    phase: Phase
    version: int
    all_trained: bool
    """Whether only the last checkpoint, export and evaluations remain."""
    groups: dict[str, int]
    totals: Totals
    stages: dict[str, str]
    """What each part of the pipeline (not only a scoring stage) does or waits for, in words."""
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
    """Seconds since the run last made progress."""
    blocking_stage: str
    """The key of `stages` that the other parts are waiting for."""
    still_training: list[str]
    """The policies of the run that have steps left."""
    crowding: str
    """A warning, once an engine has had to run fewer sequences than the recipe asks for."""
    first_evaluation: bool
    """Whether version 0 is being evaluated."""


class RunStatus(Struct, frozen=True):
    """The coordinator's view of a run at one moment, which the supervisor polls."""

    phase: Phase
    failure: str
    """Why the coordinator is stopping the run, if it is."""
    fatal: bool
    """True if a restart would not cure the failure."""
    losses: list[LostRole]
    engines: list[RoleProcess]
    working: list[int]
    """The engines that have made tokens."""
    wanted_engines: int | None
    """The number of engines that a command has asked for since the previous status."""
    policies: dict[str, PolicyStatus]
    warnings: list[str] = []
    """All that the coordinator has warned of so far. Each is shown once."""

    @property
    def lead(self) -> PolicyStatus:
        """The status of the first policy."""
        return next(iter(self.policies.values()))
