"""The daemon's home: its layout, each job's folder, and reading a job's logs and results."""

import codecs
import os
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import Struct

from tailrace.core.errors import InputError, shorten
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.rundir import RunDir
from tailrace.web.records import FileEntry, Job, Log, NotFoundError

LOG_BYTES = 1 << 20
DEFAULT_PORT = 7800


class Home:
    """The paths in TAILRACE_HOME, where the daemon keeps all its state."""

    def __init__(self) -> None:
        self.path = Path(os.environ.get("TAILRACE_HOME") or "~/.tailrace").expanduser().resolve()
        self.database = self.path / "jobs.sqlite"
        self.token = self.path / "token"
        self.url = self.path / "url"
        self.lock = self.path / "lock"
        self.uploads = self.path / "uploads"
        self.jobs = self.path / "jobs"

    def job(self, id: int) -> "JobFolder":
        return JobFolder(self.jobs / str(id))


class JobSpec(Struct, frozen=True):
    """`order.json`: what a job is to run."""

    name: str
    recipe: dict[str, Any]
    cwd: str
    overrides: dict[str, Any] = {}
    """The recipe keys that the daemon sets."""


class Exit(Struct, frozen=True):
    """`exit.json`: how a job's process ended. One that is killed writes none."""

    status: int
    error: str = ""
    stopped: bool = False
    """True if a signal stopped the job, which can therefore be resumed."""


class JobFolder:
    """The paths in one job's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec = path / "order.json"
        self.env = path / "env.json"
        self.files = path / "files"
        self.output = path / "output.log"
        self.exit = path / "exit.json"
        self.lock = path / "lock"
        """Locked for as long as the job's process lives. It contains the process's id."""
        self.run = path / "run"

    def recipe(self, spec: JobSpec) -> Recipe:
        return load_recipe(spec.recipe, spec.overrides, self.files / spec.cwd)


def within(root: Path, name: str) -> Path:
    """Returns `root / name`. Raises InputError for a name that leads out of `root`."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise InputError(f"{shorten(repr(name), 100)} is not a relative path without '..'")
    return root / path


def read_log(job: Job, folder: JobFolder, role: str | None, offset: int) -> Log:
    """Reads from `offset` in the job's output, or in the log of a `role` such as trainer-0."""
    path = folder.output
    if role:
        logs = {each.stem: each for each in RunDir(job.run_dir).logs.glob("*.log")}
        if (found := logs.get(role) or logs.get(f"{role}-0")) is None:
            known = shorten(", ".join(sorted(logs)), 200) or "none yet"
            raise NotFoundError(f"job {job.id} has no log of that role; it has {known}")
        path = found
    try:
        with path.open("rb") as file:
            offset = file.seek(min(offset, file.seek(0, os.SEEK_END)))
            data = file.read(LOG_BYTES)
    except FileNotFoundError:
        data = b""
    ended = job.has_ended and len(data) < LOG_BYTES
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(data, final=ended)
    # Half a character is left for the next call.
    return Log(text, offset + len(data) - len(decoder.getstate()[0]), ended)


def list_files(job: Job) -> list[FileEntry]:
    run_dir, entries = RunDir(job.run_dir), []
    # Until the job has run, the files in its run directory are another job's.
    for path in sorted(run_dir.path.rglob("*")) if job.run else []:
        try:
            if _is_result(run_dir, path):
                entries.append(FileEntry(str(path.relative_to(run_dir.path)), path.stat().st_size))
        except FileNotFoundError:
            continue  # The run has just removed it.
    return entries


def find_file(job: Job, name: str) -> Path:
    run_dir = RunDir(job.run_dir)
    if not _is_result(run_dir, path := within(run_dir.path, name)):
        raise NotFoundError(f"job {job.id} has no file {shorten(repr(name), 100)}")
    return path


def _is_result(run_dir: RunDir, path: Path) -> bool:
    parts = path.relative_to(run_dir.path).parts
    # A checkpoint's index is the one hidden file that is a result.
    hidden = any(part.startswith(".") and part != ".metadata" for part in parts)
    return (
        run_dir.description.exists()
        and not hidden
        and path != run_dir.key
        and os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises for a name that is too long
        and path.resolve() == run_dir.path.resolve().joinpath(*parts)
    )
