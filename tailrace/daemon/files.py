"""Reading a job's logs and result files for the API. The run's keys are never among them."""

import codecs
import os
from pathlib import Path

from tailrace.core.errors import shorten
from tailrace.core.rundir import RunDir
from tailrace.daemon.home import JobFolder, within
from tailrace.web.records import FileEntry, Job, Log, NotFoundError

LOG_BYTES = 1 << 20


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
