"""The daemon's folder, and each job's within it."""

import fcntl
import os
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import Struct

from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.loading import load_recipe

DEFAULT_PORT = 7800


class Home:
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
    """The daemon's own."""


class Exit(Struct, frozen=True):
    """`exit.json`: how a job's process ended, if it could say."""

    status: int
    error: str = ""
    stopped: bool = False
    """A signal ended it, so it is to go on."""


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.order = path / "order.json"
        self.env = path / "env.json"
        self.files = path / "files"
        self.output = path / "output.log"
        self.exit = path / "exit.json"
        self.lock = path / "lock"
        """Held for as long as the job's process lives, whose id it holds."""
        self.run = path / "run"

    def recipe(self, order: JobSpec) -> Recipe:
        return load_recipe(order.recipe, order.overrides, self.files / order.cwd)


def try_lock(path: Path) -> BinaryIO | None:
    """The open file, whose lock ends when every copy of it is closed; None if it is held."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
