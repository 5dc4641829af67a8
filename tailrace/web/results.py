"""The routes that show what a job has done: its settings, curves, timeline and samples."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from litestar import Response, get
from litestar.params import Parameter

from tailrace.core.errors import InputError, counted, shorten
from tailrace.core.metrics import Span
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.rundir import RunDir, decoded, read_lines
from tailrace.dataflow.activity import SHOWN_ENGINES
from tailrace.monitoring import samples
from tailrace.monitoring.comparison import Compared, Comparison, compare
from tailrace.monitoring.exporters import recent_spans
from tailrace.monitoring.history import RECENT_TRACE_BYTES, Extent, History
from tailrace.monitoring.progress import Overview, stored_overview
from tailrace.monitoring.settings import Setting
from tailrace.web import records
from tailrace.web.routing import JobId, Jobs, Offset, may_fail
from tailrace.web.thumbnails import thumbnail

MAX_POINTS, MAX_COMPARED = 500, 8
_TAIL_BYTES = 1 << 20
Step = Annotated[int, Parameter(ge=0, le=2**62)]
Policy = Annotated[str, Parameter()]
PageSize = Annotated[int, Parameter(ge=1, le=256)]


def result_routes(jobs: Jobs) -> list[Any]:
    """The routes of a job's figures. `policy` chooses one of a job's `policies`."""

    @get("/jobs/{id:int}/settings", **may_fail(404))
    def job_settings(id: JobId) -> list[Setting]:
        """Every key of the job's recipe, without secrets."""
        return list(jobs.settings(jobs.job(id)).values())

    @get("/jobs/{id:int}/overview", **may_fail(404))
    def job_overview(id: JobId, policy: Policy = DEFAULT_POLICY) -> Overview:
        """The latest figures of one policy. A job's `run` has those of the first."""
        job = jobs.job(id)
        if not (history := _history(job, policy)) or not job.run:
            raise records.NotFoundError(f"job {id} has not started")
        return job.run if policy == DEFAULT_POLICY else stored_overview(history.own)

    @get("/jobs/{id:int}/curves", **may_fail(404))
    def job_curves(id: JobId, policy: Policy = DEFAULT_POLICY) -> records.Curves:
        """The main figures of a job's steps and evaluations."""
        history = _history(jobs.job(id), policy)
        return curves(history) if history else records.Curves([], [])

    @get("/jobs/{id:int}/timeline", **may_fail(404))
    def job_timeline(
        id: JobId,
        seconds: Annotated[int, Parameter(ge=1, le=86_400)] = 60,
        policy: Policy = DEFAULT_POLICY,
    ) -> list[Span]:
        """What each role did in the last `seconds`."""
        job = jobs.job(id)
        if not (history := _history(job, policy)) or not job.run or history.last_step is not None:
            return []
        run = job.run if policy == DEFAULT_POLICY else stored_overview(history.own)
        return timeline(history.own, seconds) + ([] if job.has_ended else run.doing)

    @get("/compare", **may_fail(404))
    def compare_jobs(job: Annotated[list[int], Parameter()]) -> Comparison:
        """The settings in which jobs differ, and their results. Repeat `job` for each."""
        if not 2 <= len(job) <= MAX_COMPARED or not all(0 <= id <= 2**62 for id in job):
            raise InputError(f"give the ids of 2 to {counted(MAX_COMPARED, 'job')}")
        return compare(
            [
                Compared(f"{e.name} (job {e.id})", e.state, jobs.settings(e), e.history(), e.run)
                for e in map(jobs.job, job)
            ]
        )

    return [job_settings, job_overview, job_curves, job_timeline, compare_jobs]


def sample_routes(jobs: Jobs) -> list[Any]:
    """The routes of a job's samples, which come a page at a time."""

    @get("/jobs/{id:int}/samples/{step:int}", **may_fail(404))
    def job_samples(
        id: JobId,
        step: Step,
        policy: Policy = DEFAULT_POLICY,
        evaluation: Annotated[str | None, Parameter()] = None,
        only: Annotated[samples.Only, Parameter()] = "all",
        order: Annotated[samples.Order, Parameter()] = "written",
        offset: Offset = 0,
        limit: PageSize = 64,
    ) -> records.Samples:
        """Readable samples of one step, or of the set `evaluation` at that version."""
        extents: list[Extent] = []
        if (history := _history(jobs.job(id), policy)) and evaluation is None:
            extents = samples.of_step(history, step)
        elif history and evaluation:
            extents = samples.of_evaluation(history, evaluation, step)
        return records.Samples(step, *samples.page(extents, only, order, offset, limit))

    @get("/jobs/{id:int}/images/{name:str}", media_type="image/png", **may_fail(404))
    def job_image(id: JobId, name: Annotated[str, Parameter()]) -> Response[bytes]:
        """One of a sample's `images`, scaled down if it is large."""
        data = thumbnail(RunDir(jobs.job(id).run_dir).images, name)
        return Response(data, media_type="image/png", headers={"x-content-type-options": "nosniff"})

    return [job_samples, job_image]


def _history(job: records.Job, policy: str) -> History | None:
    """The files of one of the job's policies; None before the job has run."""
    if (history := job.history()) is None:
        return None
    if policy not in (policies := history.policies()):
        known = shorten(", ".join(policies), 200)
        raise records.NotFoundError(f"job {job.id} trains no such policy; it has {known}")
    return policies[policy]


def curves(history: History) -> records.Curves:
    steps = decoded(_spaced_lines(history.own.metrics), records.StepPoint)
    evals = decoded(read_lines(history.own.evals), records.EvalPoint)
    own = [each for each in steps if history.includes(each.step)]
    following = own[-1].step + 1 if own else 1
    return records.Curves(
        own,
        [each for each in evals if history.includes(each.version)],
        uncommitted_step=following if samples.of_step(history, following) else None,
    )


def timeline(run_dir: RunDir, seconds: float) -> list[Span]:
    """Returns the trace's last `seconds`, for the first few engines and the other roles."""
    spans = recent_spans(run_dir.trace, RECENT_TRACE_BYTES)
    end = max((each.end for each in spans), default=0)
    recent = [each for each in spans if each.end > end - seconds]
    engines = sorted({each.index for each in recent if each.role == "engine"})
    shown = {0, *engines[:SHOWN_ENGINES]}
    return [each for each in recent if each.index in shown]


def _spaced_lines(path: Path) -> list[bytes]:
    """Returns every line, or for a long file the first, the last and evenly spaced ones."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if (size := file.seek(0, os.SEEK_END)) <= _TAIL_BYTES:
            file.seek(0)
            return file.readlines()
        lines = [samples.line_at(file, size * n // MAX_POINTS) for n in range(MAX_POINTS)]
        file.seek(size - _TAIL_BYTES // 16)
        return list(dict.fromkeys(lines + file.readlines()[-1:]))
    return []
