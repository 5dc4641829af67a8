import multiprocessing
import pickle
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tailrace.core import usercode
from tailrace.core.errors import InputError

SOURCE = """
from dataclasses import dataclass

@dataclass
class Verdict:
    word: str

def grade():
    return Verdict({word!r})
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(name, source):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(source)
        return usercode.load("reward.fn", f"{path}:grade")

    return run


NAMES = ["a/reward.py", "b/reward.py", "a/random.py", "b/my rewärd_2f.v2.py"]


def test_any_process_can_unpickle_a_files_functions_whatever_its_name(load):
    functions = [load(name, SOURCE.format(word=name)) for name in NAMES]
    code = "import pickle, sys; functions = pickle.load(sys.stdin.buffer); "
    code += "pickle.dump([each() for each in functions], sys.stdout.buffer)"
    command = [sys.executable, "-c", code]
    output = subprocess.check_output(command, input=pickle.dumps(functions), timeout=60)
    assert pickle.loads(output) == [each() for each in functions]
    assert [each().word for each in functions] == NAMES
    assert sys.modules["random"] is random


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_files_functions_run_in_its_own_processes(load, method):
    grade = load("a/reward.py", SOURCE.format(word="right"))
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(grade).result(60) == grade()


def test_a_file_never_gets_another_folders_module_in_place_of_its_own(load):
    source = "def grade():\n    import beside_it\n    return beside_it.grade().word"
    load("a/beside_it.py", SOURCE.format(word="a"))
    assert load("a/reward.py", source)() == "a"
    load("b/beside_it.py", SOURCE.format(word="b"))
    with pytest.raises(InputError, match=r"b/beside_it.py is hidden by .*a/beside_it.py; rename"):
        load("b/reward.py", source)
