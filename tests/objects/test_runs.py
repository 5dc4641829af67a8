"""Whole runs from a script, a notebook and a client, with Python objects for code and data."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import tailrace
from tailrace.cluster.audit import audit
from tests.support.agents import make_chat_model
from tests.support.processes import marked, wait_until
from tests.support.runs import slow

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = """
import os, sys, time
import tailrace
from beside import modulus

def make(divisor):
    def varied(sample):
        time.sleep(0.1 * (sample.version >= 2 and not os.path.exists("released")))
        return sum(sample.tokens) % divisor
    return varied

print("began", flush=True)
rows = [{"question": " ".join("abc"[: 1 + n % 3])} for n in range(int(sys.argv[2]))]
recipe = {
    "model": {"name": sys.argv[1], "device": "cpu"},
    "data.train": rows,
    "reward.fn": [make(modulus()), lambda sample: 1.0],
    "algorithm.filter": lambda group: True,
    "rollout": {"max_new_tokens": 8, "group_size": 4},
    "train.steps": 8,
    "checkpoint.every": 1,
    "cluster.threads": 1,
}
result = tailrace.train(recipe)
print(result.steps, result.metrics()[-1]["reward_extras"]["lambda"])
"""


def start(job, *arguments):
    with (job.folder / "out").open("w") as out, (job.folder / "err").open("w") as err:
        job.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=job.folder,
            env=os.environ | {"TAILRACE_TEST_JOB": job.marker},
            stdout=out,
            stderr=err,
        )
    return job


@pytest.mark.recovery
def test_a_script_without_a_main_guard_resumes_after_a_kill(job, tiny):
    (job.folder / "script.py").write_text(SCRIPT)
    (job.folder / "beside.py").write_text("def modulus():\n    return 7\n")
    job.dir = job.folder / "runs/run"
    start(job, "script.py", tiny(), 12).wait_for_step(3)
    job.process.kill()
    wait_until(lambda: not marked("TAILRACE_TEST_JOB", job.marker), lambda: job.err)
    (job.folder / "released").touch()
    start(job, "script.py", tiny(), 12).finish()
    assert job.out.count("began") == 1 and job.out.endswith("8 1.0\n")
    assert "changed" not in job.out and "anew" not in job.out
    assert job.lines("restarts")[0]["version"] >= 1
    assert audit(job.dir).problems == []


def test_a_refused_run_leaves_no_folder(tmp_path, monkeypatch, tiny):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tailrace.InputError, match=r"data\.train from Python, row 0"):
        tailrace.train({"model.name": tiny(), "data.train": [{"x": 1}], "reward.fn": lambda s: 1})
    assert list(tmp_path.glob("runs/*")) == []


@pytest.mark.slow
def test_a_script_that_names_itself_is_refused(job, tiny):
    recipe = {"model.name": str(tiny()), "data.train": "arithmetic", "reward.fn": "script.py:one"}
    (job.folder / "script.py").write_text(
        f"import tailrace\ndef one(s): return 1\ntailrace.check({recipe})"
    )
    assert "pass the function itself" in start(job, "script.py").finish(1).err


@pytest.mark.slow
def test_check_tries_a_closure_and_evaluate_needs_no_training_data(tmp_path, tiny, capsys):
    rows = [{"question": "a b", "bonus": 2}]
    recipe = {"model.name": tiny(), "rollout.max_new_tokens": 4, "cluster.threads": 1}
    with pytest.raises(tailrace.InputError, match=r"reward lambda failed on row 0: KeyError"):
        tailrace.check(recipe, {"data.train": rows, "reward.fn": lambda sample: sample.row["z"]})
    given = {"data.eval": rows, "reward.fn": lambda sample: sample.row["bonus"]}
    result = tailrace.evaluate(recipe, given, out=tmp_path / "out", quiet=True)
    assert (result.evals, result.samples()[0]["prompt"]) == ({"eval": 2.0}, "a b")
    assert capsys.readouterr().out == ""


@pytest.mark.cluster
def test_a_client_submits_objects_with_the_modules_that_they_need(new_daemon, job, tiny):
    daemon = new_daemon().start()
    script = SCRIPT.partition("result = ")[0].replace("from beside import modulus", "import beside")
    script = script.replace("make(modulus())", "lambda sample: beside.modulus()")
    submit = f"tailrace.Client({daemon.url!r}, {daemon.token!r}).submit(recipe, ['train.steps=2'])"
    (job.folder / "script.py").write_text(script + submit)
    (job.folder / "beside.py").write_text("def modulus():\n    return 7\n")
    start(job, "script.py", tiny(), 12).finish()
    (job.folder / "beside.py").unlink()
    done = daemon.client.wait(1, 300)
    assert done.state == "done", done.summary
    files = daemon.client.download(1, job.dir)
    assert [each["reward_mean"] for each in job.lines("metrics")] == [8.0, 8.0]
    assert not [each for each in files if each.suffix == ".pkl"]


@pytest.mark.cluster
def test_the_example_notebook_shows_progress_curves_and_answers(tmp_path, tiny):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
    (parameters,) = [e for e in notebook.cells if "parameters" in e.metadata.get("tags", ())]
    parameters.source = f"model, steps = {str(tiny())!r}, 2"
    resources = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, timeout=300, resources=resources).execute()
    *_, training, curves, answers = [e.outputs for e in notebook.cells if e.cell_type == "code"]
    (panel,) = [each.data["text/html"] for each in training if each.output_type == "display_data"]
    assert "2/2 in" in panel
    assert curves[0].data["image/png"].startswith("iVBOR")
    assert answers[0].text.count("What is") == 3 and "'eval':" in answers[1].data["text/plain"]
    assert "token=" not in json.dumps(notebook)
    assert audit(tmp_path / "runs/run").problems == []


@pytest.mark.parametrize("name", ["rewards", "tools", "environment"])
def test_a_port_from_trl_changes_only_the_import_and_the_trainer(name):
    def statements(side):
        tree = ast.parse((EXAMPLES / f"from-trl/{name}_{side}.py").read_text())
        return list(map(ast.unparse, tree.body))

    *theirs, trainer = statements("trl")
    *ours, call = statements("tailrace")
    theirs.remove("from trl import GRPOConfig, GRPOTrainer")
    ours.remove("import tailrace")
    assert ours == theirs
    assert trainer.startswith("GRPOTrainer(") and call.startswith("tailrace.train(")


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("name", "parts"),
    [
        slow("rewards", {"correct", "brief", "soft_overlong_punishment_reward"}),
        slow("tools", {"correct", "used_a_tool"}),
        ("environment", {"episode"}),
    ],
)
def test_a_port_from_trl_trains(job, name, parts):
    model = make_chat_model(job.folder / "model")
    job.dir = job.folder / "runs" / name
    start(job, EXAMPLES / f"from-trl/{name}_tailrace.py", model, 2).finish()
    steps = job.lines("metrics")
    assert [(set(each["reward_extras"]), each["reward_failures"]) for each in steps] == [
        (parts, 0)
    ] * 2
    assert audit(job.dir).problems == []
