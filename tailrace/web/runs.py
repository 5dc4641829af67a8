"""The dashboard without a daemon: of one `tailrace train`, or of the folders of `tailrace view`."""

import secrets
import signal
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import closing
from importlib.metadata import version
from typing import Any, Literal, Self

import msgspec
from msgspec.structs import replace

from tailrace.core.errors import InputError, describe
from tailrace.core.plan import LOOPBACK
from tailrace.core.processes import catching_signals
from tailrace.core.rundir import RunDir, run_names, write_private
from tailrace.monitoring.exporters import exposition
from tailrace.monitoring.history import History
from tailrace.monitoring.monitor import PolicyMonitor
from tailrace.monitoring.progress import Overview, stored_overview
from tailrace.monitoring.settings import Setting, run_settings
from tailrace.monitoring.terminal import print_lines
from tailrace.web import records
from tailrace.web.records import Job, job_of
from tailrace.web.server import Server

LAST_LOOK_S = 5.0
"""How long `tailrace train` waits at most for an open page to fetch the run's last state."""
_POLL_S = 0.05


class StoredRuns:
    """Presents run directories as the jobs 1, 2 and so on. It only reads them."""

    def __init__(self, run_dirs: Sequence[RunDir]) -> None:
        self._run_dirs, self._names = run_dirs, run_names(run_dirs)

    def info(self) -> records.Info:
        return records.Info(version("tailrace"), daemon=False, read_only=True)

    def jobs(self, limit: int) -> list[Job]:
        return [self.job(id) for id in range(1, len(self._run_dirs) + 1)]

    def search(self, text: str, offset: int, limit: int) -> records.JobPage:
        found = [
            job
            for job in self.jobs(0)
            if text.lower() in job.name.lower() or text.lower() in (str(job.id), job.state)
        ]
        return records.JobPage(found[offset : offset + limit], len(found))

    def job(self, id: int) -> Job:
        if not 1 <= id <= (count := len(self._run_dirs)):
            has = "only job 1" if count == 1 else f"the jobs 1 to {count}"
            raise records.NotFoundError(f"this server has {has}")
        run_dir = self._run_dirs[id - 1]
        return replace(job_of(run_dir, self._overview(run_dir)), id=id, name=self._names[id - 1])

    def settings(self, job: Job) -> dict[str, Setting]:
        return run_settings(History.of_run(RunDir(job.run_dir)))

    def metrics(self) -> bytes:
        jobs = self.jobs(0)
        labels = [{"job_id": str(e.id), "job_name": e.name} if jobs[1:] else {} for e in jobs]
        return exposition([(at, e.run) for at, e in zip(labels, jobs, strict=True) if e.run], {})

    def _overview(self, run_dir: RunDir) -> Overview:
        return stored_overview(run_dir)


def view(run_dirs: Sequence[RunDir], port: int) -> None:
    """Serves these runs on loopback until a signal comes. The token is stored nowhere."""
    from tailrace.web.app import make_app

    runs, token = StoredRuns(run_dirs), secrets.token_urlsafe(32)
    for job in runs.jobs(0):
        runs.settings(job)  # It refuses a folder that is not a run's.
    try:
        server = Server(LOOPBACK, port)
    except OSError as error:
        raise InputError(f"--port {port}: {error.strerror}; choose another") from None
    with closing(server), catching_signals() as signals:
        server.serve(lambda: make_app(runs, token, open_metrics=False))
        print_lines([records.link(server.url, token), "Open this link. Ctrl-C ends the server."])
        while not signals:
            time.sleep(2 * _POLL_S)


class RunServer(StoredRuns):
    """Serves the run of one `tailrace train` on loopback, as job 1.

    An open page holds a request to `/jobs/1/end`, which is answered when the run ends. The page
    closes it once it has fetched the last state, and only for that does the command wait.
    """

    def __init__(self, port: int, run_dir: RunDir) -> None:
        super().__init__([run_dir])
        self._run_dir, self._token = run_dir, records.token_for(run_dir.token)
        self._monitor: PolicyMonitor | None = None
        self._started_at = time.time()
        self._signals: list[int] = []
        self._last: Overview | None = None
        self._pages = 0
        try:
            self._server = Server(LOOPBACK, port)
        except OSError as error:
            raise InputError(
                f"metrics.port={port}: {error.strerror}; choose another, or 0 for any free one"
            ) from None
        self.metrics_url = f"{self._server.url}/metrics"

    def __enter__(self) -> Self:
        self._server.serve(self._app)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        run, deadline = self._overview(self._run_dir), time.monotonic() + LAST_LOOK_S
        if isinstance(error, Exception):
            run = run.as_ended("failed", describe(error))
        elif not run.has_ended:
            phase: Literal["stopped", "done"] = "stopped" if error else "done"
            run = run.as_ended(phase, f"{phase.capitalize()}.")
        self._last = run
        with closing(self._server):
            while self._pages and time.monotonic() < deadline:
                time.sleep(_POLL_S)

    def lines(self) -> list[str]:
        """Returns the addresses to print. The token is shown on a terminal, never in a log."""
        url, path = self._server.url, self._run_dir.token
        link = records.link(url, self._token) if sys.stdout.isatty() else f"{url} (token: {path})"
        return [f"metrics  {self.metrics_url}", f"watch    {link}"]

    def show(self, monitor: PolicyMonitor) -> None:
        write_private(self._run_dir.token, self._token.encode())
        self._monitor = monitor

    def stop_by(self, signals: list[int]) -> None:
        """From now on a cancel adds a Ctrl-C to these signals. An earlier one is added at once."""
        earlier, self._signals = self._signals, signals
        signals += earlier

    def cancel(self, id: int) -> Job:
        if (job := self.job(id)).has_ended:
            raise records.ConflictError(f"the run has already ended: it is {job.state}")
        self._signals.append(signal.SIGINT)
        return self.job(id)

    def info(self) -> records.Info:
        return replace(super().info(), read_only=False)

    def job(self, id: int) -> Job:
        job = super().job(id)
        if self._signals and not job.has_ended:
            return replace(job, state="cancelling", summary="Stopping with a checkpoint.")
        return job

    def _overview(self, run_dir: RunDir) -> Overview:
        if run := self._last or (self._monitor and self._monitor.overview):
            return run
        summary, now = "Checking the model and the data.", time.time()
        return Overview(
            phase="starting", summary=summary, started_at=self._started_at, updated_at=now
        )

    async def _end(self) -> AsyncIterator[bytes]:
        import asyncio

        self._pages += 1
        try:
            while not self._last:
                await asyncio.sleep(_POLL_S)
            yield msgspec.json.encode(self.job(1)) + b"\n"
            await asyncio.sleep(LAST_LOOK_S - 2 * _POLL_S)
        finally:
            self._pages -= 1

    def _app(self) -> Any:
        from litestar import get, post
        from litestar.response import Stream

        from tailrace.web.app import make_app
        from tailrace.web.routing import JobId, may_fail

        @post("/jobs/{id:int}/cancel", status_code=200, **may_fail(404, 409))
        def cancel(id: JobId) -> Job:
            """Stops the run with a checkpoint, as Ctrl-C does. A second call ends it at once."""
            return self.cancel(id)

        @get("/jobs/1/end", include_in_schema=False)
        async def end() -> Stream:
            return Stream(self._end(), media_type="application/jsonl")

        return make_app(self, self._token, open_metrics=True, more=[cancel, end])
