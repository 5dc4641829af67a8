"""A job's logs and files, without the run's keys."""

import codecs
import os
import secrets
import shutil
import tarfile
import time
from pathlib import Path, PurePosixPath
from typing import IO

from tailrace.core.errors import InputError, describe, is_fatal, shorten
from tailrace.core.rundir import RunDir
from tailrace.daemon.home import JobFolder
from tailrace.web.records import FileEntry, Job, Log, NotFoundError

# Archives of a job's files, from their arrival until a submission takes them.


MAX_FILES = 10_000
KEPT_S = 3600


class Uploads:
    def __init__(self, path: Path, max_bytes: int) -> None:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        self.path, self.max_bytes = path, max_bytes

    def add(self, archive: IO[bytes]) -> str:
        """Unpacks a tar file, which may hold only plain files and folders."""
        self._sweep()
        folder = self._new()
        try:
            with tarfile.open(fileobj=archive, mode="r:") as tar:
                for count, member in enumerate(tar, 1):
                    if count > MAX_FILES:
                        raise InputError(f"an upload has at most {MAX_FILES:,} files")
                    _extract(tar, member, folder.files)
        except (InputError, tarfile.TarError, OSError, ValueError) as error:
            shutil.rmtree(folder.path)
            if is_fatal(error):
                raise
            raise InputError(f"the upload is no plain tar file: {describe(error)}") from None
        return folder.path.name

    def take(self, upload: str | None) -> JobFolder:
        """A folder for a job. An upload can be taken once."""
        folder = self._new()
        if upload:
            try:
                JobFolder(self.path / upload).files.replace(folder.files)
            except FileNotFoundError:
                shutil.rmtree(folder.path)
                raise NotFoundError("no such upload: it was used, or is over an hour old") from None
            shutil.rmtree(self.path / upload, ignore_errors=True)
        return folder

    def _new(self) -> JobFolder:
        folder = JobFolder(self.path / secrets.token_hex(16))
        folder.files.mkdir(parents=True)
        return folder

    def _sweep(self) -> None:
        for path in self.path.iterdir():
            try:
                if time.time() - path.stat().st_mtime > KEPT_S:
                    shutil.rmtree(path)
            except FileNotFoundError:
                continue  # A submission has just taken it.


def within(root: Path, name: str) -> Path:
    """Raises InputError for a name that leads out of `root`."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise InputError(f"{shorten(repr(name), 100)} is no relative path without '..'")
    return root / path


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> None:
    path = within(root, member.name)
    if member.isdir():
        path.mkdir(parents=True, exist_ok=True)
        return
    # A sparse file could fill the disk from a few bytes.
    if not member.isfile() or member.issparse():
        raise InputError(f"{shorten(repr(member.name), 100)} in the upload is no plain file")
    path.parent.mkdir(parents=True, exist_ok=True)
    source = tar.extractfile(member)
    assert source is not None
    with path.open("wb") as file:
        shutil.copyfileobj(source, file)
    path.chmod(0o755 if member.mode & 0o100 else 0o644)


LOG_BYTES = 1 << 20


def read_log(job: Job, folder: JobFolder, role: str | None, offset: int) -> Log:
    """`role` is the name of a file in `logs/`, such as trainer-0."""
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
    # What is there before a job has trained is another's.
    for path in sorted(run_dir.path.rglob("*")) if job.run else []:
        try:
            if _is_offered(run_dir, path):
                entries.append(FileEntry(str(path.relative_to(run_dir.path)), path.stat().st_size))
        except FileNotFoundError:
            continue  # The run has just removed it.
    return entries


def find_file(job: Job, name: str) -> Path:
    run_dir = RunDir(job.run_dir)
    if not _is_offered(run_dir, path := within(run_dir.path, name)):
        raise NotFoundError(f"job {job.id} has no file {shorten(repr(name), 100)}")
    return path


def _is_offered(run_dir: RunDir, path: Path) -> bool:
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
