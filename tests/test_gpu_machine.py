"""What is run on a GPU machine first, which may lack the packages that only other tests need."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gpu import ON_GPU

pytestmark = pytest.mark.gpu
ABSENT = ("math_verify", "openai", "playwright", "ray", "schemathesis", "tensorboard", "wandb")


def python(*arguments):
    command, root = [sys.executable, *arguments], Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=350)


def test_the_gpu_tests_are_collected_without_those_packages(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # One of them is also a plugin.
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_timeout")
    hiding = f"import sys, pytest; sys.modules.update(dict.fromkeys({ABSENT}))"
    done = python("-c", f"{hiding}; sys.exit(pytest.main(['-q', '-m', 'gpu', '--collect-only']))")
    assert done.returncode == 0, done.stdout[-3000:]
    assert "test_a_run_on_cuda_learns" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="there it is a benchmark")
def test_a_part_of_the_benchmark_that_fails_leaves_the_others():
    parts = "--parts", "trl", "trainer", "engine", "--trl-python", "false", "--patience", "3"
    done = python("-m", "benchmarks.gpu.measure", *parts)
    result = json.loads(done.stdout.splitlines()[-1])
    assert (done.returncode, result["ratio"], list(result["trl"])) == (1, None, ["failed"])
    assert result["trainer"]["of_matrix_rate"] > 0
    assert result["engine"]["full"] > 0
