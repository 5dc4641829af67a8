import socket
import subprocess
import sys

import pytest

from tailrace.core.errors import printable


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "did you mean train.steps?"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("data.train=reward.py", "reward.py line 2 (row 0): not JSON"),
        ("reward.fn=maths", "did you mean math?"),
        ("reward.fn=last_number", "needs a number as the answer"),
        ("model.name=./nowhere", "is not a folder"),
        ("model.name=nobody/nothing", "the hub did not give it"),
        ("run.dir=rows.jsonl", "is a file"),
        ("rollout.max_new_tokens=500", "do not fit the model's context of 128"),
    ],
)
def test_bad_input_is_one_line_and_status_2(job, override, message):
    job.run(override, status=2)
    assert message in job.err
    assert job.err.startswith("error: ")
    assert job.err.count("\n") == 1
    assert not job.dir.exists()


def test_a_port_in_use_is_bad_input(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job.run(f"metrics.port={taken.getsockname()[1]}", status=2)
    assert "metrics.port" in job.err


def test_a_model_that_fails_the_probe_is_bad_input(new_job, tiny):
    job = new_job(tiny("bert")).run(status=2)
    assert job.err.startswith("error: model.name: BertLMHeadModel (bert) is not supported")


def test_check_reads_no_weights_and_writes_nothing(new_job, tiny, tmp_path):
    for file in tiny().iterdir():
        is_weights = file.suffix == ".safetensors"
        (tmp_path / file.name).write_bytes(b"not weights" if is_weights else file.read_bytes())
    job = new_job(tmp_path).run(command="check")
    assert "12 rows" in job.out
    assert not job.dir.exists()


def test_the_command_and_the_coordinator_load_without_torch():
    code = (
        "import sys, tailrace.cmd.main, tailrace.cluster.api, tailrace.dataflow.service;"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_models_text_cannot_steer_the_terminal():
    assert printable("caf\u00e9 \x1b[2J\r[red]") == "caf\u00e9 \\x1b[2J\\r[red]"
