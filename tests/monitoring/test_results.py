"""Reading a run's files: pages of samples, an earlier job's record, and signs of bad health."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from tailrace.cluster.resume import cut_back
from tailrace.core.checkpoint import checkpoints
from tailrace.core.metrics import SampleLine, StepMetrics, Totals
from tailrace.core.records import Outcome, Payload, Score
from tailrace.core.rundir import RunDir, append_lines, decoded, read_lines, write_json
from tailrace.dataflow import messages as m
from tailrace.monitoring import samples
from tailrace.monitoring.health import concerns
from tailrace.monitoring.history import History, keep
from tailrace.monitoring.progress import Overview, elapsed_before, read_overview
from tailrace.web.results import curves
from tests.support.roles import Roles

STORED = Path(__file__).parents[1] / "stored/daemon-policies/jobs/1/run"
LINE = SampleLine(1, 0, 0, "trained", "", [], 1.0, {}, finished=True, failure="")
STEP = next(decoded(read_lines(STORED / "metrics.jsonl"), StepMetrics))
RUNNING = Overview(phase="running", started_at=0, updated_at=0)


def rows(history, step, only="all", order="written", offset=0, limit=1000):
    found = samples.page(samples.of_step(history, step), only, order, offset, limit)
    return [each.row for each in found.samples], found.total


def test_pages_cover_a_step_exactly_and_follow_a_file_that_grows_or_is_rolled_back(tmp_path):
    history, path = History.of_run(RunDir(tmp_path)), RunDir(tmp_path).examples
    append_lines(
        path,
        (replace(LINE, step=s, row=n, reward=float(n % 50)) for s in (1, 3) for n in range(300)),
    )
    assert [rows(history, step)[1] for step in range(5)] == [0, 300, 0, 300, 0]
    assert rows(history, 3, offset=290, limit=64) == (list(range(290, 300)), 300)
    assert rows(history, 1, order="highest", limit=3)[0] == [49, 99, 149]
    size = path.stat().st_size
    failed = replace(LINE, step=3, row=777, state="reward_failed", reward=None, failure="no")
    path.write_bytes(path.read_bytes() + (data := msgspec.json.encode(failed))[:40])
    assert rows(history, 3)[1] == 300
    path.write_bytes(path.read_bytes() + data[40:] + b"\n")
    assert rows(history, 3, "failed") == rows(history, 3, "dropped") == ([777], 1)
    assert rows(history, 3, order="lowest", limit=2) == ([777, 0], 301)
    path.write_bytes(path.read_bytes()[:size] + data.replace(b'"no"', b'""  ') + b"\n")
    assert rows(history, 3, "failed") == ([], 0)


def test_a_step_that_never_commits_has_its_samples_and_failures_among_many_drops(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path, rollout__max_drops_in_a_row=100)

    def finish(rewards):
        worker, assign = roles.assigned.pop(0)
        for episode, reward in enumerate(rewards):
            roles.generate(worker, assign, episode)
            line = Payload.of_json(msgspec.json.encode(replace(LINE, row=assign.group.id)))
            score = Score(reward, {}, *([] if reward is not None else ["error", "it raised"]))
            outcome = Outcome(score, True, readable=line)
            roles.say(worker, m.Scored(assign.group.id, assign.attempt, episode, outcome))
        return [assign.group.id] * 2

    for _ in range(6):
        finish([1.0, 1.0])
    failed, leased = finish([None, None]), finish([0.0, 1.0])
    history = History.of_run(roles.run_dir)
    assert rows(history, 1, "failed")[0] == failed
    assert rows(history, 1)[0][-2:] == leased
    assert curves(history).uncommitted_step == 1


def test_an_earlier_job_keeps_its_record_through_two_rollbacks(tmp_path):
    run_dir = RunDir(shutil.copytree(STORED, tmp_path / "run"))
    append_lines(run_dir.examples, [replace(LINE, step=4, row=77)])
    append_lines(run_dir.metrics, [replace(STEP, step=4)])
    run = read_overview(run_dir)

    def record():
        policies = History.of_job(run_dir, run).policies().values()
        evaluated = (samples.of_evaluation(each, "eval", 0) for each in policies)
        return (
            [(curves(each), [rows(each, n) for n in range(6)]) for each in policies],
            [samples.page(each, "all", "written", 0, 9) for each in evaluated],
        )

    before = record()
    assert (before[0][0][1][4], before[1][1].total) == (([77], 1), 2)
    keep(run_dir)
    write_json(run_dir.status, replace(run, started_at=run.started_at + 9))
    for checkpoint in (checkpoints(run_dir)[0], None):
        cut_back(run_dir, checkpoint, "a later job began")
        for each in run_dir.policies().values():
            append_lines(each.examples, [replace(LINE, step=each.steps() + 1, row=88)] * 30)
        assert record() == before
    assert rows(History.of_run(run_dir), 1) == ([88] * 30, 30)


def test_a_job_that_an_earlier_release_let_another_continue_ends_at_its_own_last_step():
    run = read_overview(run_dir := RunDir(STORED))
    earlier = History.of_job(run_dir, replace(run, started_at=run.started_at - 9, version=2))
    assert [each.step for each in curves(earlier).steps] == [1, 2]
    assert (rows(earlier, 2)[1], rows(earlier, 3)[1]) == (4, 0)


def test_the_time_so_far_is_that_of_the_status_or_of_a_later_step(tmp_path):
    run_dir = RunDir(tmp_path)
    assert elapsed_before(run_dir) == 0
    write_json(run_dir.status, replace(RUNNING, started_at=100, updated_at=130, earlier_s=12))
    assert elapsed_before(run_dir) == 42
    append_lines(run_dir.metrics, [replace(STEP, elapsed_s=43)])
    assert elapsed_before(run_dir) == 43


SOUND = {"groups": 2, "samples": 8, "zero_advantage_groups": 1, "reward_mean": 0.2}
SOUND["stop_reasons"] = {"stop": 8}
EQUAL = SOUND | {"zero_advantage_groups": 2}
SOLVED = [SOUND] + [EQUAL | {"reward_mean": 1.0}] * 10
DROPPING = replace(RUNNING, counters=Totals(drops={"reward_failed": 3}), groups={"committed": 6})


@pytest.mark.parametrize(
    ("steps", "run", "said"),
    [
        ([SOUND] * 30, RUNNING, ""),
        ([EQUAL] * 2, RUNNING, ""),
        ([EQUAL] * 2, replace(RUNNING, phase="done"), "Nothing is learned: In the last 2 steps"),
        ([EQUAL] * 30 + [SOUND] + [EQUAL] * 9, RUNNING, ""),
        ([EQUAL | {"teacher_kl": 0.1}] * 5, RUNNING, ""),
        ([EQUAL | {"finished_fraction": 0.25}] * 3, RUNNING, "75% of the answers were cut off"),
        (SOLVED, RUNNING, "has risen from 0.2: stop, or use harder prompts"),
        (SOLVED, replace(RUNNING, phase="done"), ""),
        ([SOUND | {"reward_failures": 1}] * 3, RUNNING, "3 of 24 samples failed"),
        ([SOUND | {"reward_failures": 6, "samples": 2}] * 3, RUNNING, "18 of 24 samples failed"),
        ([SOUND | {"events": {"tool_call": 9, "tool_error": 9}}] * 3, RUNNING, "27 of 27 calls"),
        ([SOUND | {"events": {"tool_call": 9, "tool_error": 4}}] * 3, RUNNING, ""),
        ([SOUND] * 9 + [SOUND | {"reward_failures": 1}], RUNNING, ""),
        ([SOUND | {"dropped_groups": 1}] * 3, DROPPING, "3 of 9 groups were dropped"),
        ([SOUND | {"dropped_groups": 9}] * 3, RUNNING, ""),
        ([SOUND | {"nonfinite": True}] * 3, RUNNING, "not finite in 3 of the last 3 steps"),
    ],
)
def test_a_run_is_flagged_only_if_it_is_unhealthy(tmp_path, steps, run, said):
    run_dir = RunDir(tmp_path)
    append_lines(run_dir.metrics, (replace(STEP, step=n, **e) for n, e in enumerate(steps, 1)))
    found = list(map(str, concerns(History.of_run(run_dir), run)))
    assert len(found) == bool(said) and all(said in each for each in found), found


def test_only_the_latest_evaluation_of_a_set_is_judged(tmp_path):
    run_dir, sound = RunDir(tmp_path), json.loads(next(read_lines(STORED / "evals.jsonl")))
    failing = sound | {"reward_failures": 1, "rows": 4}
    append_lines(run_dir.evals, [failing, failing | {"name": "hard"}, sound | {"version": 5}])
    (found,) = concerns(History.of_run(run_dir), RUNNING)
    assert "1 of the 4 samples of hard failed at version 0" in found.cause


def test_a_second_policy_is_judged_by_its_own_drops(tmp_path):
    run_dir = RunDir(shutil.copytree(STORED, tmp_path / "run"))
    checker = run_dir.of("checker")
    write_json(checker.status, DROPPING)
    append_lines(checker.metrics, [replace(STEP, step=4, dropped_groups=3)])
    found = concerns(History.of_run(run_dir), RUNNING)
    assert [(each.policy, each.title) for each in found] == [("checker", "Rewards fail")]


def test_a_long_run_keeps_every_evaluation_on_its_page(tmp_path):
    result = json.loads(next(read_lines(STORED / "evals.jsonl"))) | {"padding": "x" * 2000}
    append_lines(RunDir(tmp_path).evals, (result | {"version": n} for n in range(900)))
    assert [e.version for e in curves(History.of_run(RunDir(tmp_path))).evals] == list(range(900))
