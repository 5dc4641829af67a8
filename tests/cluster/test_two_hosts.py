"""Runs on two hosts, through the commands of the docs, that lose one and reach their last step."""

import shutil
import subprocess
import sys

import pytest

from tests.support.hosts import TwoHosts
from tests.support.runs import assert_logprobs_match_the_exports, slow

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]
STEPS = 16
EXACT = "engine.on_update=recompute", "run={export_every=1, record_samples=true}"
SMALL_ENGINES = "engine.max_sequences=4"
"""Or the first engine to have a new version has room for all the groups."""
RUN = f"train.steps={STEPS}", "checkpoint.every=2", "reward.fn=reward.py:crawls_until_released"

ANOTHER_JOB = """
import sys, ray
ray.init("auto")
bundles = [{"CPU": 2, "node:10.77.0.1": 0.01}, {"CPU": 1, "node:10.77.0.2": 0.01}]
ray.get(ray.util.placement_group(bundles).ready())
print("placed", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def hosts():
    with TwoHosts() as pair:
        yield pair


def start_ray(near, far, near_cpus, far_cpus):
    near.run("ray get-auth-token --generate")
    shutil.copytree(near.home / ".ray", far.home / ".ray")
    near.run(f"ray start --head {node(near, near_cpus)} --include-dashboard=false")
    join_ray(near, far, far_cpus)


def join_ray(near, far, cpus):
    far.run(f"ray start --address={near.address}:6379 {node(far, cpus)}")


def node(host, cpus):
    return f"--node-ip-address={host.address} --num-cpus={cpus} --object-store-memory=80000000"


def train(job, host, *overrides):
    job.deadline_s = 600
    job.start(*EXACT, *RUN, SMALL_ENGINES, *overrides, shell=host.shell(job.folder))


def wait_for_engines(job, engines):
    """Until each has had a group trained, and there is a checkpoint."""
    job.wait_for_step(3)
    while {line["engine"] for line in job.lines("groups")} != engines:
        job.wait_for_step(job.step() + 1)


def hosts_of(job, role):
    return [e["host"] for e in sorted(job.roles(), key=lambda e: e["index"]) if e["role"] == role]


def finish(job, host):
    assert job.step() < STEPS
    (job.folder / "released").touch()
    job.finish()
    assert [line["step"] for line in job.lines("metrics")] == list(range(1, STEPS + 1))
    host.run(f"tailrace audit {job.dir}")
    assert_logprobs_match_the_exports(job)
    return [line["role"] for line in job.lines("restarts")]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["kill", "cut"])
def test_a_run_on_ray_loses_the_host_of_an_engine(hosts, job, loss):
    near, far = hosts
    start_ray(near, far, 2, 0)
    # The trainer is placed first, so it is on the head if the other node joins later.
    train(job, near, "cluster.launcher=ray", "engine.count=2")
    job.wait_for(lambda: "too small" in job.out)
    join_ray(near, far, 1)
    wait_for_engines(job, {0, 1})
    assert sorted(hosts_of(job, "rollout")) == [near.address, far.address]
    getattr(far, loss)()
    assert "all" not in finish(job, near)
    assert "rollout" in job.lines("restarts")[0]["role"]


@pytest.mark.parametrize("loss", ["kill", slow("cut")])
def test_a_run_on_ray_loses_a_rank_which_then_takes_the_place_of_an_engine(hosts, job, loss):
    near, far = hosts
    start_ray(near, far, 3, 2)
    # It leaves one CPU free on each host, so that the ranks are split.
    command = [*near.shell(near.home), sys.executable, "-c", ANOTHER_JOB]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert b"placed\n" in other.stdout
        train(job, near, "cluster.launcher=ray", "train.ranks=2", "engine.count=3")
        job.wait_for(lambda: "too busy for 5 CPUs" in job.out)
    wait_for_engines(job, {0, 1, 2})
    assert hosts_of(job, "trainer") == [near.address, far.address]
    assert far.roles() == ["engine", "rollout", "trainer"]
    getattr(far, loss)()
    assert finish(job, near).count("all") == 1
    assert "trainer 1 lost its node 10.77.0.2" in job.out + job.err


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["kill", "cut"])
def test_a_run_on_ray_waits_for_the_host_of_its_trainer_to_come_back(hosts, job, loss):
    near, far = hosts
    start_ray(near, far, 1, 2)
    train(job, near, "cluster.launcher=ray", "train.ranks=2")
    wait_for_engines(job, {0})
    assert hosts_of(job, "trainer") == [far.address] * 2
    getattr(far, loss)()
    job.wait_for(lambda: "Waiting: the trainer lacks 2 CPUs" in job.out)
    far.boot() if loss == "kill" else far.reconnect()
    join_ray(near, far, 2)
    assert finish(job, near).count("all") == 1


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["kill", "cut"])
def test_a_run_loses_the_host_that_has_joined_it(hosts, job, loss):
    near, far = hosts
    train(job, near, "cluster.listen=0.0.0.0:7900")
    job.wait_for_step(1)
    shutil.copy(job.dir / "join.key", far.home)
    joined = far.start("tailrace join join.key")
    wait_for_engines(job, {0, 1})
    getattr(far, loss)()
    assert finish(job, near) == []
    assert job.out.count("warning: rollout 1, which had joined, sent no heartbeat") == 1
    assert joined.wait(300) != 0
    assert loss == "kill" or "no answer from tcp://near:7900" in far.log
