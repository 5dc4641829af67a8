"""What all HTTP routes share: the source of their jobs, their parameters and their errors."""

from typing import Annotated, Any, Protocol

from litestar.openapi import ResponseSpec
from litestar.params import Parameter

from tailrace.monitoring.settings import Setting
from tailrace.web import records

JobId = Annotated[int, Parameter(ge=0, le=2**62)]
Offset = Annotated[int, Parameter(ge=0, le=2**31)]
MEANINGS = {
    400: "Bad input.",
    401: "The token is missing or wrong.",
    403: "A page of another site has sent this request.",
    404: "No such job, upload or file.",
    409: "The job's state does not allow this.",
    413: "The request is too large.",
}


class Jobs(Protocol):
    """The source of the jobs that the app shows: the daemon's queue, or run directories."""

    def info(self) -> records.Info: ...

    def jobs(self, limit: int) -> list[records.Job]: ...

    def search(self, text: str, offset: int, limit: int) -> records.JobPage: ...

    def job(self, id: int) -> records.Job: ...

    def settings(self, job: records.Job) -> dict[str, Setting]: ...

    def metrics(self) -> bytes: ...


def may_fail(*codes: int) -> dict[str, Any]:
    """The options of a route that may give these errors, and whose function may block."""
    specs = {n: ResponseSpec(records.Problem, False, MEANINGS[n]) for n in (400, 401, 403, *codes)}
    return {"responses": specs, "sync_to_thread": True}
