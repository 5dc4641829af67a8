"""Runs as Prometheus metrics. `docs/monitoring.md` lists them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tailrace.core.metrics import is_waiting
from tailrace.core.records import FailureKind
from tailrace.core.roles import ROLES
from tailrace.monitoring.progress import Overview

Labels = dict[str, str]

_AGE_BUCKETS = (0, 1, 2, 4, 8, 16, 32, 64)
_DROP_REASONS = ("filtered", "reward_failed", "timeout", "error", "stale", "too_long", "unused")
_RESTARTED_ROLES = ("all", *(name for name, role in ROLES.items() if role.on_loss == "replace"))
_COUNTERS = {
    "generated_tokens": "Tokens generated for training.",
    "trained_tokens": "Tokens of committed steps.",
    "replayed_tokens": "Tokens that were trained again.",
    "masked_tokens": "Tokens of stragglers that were too old to train.",
    "moved_groups": "Groups that an engine handed back unfinished.",
    "eval_tokens": "Tokens generated for evaluation.",
    "continued_trajectories": "Trained trajectories that span versions.",
    "nonfinite_steps": "Steps skipped for a gradient that was not finite.",
    "retries": "Groups tried again after an engine's error.",
}
_STEP_GAUGES = {
    "reward_mean": "Mean reward of the latest step.",
    "reward_mean_unfiltered": "Mean reward of the latest step, with the filtered groups.",
    "kl": "Estimated divergence from the reference policy in the latest step.",
    "entropy": "Mean negative log-probability of the latest step's tokens.",
    "clip_fraction": "Share of the latest step's tokens that were clipped.",
    "logprob_gap": "Mean difference between the trainer's and the engine's log-probabilities.",
    "grad_norm": "Norm of the latest gradient, before clipping.",
}
_FAMILIES = {
    **{name: ("counter", text) for name, text in _COUNTERS.items()},
    **{name: ("gauge", text) for name, text in _STEP_GAUGES.items()},
    "dropped_groups": ("counter", "Groups that were not trained."),
    "reward_failures": ("counter", "Calls of the reward that failed."),
    "episodes": ("counter", "Episodes of the trained groups, by what ended them."),
    "episode_events": ("counter", "Tool calls, cuts and the like in those episodes."),
    "source_reward_mean": ("gauge", "Mean reward of the latest step by data source."),
    "reward_extra_mean": ("gauge", "Mean of a reward's other number in the latest step."),
    "restarts": ("counter", 'Roles that were replaced; "all" is a rollback.'),
    "role_seconds": ("counter", "Time of each role, summed over its processes."),
    "engine_pause_seconds": ("counter", "Time in which updates kept engines from decoding."),
    "version": ("gauge", "Steps committed."),
    "steps_planned": ("gauge", "Steps that the run is to have."),
    "staleness_bound": ("gauge", "The most versions that a trained token may be old."),
    "engines": ("gauge", "Engines that are serving."),
    "running": ("gauge", "1 from when the roles are up until the run ends."),
    "quiet_seconds": ("gauge", "Since anything last moved."),
    "updated_timestamp_seconds": ("gauge", "When the run last reported."),
    "bottleneck": ("gauge", "1 for the stage that limits the run."),
    "groups": ("gauge", "Groups by state."),
    "eval_reward_mean": ("gauge", "Mean reward of the latest evaluation."),
    "weight_sync_seconds": ("summary", "From the start of a send until its engines have it."),
    "token_age_versions": ("histogram", "Trained tokens by the versions since their sampling."),
    "jobs": ("gauge", "The daemon's jobs by state."),
}


class _Sample(NamedTuple):
    family: str
    value: float | None
    labels: Labels = {}  # noqa: RUF012 - never changed
    suffix: str = ""


class _Families(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, sample: _Sample, labels: Labels) -> None:
        kind, text = _FAMILIES[sample.family]
        name, suffix = f"tailrace_{sample.family}", "_total" if kind == "counter" else sample.suffix
        if sample.value is not None:
            family = self._families.setdefault(name, Metric(name, text, kind))
            family.add_sample(name + suffix, labels | sample.labels, sample.value)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())


def exposition(runs: list[tuple[Labels, Overview]], jobs: Mapping[str, int]) -> bytes:
    families = _Families()
    for sample in _by("jobs", "state", jobs):
        families.add(sample, {})
    for labels, run in runs:
        for sample in _samples(run):
            families.add(sample, labels)
    registry = CollectorRegistry()
    registry.register(families)
    return generate_latest(registry)


def _samples(run: Overview) -> Iterator[_Sample]:
    counters = run.counters
    yield from (_Sample(name, getattr(counters, name)) for name in _COUNTERS)
    yield from (_Sample(name, getattr(run.last_step, name, None)) for name in _STEP_GAUGES)
    yield _Sample("version", run.version)
    yield _Sample("steps_planned", run.steps)
    yield _Sample("staleness_bound", run.bound)
    yield _Sample("engines", run.engines)
    yield _Sample("running", run.phase in ("running", "finishing"))
    yield _Sample("quiet_seconds", run.quiet_s)
    yield _Sample("updated_timestamp_seconds", run.updated_at)
    yield _Sample("bottleneck", 1 if run.bottleneck else None, {"stage": run.bottleneck})
    yield _Sample("engine_pause_seconds", counters.engine_pause_s)
    yield _Sample("weight_sync_seconds", counters.weight_syncs, suffix="_count")
    yield _Sample("weight_sync_seconds", counters.weight_sync_s, suffix="_sum")
    yield from _by("groups", "state", run.groups)
    yield from _by("eval_reward_mean", "set", run.evals)
    yield from _by("dropped_groups", "reason", counters.drops, _DROP_REASONS)
    yield from _by("reward_failures", "kind", counters.reward_failures, get_args(FailureKind))
    yield from _by("episodes", "stop_reason", counters.stop_reasons)
    yield from _by("episode_events", "event", counters.events)
    if run.last_step:
        yield from _by("source_reward_mean", "source", run.last_step.reward_by_source)
        yield from _by("reward_extra_mean", "name", run.last_step.reward_extras)
    yield from _by("restarts", "role", run.restarts, _RESTARTED_ROLES)
    for role, spent in counters.seconds.items():
        for activity, seconds in spent.items():
            state = "waiting" if is_waiting(activity) else "busy"
            yield _Sample(
                "role_seconds", seconds, {"role": role, "state": state, "activity": activity}
            )
    yield from _ages(counters.token_ages)


def _by(
    family: str, label: str, values: Mapping[str, float | None], known: tuple[str, ...] = ()
) -> Iterator[_Sample]:
    """The `known` start at 0, or `increase` would miss the first of each."""
    for key, value in {**dict.fromkeys(known, 0), **values}.items():
        yield _Sample(family, value, {label: key})


def _ages(ages: dict[int, int]) -> Iterator[_Sample]:
    family, count = "token_age_versions", sum(ages.values())
    for limit in _AGE_BUCKETS:
        within = sum(tokens for age, tokens in ages.items() if age <= limit)
        yield _Sample(family, within, {"le": str(limit)}, "_bucket")
    yield _Sample(family, count, {"le": "+Inf"}, "_bucket")
    yield _Sample(family, count, suffix="_count")
    yield _Sample(family, sum(age * tokens for age, tokens in ages.items()), suffix="_sum")
