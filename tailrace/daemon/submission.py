"""Taking in a job: unpacking its upload, checking it, and deciding when the machine has room."""

import os
import secrets
import shutil
import subprocess
import tarfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace

from tailrace.core.errors import InputError, counted, describe, is_fatal, printable, shorten
from tailrace.core.recipe.config import Recipe
from tailrace.core.rundir import write_private
from tailrace.daemon import processes
from tailrace.daemon.home import JobFolder, JobSpec, within
from tailrace.planning.placement import gpus_needed
from tailrace.web.records import Job, NotFoundError, Submission

MAX_ENV_BYTES = 256 << 10
MAX_UPLOAD_FILES = 10_000
UPLOAD_KEPT_S = 3600


class Machine(NamedTuple):
    cpus: int
    gpus: tuple[str, ...]
    """The GPUs' names, as in CUDA_VISIBLE_DEVICES."""


def find_gpus() -> tuple[str, ...]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        try:
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            visible = subprocess.check_output(query, text=True, timeout=60)
        except (OSError, subprocess.SubprocessError):
            return ()
    return tuple(name for name in visible.replace(",", " ").split() if name != "-1")


def demand(recipe: Recipe, machine: Machine) -> tuple[int, int]:
    """Returns the CPUs and GPUs that a job takes. Raises InputError if it could never start."""
    cluster, device, owned = recipe.cluster, recipe.model.device, len(machine.gpus)
    if cluster.launcher == "ray":
        return 0, 0
    gpus = 0
    if device != "cpu" and (owned or cluster.gpus or device):
        needed = gpus_needed(recipe)
        # A trainer and one engine can share a GPU.
        gpus = cluster.gpus or (1 if owned == 1 and needed == 2 else needed)
    if gpus > owned:
        raise InputError(
            f"the job needs {counted(gpus, 'GPU')}, and the daemon has {owned}; "
            'ask for fewer, or set model.device="cpu" or cluster.launcher="ray"'
        )
    cpus = cluster.cpus or max(1, machine.cpus * gpus // owned if gpus else machine.cpus // 2)
    if cpus > machine.cpus:
        raise InputError(f"cluster.cpus={cpus}, and the daemon has {machine.cpus}; lower it")
    return cpus, gpus


def decide(jobs: list[Job], machine: Machine, placing: bool) -> dict[int, list[str] | str]:
    """Maps each queued job's id to its GPUs if it may start, or else to the reason why not.

    `jobs` are those that have not ended, oldest first. A job may only use what no earlier one
    needs, so none starves. `placing` says that a started job is still waiting for room on Ray.
    """
    running = [job for job in jobs if job.state != "queued"]
    cpus = machine.cpus - sum(job.cpus for job in running)
    gpus = [name for name in machine.gpus if not any(name in job.devices for job in running)]
    ports = {job.port for job in running}
    verdicts: dict[int, list[str] | str] = {}
    for job in (each for each in jobs if each.state == "queued"):
        if job.cpus > machine.cpus or job.gpus > len(machine.gpus):
            verdicts[job.id] = "Waiting for a larger machine: this one has too few CPUs or GPUs."
            continue
        lacks = {
            counted(job.gpus, "GPU"): job.gpus > len(gpus),
            counted(job.cpus, "CPU"): job.cpus > max(cpus, 0),
            f"metrics.port {job.port}": job.port and job.port in ports,
            "an earlier job to find room on Ray": job.launcher == "ray" and placing,
        }
        missing = " and ".join(what for what, lacking in lacks.items() if lacking)
        verdicts[job.id] = f"Waiting for {missing}." if missing else gpus[: job.gpus]
        cpus, gpus = cpus - job.cpus, gpus[job.gpus :]
        ports.add(job.port)
        placing |= job.launcher == "ray"
    return verdicts


def check_job(submission: Submission, folder: JobFolder, machine: Machine) -> tuple[Job, JobSpec]:
    """Returns the checked job, as yet without an id, or a `run_dir` unless the recipe names one."""
    spec = JobSpec(printable(submission.name), submission.recipe, submission.cwd)
    try:
        within(folder.files, spec.cwd).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cwd cannot be made a folder: {describe(error)[:100]}") from None
    recipe = folder.recipe(spec)
    if recipe.run.dir and Path(recipe.run.dir).is_relative_to(folder.files):
        raise InputError("run.dir must be an absolute path on the daemon's machine, or unset")
    cpus, gpus = demand(recipe, machine)
    names = sorted({*recipe.run.env, *submission.env})
    share = {"cluster.cpus": cpus} if cpus else {}
    spec = replace(spec, overrides={"run.env": names, **share})
    store_variables(folder, submission.env)
    write_private(folder.spec, msgspec.json.encode(spec))
    processes.check(folder, machine.gpus[:gpus])
    job = Job(
        id=0,
        name=spec.name,
        state="queued",
        summary="Queued.",
        run_dir=str(Path(recipe.run.dir).resolve()) if recipe.run.dir else "",
        submitted_at=time.time(),
        launcher=recipe.cluster.launcher,
        cpus=cpus,
        gpus=gpus,
        port=recipe.metrics.port,
        env=names,
    )
    return job, spec


def store_variables(folder: JobFolder, env: dict[str, str]) -> None:
    if "CUDA_VISIBLE_DEVICES" in env:
        raise InputError("the daemon sets CUDA_VISIBLE_DEVICES; ask for GPUs with cluster.gpus")
    for name, value in env.items():
        if "\0" in value or len(value.encode()) > 65_536:
            raise InputError(f"the variable {name} holds a NUL character, or over 64 KiB")
    if len(data := msgspec.json.encode(env)) > MAX_ENV_BYTES:
        raise InputError(f"a job's variables are at most {MAX_ENV_BYTES >> 10} KiB in all")
    write_private(folder.env, data)


class Uploads:
    """Keeps uploaded archives, unpacked, until a submission takes them or they expire."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        self.path, self.max_bytes = path, max_bytes

    def add(self, archive: IO[bytes]) -> str:
        """Unpacks a tar file of only plain files and folders, and returns the upload's id."""
        self._remove_expired()
        folder = self._new()
        try:
            _unpack(archive, folder.files)
        except (InputError, tarfile.TarError, OSError, ValueError) as error:
            shutil.rmtree(folder.path)
            if is_fatal(error):
                raise
            raise InputError(f"the upload is not a plain tar file: {describe(error)}") from None
        return folder.path.name

    def take(self, upload: str | None) -> JobFolder:
        """Returns a new job folder with the upload's files. An upload can be taken only once."""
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

    def _remove_expired(self) -> None:
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):  # A submission has just taken it.
                if time.time() - path.stat().st_mtime > UPLOAD_KEPT_S:
                    shutil.rmtree(path)


def _unpack(archive: IO[bytes], root: Path) -> None:
    with tarfile.open(fileobj=archive, mode="r:") as tar:
        # Python has filters only from 3.11.4, so the checks below do not rely on this one.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        for count, member in enumerate(tar, 1):
            if count > MAX_UPLOAD_FILES:
                raise InputError(f"an upload has at most {MAX_UPLOAD_FILES:,} files")
            path, name = within(root, member.name), shorten(repr(member.name), 100)
            # A sparse file could fill the disk from a few bytes.
            if not (member.isfile() or member.isdir()) or member.issparse():
                raise InputError(f"{name} in the upload is not a plain file")
            tar.extract(member, root, set_attrs=False)
            if member.isfile():
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
