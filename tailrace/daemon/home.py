"""The layout of the daemon's home, and of each job's folder in it."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import Struct

from tailrace.core.errors import InputError, shorten
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.loading import load_recipe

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
