"""The HTTP app: the routes that list jobs, the dashboard's page, and the check of the token."""

import base64
import hashlib
import hmac
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import msgspec
from litestar import Litestar, MediaType, Request, Response, get
from litestar.exceptions import HTTPException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.params import Parameter
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Scope, Send

from tailrace.core.errors import InputError, TailraceError, describe, shorten
from tailrace.web import records
from tailrace.web.results import result_routes, sample_routes
from tailrace.web.routing import MEANINGS, JobId, Jobs, Offset, may_fail

MAX_REQUEST_BYTES = 2 << 20
_STATIC = Path(__file__).with_name("static")
_SCRIPTS = ("dom.js", "api.js", "charts.js", "views.js", "samples.js", "compare.js", "main.js")


def make_app(jobs: Jobs, token: str, open_metrics: bool, more: Sequence[Any] = ()) -> ASGIApp:
    """Builds the app, with the routes of `more` too. With `open_metrics`, `/metrics` is public."""
    app = Litestar(
        [
            *_job_routes(jobs),
            *result_routes(jobs),
            *sample_routes(jobs),
            *_server_routes(jobs),
            *more,
        ],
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
        return [each.examined() for each in jobs.jobs(limit)]

    @get("/search", **may_fail())
    def search_jobs(
        text: Annotated[str, Parameter(max_length=200)] = "",
        offset: Offset = 0,
        limit: Annotated[int, Parameter(ge=1, le=1000)] = 50,
    ) -> records.JobPage:
        """A page of the jobs with `text` in their name, or as their id or state.

        Those that run come first, and then the newest.
        """
        found = jobs.search(text, offset, limit)
        return records.JobPage([each.examined() for each in found.jobs], found.total)

    @get("/jobs/{id:int}", **may_fail(404))
    def job_status(id: JobId) -> records.Job:
        """A job's state, its bottleneck, its warnings, and its run's latest figures."""
        return jobs.job(id).examined()

    return [list_jobs, search_jobs, job_status]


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
    refusal, foreign = (msgspec.json.encode(records.Problem(MEANINGS[n])) for n in (401, 403))

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        has_token = scheme.lower() == b"bearer" and hmac.compare_digest(given, token.encode())
        is_page = scope["path"] == "/"
        if has_token and _is_foreign(scope):
            return await ASGIResponse(body=foreign, status_code=403)(scope, receive, send)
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


def _is_foreign(scope: Scope) -> bool:
    """Whether a browser has sent this for a page of another origin.

    A browser adds the token to no request by itself, and no reply allows another origin to add it.
    So this matters only behind a proxy that does either.
    """
    headers = dict(scope["headers"])
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host")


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
