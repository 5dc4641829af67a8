"""Jobs through the real daemon."""

import json
import os
import shutil
import signal
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tailrace import InputError
from tailrace.cluster.audit import audit
from tailrace.core.checkpoint import checkpoints, read_snapshot
from tailrace.core.rundir import RunDir, read_lines
from tests.support.processes import addresses, signal_all

STORED = Path(__file__).parents[1] / "stored"
ENDLESS = "train.steps=100000"
SECRET = "correct-horse-battery"


@pytest.fixture
def scratch():
    """With a path that is short enough for sockets."""
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)


def test_the_commands_take_a_job_from_another_machine_to_its_results(job, new_daemon, tmp_path):
    daemon = new_daemon().start("--cpus=1")
    (job.folder / ".key").write_text("PHRASE")
    (job.folder / "lib.py").write_text("import os\nLENGTH = len(os.environ[open('.key').read()])")
    (job.folder / "mine.py").write_text("import lib\ndef score(sample): return lib.LENGTH")
    job.recipe.write_text(job.recipe.read_text().replace('run.dir = "run"\n', ""))
    elsewhere = {
        "TAILRACE_HOME": str(tmp_path / "other"),
        "TAILRACE_URL": daemon.url,
        "TAILRACE_TOKEN": daemon.token,
        "PHRASE": SECRET,
        "http_proxy": "http://127.0.0.1:1",
    }

    def command(*arguments, **options):
        return daemon.command(*arguments, env=elsewhere, **options)

    submit = "submit", job.recipe, "reward.fn=mine.py:score", "train.steps=2"
    assert "--include" in command(*submit, status=2, cwd=job.folder)
    submit += ("--include=.key",)
    assert "KeyError: 'PHRASE'" in command(*submit, status=2, cwd=job.folder)
    assert command(*submit, "-e", "PHRASE", "--json", cwd=job.folder)["id"] == 1
    shutil.rmtree(job.folder)
    daemon.wait_for(lambda: len(daemon.processes()) > 3)
    public = [str([each.info["cmdline"] for each in daemon.processes()])]
    assert addresses(daemon.processes()) == {"127.0.0.1"}

    assert "step 2" in command("logs", 1, "--follow")
    ended = command("wait", 1, "--json")
    assert (ended["state"], ended["run"]["last_step"]["reward_mean"]) == ("done", len(SECRET))
    # Which stage it names, if any, depends on the machine.
    verdict = f": done\n{ended['summary']}\n"
    assert verdict in command("status", 1)
    assert [each["id"] for each in command("jobs", "--json")] == [1]
    command("download", 1)
    results = daemon.folder / "job-1"
    assert (results / "final/model.safetensors").exists()
    assert not (results / "checkpoints").exists()
    assert verdict in command("status", results)

    stored = [p for p in daemon.folder.rglob("*") if p.is_file() and p != daemon.home / "token"]
    public += [path.read_text(errors="replace") for path in stored]
    assert not [text for text in public if SECRET in text or daemon.token in text]
    assert "already ended" in command("cancel", 1, status=2)
    command("remove", 1)
    assert "there is no job 1" in command("status", 1, status=2)
    assert not list((daemon.home / "jobs").iterdir())


