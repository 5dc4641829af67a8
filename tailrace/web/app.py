"""The HTTP app: the routes that show jobs, the dashboard's page, and the check of the token."""

import base64
import bisect
import hashlib
import hmac
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Protocol, TypeVar

import msgspec
from litestar import Litestar, MediaType, Request, Response, get
from litestar.exceptions import HTTPException
from litestar.openapi import OpenAPIConfig, ResponseSpec
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.params import Parameter
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Scope, Send

from tailrace.core.errors import InputError, TailraceError, describe, shorten
from tailrace.core.metrics import SampleLine, Span
from tailrace.core.rundir import RunDir
from tailrace.dataflow.activity import SHOWN_ENGINES
from tailrace.monitoring.exporters import recent_spans
from tailrace.web import records
from tailrace.web.thumbnails import thumbnail

MAX_REQUEST_BYTES = 2 << 20
JobId = Annotated[int, Parameter(ge=0, le=2**62)]
_STATIC = Path(__file__).with_name("static")
_SCRIPTS = ("dom.js", "charts.js", "views.js", "main.js")
_MEANINGS = {
    400: "Bad input.",
    401: "The token is missing or wrong.",
    404: "No such job, upload or file.",
    409: "The job's state does not allow this.",
    413: "The request is too large.",
}
MAX_POINTS, MAX_SAMPLES = 500, 64
_TAIL_BYTES = 1 << 20
Line = TypeVar("Line")


class Jobs(Protocol):
    """The source of the jobs that the app shows: the daemon's queue, or a single run."""

    def info(self) -> records.Info: ...

    def jobs(self, limit: int) -> list[records.Job]: ...

    def job(self, id: int) -> records.Job: ...

    def metrics(self) -> bytes: ...


def may_fail(*codes: int) -> dict[str, Any]:
    """The options of a route that may give these errors, and whose function may block."""
    specs = {n: ResponseSpec(records.Problem, False, _MEANINGS[n]) for n in (400, 401, *codes)}
    return {"responses": specs, "sync_to_thread": True}


def make_app(jobs: Jobs, token: str, open_metrics: bool, more: Sequence[Any] = ()) -> ASGIApp:
    """Builds the app, with the routes of `more` too. With `open_metrics`, `/metrics` is public."""
    app = Litestar(
        [*_job_routes(jobs), *_server_routes(jobs), *more],
        exception_handlers={Exception: _error_response, 500: _error_response},
        request_max_body_size=MAX_REQUEST_BYTES,
        logging_config=None,
        openapi_config=OpenAPIConfig(
            title="Tailrace",
            version=version("tailrace"),
            path="/",
            render_plugins=[JsonRenderPlugin(path="/openapi.json")],
            use_handler_docstrings=True,
            security=[{"token": []}],
            components=Components(
                security_schemes={"token": SecurityScheme("http", scheme="bearer")}
            ),
        ),
    )
    return _require_token(app, token, {"/healthz", *["/metrics"] * open_metrics})


def _job_routes(jobs: Jobs) -> list[Any]:
    @get("/jobs", **may_fail())
    def list_jobs(limit: Annotated[int, Parameter(ge=0, le=10_000)] = 50) -> list[records.Job]:
        """Every job that has not ended, and the latest `limit` that have; newest first."""
        return jobs.jobs(limit)

    @get("/jobs/{id:int}", **may_fail(404))
    def job_status(id: JobId) -> records.Job:
        """A job's state, its bottleneck, and its run's latest figures."""
        return jobs.job(id)

    @get("/jobs/{id:int}/curves", **may_fail(404))
    def job_curves(id: JobId) -> records.Curves:
        """The main figures of a job's steps and evaluations."""
        return curves(RunDir(jobs.job(id).run_dir))

    @get("/jobs/{id:int}/timeline", **may_fail(404))
    def job_timeline(
        id: JobId, seconds: Annotated[int, Parameter(ge=1, le=86_400)] = 60
    ) -> list[Span]:
        """What each role did in the last `seconds`."""
        job = jobs.job(id)
        return timeline(RunDir(job.run_dir), seconds) + (job.run.doing if job.run else [])

    @get("/jobs/{id:int}/samples/{step:int}", **may_fail(404))
    def job_samples(id: JobId, step: Annotated[int, Parameter(ge=0)]) -> records.Samples:
        """A few readable samples of one step."""
        return samples(RunDir(jobs.job(id).run_dir), step)

    @get("/jobs/{id:int}/images/{name:str}", media_type="image/png", **may_fail(404))
    def job_image(id: JobId, name: Annotated[str, Parameter()]) -> Response[bytes]:
        """One of a sample's `images`, scaled down if it is large."""
        data = thumbnail(RunDir(jobs.job(id).run_dir).images, name)
        return Response(data, media_type="image/png", headers={"x-content-type-options": "nosniff"})

    return [list_jobs, job_status, job_curves, job_timeline, job_samples, job_image]


