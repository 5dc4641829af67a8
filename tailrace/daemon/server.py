"""`tailrace serve`: the daemon's main loop, and the HTTP routes that only the daemon has."""

import asyncio
import ipaddress
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from typing import Annotated, Any

import filelock
from litestar import Request, delete, get, post
from litestar.openapi.spec import (
    OpenAPIFormat,
    OpenAPIMediaType,
    OpenAPIType,
    Operation,
    RequestBody,
    Schema,
)
from litestar.params import Parameter
from litestar.response import File

from tailrace.cluster import scaling
from tailrace.core.errors import InputError, describe
from tailrace.core.processes import available_cores, catching_signals
from tailrace.core.rundir import RunDir, write_private
from tailrace.daemon.home import Home, find_file, list_files, read_log
from tailrace.daemon.queue import JobQueue
from tailrace.daemon.submission import Machine, find_gpus
from tailrace.monitoring.terminal import print_lines
from tailrace.web import records
from tailrace.web.app import make_app
from tailrace.web.routing import JobId, may_fail
from tailrace.web.server import Server

TICK_S = 0.2
_BYTES = "application/octet-stream"


def serve(host: str, port: int, cpus: int | None, max_upload_bytes: int) -> None:
    """Runs the daemon. It returns after a signal, once the running jobs have their checkpoints."""
    home = Home()
    home.path.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(home.lock, blocking=False))
        except filelock.Timeout:
            problem = f"another daemon is using {home.path}; set TAILRACE_HOME to another folder"
            raise InputError(problem) from None
        signals = stack.enter_context(catching_signals())
        token, machine = (
            records.token_for(home.token),
            Machine(cpus or available_cores(), find_gpus()),
        )
        queue = stack.enter_context(closing(JobQueue(home, machine, max_upload_bytes, _log)))
        try:
            server = stack.enter_context(closing(Server(host, port)))
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on {host}:{port}: {describe(error)}") from None
        on_loopback = ipaddress.ip_address(server.host).is_loopback
        app = make_app(queue, token, on_loopback, _job_routes(queue) + _result_routes(queue))
        server.serve(lambda: app)
        write_private(home.token, token.encode())
        write_private(home.url, server.url.encode())
        address = records.link(server.url, token) if sys.stdout.isatty() else server.url
        _log(f"serving at {address} with {machine.cpus} CPUs and {len(machine.gpus)} GPUs")
        _log(f"the token is in {home.token}")
        if not on_loopback:
            _log("warning: this is plain HTTP, and whoever reads the token can run code here")
        _run_queue(queue, signals)


def _run_queue(queue: JobQueue, signals: list[int]) -> None:
    logged = ""
    while len(signals) < 2:
        stopping, note = bool(signals), ""
        try:
            if not queue.tick(stopping) and stopping:
                return
            if stopping:
                note = "stopping the jobs, which resume at the next start; Ctrl-C again exits now"
        except (OSError, sqlite3.OperationalError) as error:  # A full disk must not end the daemon.
            note = f"warning: {describe(error)}"
        if note and note != logged:
            _log(note)
        logged = note
        time.sleep(TICK_S)


def _log(text: str) -> None:
    print_lines([f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"])


class _TakesTar(Operation):
    """Adds the tar body to the OpenAPI schema of a route that reads its body as a stream."""

    def __init__(self, **fields: Any) -> None:
        tar = OpenAPIMediaType(Schema(type=OpenAPIType.STRING, format=OpenAPIFormat.BINARY))
        super().__init__(**fields)
        self.request_body = RequestBody({_BYTES: tar}, required=True)


def _job_routes(queue: JobQueue) -> list[Any]:
    @post(
        "/uploads",
        responses=may_fail(413)["responses"],
        request_max_body_size=queue.uploads.max_bytes,
        operation_class=_TakesTar,
    )
    async def upload(request: Request[Any, Any, Any]) -> records.Upload:
        """Takes a job's code and data, as an uncompressed tar file."""
        with tempfile.TemporaryFile(dir=queue.uploads.path) as archive:
            async for part in request.stream():
                await asyncio.to_thread(archive.write, part)
            archive.seek(0)
            return records.Upload(await asyncio.to_thread(queue.uploads.add, archive))

    @post("/jobs", **may_fail(404, 409, 413))
    def submit(data: records.Submission) -> records.Job:
        """Checks a recipe, its data and its reward, and queues it. It runs code as the daemon."""
        return queue.submit(data)

    @post("/jobs/{id:int}/cancel", status_code=200, **may_fail(404, 409))
    def cancel(id: JobId) -> records.Job:
        """Stops a job with a checkpoint. A second call kills it."""
        return queue.cancel(id)

    @post("/jobs/{id:int}/resume", status_code=200, **may_fail(404, 409, 413))
    def resume(id: JobId, data: records.Resumption) -> records.Job:
        """Queues a cancelled or failed job again. It continues from its last checkpoint."""
        return queue.resume(id, data.env)

    @post("/jobs/{id:int}/scale", status_code=200, **may_fail(404, 409, 413))
    def scale(id: JobId, data: records.Scaling) -> records.Job:
        """Sets a running job's number of engines."""
        if (job := queue.job(id)).state != "running":
            raise records.ConflictError(
                f"job {id} is {job.state}; only a running job can be scaled"
            )
        scaling.scale(RunDir(job.run_dir), data.engines)
        return job

    @delete("/jobs/{id:int}", **may_fail(404, 409))
    def remove(id: JobId) -> None:
        """Deletes a job that has ended, with its files. A run.dir that it named stays."""
        queue.remove(id)

    return [upload, submit, cancel, resume, scale, remove]


def _result_routes(queue: JobQueue) -> list[Any]:
    @get("/jobs/{id:int}/logs", **may_fail(404))
    def logs(
        id: JobId, role: str | None = None, offset: Annotated[int, Parameter(ge=0)] = 0
    ) -> records.Log:
        """Up to 1 MiB of the job's output, or of a role's, such as trainer-0."""
        return read_log(queue.job(id), queue.home.job(id), role, offset)

    @get("/jobs/{id:int}/files", **may_fail(404, 409))
    def files(id: JobId) -> list[records.FileEntry]:
        """Lists the files of the job's run directory."""
        return list_files(queue.with_results(id))

    @get("/jobs/{id:int}/files/{path:path}", media_type=_BYTES, **may_fail(404, 409))
    def download(id: JobId, path: str) -> File:
        """One file of the run directory."""
        found = find_file(queue.with_results(id), path.lstrip("/"))
        return File(found, media_type=_BYTES, filename=found.name)

    return [logs, files, download]
