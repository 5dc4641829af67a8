"""`tailrace serve`."""

import asyncio
import contextlib
import ipaddress
import sqlite3
import sys
import tempfile
import time
from typing import Annotated, Any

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
from tailrace.cluster.signals import catching_signals
from tailrace.core.errors import InputError, describe
from tailrace.core.processes import available_cores
from tailrace.core.rundir import RunDir, write_private
from tailrace.daemon.files import find_file, list_files, read_log
from tailrace.daemon.home import Home, try_lock
from tailrace.daemon.queue import Queue
from tailrace.daemon.schedule import Machine, find_gpus
from tailrace.monitoring.terminal import print_lines
from tailrace.web.app import JobId, make_app, may_fail
from tailrace.web.records import (
    ConflictError,
    FileEntry,
    Job,
    Log,
    Resumption,
    Scaling,
    Submission,
    Upload,
    link,
    token_for,
)
from tailrace.web.server import Server

# The routes that only the daemon has.


_BYTES = "application/octet-stream"


class _TakesTar(Operation):
    """Describes a body that the route reads as a stream."""

    def __init__(self, **fields: Any) -> None:
        tar = OpenAPIMediaType(Schema(type=OpenAPIType.STRING, format=OpenAPIFormat.BINARY))
        super().__init__(**fields)
        self.request_body = RequestBody({_BYTES: tar}, required=True)


def daemon_routes(queue: Queue) -> list[Any]:
    return [*_requests(queue), *_results(queue)]


def _requests(queue: Queue) -> list[Any]:
    @post(
        "/uploads",
        responses=may_fail(413)["responses"],
        request_max_body_size=queue.uploads.max_bytes,
        operation_class=_TakesTar,
    )
    async def upload(request: Request[Any, Any, Any]) -> Upload:
        """Takes a job's code and data, as an uncompressed tar file."""
        with tempfile.TemporaryFile(dir=queue.uploads.path) as archive:
            async for part in request.stream():
                await asyncio.to_thread(archive.write, part)
            archive.seek(0)
            return Upload(await asyncio.to_thread(queue.uploads.add, archive))

    @post("/jobs", **may_fail(404, 409, 413))
    def submit(data: Submission) -> Job:
        """Checks a recipe, its data and its reward, and queues it. It runs code as the daemon."""
        return queue.submit(data)

    @post("/jobs/{id:int}/cancel", status_code=200, **may_fail(404, 409))
    def cancel(id: JobId) -> Job:
        """Stops a job with a checkpoint. A second call kills it."""
        return queue.cancel(id)

    @post("/jobs/{id:int}/resume", status_code=200, **may_fail(404, 409, 413))
    def resume(id: JobId, data: Resumption) -> Job:
        """Queues a cancelled or failed job again. It goes on from its last checkpoint."""
        return queue.resume(id, data.env)

    @post("/jobs/{id:int}/scale", status_code=200, **may_fail(404, 409, 413))
    def scale(id: JobId, data: Scaling) -> Job:
        """Has a running job add or drain engines."""
        if (job := queue.job(id)).state != "running":
            raise ConflictError(f"job {id} is {job.state}; only a running job can be scaled")
        scaling.scale(RunDir(job.run_dir), data.engines)
        return job

    @delete("/jobs/{id:int}", **may_fail(404, 409))
    def remove(id: JobId) -> None:
        """Deletes a job that has ended, with its files. A run.dir that it named stays."""
        queue.remove(id)

    return [upload, submit, cancel, resume, scale, remove]


def _results(queue: Queue) -> list[Any]:
    @get("/jobs/{id:int}/logs", **may_fail(404))
    def logs(
        id: JobId, role: str | None = None, offset: Annotated[int, Parameter(ge=0)] = 0
    ) -> Log:
        """Up to 1 MiB of the job's output, or of a role's, such as trainer-0."""
        return read_log(queue.job(id), queue.home.job(id), role, offset)

    @get("/jobs/{id:int}/files", **may_fail(404, 409))
    def files(id: JobId) -> list[FileEntry]:
        """What the run directory holds."""
        return list_files(queue.with_results(id))

    @get("/jobs/{id:int}/files/{path:path}", media_type=_BYTES, **may_fail(404, 409))
    def download(id: JobId, path: str) -> File:
        """One file of the run directory."""
        found = find_file(queue.with_results(id), path.lstrip("/"))
        return File(found, media_type=_BYTES, filename=found.name)

    return [logs, files, download]


TICK_S = 0.2


def serve(host: str, port: int, cpus: int | None, max_upload_bytes: int) -> None:
    """Returns after a signal, once the running jobs have their checkpoints."""
    home = Home()
    home.path.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if (lock := try_lock(home.lock)) is None:
            raise InputError(f"another daemon is using {home.path}; set TAILRACE_HOME to another")
        stack.enter_context(lock)
        signals = stack.enter_context(catching_signals())
        token, machine = token_for(home.token), Machine(cpus or available_cores(), find_gpus())
        queue = stack.enter_context(
            contextlib.closing(Queue(home, machine, max_upload_bytes, _log))
        )
        try:
            server = stack.enter_context(contextlib.closing(Server(host, port)))
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on {host}:{port}: {describe(error)}") from None
        on_loopback = ipaddress.ip_address(server.host).is_loopback
        app = make_app(queue, token, on_loopback, daemon_routes(queue))
        server.serve(lambda: app)
        write_private(home.token, token.encode())
        write_private(home.url, server.url.encode())
        way_in = link(server.url, token) if sys.stdout.isatty() else server.url
        _log(f"serving at {way_in} with {machine.cpus} CPUs and {len(machine.gpus)} GPUs")
        _log(f"the token is in {home.token}")
        if not on_loopback:
            _log("warning: this is plain HTTP, and whoever reads the token can run code here")
        _keep_ticking(queue, signals)


def _keep_ticking(queue: Queue, signals: list[int]) -> None:
    said = ""
    while len(signals) < 2:
        closing, remark = bool(signals), ""
        try:
            if not queue.tick(closing) and closing:
                return
            if closing:
                remark = (
                    "stopping the jobs, which resume at the next start; Ctrl-C again does not wait"
                )
        except (OSError, sqlite3.OperationalError) as error:  # A full disk must not end the daemon.
            remark = f"warning: {describe(error)}"
        if remark and remark != said:
            _log(remark)
        said = remark
        time.sleep(TICK_S)


def _log(text: str) -> None:
    print_lines([f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"])
