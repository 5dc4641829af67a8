"""The daemon's job queue, which takes each job from its submission to its end."""

import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import get_args

import msgspec
from msgspec.structs import replace

from tailrace.core.errors import InputError, describe
from tailrace.core.rundir import RunDir, read_json, write_private
from tailrace.daemon import processes
from tailrace.daemon.home import Home, JobSpec
from tailrace.daemon.store import JobEntry, JobStore
from tailrace.daemon.submission import Machine, Uploads, check_job, decide, store_variables
from tailrace.monitoring.exporters import exposition
from tailrace.monitoring.history import kept_folder
from tailrace.monitoring.progress import Overview, read_overview
from tailrace.monitoring.settings import Setting, recipe_settings, run_settings
from tailrace.web.records import ConflictError, Info, Job, JobPage, State, Submission

STOP_TIMEOUT_S = 3600.0
"""How long a job has to write its checkpoint, before it is killed."""
MAX_LOSSES = 3
"""How often a job is restarted after its process was killed, if it makes no progress."""
SCRAPED_FOR_S = 300.0
"""How long an ended job stays in `/metrics`, so that its last values are seen."""
_CHECKS_AT_ONCE = 4
_WILL_RESUME = "It will resume from its last checkpoint."
_KILLED = "Killed; the steps since its last checkpoint are lost."


