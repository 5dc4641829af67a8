"""`tailrace compare`, on runs that the released version stored."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from tailrace.cmd.main import app
from tailrace.core.rundir import RunDir
from tailrace.monitoring.history import History
from tailrace.monitoring.plots import plot_runs

STORED = Path(__file__).parents[1] / "stored"
ONE, TWO = STORED / "format-1/run", STORED / "daemon-policies/jobs/1/run"


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})
    assert result.exit_code == status, result.output
    return result.output


def table(text):
    return {cells[0]: cells[1:] for cells in (re.split("  +", e) for e in text.splitlines())}


def variant(folder, steps=3, fingerprints=(), **sections):
    """A copy of a stored run with fewer steps, and other settings."""
    folder.mkdir(parents=True)
    description = json.loads((ONE / "run.json").read_text())
    description["plan"]["fingerprints"].update(fingerprints)
    for name, keys in sections.items():
        description["plan"]["recipe"][name] |= keys
    (folder / "run.json").write_text(json.dumps(description))
    lines = (ONE / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:steps]) + '{"step": 4, "rew')
    return folder


def test_it_prints_the_settings_that_differ_and_each_policys_results():
    printed = command("compare", ONE, TWO)
    rows = table(printed)
    assert rows["Settings that differ"] == ["format-1/run", "1/run"]
    assert rows["staleness.bound"] == ["2", "1"]
    # The training rows are the same, in another folder.
    assert not {"data.train", "model.name", "run.dir", "policies.checker.lora.rank"} & set(rows)
    assert (rows["steps"], rows["reward, last steps"]) == (["3/6", "3/6"], ["1.750", "3.750"])
    assert rows["checker: eval, last"] == ["-", "20.000"]
    assert "a text that is long" not in printed


def test_runs_of_other_lengths_are_compared_at_a_step_that_all_have(tmp_path):
    runs = [variant(tmp_path / name, steps) for name, steps in (("a", 3), ("b", 2), ("c", 0))]
    printed = command("compare", *runs)
    assert printed.startswith("The settings are the same.")
    assert table(printed)["reward, at step 2"] == ["2.000", "2.000", "-"]
    assert table(printed)["reward, last steps"] == ["1.750", "2.000", "-"]


def test_a_changed_file_shows_and_no_credential_does(tmp_path):
    runs = [
        variant(
            tmp_path / name,
            fingerprints={"data.train": checksum},
            reward={"args": {"api_key": f"hunter{name}", "scale": checksum}},
            engine={"urls": [f"http://me:hunter{name}@{name}:1/v1?key=hunter{name}"]},
            data={"system_prompt": f"\x1b[2J{name}"},
        )
        for name, checksum in (("a", 1), ("b", 255))
    ]
    printed, as_json = command("compare", *runs), command("compare", *runs, "--json")
    assert "hunter" not in printed + as_json and "\x1b" not in printed
    settings = {each["name"]: each["values"] for each in json.loads(as_json)["settings"]}
    assert settings["reward.args.scale"] == [1, 255]
    assert re.fullmatch(
        "http://<hidden ....>@b:1/v1.key=<hidden ....>", settings["engine.urls"][1][0]
    )
    assert settings["data.train"][1].endswith("rows.jsonl (contents 000000ff)")


def test_urls_that_differ_only_in_their_query_differ(tmp_path):
    runs = [variant(tmp_path / n, data={"system_prompt": f"See http://a/?task={n}"}) for n in "xy"]
    assert table(command("compare", *runs))["data.system_prompt"][1].endswith("?task=y")


def test_a_value_that_was_left_open_equals_the_same_value_given(tmp_path):
    used = json.loads((ONE / "run.json").read_text())["plan"]["lr"]
    runs = [variant(tmp_path / str(lr), train={"lr": lr}) for lr in (None, used)]
    assert json.loads(command("compare", *runs, "--json"))["settings"] == []


def test_plot_takes_a_file_or_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = variant(tmp_path / "$x_$", 0), variant(tmp_path / "_b", 0)
    assert "Curves: compare.png" in command("compare", "--plot", *runs)
    assert Image.open("compare.png").format == "PNG"
    command("compare", *runs, "--plot", "curves.svg")
    assert "<svg" in Path("curves.svg").read_text()
    assert "--plot no/a.png" in command("compare", *runs, "--plot", "no/a.png", status=2)


def test_the_plot_has_a_line_for_each_run_and_policy():
    figure = plot_runs([History.of_run(RunDir(each)) for each in (ONE, TWO)], ["one", "two"])
    assert [each.get_title("left") for each in figure.axes[:2]] == ["Reward", "Evaluation: eval"]
    assert [e.get_text() for e in figure.legends[0].get_texts()] == ["one", "two", "two: checker"]
    assert [list(each.get_ydata()) for each in figure.axes[0].lines] == [
        [2.75, 2.0, 1.75],
        [2.75, 2.0, 3.75],
        [20.5, 20.25, 21.75],
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["compare", ONE], "two runs or more"),
        (["compare", ONE, STORED], "is not a run directory"),
        (["compare", ONE, ONE / "run.json"], "is not a run directory"),
        (["compare", ONE, "broken"], "cannot read"),
        (["view", "nowhere"], "is not a run directory"),
        (["view", "broken"], "cannot read"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("broken").mkdir()
    shutil.copy(ONE / "metrics.jsonl", "broken/run.json")
    printed = command(*arguments, status=2)
    assert cause in printed and printed.count("\n") == 1
