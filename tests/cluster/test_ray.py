"""The Ray launcher, on a real cluster."""

import contextlib
import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import msgspec
import pytest

from tailrace.cluster.audit import audit
from tailrace.core.rundir import RunDir
from tests.support.daemon import fetch
from tests.support.plans import run_plan_for
from tests.support.processes import addresses
from tests.support.ray_cluster import RayCluster
from tests.support.runs import assert_logprobs_match_the_exports

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(800)]
RAY, ENDLESS = "cluster.launcher=ray", "train.steps=100000"


@pytest.fixture
def cluster():
    cluster = RayCluster()
    yield cluster
    cluster.close()


def roles_on(cluster):
    return [each for each in cluster.processes() if "tailrace.cluster" in str(each.info["cmdline"])]


@pytest.mark.slow
def test_a_run_on_four_nodes_outlasts_the_loss_of_an_engines_node_and_of_a_ranks(cluster, job):
    def node(role, index=0):
        pids = {(each["role"], each["index"]): each["pid"] for each in job.roles()}
        return cluster.node_of(pids[role, index])

    def restarted():
        return [line["role"] for line in job.lines("restarts")]

    # The head holds only Ray itself, and no node can hold two roles.
    cluster.add("head", cpus=0)
    for name in ("a", "b", "c", "d"):
        cluster.add(name, cpus=1)
    job.start(
        RAY,
        "engine={count=2, on_update='recompute'}",
        "train={steps=100000, ranks=2}",
        "reward.fn=reward.py:paced",
        "staleness.bound=2",
        "checkpoint.every=2",
        "run={export_every=1, record_samples=true}",
        env=cluster.env,
    ).wait_for_step(3)
    # The run does not wait for an engine whose node is slow.
    job.wait_for(lambda: {line["engine"] for line in job.lines("groups")} == {0, 1})
    job.wait_for(lambda: sum(each["role"] == "rollout" for each in job.roles()) == 2)
    places = [node("trainer", 0), node("trainer", 1), node("rollout", 0), node("rollout", 1)]
    assert sorted(places) == ["a", "b", "c", "d"]
    assert node("sender") == places[0]
    assert addresses(cluster.processes() + job.processes()) == {"127.0.0.1"}

    cluster.remove(places[3])
    job.wait_for(restarted)
    job.wait_for_step(job.step() + 4)
    assert "rollout 1" in restarted() and "all" not in restarted()

    cluster.remove(places[1])
    cluster.add("e", cpus=2)
    job.wait_for(lambda: "all" in restarted())
    job.wait_for_step(job.step() + 4)
    job.process.terminate()
    job.finish(status=143)
    assert not audit(job.dir).problems
    assert_logprobs_match_the_exports(job)
    assert not roles_on(cluster)


@pytest.mark.slow
def test_jobs_queue_for_a_cluster_and_a_killed_one_frees_it(cluster, job, new_daemon):
    cluster.add("head", cpus=2)
    job.start(RAY, ENDLESS, env=cluster.env).wait_for_step(1)
    assert roles_on(cluster)
    daemon = new_daemon(cluster.env).start()
    secret = {"PHRASE": "open sesame"}
    (job.folder / "needs.py").write_text("import os\nscore = lambda s: len(os.environ['PHRASE'])")
    options = RAY, "train.steps=2", f"reward.fn={job.folder}/needs.py:score"
    id = daemon.submit(job, *options, env=secret)
    daemon.wait_for(lambda: "too busy for 2 CPUs" in daemon.client.status(id).summary)
    assert daemon.client.status(id).state == "queued"
    counted = re.findall(r'tailrace_jobs{state="(\w+)"} 1', fetch(f"{daemon.url}/metrics")[1])
    assert counted == ["queued"]

    job.process.kill()
    ended = daemon.client.wait(id, 360)
    assert (ended.state, ended.run.last_step.reward_mean) == ("done", 11)
    assert not audit(RunDir(ended.run_dir).path).problems
    assert not roles_on(cluster)


