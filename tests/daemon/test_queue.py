"""The queue's decisions about jobs that share a run directory, without their processes."""

import time
from contextlib import closing

from tailrace.core.rundir import RunDir, write_json
from tailrace.daemon.home import Home
from tailrace.daemon.queue import JobQueue
from tailrace.daemon.store import JobEntry, JobStore
from tailrace.daemon.submission import Machine
from tailrace.monitoring.progress import Overview
from tailrace.web.records import Job


def test_a_refused_job_that_is_resumed_does_not_take_over_a_later_jobs_results(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TAILRACE_HOME", str(tmp_path))
    home, now = Home(), time.time()
    home.job(1).path.mkdir(parents=True)
    job = Job(id=1, name="a", state="failed", run_dir=str(tmp_path), submitted_at=now - 9, starts=1)
    with closing(JobStore(home.database)) as store:
        store.put(JobEntry(job))
    later = Overview(phase="done", started_at=now - 5, updated_at=now - 1, version=18)
    write_json(RunDir(tmp_path).status, later)
    with closing(JobQueue(home, Machine(1, ()), 1, print)) as queue:
        assert queue.resume(1, {}).run is None
        assert queue.cancel(1).run is None
