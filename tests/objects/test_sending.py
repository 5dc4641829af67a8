"""Python objects on their way to another process, without a run."""

import datetime
import functools
import json
import os
import subprocess
import sys
import threading

import datasets
import numpy as np
import pytest
from PIL import Image

from tailrace.core.errors import InputError
from tailrace.core.objects import pickles
from tailrace.core.objects.given import Objects
from tailrace.core.recipe.loading import load_recipe
from tailrace.rollout.agents.loading import load_program
from tailrace.rollout.data.dataset import Dataset
from tailrace.rollout.data.images import read_image

ROWS = [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(600)]
BASE = {"model.name": "a/b", "data.train": "arithmetic", "reward.fn": "exact"}
SEND = """
from pathlib import Path
from tailrace.core.objects.given import Objects
from tailrace.core.recipe.loading import load_recipe
objects = Objects(Path("sent").absolute())
load_recipe({"model.name": "a/b", "data.train": "arithmetic", "reward.fn": "exact"} | given,
            objects=objects)
objects.write()
"""


def sent(folder, **keys):
    given = {key.replace("__", "."): value for key, value in keys.items()}
    recipe = load_recipe(BASE, given, objects=(objects := Objects(folder)))
    objects.write()
    return recipe


def python(folder, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def received(folder, section, expression):
    """Its value in a process that has only the file, and whose `o` is the objects."""
    path = folder / "sent" / pickles.FOLDER / f"{section}.pkl"
    code = "from pathlib import Path; from tailrace.core.objects.pickles import read_objects; "
    return python(
        "/", "-P", "-c", f"{code}o = read_objects(Path({str(path)!r})); print({expression})"
    )


def test_a_list_of_rewards_becomes_parts_named_after_the_functions(tmp_path):
    def scaled(sample, by): ...

    class Judge:
        def __call__(self, sample): ...

    given = ["math", lambda s: 1, lambda s: 2, functools.partial(scaled, by=2), Judge(), Judge]
    parts = sent(tmp_path, reward__fn=given).reward.parts
    assert list(parts) == ["math", "lambda", "lambda_2", "scaled", "Judge", "Judge_2"]
    functions = pickles.read_objects(pickles.file_of(parts["lambda_2"].fn))
    assert functions[pickles.shown(parts["lambda_2"].fn)](None) == 2
    modes = [each.stat().st_mode & 0o777 for each in (tmp_path / ".objects").parent.rglob("*")]
    assert modes == [0o700, 0o600]


def test_tools_keep_their_shared_globals_and_the_modules_beside_the_script(tmp_path):
    (tmp_path / "units.py").write_text("def double(n):\n    return 2 * n\n")
    (tmp_path / "later.py").write_text("ONE = 1\n")
    (tmp_path / "script.py").write_text(
        "from units import double\nBOX = []\n"
        "def put(n: int): BOX.append(double(n))\n"
        "def get():\n    import later\n    return BOX + [later.ONE]\n"
        f"given = {{'agent.tools': [put, get]}}\n{SEND}"
    )
    python(tmp_path, "script.py")
    assert received(tmp_path, "agent", "o['put'](4) or o['get']()") == "[8, 1]"
    sources = pickles.sources_of(tmp_path / "sent/.objects/agent.pkl")
    assert sorted(sources) == [str(tmp_path / "later.py"), str(tmp_path / "units.py")]


def test_a_module_that_trains_as_it_is_imported_is_not_imported_again(tmp_path):
    text = f"print('ran')\ndef score(sample): return 3\ngiven = {{'reward.fn': score}}\n{SEND}"
    (tmp_path / "experiment.py").write_text(text)
    python(tmp_path, "-c", "import experiment")
    assert received(tmp_path, "reward", "o['score'](None)") == "3"


def test_the_fingerprint_follows_the_program_and_not_the_session(tmp_path):
    def fingerprint(limit, seed):
        (tmp_path / "script.py").write_text(
            f"{seed * chr(10)}WORDS = set('a bb ccc dd e'.split())\n"
            "class Judge:\n    def __call__(self, s): return s in WORDS or s in {'x', 'yy', 'z'}\n"
            f"def make(n): return lambda s: len(s) < n\n"
            f"given = {{'reward.fn': [Judge(), make({limit})]}}\n{SEND}"
        )
        python(tmp_path, "script.py", PYTHONHASHSEED=str(seed))
        return pickles.read_header(tmp_path / "sent/.objects/reward.pkl").fingerprint

    assert fingerprint(5, seed=1) == fingerprint(5, seed=2) != fingerprint(6, seed=1)


def test_a_tool_may_be_a_partial_or_an_instance_with_postponed_annotations(tmp_path):
    (tmp_path / "script.py").write_text(
        "from __future__ import annotations\nimport functools\nfrom typing import Literal\n"
        "def look(key: str, way: Literal['up', 'down']):\n    'Looks.'\n"
        "class Count:\n    'Counts.'\n    def __call__(self, n: int): ...\n"
        f"given = {{'agent.tools': [functools.partial(look, key='k'), Count()]}}\n{SEND}"
    )
    python(tmp_path, "script.py")
    names = [f"{tmp_path}/sent/.objects/agent.pkl:{each}" for each in ("look", "Count")]
    program = load_program(load_recipe(BASE, {"agent.tools": names}).agent)
    shown = [
        (f["name"], f["description"], f["parameters"]["properties"])
        for f in (each["function"] for each in program.schemas)
    ]
    assert shown == [
        ("look", "Looks.", {"way": {"type": "string", "enum": ["down", "up"]}}),
        ("Count", "Counts.", {"n": {"type": "integer"}}),
    ]


def test_what_cannot_be_sent_is_named(tmp_path):
    state = {"locks": [threading.Lock()]}

    def score(sample):
        return len(state)

    class Game:
        def __init__(self):
            self.moves = (n for n in range(3))

        def play(self, episode): ...

    with pytest.raises(InputError, match=r"fn: score uses `state\['locks'\]\[0\]`, a lock, which"):
        sent(tmp_path, reward__fn=[lambda sample: 1, score])
    with pytest.raises(InputError, match=r"^agent.fn: play uses `self.moves`, a generator"):
        sent(tmp_path, agent__fn=Game().play)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r'data\["train"\]'),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "as you need in a list"),
        (lambda: datasets.Dataset.from_list(ROWS).to_pandas(), "from_pandas"),
        (lambda: {"prompt": ["a"]}, "from_dict"),
        (lambda: [ROWS[0], "b"], "row 1 is 'b'"),
        (lambda: [{"prompt": "a", "on": [datetime.date.min]}], r"row\['on'\]\[0\] is a date"),
        (lambda: [{"prompt": "a", "map": {1: 2}}], "has the key 1"),
        (lambda: [ROWS[0], {"text_": "a"}], 'data.train from Python, row 1: no "prompt"'),
    ],
)
def test_data_that_cannot_be_used_is_refused_with_the_remedy(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        list(Dataset.of(sent(tmp_path, data__train=data())))


def test_a_dataset_is_read_as_python_shows_it_and_has_one_fingerprint(tmp_path):
    def read(name, data):
        dataset = Dataset.of(sent(tmp_path / name, data__train=data))
        return [item.row for item in dataset], dataset.fingerprint()

    view = datasets.Dataset.from_list(ROWS).shuffle(seed=1).filter(lambda row: row["answer"] % 3)
    rows, fingerprint = read("view", view)
    assert rows == list(view) != ROWS[:400]
    assert read("copy", datasets.Dataset.from_list(rows)) == (rows, fingerprint)
    assert read("other", view.select(range(399)))[1] != fingerprint
    loud = view.with_transform(lambda batch: batch | {"prompt": [f"{p}!" for p in batch["prompt"]]})
    assert read("transformed", loud)[0] == list(loud) != rows
    listed = [{"prompt": "a", "answer": np.int64(3), "grid": np.eye(2)}]
    assert (
        json.dumps(read("list", listed)[0])
        == '[{"prompt": "a", "answer": 3, "grid": [[1.0, 0.0], [0.0, 1.0]]}]'
    )


def test_images_come_along(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (red := Image.new("RGB", (4, 4), "red")).save("red.png")
    named = [{"prompt": "Which?", "answer": "red", "image": "red.png"}]
    as_dataset = datasets.Dataset.from_list(named).cast_column("image", datasets.Image())
    for number, data in enumerate([named, [named[0] | {"image": red}], as_dataset]):
        item = Dataset.of(sent(tmp_path / str(number), data__train=data))[0]
        assert read_image(item.images[0], item.origin) == (tmp_path / "red.png").read_bytes()


def test_a_pickle_of_another_python_is_refused(tmp_path):
    path = pickles.file_of(sent(tmp_path, reward__fn=lambda sample: 1).reward.fn)
    path.write_bytes(path.read_bytes().replace(pickles.PYTHON.encode(), b"3.9", 1))
    with pytest.raises(InputError, match=r"made with Python 3\.9"):
        pickles.read_objects(path)


def test_what_a_script_has_changed_in_its_own_modules_comes_along(tmp_path):
    (tmp_path / "deep.py").write_text("class Settings:\n    scale = 1\nSETTINGS = Settings()\n")
    (tmp_path / "helpers.py").write_text(
        "import threading, deep\nTARGET, LOCK, NONE = 1, threading.Lock(), object()\n"
        "def score(sample, x=NONE):\n    return TARGET * deep.SETTINGS.scale * (x is NONE)\n"
    )
    (tmp_path / "script.py").write_text(
        "import deep, helpers\nhelpers.TARGET = 5\ndeep.SETTINGS.scale = 3\n"
        f"given = {{'reward.fn': helpers.score}}\n{SEND}"
    )
    python(tmp_path, "script.py")
    assert received(tmp_path, "reward", "o['score'](None)") == "15"


def test_a_cached_function_and_a_postponed_dataclass_of_the_script_come_along(tmp_path):
    (tmp_path / "script.py").write_text(
        "from __future__ import annotations\nimport dataclasses, functools, typing as t\n"
        "@functools.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "@dataclasses.dataclass\nclass Move:\n    way: t.Literal['up']\n"
        "def go(move: Move): return fib(80)\n"
        f"given = {{'agent.tools': [go]}}\n{SEND}"
    )
    python(tmp_path, "script.py")
    assert received(tmp_path, "agent", "o['go'](None)") == "23416728348467685"
    tools = [f"{tmp_path}/sent/.objects/agent.pkl:go"]
    (schema,) = load_program(load_recipe(BASE, {"agent.tools": tools}).agent).schemas
    assert schema["function"]["parameters"]["$defs"]["Move"]["properties"] == {
        "way": {"enum": ["up"]}
    }


def test_objects_that_are_not_accepted_leave_the_earlier_ones(tmp_path):
    def attempt(rows, is_accepted):
        load_recipe(BASE, {"data.train": rows}, objects=(objects := Objects(tmp_path)))
        with objects.on_trial(is_new=False):
            if is_accepted:
                objects.accept()
        (path,) = tmp_path.glob("*/*")
        return len(path.read_text().splitlines())

    assert [attempt(ROWS[:9], True), attempt(ROWS[:4], False), attempt(ROWS[:5], True)] == [9, 9, 5]
