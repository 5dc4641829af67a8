"""The text of `/metrics`: each declared metric that has a `kind`, for each run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector

from tailrace.core.metrics import StepMetrics, Totals, declared, is_waiting, metric
from tailrace.core.records import FailureKind
from tailrace.core.roles import ROLES
from tailrace.monitoring.progress import Overview

Labels = dict[str, str]

_RECORDS = (Totals, StepMetrics, Overview)
FAMILIES = {
    **{each.name: each for record in _RECORDS for each in declared(record).values() if each.kind},
    "running": metric("1 from when the roles are up until the run ends.", kind="gauge"),
    "jobs": metric("The daemon's jobs.", kind="gauge", by="state"),
}
"""All that is exported, by name without the prefix `tailrace_`."""
_CLASSES: dict[str | None, Any] = {
    "counter": core.CounterMetricFamily,
    "gauge": core.GaugeMetricFamily,
    "summary": core.SummaryMetricFamily,
    "histogram": core.HistogramMetricFamily,
}
_AGE_BUCKETS = (0, 1, 2, 4, 8, 16, 32, 64)
_DROP_REASONS = ("filtered", "reward_failed", "timeout", "error", "stale", "too_long", "unused")
_RESTARTED_ROLES = ("all", *(name for name, role in ROLES.items() if role.on_loss == "replace"))


def exposition(runs: list[tuple[Labels, Overview]], jobs: Mapping[str, int]) -> bytes:
    """The metrics of these runs, which have the same label names, and the counts of `jobs`."""
    sources = [(labels, _values(run)) for labels, run in runs]
    return generate_latest(_Collector([({}, {"jobs": jobs}), *sources]))


def _values(run: Overview) -> dict[str, Any]:
    """The value of each family for one run. For a step's counter, that is its total."""
    totals, ages = run.counters, run.counters.token_ages
    values = {
        each.name: getattr(record, field)
        for record in filter(None, (run.last_step, totals, run))
        for field, each in declared(type(record)).items()
        if each.kind
    }
    buckets = [(str(top), sum(n for age, n in ages.items() if age <= top)) for top in _AGE_BUCKETS]
    buckets.append(("+Inf", sum(ages.values())))
    return values | {
        "running": run.phase in ("running", "finishing"),
        "bottleneck": {run.bottleneck: 1} if run.bottleneck else {},
        "weight_sync_seconds": (totals.weight_syncs, totals.weight_sync_s),
        "token_age_versions": (buckets, sum(age * n for age, n in ages.items())),
        "role_seconds": {
            (role, "waiting" if is_waiting(activity) else "busy", activity): seconds
            for role, spent in totals.seconds.items()
            for activity, seconds in spent.items()
        },
        # These start at 0, or `increase` would miss the first event of each kind.
        "dropped_groups": dict.fromkeys(_DROP_REASONS, 0) | totals.drops,
        "reward_failures": dict.fromkeys(get_args(FailureKind), 0) | totals.reward_failures,
        "restarts": dict.fromkeys(_RESTARTED_ROLES, 0) | run.restarts,
    }


@dataclass
class _Collector(Collector):
    """Groups values into families. A tuple holds several labels, or `add_metric`'s arguments."""

    sources: list[tuple[Labels, dict[str, Any]]]

    def collect(self) -> Iterable[core.Metric]:
        families: dict[str, Any] = {}
        for labels, values in self.sources:
            for name, value in values.items():
                each = FAMILIES[name]
                names = [*labels, *each.by.replace(",", " ").split()]
                new = _CLASSES[each.kind](f"tailrace_{name}", each.text, labels=names)
                for key, number in value.items() if each.by else [((), value)]:
                    if number is not None:
                        family = families.setdefault(name, new)
                        family.add_metric([*labels.values(), *_tuple(key)], *_tuple(number))
        return families.values()


def _tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