def _server_routes(jobs: Jobs) -> list[Any]:
    @get("/healthz", sync_to_thread=False, security=[{}])
    def healthz() -> str:
        """Answers while the server lives."""
        return "ok\n"

    @get("/metrics", sync_to_thread=True, security=[{}, {"token": []}], media_type=MediaType.TEXT)
    def metrics() -> Response[str]:
        """All jobs, for Prometheus. It needs the token unless the server is on loopback."""
        return Response(jobs.metrics().decode(), media_type="text/plain; version=0.0.4")

    @get("/info", **may_fail())
    def info() -> records.Info:
        """The server's version and limits."""
        return jobs.info()

    return [healthz, metrics, info]


def _error_response(request: Request[Any, Any, Any], error: Exception) -> Response[records.Problem]:
    headers, detail = None, describe(error)
    if isinstance(error, HTTPException):
        extras = error.extra if isinstance(error.extra, list) else []
        causes = "; ".join(f"{each.get('key', 'body')}: {each['message']}" for each in extras)
        status, headers, detail = error.status_code, error.headers, causes or error.detail
    elif isinstance(error, InputError):
        status = {records.NotFoundError: 404, records.ConflictError: 409}.get(type(error), 400)
    elif isinstance(error, TailraceError | OSError):
        status = 503
    else:
        status = 500
        logging.getLogger(__name__).error("a request failed", exc_info=error)
    return Response(records.Problem(shorten(detail, 2000)), status_code=status, headers=headers)


def _require_token(app: ASGIApp, token: str, public: set[str]) -> ASGIApp:
    """Checks the token ahead of the router, so for unknown routes too, before any body is read."""
    html, policy = _dashboard()
    refusal = msgspec.json.encode(records.Problem(_MEANINGS[401]))

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        has_token = scheme.lower() == b"bearer" and hmac.compare_digest(given, token.encode())
        is_page = scope["path"] == "/"
        if not is_page and (has_token or scope["path"] in public):
            return await app(scope, receive, send)
        # The page holds no data, so it is sent even with a 401. It then asks for the token.
        headers = {"content-security-policy": policy, "cache-control": "no-store"}
        await ASGIResponse(
            body=html if is_page else refusal,
            media_type=MediaType.HTML if is_page else MediaType.JSON,
            status_code=200 if has_token else 401,
            headers=headers | ({} if has_token else {"www-authenticate": "Bearer"}),
        )(scope, receive, send)

    return guard


def _dashboard() -> tuple[bytes, str]:
    """Returns the page as one file, and a security policy that allows only its script and style."""
    script = "\n".join((_STATIC / name).read_text("utf-8") for name in _SCRIPTS)
    style = (_STATIC / "style.css").read_text("utf-8")
    html = (_STATIC / "index.html").read_text("utf-8")
    html = html.replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    )
    return html.encode(), policy


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def curves(run_dir: RunDir) -> records.Curves:
    steps = _decoded(_spaced_lines(run_dir.metrics), records.StepPoint)
    return records.Curves(
        list(steps), list(_decoded(_spaced_lines(run_dir.evals), records.EvalPoint))
    )


def timeline(run_dir: RunDir, seconds: float) -> list[Span]:
    """Returns the trace's last `seconds`, for the first few engines and the other roles."""
    spans = recent_spans(run_dir.trace)
    end = max((each.end for each in spans), default=0)
    recent = [each for each in spans if each.end > end - seconds]
    engines = sorted({each.index for each in recent if each.role == "engine"})
    shown = {0, *engines[:SHOWN_ENGINES]}
    return [each for each in recent if each.index in shown]


def samples(run_dir: RunDir, step: int) -> records.Samples:
    """Returns one step's samples, which it finds by bisection: the file is sorted by step."""

    def step_at(offset: int) -> int:
        line = next(_decoded([_line_at(file, offset)], SampleLine), None)
        return line.step if line else step

    found: list[SampleLine] = []
    with suppress(FileNotFoundError), run_dir.examples.open("rb") as file:
        start = bisect.bisect_left(range(file.seek(0, os.SEEK_END)), step, key=step_at)
        _seek_line(file, start)
        for line in _decoded(file, SampleLine):
            if line.step != step or len(found) == MAX_SAMPLES:
                break
            found.append(line)
    return records.Samples(step, found)


def _spaced_lines(path: Path) -> list[bytes]:
    """Returns every line, or for a long file the first, the last and evenly spaced ones."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if (size := file.seek(0, os.SEEK_END)) <= _TAIL_BYTES:
            file.seek(0)
            return file.readlines()
        lines = [_line_at(file, size * n // MAX_POINTS) for n in range(MAX_POINTS)]
        file.seek(size - _TAIL_BYTES // 16)
        return list(dict.fromkeys(lines + file.readlines()[-1:]))
    return []


def _seek_line(file: BinaryIO, offset: int) -> None:
    """Seeks to the first line that starts at `offset` or later."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()


def _line_at(file: BinaryIO, offset: int) -> bytes:
    _seek_line(file, offset)
    return file.readline()


def _decoded(lines: Iterable[bytes], kind: type[Line]) -> Iterator[Line]:
    """Decodes the lines, and skips any that is incomplete because the run is changing the file."""
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield msgspec.json.decode(line, type=kind)
