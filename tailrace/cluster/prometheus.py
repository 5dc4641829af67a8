"""The `/metrics` endpoint, on loopback."""

from collections.abc import Iterator
from typing import Self

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from tailrace.cluster.progress import Progress
from tailrace.core.errors import InputError
from tailrace.core.metrics import Totals

_AGE_BUCKETS = (0, 1, 2, 4, 8, 16, 32, 64)
_COUNTERS = {
    "generated_tokens": "Tokens generated for training.",
    "trained_tokens": "Tokens of committed steps.",
    "masked_tokens": "Tokens of stragglers that were too old to train.",
    "moved_groups": "Groups that an engine handed back unfinished.",
    "eval_tokens": "Tokens generated for evaluation.",
    "continued_trajectories": "Trained trajectories that span versions.",
    "nonfinite_steps": "Steps skipped for a gradient that was not finite.",
    "retries": "Groups tried again after an engine's error.",
}
_STEP_GAUGES = {
    "reward_mean": "Mean reward of the latest step.",
    "kl": "Estimated divergence from the reference policy in the latest step.",
    "entropy": "Mean negative log-probability of the latest step's tokens.",
    "clip_fraction": "Share of the latest step's tokens that were clipped.",
    "logprob_gap": "Mean difference between the trainer's and the engine's log-probabilities.",
    "grad_norm": "Norm of the latest gradient, before clipping.",
}


class MetricsServer(Collector):
    def __init__(self, port: int, progress: Progress) -> None:
        """Port 0 takes any that is free."""
        self._progress = progress
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, "127.0.0.1", registry)
        except OSError as error:
            raise InputError(
                f"metrics.port={port}: {error.strerror}; choose another, or 0 for any free one"
            ) from None
        self.url = f"http://127.0.0.1:{self._server.server_port}/metrics"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        status, step = self._progress.status, self._progress.last_step
        totals = status.totals if status else Totals()
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"tailrace_{name}", text, getattr(totals, name))
        version = status.version if status else 0
        yield GaugeMetricFamily("tailrace_version", "Steps committed.", version)
        for name, text in _STEP_GAUGES.items():
            if (value := getattr(step, name, None)) is not None:
                yield GaugeMetricFamily(f"tailrace_{name}", text, value)
        groups = GaugeMetricFamily("tailrace_groups", "Groups by state.", labels=["state"])
        drops = CounterMetricFamily("tailrace_dropped_groups", "Drops.", labels=["reason"])
        failures = CounterMetricFamily("tailrace_reward_failures", "Failed calls.", labels=["kind"])
        evals = GaugeMetricFamily("tailrace_eval_reward_mean", "Latest evaluation.", labels=["set"])
        restarts = CounterMetricFamily("tailrace_restarts", "Restarts.", labels=["role"])
        latest = {name: e.reward_mean for name, e in dict(self._progress.last_evals).items()}
        for family, values in (
            (groups, status.groups if status else {}),
            (drops, totals.drops),
            (failures, totals.reward_failures),
            (evals, latest),
            (restarts, dict(self._progress.restarts)),
        ):
            for label, value in values.items():
                if value is not None:
                    family.add_metric([label], value)
            yield family
        yield SummaryMetricFamily(
            "tailrace_weight_sync_seconds",
            "From the start of sending a version until every engine has verified it.",
            totals.weight_syncs,
            totals.weight_sync_s,
        )
        yield _age_histogram(totals.token_ages)


def _age_histogram(ages: dict[int, int]) -> Metric:
    buckets = [
        (str(limit), float(sum(count for age, count in ages.items() if age <= limit)))
        for limit in _AGE_BUCKETS
    ]
    return HistogramMetricFamily(
        "tailrace_token_age_versions",
        "Trained tokens by the versions between their sampling and their training.",
        [*buckets, ("+Inf", sum(ages.values()))],
        sum(age * count for age, count in ages.items()),
    )
