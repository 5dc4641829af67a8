"""Engines that come, go and fail while a run is under way, and stragglers."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import zmq

from tailrace.cluster.audit import audit
from tailrace.cluster.control import ControlClient
from tailrace.cluster.supervisor import RestartPolicy
from tailrace.core.errors import InputError, RunError
from tailrace.dataflow.messages import GetWorkerState, WorkerState
from tests.support.runs import assert_logprobs_match_the_exports

pytestmark = [pytest.mark.recovery, pytest.mark.timeout(600)]
ENDLESS = "train.steps=100000"


def command(*arguments):
    return [sys.executable, "-m", "tailrace", *map(str, arguments)]


def engines_since(job, count):
    return {line["engine"] for line in job.lines("groups")[count:]}


def test_an_engine_joins_with_the_key_outlasts_a_rollback_and_is_drained(job, tmp_path):
    job.start(
        ENDLESS,
        "engine={count=2, on_update='recompute'}",
        "rollout={max_new_tokens=40, group_size=2}",
        "staleness.bound=3",
        "checkpoint.every=5",
        "run={export_every=1, record_samples=true}",
    ).wait_for_step(2)
    assert stat.S_IMODE((job.dir / "join.key").stat().st_mode) == 0o600
    key, wrong = shutil.copy(job.dir / "join.key", tmp_path), tmp_path / "wrong.key"
    with closing(ControlClient(key)) as control:
        assert control.ask(GetWorkerState(0), 30) == WorkerState("working")
        wrong.write_text(
            json.dumps({"address": control.key.address, "key": zmq.curve_keypair()[0].decode()})
        )
    with closing(ControlClient(wrong)) as stranger:
        assert stranger.ask(GetWorkerState(0), 1) is None

    environment = os.environ | {"TAILRACE_TEST_JOB": job.marker, "TMPDIR": "/tmp"}
    remote = subprocess.Popen(
        command("join", key), stdout=subprocess.PIPE, text=True, env=environment
    )
    try:
        job.wait_for(lambda: 2 in engines_since(job, 0))
        os.kill(job.pid("coordinator"), signal.SIGKILL)
        job.wait_for(lambda: job.lines("restarts"))
        count = len(job.lines("groups"))
        job.wait_for(lambda: 2 in engines_since(job, count))
        assert subprocess.run(command("drain", job.dir, 1)).returncode == 0
        refused = subprocess.run(command("drain", job.dir, 0), capture_output=True, text=True)
        assert (refused.returncode, "is the last" in refused.stderr) == (2, True)
        remote.send_signal(signal.SIGINT)
        assert "This engine is drained." in remote.communicate(timeout=60)[0]
    finally:
        remote.kill()
    job.wait_for_step(len(job.lines("metrics")) + 8)
    job.process.terminate()
    job.finish(status=143)
    assert engines_since(job, -4) == {0}
    assert [line["role"] for line in job.lines("restarts")] == ["all"]
    result = audit(job.dir).lead
    assert (result.problems, result.tokens["dropped"]) == ([], 0)
    assert_logprobs_match_the_exports(job)


def test_an_engine_without_the_runs_disk_reads_deltas_of_bf16_weights(job):
    job.start(ENDLESS, "model.dtype=bfloat16", "train.lr=1e-6").wait_for_step(2)
    environment = os.environ | {"TAILRACE_TEST_JOB": job.marker, "TMPDIR": "/tmp"}
    remote = subprocess.Popen(
        command("join", job.dir), stdout=subprocess.PIPE, text=True, env=environment
    )
    try:
        logs = Path(re.search(r"logs in (\S+)\. ", remote.stdout.readline())[1])

        def log():
            return "".join(each.read_text() for each in logs.iterdir())

        job.wait_for(lambda: log().count("read a delta") >= 3)
        count = len(job.lines("groups"))
        job.wait_for(lambda: 1 in engines_since(job, count))
        assert "reading the whole" not in log()
        remote.send_signal(signal.SIGINT)
        assert remote.wait(60) == 0
    finally:
        remote.kill()
    job.process.terminate()
    job.finish(status=143)
    assert (job.lines("restarts"), audit(job.dir).problems) == ([], [])


def test_a_worker_that_keeps_dying_ends_the_job_with_the_first_cause(job):
    job.run(ENDLESS, "reward.fn=reward.py:kills_its_worker", "staleness.bound=0", status=1)
    assert job.err.startswith("error: rollout 0 was killed by SIGKILL")
    assert "3 restarts did not help" in job.err
    assert [line["role"] for line in job.lines("restarts")] == ["rollout 0"] * 3


def test_restarts_are_counted_between_signs_of_progress_and_never_for_bad_input():
    patience, first = RestartPolicy(2), RunError("first")
    assert [patience.verdict("all", first, version) for version in (5, 5, 6, 6)] == [None] * 4
    assert patience.verdict("rollout 1", first, 6) is None
    assert str(patience.verdict("all", RunError("later"), 4)) == "first; 2 restarts did not help"
    assert patience.verdict("rollout 2", bad := InputError("bad"), 9) is bad


def test_under_mask_training_goes_on_past_a_straggler_which_is_then_stale(job):
    job.start(
        "reward={fn='reward.py:slow_until_released', timeout_s=100, workers=5}",
        "rollout.group_size=2",
        "staleness={bound=1, straggler='mask'}",
        "train={groups_per_step=2, epochs=1}",
        "data.shuffle=false",
    ).wait_for_step(4)
    (job.folder / "released").touch()
    job.finish()
    dropped = {line["row"]: line.get("reason") for line in job.lines("groups") if "reason" in line}
    assert dropped == {0: "stale", 5: "reward_failed"}
    assert any(line["length_dropped"] for line in job.lines("metrics"))
    assert not audit(job.dir).problems