@pytest.mark.cluster
@pytest.mark.timeout(900)
@pytest.mark.slow
def test_twenty_jobs_end_in_the_right_states_through_a_kill_of_the_daemon(job, new_daemon, scratch):
    daemon = new_daemon({"TMPDIR": str(scratch)}).start("--cpus=2")
    client = daemon.client
    (job.folder / "dies.py").write_text("import os\nos._exit(7)")
    (job.folder / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt"')
    refused = {
        "reward.fn=reward.py:absent": "absent",
        "reward.fn=dies.py:score": "7",
        "data.train=broken.jsonl": "broken.jsonl",
        "cluster.cpus=3": "the daemon has 2",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(job.folder)
        for override, cause in refused.items():
            with pytest.raises(InputError, match=cause):
                daemon.submit(job, override)
        gate = job.folder / "released"
        (job.folder / "held.py").write_text(
            "import os, time\ndef score(sample):\n"
            f"    time.sleep(0 if os.path.exists({str(gate)!r}) else 0.1)\n"
            "    return sum(sample.tokens) % 7"
        )
        held = "reward.fn=held.py:score", "train.steps=60", "checkpoint.every=2"
        adopted, killed = daemon.submit(job, *held), daemon.submit(job, *held)
        stopped = daemon.submit(job, ENDLESS)
        raising = daemon.submit(job, "reward.fn=reward.py:always_raises")
        too_long = daemon.submit(job, "rollout.max_new_tokens=1000000")
        queued = [daemon.submit(job, "train.steps=2") for _ in range(15)]
    good, unwanted = queued[::3], [id for id in queued if id not in queued[::3]]

    daemon.wait_for_step(adopted, 3)
    daemon.wait_for_step(killed, 3)
    assert client.status(stopped).summary == "Waiting for 1 CPU."
    assert {client.cancel(id).state for id in unwanted[:5]} == {"cancelled"}
    daemon.process.kill()
    daemon.process.wait()
    os.kill(int((daemon.home / f"jobs/{killed}/lock").read_text()), signal.SIGKILL)
    server = psutil.Process(daemon.start("--cpus=2").process.pid)
    assert {client.cancel(id).state for id in unwanted[5:]} == {"cancelled"}
    files, memory = server.num_fds(), server.memory_info().rss
    gate.touch()
    daemon.wait_for_step(stopped, 2)
    assert client.cancel(stopped).state == "cancelling"

    jobs = {id: client.wait(id, 600) for id in range(1, 21)}
    assert {id: (each.state, each.starts) for id, each in jobs.items()} == {
        **dict.fromkeys([adopted, *good], ("done", 1)),
        **dict.fromkeys(unwanted, ("cancelled", 0)),
        **dict.fromkeys([raising, too_long], ("failed", 1)),
        killed: ("done", 2),
        stopped: ("cancelled", 1),
    }
    assert "no such column" in jobs[raising].summary
    assert "max_new_tokens" in jobs[too_long].summary
    assert "Resuming" in "".join(client.logs(killed))
    for id in (adopted, killed, stopped, *good):
        assert not audit(Path(jobs[id].run_dir)).problems
    daemon.wait_for(lambda: daemon.processes() == [server] and not server.children())
    daemon.wait_for(lambda: server.num_fds() <= files)
    assert server.memory_info().rss < 1.5 * memory
    assert not [*daemon.home.glob("jobs/*/env.json"), *daemon.home.glob("uploads/*")]
    assert not list(scratch.glob("tailrace*"))
    assert len(list(daemon.home.glob("jobs/*"))) == 20


@pytest.mark.cluster
def test_a_job_is_scaled_and_resumes_after_a_stop_of_the_daemon_and_a_cancel(job, new_daemon):
    daemon = new_daemon().start()
    id = daemon.submit(job, ENDLESS, "checkpoint.every=0", "staleness.bound=2")
    folder = Path(daemon.wait_for_step(id, 1).run_dir)

    def engines():
        return daemon.client.status(id).run.engines

    assert "at most" in daemon.command("scale", id, 1000, status=2)
    daemon.command("scale", id, 3)
    daemon.wait_for(
        lambda: engines() == 3 and '"engine":2' in (folder / "groups.jsonl").read_text()
    )
    daemon.client.scale(id, 1)
    daemon.wait_for(lambda: (folder / "processes.json").read_text().count('"rollout"') == 1)
    daemon.wait_for(lambda: engines() == 1)
    before = daemon.client.status(id).run
    assert before.restarts == {}

    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    assert not daemon.processes()
    reached = json.loads((folder / "status.json").read_text())["version"]
    assert daemon.start().client.status(id).run.version == reached >= before.version
    after = daemon.wait_for_step(id, reached + 1)
    assert after.starts == 2
    assert after.run.counters.trained_tokens > before.counters.trained_tokens
    daemon.client.cancel(id)
    assert daemon.client.wait(id, 300).state == "cancelled"
    assert f"`tailrace resume {id}`" in daemon.command("logs", id)
    daemon.command("resume", id)
    assert daemon.wait_for_step(id, daemon.client.status(id).run.version + 1).starts == 3
    assert "not cancelled or failed" in daemon.command("resume", id, status=2)
    daemon.client.cancel(id)
    steps = daemon.client.wait(id, 300).run.version + 4
    heir = daemon.submit(job, f"train.steps={steps}", "staleness.bound=2", f"run.dir={folder}")
    assert daemon.client.wait(heir, 300).state == "done"
    for command in ("remove", "download", "resume"):
        assert f"job {heir} has" in daemon.command(command, id, status=2)
    daemon.command("download", heir)
    result = audit(folder)
    assert (result.problems, result.lead.tokens["dropped"], result.lead.tokens["rolled back"]) == (
        [],
        0,
        0,
    )


@pytest.mark.cluster
def test_a_home_of_format_1_opens_and_its_jobs_run(new_daemon, tmp_path):
    stored_home(daemon := new_daemon(), "daemon-1", tmp_path)
    client = daemon.start("--cpus=2").client
    jobs = [client.wait(id, 300) for id in (1, 2, 3, 4)]
    assert [(each.name, each.state, each.starts) for each in jobs] == [
        ("first", "done", 1),
        ("second", "done", 2),
        ("third", "cancelled", 0),
        ("fourth", "done", 1),
    ]
    assert (jobs[0].run.last_step.samples, jobs[3].env) == (8, ["PHRASE"])


SMALL_GPU = """
import sys, types
if "tailrace.cluster.launch.forkserver" in sys.orig_argv:
    import torch
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(total_memory=2 << 30)
"""


def test_a_job_that_would_not_fit_the_gpus_is_refused_before_it_waits(job, new_daemon, scratch):
    (scratch / "sitecustomize.py").write_text(SMALL_GPU)
    paths = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    daemon = new_daemon({"CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": paths}).start()
    with pytest.raises(InputError, match=r"does not fit: .* 2 GiB \(this machine\)"):
        daemon.submit(job, "model.device=cuda")
    assert daemon.client.jobs() == []


def stored_home(daemon, name, root):
    """Puts a stored home in the daemon's place, with the model that its jobs name."""
    shutil.copytree(STORED / "format-1/model", root / "format-1/model")
    shutil.copytree(STORED / name, daemon.home)
    patterns = ("jobs.sql", "**/order.json", "**/run.json", "**/recipe.toml")
    for path in (each for pattern in patterns for each in daemon.home.glob(pattern)):
        text = path.read_text().replace("/ROOT/daemon/home", str(daemon.home))
        path.write_text(text.replace("/ROOT", str(root)))
    with closing(sqlite3.connect(daemon.home / "jobs.sqlite")) as database:
        database.executescript((daemon.home / "jobs.sql").read_text())


@pytest.mark.cluster
def test_a_released_run_of_two_policies_resumes_by_command_and_in_its_home(new_daemon, tmp_path):
    """Commit fda2b52 wrote it, and stopped it at step 3 of 6 with groups in flight.

    Never write it anew. The daemon is stopped on the way, as systemd would stop it.
    """
    daemon = new_daemon({"HOLD_ROW_6": "1"})
    stored_home(daemon, "daemon-policies", tmp_path)
    home, alone = RunDir(daemon.home / "jobs/1/run"), RunDir(tmp_path / "alone")
    shutil.copytree(home.path, alone.path)
    snapshots = {n: read_snapshot(checkpoints(home.of(n))[0]) for n in ("policy", "checker")}
    before = home.metrics.read_text()

    daemon.start("--cpus=2")
    daemon.wait_for(lambda: home.processes.exists() and '"engine"' in home.processes.read_text())
    daemon.wait_for(lambda: daemon.client.status(1).run.phase == "running")
    signal_all(daemon, signal.SIGTERM)
    assert daemon.process.wait(120) == 0
    assert checkpoints(home)[0].name.startswith("0002")
    del daemon.env["HOLD_ROW_6"]
    job = daemon.start("--cpus=2").client.wait(1, 300)
    assert (job.state, job.starts) == ("done", 3), job.summary
    daemon.command(
        "train", daemon.home / "jobs/1/files/project/recipe.toml", f"run.dir={alone.path}"
    )

    for run_dir in (home, alone):
        result = audit(run_dir.path)
        assert (result.problems, result.lead.steps, result.policies["checker"].steps) == ([], 6, 6)
        assert result.lead.tokens["rolled back"] == 0
        assert run_dir.metrics.read_text().startswith(before)
        assert not list(run_dir.path.glob("best-earlier*"))
        assert "a text that is long" not in run_dir.description.read_text()
        for name, snapshot in snapshots.items():
            samples = list(map(json.loads, read_lines(run_dir.of(name).samples)))
            trained = [(each["prompt_ids"], each["tokens"]) for each in samples]
            stored = [t for f in snapshot.flights for e in f.group.episodes for t in e.trajectories]
            assert len(stored) >= 8
            assert all((t.prompt.ids(), t.tokens()) in trained for t in stored if t.policy == name)
            assert json.loads(list(read_lines(run_dir.of(name).metrics))[-1])["kl"] > 0
