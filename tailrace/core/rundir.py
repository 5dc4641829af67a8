"""The run directory: the names of its files, and how they are written."""

import fcntl
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from tailrace.core.errors import InputError, describe
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import DEFAULT_POLICY

FORMAT = 1

T = TypeVar("T")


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
        self.finished = self.path / ".finished"
        """It stays if `final` is taken away."""
        self.best = self.path / "best"
        self.candidates = self.path / ".candidates"
        self.checkpoints = self.path / "checkpoints"
        self.restarts = self.path / "restarts.jsonl"
        self.counter = self.path / "generated.txt"
        self.key = self.path / "join.key"
        self.examples = self.path / "examples.jsonl"
        self.eval_samples = self.path / "evals"
        self.status = self.path / "status.json"
        self.trace = self.path / "trace.json"
        self.tensorboard = self.path / "tensorboard"
        self.rendezvous = self.path / ".rendezvous"
        self.policy_dirs = self.path / "policies"
        self.token = self.path / ".token"
        self.histories = [self.metrics, self.evals, self.groups, self.samples, self.examples]
        """The files that a rollback cuts back."""

    def of(self, policy: str) -> "RunDir":
        """A policy's files: in the run's folder for the default policy, else in a subfolder."""
        return self if policy == DEFAULT_POLICY else RunDir(self.policy_dirs / policy)

    def policies(self) -> dict[str, "RunDir"]:
        """The folder of each trained policy, by name."""
        found = sorted(each.parent.name for each in self.policy_dirs.glob("*/run.json"))
        return {name: self.of(name) for name in (DEFAULT_POLICY, *found)}

    def export(self, version: int) -> Path:
        return self.exports / f"version-{version}"

    def evaluation(self, name: str, version: int) -> Path:
        return self.eval_samples / f"{quote(name, safe='')}-version-{version}.jsonl"

    def log(self, role: str, index: int) -> Path:
        return self.logs / f"{role}-{index}.log"

    def weights_of(self, version: int) -> Path:
        """Where a run that ended at `version` has its weights."""
        return self.final if self.final.exists() else self.export(version)

    @property
    def is_finished(self) -> bool:
        return self.final.exists() or self.finished.exists()

    def trained_exports(self) -> list[Path]:
        return [each for each in self.exports.glob("version-*") if each.name != "version-0"]

    def steps(self) -> int:
        return sum(1 for _ in read_lines(self.metrics))

    def generated(self) -> int:
        """The tokens stored in the surviving history."""
        try:
            return int(self.counter.read_text())
        except (OSError, ValueError):
            return 0

    def check_usable(self) -> None:
        """Refuses a folder that is no run, but has files of a name that a run would replace."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run.dir {self.path} is a file; name a folder")
        ours = [
            *self.histories,
            self.weights,
            self.exports,
            self.final,
            self.best,
            self.checkpoints,
            self.policy_dirs,
        ]
        for path in [] if self.description.exists() else ours:
            if path.exists():
                raise InputError(f"run.dir {self.path} holds {path.name}; choose another folder")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder for one command."""
        self.check_usable()
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"run.dir {self.path} cannot be written: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"run.dir {self.path} is in use by another command; choose another folder"
                ) from None
            yield


class StoredRun(msgspec.Struct, frozen=True):
    """The part of `run.json` that resuming, auditing and rescoring read. Its fields are stored."""

    recipe: Recipe
    rows: int
    epochs: int | None
    steps: int
    fingerprints: dict[str, int]
    scoring: int | None = None
    recipe_file: str | None = None


def read_description(run_dir: RunDir) -> StoredRun:
    """Reads `run.json`, or raises InputError."""
    path = run_dir.description
    if not path.exists():
        raise InputError(f"{run_dir.path} is no run directory: it has no run.json")
    description = read_json(path, dict[str, Any])
    if description.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} has format {description['format']}; upgrade Tailrace")
    stored = read_json(path, _Description)
    return replace(stored.plan, recipe_file=stored.recipe_file)


class _Description(msgspec.Struct):
    format: int
    plan: StoredRun
    recipe_file: str | None = None


def default_run_dir(name: str) -> RunDir:
    """The last of `runs/NAME`, `runs/NAME-2` and so on if it is unfinished, or else the next."""
    paths = (Path("runs", name if n == 1 else f"{name}-{n}").absolute() for n in itertools.count(1))
    last = None
    while (candidate := RunDir(next(paths))).path.exists():
        last = candidate
    unfinished = last and last.description.exists() and not last.is_finished
    return last if last and unfinished else candidate


def unused(path: Path, suffix: str = "") -> Path:
    """`path` with the first number that is not taken."""
    paths = (path.with_name(f"{path.name}-{number}{suffix}") for number in itertools.count(1))
    return next(each for each in paths if not each.exists())


def unpublished(path: Path) -> Path:
    """Where `path` is written, before a rename makes it appear whole."""
    return path.with_name(f".{path.name}.partial")


def read_json(path: Path, kind: type[T]) -> T:
    """Decodes a JSON file as `kind`, or raises an InputError that names the file."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from None


def write_json(path: Path, value: Any) -> None:
    unpublished(path).write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    unpublished(path).replace(path)


def write_private(path: Path, data: bytes) -> None:
    """Only the owner can ever read it."""
    unpublished(path).unlink(missing_ok=True)
    descriptor = os.open(unpublished(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
    unpublished(path).replace(path)


def append_lines(path: Path, values: Iterable[Any]) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(values))


def read_lines(path: Path) -> Iterator[bytes]:
    """Without a last one that a kill has cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))
