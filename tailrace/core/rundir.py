"""The run directory: the names of its files, and how they are written."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from boltons.fileutils import atomic_save
from msgspec.structs import replace

from tailrace.core.errors import InputError, describe
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import DEFAULT_POLICY

FORMAT = 1
"""The format of `run.json`. Checkpoints have a separate number."""
T = TypeVar("T")


class RunDir:
    """The paths in the folder of a run, or of one of its policies."""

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
        self.images = self.path / "images"
        """Only the run's own folder has it; its policies share it."""
        self.exports = self.path / "exports"
        self.final = self.path / "final"
        self.finished = self.path / ".finished"
        """Marks the run as finished, even if the user moves `final` away."""
        self.best = self.path / "best"
        self.candidates = self.path / ".candidates"
        self.checkpoints = self.path / "checkpoints"
        self.restarts = self.path / "restarts.jsonl"
        self.counter = self.path / "generated.txt"
        self.key = self.path / "join.key"
        self.examples = self.path / "examples.jsonl"
        self.uncommitted = self.path / "uncommitted.jsonl"
        """The examples of the step under way, which remain if that step fails."""
        self.earlier = self.path / ".earlier"
        """What is kept of the daemon's jobs that a later one has continued."""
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
        """The folder with the weights of a run that ended at `version`."""
        return self.final if self.final.exists() else self.export(version)

    @property
    def is_finished(self) -> bool:
        return self.final.exists() or self.finished.exists()

    def trained_exports(self) -> list[Path]:
        return [each for each in self.exports.glob("version-*") if each.name != "version-0"]

    def steps(self) -> int:
        return sum(1 for _ in read_lines(self.metrics))

    def generated(self) -> int:
        """The number of generated tokens that were stored and not rolled back."""
        try:
            return int(self.counter.read_text())
        except (OSError, ValueError):
            return 0

    def check_usable(self) -> None:
        """Refuses a folder that is not a run's, but has files that a run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run.dir {self.path} is a file; name a folder")
        models = self.weights, self.exports, self.final, self.best, self.checkpoints
        reserved = [*self.histories, *models, self.policy_dirs]
        for path in [] if self.description.exists() else reserved:
            if path.exists():
                raise InputError(f"run.dir {self.path} holds {path.name}; choose another folder")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the folder, so that only one command at a time can use it."""
        import filelock  # Too slow to import for `tailrace --help`.

        self.check_usable()
        lock = filelock.FileLock(self.path / ".lock", blocking=False, fallback_to_soft=False)
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            held = lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"run.dir {self.path} is in use by another command; choose another folder"
            ) from None
        except OSError as error:
            raise InputError(f"run.dir {self.path} cannot be written: {error.strerror}") from None
        with held:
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
    job: int | None = None
    """The daemon's job that has started the run last."""


class _Description(msgspec.Struct):
    format: int
    plan: StoredRun
    recipe_file: str | None = None
    job: int | None = None


def read_description(run_dir: RunDir) -> StoredRun:
    """Reads `run.json`, or raises InputError."""
    path = run_dir.description
    if not path.exists():
        raise InputError(f"{run_dir.path} is not a run directory: it has no run.json")
    description = read_json(path, dict[str, Any])
    if description.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} has format {description['format']}; upgrade Tailrace")
    stored = read_json(path, _Description)
    return replace(stored.plan, recipe_file=stored.recipe_file, job=stored.job)


def default_run_dir(name: str) -> RunDir:
    """The last of `runs/NAME`, `runs/NAME-2` and so on if it is unfinished, or else the next."""
    paths = (Path("runs", name if n == 1 else f"{name}-{n}").absolute() for n in itertools.count(1))
    last = None
    while (candidate := RunDir(next(paths))).path.exists():
        last = candidate
    return last if last and last.description.exists() and not last.is_finished else candidate


def run_names(run_dirs: Sequence[RunDir]) -> list[str]:
    """Names each run by the shortest end of its path that tells the runs apart."""
    paths = [each.path.absolute().parts for each in run_dirs]
    length = 1
    while len({parts[-length:] for parts in paths}) < len(set(paths)):
        length += 1
    return ["/".join(parts[-length:]) for parts in paths]


def unused(path: Path, suffix: str = "") -> Path:
    """`path` with the first suffix of -1, -2 and so on that is not taken."""
    paths = (path.with_name(f"{path.name}-{number}{suffix}") for number in itertools.count(1))
    return next(each for each in paths if not each.exists())


def unpublished(path: Path) -> Path:
    """The hidden name under which `path` is written, until a rename makes it appear whole."""
    return path.with_name(f".{path.name}.partial")


def read_json(path: Path, kind: type[T]) -> T:
    """Decodes a JSON file as `kind`, or raises an InputError that names the file."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from None


def write_json(path: Path, value: Any) -> None:
    """Replaces the file by a rename. It does not sync, which could stall a main loop."""
    unpublished(path).write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    unpublished(path).replace(path)


def write_private(path: Path, data: bytes) -> None:
    """Writes a file that only its owner can read, even while it is being written."""
    partial = unpublished(path).name
    with atomic_save(path, file_perms=0o600, part_file=partial, overwrite_part=True) as file:
        file.write(data)


def append_lines(path: Path, values: Iterable[Any]) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(values))


def read_lines(path: Path) -> Iterator[bytes]:
    """Yields a file's lines, except a last one that a killed writer left incomplete."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def decoded(lines: Iterable[bytes], kind: type[T]) -> Iterator[T]:
    """Decodes JSON lines, and skips any that is broken because a run is changing the file."""
    decode = msgspec.json.Decoder(kind).decode
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield decode(line)
