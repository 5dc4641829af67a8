"""What the HTTP server and its clients share: the API's records and errors, and its token."""

import secrets
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tailrace.core.errors import InputError
from tailrace.core.metrics import SampleLine
from tailrace.core.recipe.config import VARIABLE
from tailrace.core.recipe.keys import Processes
from tailrace.core.rundir import RunDir
from tailrace.monitoring.health import Concern, concerns
from tailrace.monitoring.history import History
from tailrace.monitoring.progress import Overview, read_overview

MIN_TOKEN_LENGTH = 16
Variables = Annotated[
    dict[Annotated[str, Meta(pattern=f"^{VARIABLE}$")], Annotated[str, Meta(max_length=65_536)]],
    Meta(max_length=256),
]
State = Literal["queued", "running", "cancelling", "done", "failed", "cancelled"]
_STATE_OF_PHASE: dict[str, State] = {
    "placing": "queued",
    "done": "done",
    "failed": "failed",
    "stopped": "cancelled",
}


class NotFoundError(InputError):
    """There is no such job, upload or file."""


class ConflictError(InputError):
    """The request is well-formed, but the job's state does not allow it."""


class Problem(Struct, frozen=True):
    detail: str


class Job(Struct, kw_only=True):
    """A submitted run. Times are seconds since 1970."""

    id: int
    name: str
    state: State
    summary: str = ""
    """What it waits for, what limits it, or why it failed."""
    run_dir: str
    submitted_at: float
    started_at: float | None = None
    """The time of its latest start."""
    ended_at: float | None = None
    exit_status: int | None = None
    starts: int = 0
    launcher: str = "local"
    cpus: int = 0
    gpus: int = 0
    """`cpus` and `gpus` count what it takes of the daemon's machine."""
    devices: list[str] = []
    port: int = 0
    env: list[str] = []
    """The names of the variables that it was given."""
    run: Overview | None = None
    policies: list[str] = []
    """The names of those that it trains."""
    warnings: list[Concern] = []
    """Why it learns or measures nothing, if so."""
    is_continued: bool = False
    """Whether a later job has gone on in its run directory."""

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "failed", "cancelled")

    def history(self) -> History | None:
        """Its own files, on the machine that ran it. None until it has run."""
        return History.of_job(RunDir(self.run_dir), self.run) if self.run else None

    def examined(self) -> "Job":
        """A copy with `policies`, `warnings` and `is_continued` filled in from its files."""
        if not (history := self.history()) or not self.run:
            return self
        latest = read_overview(history.live) if self.has_ended else None
        return replace(
            self,
            policies=list(history.policies()),
            warnings=concerns(history, self.run),
            is_continued=bool(latest and latest.started_at > self.run.started_at),
        )


class JobPage(Struct, frozen=True):
    jobs: list[Job]
    total: int
    """How many jobs there are on all pages."""


def job_of(run_dir: RunDir, run: Overview) -> Job:
    """Presents a run that no daemon has started as a job."""
    return Job(
        id=1,
        name=run_dir.path.name,
        state=_STATE_OF_PHASE.get(run.phase, "running"),
        summary=run.current_summary(),
        run_dir=str(run_dir.path),
        submitted_at=run.started_at,
        started_at=run.started_at,
        ended_at=run.updated_at if run.has_ended else None,
        run=run,
    )


class Submission(Struct, frozen=True, forbid_unknown_fields=True):
    """A request to queue a job. The recipe's relative paths start from `cwd`."""

    recipe: dict[str, Any]
    name: Annotated[str, Meta(min_length=1, max_length=100)] = "run"
    upload: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")] | None = None
    cwd: Annotated[str, Meta(max_length=4096)] = "."
    """The job's working directory, within the upload."""
    env: Variables = {}


class Resumption(Struct, frozen=True, forbid_unknown_fields=True):
    env: Variables = {}
    """The job's variables again, since the daemon forgets them when a job ends."""


class Scaling(Struct, frozen=True, forbid_unknown_fields=True):
    engines: Processes


class Upload(Struct, frozen=True):
    id: str


class Info(Struct, frozen=True):
    """What kind of server answers, and its limits."""

    version: str
    daemon: bool
    """False for `tailrace train` and `tailrace view`, whose runs are the jobs from 1 on."""
    cpus: int = 0
    gpus: int = 0
    max_upload_bytes: int = 0
    read_only: bool = False


class Log(Struct, frozen=True):
    text: str
    offset: int
    """The offset at which to ask for the next piece."""
    ended: bool
    """True if this is the last piece."""


class FileEntry(Struct, frozen=True):
    path: str
    size: int


class StepPoint(Struct, frozen=True):
    """The figures of one step that the dashboard plots."""

    step: int
    step_s: float
    reward_mean: float
    reward_mean_unfiltered: float
    trained_tokens: int
    length_trained: float | None
    staleness_mean: float
    staleness_max: int
    entropy: float | None
    logprob_gap: float | None
    grad_norm: float | None
    teacher_kl: float | None = None
    finished_fraction: float | None = None
    groups: int = 0
    zero_advantage_groups: int = 0
    reward_failures: int = 0
    reward_extras: dict[str, float] = {}


class EvalPoint(Struct, frozen=True):
    name: str
    version: int
    reward_mean: float | None
    reward_failures: int = 0


class Curves(Struct, frozen=True):
    steps: list[StepPoint]
    """For a long run, only evenly spaced steps."""
    evals: list[EvalPoint]
    uncommitted_step: int | None = None
    """The step after the last, if it has samples: it is under way, was stopped or has failed."""


class Samples(Struct, frozen=True):
    step: int
    samples: list[SampleLine]
    total: int = 0
    """How many samples there are on all pages."""


def stored_token(path: Path) -> str | None:
    try:
        token = path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise InputError(
            f"{path} holds no token of {MIN_TOKEN_LENGTH} characters; delete it for a new one"
        )
    return token


def token_for(path: Path) -> str:
    """Returns the token that a server has stored at `path`, or a new one."""
    if path.exists() and path.stat().st_mode & 0o077:
        raise InputError(f"other users can read {path}; delete it for a new token")
    return stored_token(path) or secrets.token_urlsafe(32)


def link(url: str, token: str) -> str:
    """Returns the dashboard's link. The token is in the fragment, which no proxy gets to log."""
    return f"{url}/#token={token}"
