"""What a resume and `best/` make of files that were edited, and what a run stores of its recipe."""

import json
import os
import shutil
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from tailrace.cluster.plans import with_fingerprints
from tailrace.cluster.resume import prepare
from tailrace.core.errors import InputError
from tailrace.core.records import Outcome, Score
from tailrace.core.rundir import FORMAT, RunDir, write_json
from tailrace.core.secrets import restore_secrets, without_secrets
from tailrace.core.sources import find_sources, pin
from tailrace.dataflow.journal import Best
from tailrace.rollout.evaluation import summarize
from tests.support.plans import run_plan_for, write_rows

KEY = "sk-0123456789abcdef"


@pytest.fixture
def project(tiny, tmp_path, monkeypatch):
    """Plans a job from the files as they then are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tailrace.planning.planner.check_reward", lambda *_, **__: None)
    shutil.copytree(tiny(), tmp_path / "model")
    write_rows(tmp_path / "test.jsonl")
    (tmp_path / "grader.py").write_text("from grading.rules import LIMIT\ndef score(s): return 1\n")
    (tmp_path / "grading").mkdir()
    (tmp_path / "grading/rules.py").write_text("from . import numbers\nLIMIT = numbers.ONE\n")
    (tmp_path / "grading/numbers.py").write_text("ONE = 1\n")

    def plan(**changes):
        keys = {"reward__fn": "grader.py:score", "data__eval": "test.jsonl", "run__dir": "run"}
        planned = run_plan_for(tmp_path / "model", run__keep_best="eval", **keys | changes)
        return with_fingerprints(planned, reward_models=True)[0]

    return plan


def begun(plan):
    run_dir = RunDir(plan.recipe.run.dir)
    run_dir.export(1).mkdir(parents=True)
    write_json(run_dir.description, {"format": FORMAT, "plan": without_secrets(plan.lead)})
    return run_dir


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("config.json", "1e-06", "1e-05"),
        ("tokenizer.json", '"z"', '"y2"'),
        ("chat_template.jinja", "{% endfor %}", " {% endfor %}"),
    ],
)
def test_a_resume_refuses_a_changed_model_file_by_name(project, tmp_path, name, old, new):
    run_dir = begun(project())
    edit(tmp_path / "model" / name, old, new)
    with pytest.raises(InputError, match=f"{name} has other contents"):
        prepare(run_dir, project(), print)


@pytest.mark.parametrize(
    ("name", "old", "new", "key"),
    [
        ("test.jsonl", '"a"', '"b"', "data.eval"),
        ("grader.py", "return 1", "return 2", "reward.fn"),
        ("grading/numbers.py", "1", "2", "reward.fn"),
        ("grader.py", "return", "return", None),
    ],
)
def test_an_edit_is_named_and_the_best_version_is_not_compared_across_it(
    project, tmp_path, name, old, new, key
):
    run_dir, said = begun(before := project()), []
    evaluate(run_dir, before, 0, [0.9])
    edit(tmp_path / name, old, new)
    prepare(run_dir, after := project(), said.extend)
    assert said[1:] == [f"  changed: the contents of {key}"] * bool(key)
    assert evaluate(run_dir, after, 5, [0.1]) == (5 if key else 0)
    assert (run_dir.path / "best-earlier-1").exists() == bool(key)


def result_of(plan, version, rewards):
    rows = [
        [Outcome(Score(each, failure="error" if each is None else None), True)] for each in rewards
    ]
    return summarize(plan.lead.evals[0], version, rows, 0, plan.recipe.reward.on_failure == "skip")


def evaluate(run_dir, plan, version, rewards):
    """Returns the version that is then the best."""
    (run_dir.candidates / f"version-{version}").mkdir(parents=True)
    Best(run_dir, plan.lead).evaluated(result_of(plan, version, rewards))
    return json.loads((run_dir.best / "evaluation.json").read_text())["version"]


def test_failed_rewards_do_not_make_a_version_the_best(project):
    run_dir, broken = begun(plan := project()), [1] * 23 + [0] * 5 + [None] * 72
    result = result_of(plan, 9, broken)
    assert (result.reward_mean, result.reward_failures) == (pytest.approx(0.23), 72)
    assert result_of(plan, 9, [1, -1, None, None]).reward_mean == -0.5
    assert result_of(project(reward__on_failure="skip"), 9, broken).reward_mean == 23 / 28
    evaluate(run_dir, plan, 0, [1] * 50 + [0] * 50)
    assert evaluate(run_dir, plan, 9, broken) == 0


def test_a_stored_best_whose_mean_left_failures_out_is_set_aside(project):
    run_dir = begun(plan := project())
    run_dir.best.mkdir()
    write_json(
        run_dir.best / "evaluation.json", replace(result_of(plan, 9, [1, None]), reward_mean=1)
    )
    assert evaluate(run_dir, plan, 12, [1, 0.5]) == 12


def test_code_is_followed_into_the_root_of_its_project(project, tmp_path):
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards/r.py").write_text("import json, tailrace, grading.numbers\n")
    found = find_sources(f"{tmp_path}/rewards/r.py:score")
    assert list(found) == [f"{tmp_path}/rewards/r.py", f"{tmp_path}/grading/numbers.py"]


def test_a_running_job_imports_its_code_as_it_was_at_the_start(project, tmp_path, monkeypatch):
    name = f"{tmp_path}/grader.py:score"
    monkeypatch.setattr(os, "environ", dict(os.environ))
    pin(find_sources(name), tmp_path)
    edit(tmp_path / "grader.py", "return 1", "return 2")
    edit(tmp_path / "grading/numbers.py", "1", "2")
    code = f"from tailrace.core.usercode import load; f = load('', {name!r})\n"
    code += "print(f(0), f.__globals__['LIMIT'])"
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ) == b"1 1\n"


@pytest.mark.parametrize(
    "section",
    [
        {"reward": {"args": {"api_key": KEY}}},
        {"reward": {"parts": {"judge": {"args": {"anything": KEY}}}}},
        {"agent": {"args": {"headers": [{"X-Mine": f"Bearer {KEY}"}]}}},
        {"agent": {"args": {"password": KEY[:7]}}},
        {"engine": {"args": ["--api-key", KEY]}},
        {"engine": {"urls": [f"http://me:{KEY}@host:1"]}},
        {"engine": {"args": [f"--hf-token={KEY}"]}},
    ],
)
def test_a_secret_is_hidden_wherever_it_stands(section):
    hidden = without_secrets(section)
    assert KEY[:7] not in json.dumps(hidden)
    assert without_secrets(hidden) == hidden


def test_a_key_may_be_renewed_but_another_hidden_argument_may_not_change(project):
    arguments = {
        "api_key": KEY,
        "judge_key": KEY,
        "rubric": "Be strict about units.",
        "mode": "fast",
        "n": 3,
    }
    run_dir = begun(project(reward__args=arguments))
    prepare(
        run_dir, project(reward__args=arguments | {"api_key": "new", "judge_key": KEY * 2}), print
    )
    run_dir.export(1).mkdir(parents=True)
    with pytest.raises(InputError, match=r"cannot change reward\.args\.rubric") as refusal:
        prepare(run_dir, project(reward__args=arguments | {"rubric": KEY}), print)
    assert KEY not in str(refusal.value)

    stored = msgspec.json.decode(run_dir.description.read_bytes())["plan"]["recipe"]["reward"]
    assert (stored["args"]["mode"], stored["args"]["n"]) == ("fast", 3)
    assert restore_secrets(stored, {"args": arguments}, "reward")["args"] == arguments
    with pytest.raises(InputError, match=r"give it again, as reward\.args\.rubric="):
        restore_secrets(stored, {"args": arguments | {"rubric": "Another text."}}, "reward")


def test_a_resume_may_move_and_reweigh_its_teacher_but_not_change_or_drop_it(project, tiny):
    run_dir = begun(project(teacher__name=str(tiny())))
    prepare(run_dir, project(teacher={"name": "./model", "weight": 0.5}), print)
    run_dir.export(1).mkdir(parents=True)
    with pytest.raises(InputError, match=r"teacher\.name has other contents"):
        prepare(run_dir, project(teacher__name=str(tiny("gpt2"))), print)
    with pytest.raises(InputError, match=r"cannot drop teacher\.name"):
        prepare(run_dir, project(), print)
