"""What a real run says of itself."""

import json
import os
import re
import signal

import pytest

from tailrace.cluster.audit import audit
from tailrace.cmd.jobs import status_lines
from tailrace.core.rundir import RunDir
from tailrace.monitoring.progress import read_overview
from tailrace.web.records import job_of

ENDLESS = "train.steps=100000"
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
REWARDS = """
import os, time

def half_equal(sample):
    return 100 if sample.row["number"] % 2 else sum(sample.tokens) % 7

def slow_to_evaluate(sample):
    if "held_out" in sample.row:
        while os.path.exists("evaluated") and not os.path.exists("released"):
            time.sleep(0.02)
        open("evaluated", "w").close()
    return half_equal(sample)

def stalls(sample):
    while os.path.exists("hold"):
        time.sleep(0.02)
    return half_equal(sample)
"""


def overview(job):
    return read_overview(RunDir(job.dir))


def scalars(job, tag):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(job.dir / "tensorboard")).Reload()
    return {each.step: each.value for each in events.Scalars(tag)}


@pytest.mark.slow
def test_a_late_evaluation_filtered_groups_and_a_resume_are_logged_truly(job, tmp_path):
    (job.folder / "more.py").write_text(REWARDS)
    (job.folder / "held.jsonl").write_text('{"prompt": "a", "number": 1, "held_out": true}')
    options = (
        "reward={fn='more.py:slow_to_evaluate', timeout_s=100, workers=3}",
        "algorithm.filter=equal_rewards",
        "data.eval=held.jsonl",
        "eval.every=5",
        "engine.count=2",
        "staleness.bound=4",
        "metrics={tensorboard=true, wandb='project'}",
    )
    env = OFFLINE | dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(tmp_path))
    job.start(*options, "train.steps=20", env=env).wait_for_step(8)
    assert [line["version"] for line in job.lines("evals")] == [0]
    job.wait_for(lambda: overview(job).bottleneck == "evaluation")
    (job.folder / "released").touch()
    job.finish()
    first = overview(job).counters
    job.run(*options, "train.steps=22", env=env)

    assert "warning: metrics" not in job.out
    assert [line["version"] for line in job.lines("evals")] == (versions := [0, 5, 10, 15, 20, 22])
    assert scalars(job, "eval/eval/reward_mean") == dict.fromkeys(versions, 100)
    steps = job.lines("metrics")
    assert scalars(job, "train/reward_mean") == {s["step"]: s["reward_mean"] for s in steps}
    assert (
        max(s["reward_mean"] for s in steps) < 7 < max(s["reward_mean_unfiltered"] for s in steps)
    )
    counters = overview(job).counters
    assert first.trained_tokens < counters.trained_tokens == sum(s["trained_tokens"] for s in steps)
    assert counters.drops["filtered"] == sum("reason" in each for each in job.lines("groups"))
    assert len({path.name for path in job.dir.glob("wandb/offline-run-*/*.wandb")}) == 1
    assert b"train/reward_mean" in next(job.dir.glob("wandb/offline-*/*.wandb")).read_bytes()
    activities = {
        (e.get("cat"), e["name"]) for e in json.loads((job.dir / "trace.json").read_text())
    }
    assert {("trainer", "training"), ("engine", "generating"), ("reward", "scoring")} <= activities


@pytest.mark.slow
def test_loggers_that_fail_do_not_stop_a_run(job):
    job.run("train.steps=1")
    (job.dir / "tensorboard").write_text("a file is in the way")
    env = OFFLINE | {"WANDB_MODE": "no such mode"}
    job.run("train.steps=3", "metrics={tensorboard=true, wandb='project'}", env=env)
    assert job.step() == 3
    for name in ("tensorboard", "wandb"):
        assert job.out.count(f"warning: metrics.{name} is given up") == 1


@pytest.mark.cluster
@pytest.mark.timeout(800)
@pytest.mark.slow
def test_status_names_each_stage_that_is_stalled_in_turn(job):
    (job.folder / "more.py").write_text(REWARDS)
    job.start(
        ENDLESS,
        "reward={fn='more.py:stalls', timeout_s=100}",
        "algorithm.kl_coef=0.1",
        "staleness.bound=0",
        "algorithm.filter=equal_rewards",
        "cluster.heartbeat_timeout_s=200",
    ).wait_for_step(2)
    roles = {
        "trainer": "trainer",
        "reference": "reference",
        "weights": "sender",
        "rollout": "rollout",
    }
    for stage in (*roles, "reward"):
        if stage in roles:
            os.kill(job.pid(roles[stage]), signal.SIGSTOP)
        else:
            (job.folder / "hold").touch()
        run = job.wait_for(lambda: (run := overview(job)).summary.startswith("Stalled") and run)
        assert run.bottleneck == stage, run.summary
        if stage in roles:
            os.kill(job.pid(roles[stage]), signal.SIGCONT)
        (job.folder / "hold").unlink(missing_ok=True)
        job.wait_for(lambda: overview(job).version > run.version + 1)  # noqa: B023
    text = "\n".join(status_lines(job_of(RunDir(job.dir), run), "run"))
    for shown in (r"in reward \(scoring", r"groups +\d generating", "bound 0", r"d: \d+ filtered"):
        assert re.search(shown, text)


@pytest.mark.cluster
def test_the_autoscaler_adds_an_engine_for_a_starving_trainer(job):
    job.start(
        ENDLESS,
        "reward.fn=reward.py:constant",
        "rollout.max_new_tokens=60",
        "engine.max_sequences=4",
        "staleness.bound=4",
        "autoscale={max_engines=2, window_s=1}",
    )
    job.wait_for(lambda: 1 in {line["engine"] for line in job.lines("groups")})
    job.process.terminate()
    job.finish(status=143)
    assert "Going to 2 engines, since the trainer waited" in job.out
    assert not audit(job.dir).problems
