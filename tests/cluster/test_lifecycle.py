"""Stopping, killing and freezing a run, and what is left afterwards."""

import json
import os
import pty
import re
import signal
import threading
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tailrace.engines.conformance.bench import load_plain
from tests.support.processes import addresses
from tests.support.runs import slow

ENDLESS = "train.steps=100000"
DEAD_PROXY = dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], "http://127.0.0.1:1")


def scrape(job):
    url = json.loads((job.dir / "run.json").read_text())["metrics_url"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=10) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_killing_one_of_two_jobs_ends_all_its_processes_and_none_of_the_other(new_job):
    killed, other = (new_job().start(ENDLESS, env=DEAD_PROXY) for _ in range(2))
    killed.wait_for_step(2)
    other.wait_for_step(2)
    roles = killed.roles()
    assert {r["role"] for r in roles} == {"coordinator", "trainer", "sender", "rollout", "engine"}
    assert len({r["pid"] for r in roles} & {each.pid for each in killed.processes()}) == 5
    assert addresses(killed.processes()) == {"127.0.0.1"}

    killed.process.kill()
    killed.wait_for(lambda: not killed.processes())
    other.wait_for_step(len(other.lines("metrics")) + 3)
    other.wait_for(lambda: scrape(other)["tailrace_weight_sync_seconds_count"] > 0)
    values = scrape(other)
    assert values["tailrace_generated_tokens_total"] >= values["tailrace_trained_tokens_total"] > 0
    assert values["tailrace_token_age_versions_count"] == values["tailrace_trained_tokens_total"]

    os.killpg(other.process.pid, signal.SIGINT)
    other.process.send_signal(signal.SIGTERM)
    other.finish(status=130)
    steps = len(other.lines("metrics"))
    assert f"Stopped after {steps:,} steps" in other.out
    assert other.err == "interrupted\n"
    assert load_plain(other.dir / f"exports/version-{steps}").config.model_type == "llama"
    assert not (other.dir / "final").exists()


@pytest.mark.parametrize("number", [slow(signal.SIGINT), signal.SIGKILL])
def test_a_signal_during_start_up_leaves_nothing_even_of_the_users_code(job, number):
    slow = "import subprocess, time\nsubprocess.Popen(['sleep', '600'])\ntime.sleep(600)\n"
    (job.folder / "reward.py").write_text(slow)
    job.start(ENDLESS)
    job.wait_for(lambda: any(each.info["name"] == "sleep" for each in job.processes()))
    job.process.send_signal(number)
    job.wait_for(lambda: not job.processes())
    assert job.process.wait() == (130 if number == signal.SIGINT else -9)
    assert "Traceback" not in job.err


@pytest.mark.parametrize(
    ("role", "message"),
    [
        ("engine", "error: rollout 0: its engine was killed by SIGKILL"),
        slow("trainer", "error: trainer 0 was killed by SIGKILL"),
        ("launcher", "error: the launcher was killed by SIGKILL"),
    ],
)
def test_without_restarts_a_role_that_dies_ends_the_job_with_that_cause(job, role, message):
    job.start(ENDLESS, "cluster.max_restarts=0").wait_for_step(2)
    pid = psutil.Process(job.pid("trainer")).ppid() if role == "launcher" else job.pid(role)
    os.kill(pid, signal.SIGKILL)
    job.wait_for(lambda: not job.processes())
    job.finish(status=1)
    assert job.err.startswith(message)
    assert job.err.count("\n") == 1
    saved = job.dir / f"exports/version-{len(job.lines('metrics'))}"
    assert saved.exists() == (f"weights so far are in {saved}" in job.err) == (role == "engine")


def test_killing_the_command_while_torch_is_imported_leaves_nothing(job):
    job.start(ENDLESS)
    job.wait_for(lambda: len(job.processes()) > 1)
    job.process.kill()
    job.wait_for(lambda: not job.processes())
    assert not job.dir.exists()


@pytest.mark.recovery
def test_a_frozen_trainer_is_named(job):
    job.start(ENDLESS, "run.stall_timeout_s=15", "cluster.max_restarts=0").wait_for_step(2)
    os.kill(job.pid("trainer"), signal.SIGSTOP)
    job.finish(status=1)
    assert "stalled in trainer" in job.err


def test_a_second_ctrl_c_does_not_wait_for_the_trainer(job):
    job.start(ENDLESS).wait_for_step(2)
    os.kill(job.pid("trainer"), signal.SIGSTOP)

    def pressed_until_it_ends():
        job.process.send_signal(signal.SIGINT)
        return job.process.poll() is not None

    job.wait_for(pressed_until_it_ends)
    job.wait_for(lambda: not job.processes())
    assert job.process.returncode in (130, -signal.SIGINT)


def test_a_reward_that_always_raises_ends_the_job_with_its_error(job):
    job.run(ENDLESS, "reward.fn=reward.py:always_raises", status=1)
    assert re.search(r"[67]\d groups in a row were dropped \(in all: \d+ reward_failed\)", job.err)
    assert "KeyError: 'no such column'" in job.err


def test_a_terminal_gets_the_live_view(job):
    ours, theirs = pty.openpty()
    job.start(ENDLESS, stdout=theirs, env={"TERM": "xterm", "COLUMNS": "100"})
    os.close(theirs)
    screen = bytearray()

    def read():
        try:
            while data := os.read(ours, 65536):
                screen.extend(data)
        except OSError:
            os.close(ours)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    job.wait_for(lambda: b"bound 1" in screen.partition(b"token age")[2])
    # A frame that is drawn during an update says "sending version" instead.
    job.wait_for(lambda: b"engines hold version" in screen)
    job.process.send_signal(signal.SIGHUP)
    job.finish(status=129)
    reader.join()
    for text in ("generated,", "trainer", "Stopped after"):
        assert text in screen.decode()
