"""The run directory: the names of its files, and how they are written."""

import fcntl
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tailrace.core.errors import InputError

FORMAT = 1


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.description = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.groups = self.path / "groups.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.processes = self.path / "processes.json"
        self.logs = self.path / "logs"
        self.weights = self.path / "weights"
        self.exports = self.path / "exports"
        self.final = self.path / "final"

    def export(self, version: int) -> Path:
        return self.exports / f"version-{version}"

    def log(self, role: str, index: int) -> Path:
        return self.logs / f"{role}-{index}.log"

    def weights_of(self, version: int) -> Path:
        """Where a run that ended at `version` has its weights."""
        return self.final if self.final.exists() else self.export(version)

    def check_unused(self) -> None:
        """Refuses a folder with results, or with files of a name that a run would replace."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run.dir {self.path} is a file; name a folder")
        if self.final.exists() or self.metrics.exists():
            raise InputError(f"run.dir {self.path} already holds a run; choose another folder")
        if not self.description.exists():
            for path in self._rewritten():
                if path.exists():
                    raise InputError(
                        f"run.dir {self.path} holds {path.name}; choose another folder"
                    )

    def _rewritten(self) -> list[Path]:
        return [self.evals, self.groups, self.samples, self.weights, self.exports]

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder for one command. A start that never finished a step is replaced."""
        self.check_unused()
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"run.dir {self.path} cannot be written: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"run.dir {self.path} is in use by another command") from None
            for path in (self.evals, self.groups, self.samples):
                path.unlink(missing_ok=True)
            yield


def new_run_dir(name: str) -> RunDir:
    """Makes `runs/NAME`, or `runs/NAME-2` and so on if that is taken."""
    for number in itertools.count(1):
        path = Path("runs", name if number == 1 else f"{name}-{number}").absolute()
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot make {path}: {error.strerror}; set run.dir") from None
        return RunDir(path)
    raise AssertionError


def unpublished(path: Path) -> Path:
    """Where `path` is written, before a rename makes it appear whole."""
    return path.with_name(f".{path.name}.partial")


def write_json(path: Path, value: Any) -> None:
    unpublished(path).write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    unpublished(path).replace(path)


def append_lines(path: Path, values: Iterable[Any]) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(values))
