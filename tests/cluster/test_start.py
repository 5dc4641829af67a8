"""What a command does to start sooner."""

import subprocess
import sys

import psutil

from tailrace.cluster.launch import spawn
from tailrace.cluster.launch.launcher import ForkServer
from tailrace.cluster.launch.spawn import head_start

COUNT_READS = """
import sys
from tailrace.cluster.launch.imports import import_transformers

opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
import_transformers()
print(sum(each.endswith("modeling_zamba.py") for each in opened))
from transformers.models import LlamaConfig
print(LlamaConfig.model_type)
"""


def children():
    return set(psutil.Process().children())


def test_a_server_with_a_head_start_is_taken_or_else_leaves_nothing():
    before = children()
    with head_start():
        started = children()
        with ForkServer():
            assert children() == started != before
    with head_start():
        (unused,) = spawn._waiting
        assert unused.scratch.is_dir()
    assert children() == before
    assert not unused.scratch.exists()


def test_the_entry_point_imports_little_before_it_starts_the_server():
    code = "import sys, tailrace.__main__; print({'typer', 'zmq', 'asyncio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "set()\n"


def test_the_sources_of_transformers_are_listed_once():
    output = subprocess.check_output([sys.executable, "-c", COUNT_READS], text=True, timeout=120)
    assert output.split() == ["1", "llama"]
