"""The text that `tailrace jobs` and `tailrace status` print."""

import time

from tailrace.core.errors import shorten
from tailrace.monitoring.formatting import duration, problem_counts
from tailrace.web.records import Job


def table_lines(jobs: list[Job]) -> list[str]:
    if not jobs:
        return ["No jobs; `tailrace submit RECIPE` adds one."]
    rows = [("ID", "NAME", "STATE", "STEP", "REWARD", "TIME", "")]
    for job in jobs:
        step = job.run and job.run.last_step
        reward = f"{step.reward_mean:.3f}" if step else ""
        note = "" if job.state in ("done", "cancelled") else shorten(job.summary, 60)
        rows.append(
            (str(job.id), shorten(job.name, 24), job.state, _steps(job), reward, _time(job), note)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def status_lines(job: Job, title: str) -> list[str]:
    rows, run = {}, job.run
    if run:
        rows["step"] = f"{_steps(job)} in {_time(job)}"
    if run and (step := run.last_step):
        filtered = step.reward_mean_unfiltered != step.reward_mean
        before = f" ({step.reward_mean_unfiltered:.3f} before filtering)" * filtered
        rows["reward"] = f"{step.reward_mean:.3f}{before}"
        rows["token age"] = (
            f"mean {step.staleness_mean:.1f}, max {step.staleness_max}, bound {run.bound}"
        )
        rows["eval"] = ", ".join(f"{n} {r:.3f}" for n, r in run.evals.items() if r is not None)
    if run and not run.has_ended:
        rows["tokens/s"] = f"{run.generated_per_s:,.0f} generated, {run.trained_per_s:,.0f} trained"
        rows["engines"] = str(run.engines)
        rows |= {"scoring" if name == "reward" else name: text for name, text in run.stages.items()}
    if run:
        rows["groups"] = ", ".join(
            f"{count} {state}" for state, count in run.groups.items() if count
        )
        restarts = ", ".join(f"{count} {role}" for role, count in run.restarts.items())
        rows["trouble"] = "; ".join(
            problem_counts(run.counters) + [f"restarts: {restarts}"] * bool(restarts)
        )
    rows["output"] = job.run_dir
    details = [f"  {name:<11}{text}" for name, text in rows.items() if text]
    return [f"{title}: {job.state}", job.summary, *details]


def _steps(job: Job) -> str:
    return f"{job.run.version}/{job.run.steps}" if job.run else ""


def _time(job: Job) -> str:
    if job.started_at is None or job.state == "queued":
        return ""
    return duration(max(0, (job.ended_at or time.time()) - job.started_at))
