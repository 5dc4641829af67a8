"""Finding, in a run's latest results, why it learns nothing or measures nothing."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tailrace.core.errors import counted, shorten
from tailrace.core.metrics import EvalMetrics, StepMetrics
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.rundir import decoded
from tailrace.monitoring import samples
from tailrace.monitoring.history import History, whole
from tailrace.monitoring.progress import Overview, has_signal, stored_overview

WINDOW_STEPS, FEWEST_STEPS = 10, 3
"""The latest 10 steps are judged; of a run that is under way, only once there are 3."""
FAILED_IN_TRAINING, FAILED_IN_EVALUATION = 0.1, 0.01
"""The shares of failed samples from which a run is flagged."""
FAILED_CALLS = 0.9
"""High, since a tool may rightly raise for what the model asks."""
_LATEST_EVALUATIONS = 32
_FIX_THE_REWARD = (
    "The failed samples have the traceback. Fix the code, or after timeouts raise "
    "reward.timeout_s; `tailrace check RECIPE` tries the reward on each set."
)
Line = TypeVar("Line")


class Concern(Struct, frozen=True, kw_only=True):
    """A sign that a run is unhealthy, although it may go on without an error."""

    title: str
    cause: str
    remedy: str
    step: int
    """The step, or for an evaluation the version, whose samples show it."""
    set: str | None = None
    only: samples.Only = "failed"
    """Which of those samples show it."""
    policy: str = DEFAULT_POLICY

    def __str__(self) -> str:
        whose = "" if self.policy == DEFAULT_POLICY else f" (policy {self.policy})"
        return f"{self.title}{whose}: {self.cause} {self.remedy}"


def concerns(history: History, run: Overview) -> list[Concern]:
    """Judges every policy of a job. It reads only the ends of the files."""
    found = []
    for name, policy in history.policies().items():
        steps = _last(policy.own.metrics, StepMetrics, WINDOW_STEPS)
        steps = [each for each in steps if policy.includes(each.step)]
        own = list(_of_evaluations(policy))
        if len(steps) >= (1 if run.has_ended else FEWEST_STEPS):
            its_run = run if name == DEFAULT_POLICY else stored_overview(policy.own)
            own += [*_of_failures(policy, steps, its_run), *_of_tools(steps), *_of_gradients(steps)]
            own += _of_signal(policy, steps, run)
        found += [replace(each, policy=name) for each in own]
    return found


def _of_evaluations(history: History) -> Iterator[Concern]:
    results = _last(history.own.evals, EvalMetrics, _LATEST_EVALUATIONS)
    latest = {each.name: each for each in results if history.includes(each.version)}
    for name, result in latest.items():
        failed, total = result.reward_failures, result.rows * result.k
        if failed and failed >= FAILED_IN_EVALUATION * total:
            first = samples.first_failure(samples.of_evaluation(history, name, result.version))
            effect = "it has no result" if result.reward_mean is None else "its result is skewed"
            yield Concern(
                title="Evaluations fail",
                cause=f"{failed:,} of the {total:,} samples of {name} failed at version "
                f"{result.version}, so {effect}.{_quote_failure(first)}",
                remedy=f"See that the set has the columns that the reward reads. {_FIX_THE_REWARD}",
                step=result.version,
                set=name,
            )


def _of_failures(history: History, steps: list[StepMetrics], run: Overview) -> Iterator[Concern]:
    failed = sum(each.reward_failures for each in steps)
    # `samples` leaves out those that were skipped for their failure.
    total = sum(sum(each.stop_reasons.values()) or each.samples for each in steps)
    # A group whose samples have all failed is dropped, and is then in no step's failures.
    dropped = run.counters.drops.get("reward_failed", 0)
    ended = dropped + run.groups.get("committed", 0)
    if failed >= FAILED_IN_TRAINING * total > 0:
        cause = f"{failed:,} of {total:,} samples failed in {_name_steps(steps)}."
        suspects = [each.step for each in steps if each.reward_failures]
    elif dropped >= FAILED_IN_TRAINING * ended > 0:
        cause = f"{dropped:,} of {ended:,} groups were dropped because all their samples failed."
        suspects = [each.step for each in steps if each.dropped_groups]
    else:
        return
    for step in reversed(suspects):
        if first := samples.first_failure(samples.of_step(history, step)):
            cause += _quote_failure(first)
            break
    if suspects:
        yield Concern(title="Rewards fail", cause=cause, remedy=_FIX_THE_REWARD, step=step)


def _of_tools(steps: list[StepMetrics]) -> Iterator[Concern]:
    calls = sum(each.events.get("tool_call", 0) for each in steps)
    failed = sum(e.events.get(name, 0) for e in steps for name in ("tool_error", "tool_timeout"))
    if failed >= FAILED_CALLS * calls > 0:
        yield Concern(
            title="Tools fail",
            cause=f"{failed:,} of {calls:,} calls raised or timed out in {_name_steps(steps)}.",
            remedy="The samples have the errors, and logs/rollout-N.log the tracebacks.",
            step=steps[-1].step,
            only="all",
        )


def _of_gradients(steps: list[StepMetrics]) -> Iterator[Concern]:
    if len(skipped := [each.step for each in steps if each.nonfinite]) > 1:
        yield Concern(
            title="Steps are skipped",
            cause=f"The gradient was not finite in {len(skipped)} of {_name_steps(steps)}.",
            remedy="Lower train.lr, and look for huge rewards or a fault in a loss of your own.",
            step=skipped[-1],
            only="all",
        )


def _of_signal(history: History, steps: list[StepMetrics], run: Overview) -> Iterator[Concern]:
    if any(map(has_signal, steps)):
        return
    reward, last = fmean(each.reward_mean for each in steps), steps[-1].step
    cause = (
        f"In {_name_steps(steps)}, all samples of each prompt had the same reward ({reward:.3g} on "
        "average), so every advantage was zero."
    )
    with history.own.metrics.open("rb") as file:
        first = next(decoded(file, StepMetrics), steps[0])
    if has_signal(first) and reward > first.reward_mean:
        if run.phase == "done":
            return  # It has learned what there was to learn.
        remedy = f"The reward has risen from {first.reward_mean:.3g}: stop, or use harder prompts."
    else:
        remedy = (
            "Compare the samples with their right answers: the reward may not recognise the "
            "model's format, or the prompts are too hard or too easy. Give partial credit, or "
            "raise rollout.group_size or rollout.temperature."
        )
        if (ended := fmean(each.finished_fraction for each in steps)) < 0.5:
            remedy += f" {1 - ended:.0%} of the answers were cut off; raise rollout.max_new_tokens."
    yield Concern(title="Nothing is learned", cause=cause, remedy=remedy, step=last, only="all")


def _name_steps(steps: list[StepMetrics]) -> str:
    return f"the last {counted(len(steps), 'step')}" if len(steps) > 1 else f"step {steps[0].step}"


def _quote_failure(failure: str) -> str:
    failure = re.sub(r"/\S+/(?=[^/\s]+:\w+ failed)", "", failure)  # The folder of the user's code.
    return f" The first failure: {shorten(failure, 500).rstrip('.')}." if failure else ""


def _last(path: Path, kind: type[Line], count: int) -> list[Line]:
    """The last `count` lines of a file."""
    size, length, lines = whole(path).stop, 1 << 14, []
    with suppress(FileNotFoundError), path.open("rb") as file:
        while True:
            file.seek(max(0, size - length))
            lines = file.readlines()
            if len(lines) > count + 1 or length >= size:
                break
            length *= 4
    return list(decoded(lines[-count - 1 :], kind))[-count:]