class JobQueue:
    """Accepts, starts, stops and restarts jobs. Any thread may call it.

    Every change is stored before it is acted on, so the daemon may be killed at any time.
    """

    def __init__(
        self, home: Home, machine: Machine, max_upload_bytes: int, log: Callable[[str], None]
    ) -> None:
        self.home, self.uploads = home, Uploads(home.uploads, max_upload_bytes)
        self._machine, self._log, self._store = machine, log, JobStore(home.database)
        self._children: list[subprocess.Popen[bytes]] = []
        self._lock = threading.RLock()
        self._checking = threading.Semaphore(_CHECKS_AT_ONCE)
        home.jobs.mkdir(exist_ok=True)

    def info(self) -> Info:
        cpus, gpus = self._machine
        return Info(version("tailrace"), True, cpus, len(gpus), self.uploads.max_bytes)

    def job(self, id: int) -> Job:
        with self._lock:
            job = self._store.get(id).job
        return _with_progress(job)

    def jobs(self, limit: int) -> list[Job]:
        with self._lock:
            entries = self._store.active() + self._store.ended(limit)
        return sorted((_with_progress(e.job) for e in entries), key=lambda job: -job.id)

    def search(self, text: str, offset: int, limit: int) -> JobPage:
        with self._lock:
            entries, total = self._store.search(text, offset, limit)
        return JobPage([_with_progress(each.job) for each in entries], total)

    def settings(self, job: Job) -> dict[str, Setting]:
        """Those that the job's run has recorded, or else those that it was submitted with."""
        history = job.history()
        if history and history.last_step is None and history.own.description.exists():
            return run_settings(history)
        folder = self.home.job(job.id)
        return recipe_settings(folder.recipe(read_json(folder.spec, JobSpec)))

    def metrics(self) -> bytes:
        with self._lock:
            counts = dict.fromkeys(get_args(State), 0) | self._store.counts()
            active, ended = self._store.active(), self._store.ended(50)
        since, jobs = time.time() - SCRAPED_FOR_S, [_with_progress(e.job) for e in active + ended]
        # A job that waits for room on a cluster is stored as running, and shown as queued.
        for entry, job in zip(active, jobs, strict=False):
            counts[entry.job.state] -= 1
            counts[job.state] += 1
        runs = [
            ({"job_id": str(job.id), "job_name": job.name}, job.run)
            for job in jobs
            if job.run and (job.ended_at or since) >= since
        ]
        return exposition(runs, counts)

    def submit(self, submission: Submission) -> Job:
        pending = self.uploads.take(submission.upload)
        try:
            with self._checking:
                job, spec = check_job(submission, pending, self._machine)
            with self._lock:
                self._check_run_dir_unused(job.run_dir)
                job.id = self._store.next_id()
                folder = self.home.job(job.id)
                job.run_dir = job.run_dir or str(folder.run)
                overrides = spec.overrides | {"run.dir": job.run_dir}
                spec = replace(spec, overrides=overrides)
                write_private(pending.spec, msgspec.json.format(msgspec.json.encode(spec)))
                # A daemon that was killed during a submission may have left this folder.
                shutil.rmtree(folder.path, ignore_errors=True)
                pending.path.rename(folder.path)
                self._put(JobEntry(job), "queued", job.summary)
        finally:
            shutil.rmtree(pending.path, ignore_errors=True)
        return job

    def cancel(self, id: int) -> Job:
        """Cancels a job. A running one first writes a checkpoint; a second call kills it."""
        with self._lock:
            entry = self._store.get(id)
            if entry.job.state == "queued":
                self._end(entry, "cancelled", "Cancelled.")
            elif entry.job.state == "running":
                self._put(entry, "cancelling", "Stopping with a checkpoint.")
            elif entry.job.state == "cancelling":
                self._put(entry, "cancelling", _KILLED)
                processes.send_signal(self.home.job(id), signal.SIGKILL)
            elif entry.job.state != "cancelled":
                raise ConflictError(f"job {id} has already ended: it is {entry.job.state}")
        return self.job(id)

    def resume(self, id: int, env: dict[str, str]) -> Job:
        with self._lock:
            job = self._store.get(id).job
            if job.state not in ("cancelled", "failed"):
                raise ConflictError(f"job {id} is {job.state}, not cancelled or failed")
            self._check_run_dir_unused(job.run_dir)
            self._check_not_superseded(job)
            if missing := [name for name in job.env if name not in env and name not in os.environ]:
                raise InputError(f"job {id} needs its variable {missing[0]} again; export it")
            store_variables(self.home.job(id), env)
            job.ended_at = job.exit_status = None
            if job.run is None:  # Or it would take for its own what other jobs have done since.
                job.submitted_at = time.time()
            self._put(JobEntry(job), "queued", _WILL_RESUME)
        return self.job(id)

    def with_results(self, id: int) -> Job:
        """Returns the job, or raises ConflictError if a later job has continued its run."""
        with self._lock:
            self._check_not_superseded(job := self._store.get(id).job)
        return _with_progress(job)

    def remove(self, id: int) -> None:
        with self._lock:
            if not (job := self._store.get(id).job).has_ended:
                raise ConflictError(f"job {id} has not ended; cancel it first")
            folder = self.home.job(id)
            for other in self._store.sharing(str(folder.path)):
                if other.id != id:
                    raise ConflictError(
                        f"job {other.id} has its results in the folder of job {id}; remove it first"
                    )
            self._store.remove(id)
        if job.run:
            shutil.rmtree(kept_folder(RunDir(job.run_dir), job.run).path, ignore_errors=True)
        shutil.rmtree(folder.path, ignore_errors=True)

    def tick(self, closing: bool = False) -> bool:
        """Starts, stops and concludes jobs, and says if any runs. `closing` requeues them all."""
        with self._lock:
            self._children = [each for each in self._children if each.poll() is None]
            for entry in self._store.active():
                if entry.job.state == "queued":
                    continue
                if not processes.is_alive(self.home.job(entry.job.id)):
                    self._conclude(entry)
                elif closing or entry.job.state == "cancelling":
                    self._stop(entry)
            active = self._store.active()
            if not closing:
                self._start_what_fits(active)
            return any(entry.job.state != "queued" for entry in active)

    def close(self) -> None:
        with self._lock:
            self._store.close()

    def _check_run_dir_unused(self, run_dir: str) -> None:
        for other in self._store.active():
            if other.job.run_dir == run_dir:
                raise ConflictError(f"run.dir {run_dir} is in use by job {other.job.id}")

    def _check_not_superseded(self, job: Job) -> None:
        trained = (each for each in self._store.sharing(job.run_dir) if _with_progress(each).run)
        same = [each for each in trained if each.run_dir == job.run_dir]
        latest = max(same, key=lambda each: each.started_at or 0, default=job)
        if latest.id != job.id and _with_progress(job).run:
            raise ConflictError(f"job {latest.id} has continued the run of job {job.id}")

    def _start_what_fits(self, active: list[JobEntry]) -> None:
        jobs = [entry.job for entry in active]
        verdicts = decide(jobs, self._machine, placing=any(map(_awaits_placement, jobs)))
        for entry in active:
            verdict = verdicts.get(entry.job.id)
            if isinstance(verdict, list):
                self._start(entry, verdict)
            elif verdict and verdict != entry.job.summary:
                entry.job.summary = verdict
                self._store.put(entry)

    def _start(self, entry: JobEntry, devices: list[str]) -> None:
        job = entry.job
        job.devices, job.started_at, job.starts = devices, time.time(), job.starts + 1
        entry.signalled_at = None
        self._put(entry, "running", "Starting.")
        visible = devices if job.launcher == "local" else None
        try:
            self._children.append(processes.start(self.home.job(job.id), visible))
        except (InputError, OSError, ValueError) as error:
            self._end(entry, "failed", f"it cannot be started: {describe(error)}", 1)

    def _stop(self, entry: JobEntry) -> None:
        folder = self.home.job(entry.job.id)
        if entry.signalled_at is None:
            if processes.send_signal(folder, signal.SIGTERM):
                entry.signalled_at = time.time()
                self._store.put(entry)
        elif time.time() - entry.signalled_at > STOP_TIMEOUT_S:
            processes.send_signal(folder, signal.SIGKILL)

    def _conclude(self, entry: JobEntry) -> None:
        """Ends or requeues a job whose process is gone."""
        job, outcome = entry.job, processes.read_exit(self.home.job(entry.job.id))
        run = _overview(job)
        if outcome and outcome.status == 0:
            self._end(entry, "done", run.summary if run and run.phase == "done" else "Done.", 0)
        elif job.state == "cancelling":
            killed = not outcome and (job.summary == _KILLED or entry.signalled_at)
            problem = f" But {outcome.error}" if outcome and outcome.error else ""
            self._end(entry, "cancelled", _KILLED if killed else f"Cancelled.{problem}")
        elif outcome and outcome.error and not outcome.stopped:
            self._end(entry, "failed", outcome.error, outcome.status)
        else:
            if entry.signalled_at is None and not outcome:
                reached = run.version if run else 0
                entry.losses = 1 + entry.losses * (reached <= entry.version_at_loss)
                entry.version_at_loss = max(reached, entry.version_at_loss)
            if entry.losses > MAX_LOSSES:
                cause = f"its process was killed {entry.losses} times without progress"
                self._end(entry, "failed", f"{cause} (out of memory?)", 1)
            else:
                job.devices = []
                self._put(entry, "queued", _WILL_RESUME)

    def _end(self, entry: JobEntry, state: State, summary: str, status: int | None = None) -> None:
        job = entry.job
        # Kept here, since a later job may continue in the same run directory.
        job.run = _as_stopped(_overview(job))
        job.ended_at, job.exit_status, job.devices = time.time(), status, []
        self._put(entry, state, summary)
        self.home.job(job.id).env.unlink(missing_ok=True)

    def _put(self, entry: JobEntry, state: State, summary: str) -> None:
        entry.job.state, entry.job.summary = state, summary
        self._store.put(entry)
        self._log(f"job {entry.job.id} is {state}" + f": {summary}" * (state == "failed"))


def _overview(job: Job) -> Overview | None:
    """Reads the job's `status.json`, unless an earlier job in that run directory wrote it."""
    run = read_overview(RunDir(job.run_dir)) if job.starts else None
    return run if run and run.started_at >= job.submitted_at else None


def _as_stopped(run: Overview | None) -> Overview | None:
    """Marks a run as stopped, which a process that was killed could not do itself."""
    return run if run is None or run.has_ended else run.as_ended("stopped", "Stopped.")


def _is_current(job: Job, run: Overview) -> bool:
    return job.state != "queued" and run.started_at >= (job.started_at or 0)


def _awaits_placement(job: Job) -> bool:
    if job.launcher != "ray" or job.state == "queued":
        return False
    run = _overview(job)
    return run is None or not _is_current(job, run) or run.phase == "placing"


def _with_progress(job: Job) -> Job:
    """Adds to a stored job what its run reports now."""
    if job.has_ended or (run := _overview(job)) is None:
        return job
    if not _is_current(job, run):
        return replace(job, run=_as_stopped(run))
    if job.state == "cancelling":
        return replace(job, run=run)
    state: State = "queued" if run.phase == "placing" else "running"
    return replace(job, state=state, summary=run.current_summary(), run=run)