@pytest.mark.slow
@pytest.mark.parametrize("colocate", [False, True])
def test_32_ranks_and_8_servers_get_their_gpus_on_nodes_of_8(cluster, tiny, tmp_path, colocate):
    nodes = 4 if colocate else 8
    run = run_plan_for(
        tiny(),
        model__device=None,
        train={"ranks": 32, "shard_size": 8},
        engine={"kind": "sglang", "count": 8, "tensor_parallel": 4},
        cluster={"launcher": "ray", "gpus": 8 * nodes, "colocate": colocate},
    )
    (tmp_path / "plan").write_bytes(msgspec.json.encode(run))
    for n in range(nodes):
        cluster.add(f"node {n}", cpus=8, gpus=8)
    command = [sys.executable, find_spec("tests.support.ray_seats").origin, "plan"]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | cluster.env, text=True)
    assert "spans" not in output
    places = json.loads(output.splitlines()[-1])
    ranks = [places[f"trainer {n}"] for n in range(32)]
    assert ranks == [[ranks[n - n % 8][0], [n % 8], 8] for n in range(32)]
    assert places["sender 0"] == ranks[0]
    of_ranks = [(node, gpu) for node, (gpu,), _ in ranks]
    servers = [places[f"rollout {n}"] for n in range(8)]
    of_servers = [(node, gpu) for node, gpus, _ in servers for gpu in gpus]
    assert len({*of_ranks, *of_servers}) == 8 * nodes
    assert (of_servers == of_ranks) == colocate


def test_a_cluster_that_cannot_be_used_is_named(cluster, job):
    cluster.add("head", cpus=1)
    job.run(RAY, "cluster.placement_timeout_s=1", env=cluster.env, status=1)
    assert "the Ray cluster is too small for 2 CPUs" in job.err
    job.recipe.write_text(job.recipe.read_text().replace('model.device = "cpu"', ""))
    job.run(RAY, env=cluster.env, status=2)
    assert 'has 0; set cluster.gpus=2 to wait for them to join, or model.device="cpu"' in job.err
    job.run(RAY, env=cluster.env | {"RAY_AUTH_TOKEN": "another"}, status=2)
    assert "token" in job.err.splitlines()[-1]
    cluster.remove("head")
    job.run(RAY, env=cluster.env, status=2)
    assert job.err.startswith(f"error: no Ray cluster can be used at {cluster.env['RAY_ADDRESS']}")


@pytest.mark.slow
def test_check_plans_for_the_gpus_of_a_cluster_that_it_does_not_see(job):
    job.recipe.write_text(job.recipe.read_text().replace('model.device = "cpu"', ""))
    job.run(RAY, "train.ranks=4", "autoscale.max_engines=3", command="check")
    assert "4 trainer ranks on cuda" in job.out


def test_a_job_is_held_against_the_smallest_gpu_of_the_nodes(job, tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 81559\necho 2048\n")
    program.chmod(0o755)
    with monkeypatch.context() as nodes:
        nodes.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        cluster = RayCluster()
    with contextlib.closing(cluster):
        cluster.add("head", cpus=2, gpus=2)
        job.run(RAY, "model.device=cuda", status=2, env=cluster.env)
    assert "the job does not fit" in job.err
    assert "2 GiB (Ray's nodes)" in job.err


@pytest.mark.slow
def test_python_objects_reach_the_roles_on_a_node(cluster, job, tiny):
    cluster.add("head", cpus=2)
    recipe = {"model.name": str(tiny()), "model.device": "cpu", "run.dir": str(job.dir)}
    recipe |= {"cluster.launcher": "ray", "train.steps": 2, "rollout.max_new_tokens": 4}
    objects = "{'data.train': [{'question': 'a', 'n': 3}], 'reward.fn': lambda s: s.row['n']}"
    command = [sys.executable, "-c", f"import tailrace; tailrace.train({recipe}, {objects})"]
    subprocess.run(command, env=os.environ | cluster.env, cwd=job.folder, check=True, timeout=600)
    assert [each["reward_mean"] for each in job.lines("metrics")] == [3, 3]
