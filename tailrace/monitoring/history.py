"""A job's own record of its run, which outlasts a later job in the same run directory.

Before the later job changes anything, `keep` copies the small files to a folder in `.earlier/`.
`examples.jsonl` may be huge, so the two jobs go on sharing its start. Only what a rollback cuts off
is copied, to a piece named `examples-OFFSET.jsonl`. The lowest offset is where the sharing ends.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tailrace.core.rundir import RunDir, unpublished
from tailrace.monitoring.progress import Overview, read_overview

RECENT_TRACE_BYTES = 1 << 20
"""How much of the trace's end the dashboard reads."""


class Extent(NamedTuple):
    """Whole lines of a file, from one offset to another."""

    path: Path
    start: int
    stop: int


@dataclass(frozen=True)
class History:
    """Where to read what one job did in a run directory, or in the folder of a policy."""

    live: RunDir
    own: RunDir
    """`live` itself, or the job's kept files if a later job has continued the run."""
    last_step: int | None = None
    """Set if a later job has continued the run and nothing was kept, as in earlier releases."""

    @classmethod
    def of_run(cls, run_dir: RunDir) -> "History":
        return cls(run_dir, run_dir)

    @classmethod
    def of_job(cls, run_dir: RunDir, run: Overview) -> "History":
        """The history of the job whose last status was `run`."""
        if (kept := kept_folder(run_dir, run)).path.exists():
            return cls(run_dir, kept)
        latest = read_overview(run_dir) if run.has_ended else None
        is_continued = latest and latest.started_at > run.started_at
        return cls(run_dir, run_dir, run.version if is_continued else None)

    def policies(self) -> dict[str, "History"]:
        names = self.own.policies()
        return {n: History(self.live.of(n), self.own.of(n), self.last_step) for n in names}

    def includes(self, step: int) -> bool:
        return self.last_step is None or step <= self.last_step

    def examples(self) -> list[Extent]:
        """The job's samples of training, in order. Within each extent they are sorted by step."""
        pieces = _pieces(self.own)
        shared = whole(self.live.examples)
        shared = shared._replace(stop=min([shared.stop, *pieces]))
        return [shared, *map(whole, pieces.values()), whole(self.own.uncommitted)]


def whole(path: Path) -> Extent:
    """All of a file. A missing one is empty."""
    try:
        return Extent(path, 0, path.stat().st_size)
    except OSError:
        return Extent(path, 0, 0)


def kept_folder(run_dir: RunDir, run: Overview) -> RunDir:
    """Where `keep` puts the files of the job whose last status was `run`."""
    return RunDir(run_dir.earlier / str(round(run.started_at * 1000)))


def keep(run_dir: RunDir) -> None:
    """Keeps the record of the job that has run here last. It is safe to repeat."""
    if not (run := read_overview(run_dir)) or (kept := kept_folder(run_dir, run)).path.exists():
        return
    shutil.rmtree(partial := unpublished(kept.path), ignore_errors=True)
    for name, live in run_dir.policies().items():
        own = RunDir(partial).of(name)
        own.eval_samples.mkdir(parents=True)
        for path in (live.description, live.status, live.metrics, live.evals, live.uncommitted):
            if path.exists():
                shutil.copy(path, own.path)
        for path in live.eval_samples.glob("[!.]*.jsonl"):
            try:
                os.link(path, own.eval_samples / path.name)  # They are replaced, never changed.
            except OSError:
                shutil.copy(path, own.eval_samples)
        if size := whole(live.trace).stop:
            _copy(Extent(live.trace, max(0, size - RECENT_TRACE_BYTES), size), own.trace)
        _piece(own, whole(live.examples).stop).touch()
    partial.rename(kept.path)


def keep_cut_examples(run_dir: RunDir, policy: str, length: int) -> None:
    """Gives earlier jobs their part of what follows `length`, before the file is cut to that."""
    examples = whole(run_dir.of(policy).examples)
    for folder in run_dir.earlier.glob("[!.]*"):
        own = RunDir(folder).of(policy)
        if length < (shared := min(_pieces(own), default=0)):
            if examples.stop > length:
                _copy(Extent(examples.path, length, shared), _piece(own, length))
            else:
                _piece(own, examples.stop).touch()  # The user has deleted the samples.


def _piece(own: RunDir, offset: int) -> Path:
    return own.path / f"examples-{offset}.jsonl"


def _pieces(own: RunDir) -> dict[int, Path]:
    offsets = (each.stem.removeprefix("examples-") for each in own.path.glob("examples-*.jsonl"))
    return {n: _piece(own, n) for n in sorted(int(each) for each in offsets if each.isdecimal())}


def _copy(source: Extent, target: Path) -> None:
    with source.path.open("rb") as file, unpublished(target).open("wb") as copy:
        file.seek(source.start)
        while data := file.read(min(1 << 20, source.stop - file.tell())):
            copy.write(data)
    unpublished(target).replace(target)
