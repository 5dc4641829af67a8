"""Several policies in one job."""

import os
import shutil
import signal
from contextlib import closing
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from tailrace.cluster.audit import audit
from tailrace.core.errors import InputError
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.records import Outcome, Score
from tailrace.planning.placement import gpus_needed
from tailrace.staleness.store import outcome_for_policy
from tests.support.plans import plan_for, run_plan_for
from tests.support.ray_cluster import RayCluster
from tests.support.runs import Job, assert_logprobs_match_the_exports

AGENT = """
import openai

CLIENT = openai.AsyncOpenAI(api_key="unused")

async def play(episode):
    hint = await episode.generate(policy="hinter", max_new_tokens=2)
    answer = await episode.generate(f"{episode.prompt} {hint.text}")
    chat = CLIENT.with_options(base_url=episode.base_url).chat.completions
    asked = [{"role": "user", "content": f"z {answer.text}"}]
    verdict = (await chat.create(model="checker", messages=asked)).choices[0].message.content
    return {
        "reward": sum(each in "abcdef" for each in answer.text.split()) / 12,
        "checker": sum(each in "uvwxyz" for each in verdict.split()) / 6,
    }
"""
SOMETIMES = """
import openai, pytest

async def play(episode):
    await episode.generate()
    if episode.row["number"] % 2:
        return 1
    chat = openai.AsyncOpenAI(api_key="unused", base_url=episode.base_url).chat.completions
    with pytest.raises(openai.BadRequestError, match="policy, hinter, checker"):
        await chat.create(model="Checker", messages=episode.messages)
    await episode.generate(policy="checker")
    return {"reward": 1, "checker": 0}
"""


def with_policies(job, tiny):
    (job.folder / "agent.py").write_text(AGENT)
    job.recipe.write_text(
        job.recipe.read_text().replace("reward.fn", "# reward.fn")
        + f"""
        agent.fn = "agent.py:play"
        data.eval = "rows.jsonl"
        train = {{ steps = 14, lr = 6e-3 }}
        checkpoint.every = 3
        policies.hinter = {{ frozen = true }}
        policies.checker = {{ model.name = "{tiny("qwen3")}", rollout.max_new_tokens = 6 }}
        """
    )
    return job


def checker_of(job):
    own = SimpleNamespace(dir=job.dir / "policies/checker")
    own.lines = lambda name: Job.lines(own, name)
    return own


@pytest.mark.recovery
def test_each_policy_learns_its_own_reward_at_its_own_pace_and_bound(job, tiny):
    with_policies(job, tiny).start(
        "policies.checker={staleness.bound=3, train.groups_per_step=2, train.steps=20}",
        *("run={record_samples=true, export_every=1}", "engine.on_update=recompute"),
    )
    job.wait_for_step(3)
    os.kill(job.pid("sender@checker"), signal.SIGKILL)
    job.wait_for_step(12)
    os.kill(job.pid("rollout"), signal.SIGKILL)
    job.finish()
    for each, count, bound, longest in ((job, 14, 1, 12), (checker_of(job), 20, 3, 6)):
        steps, evals = each.lines("metrics"), each.lines("evals")
        assert [line["version"] for line in evals] == [0, count]
        assert evals[0]["reward_mean"] + 0.2 < evals[1]["reward_mean"]
        assert steps[0]["reward_mean"] + 0.2 < fmean(line["reward_mean"] for line in steps[-4:])
        assert max(line["staleness_max"] for line in steps) <= bound
        assert max(len(sample["tokens"]) for sample in each.lines("samples")) == longest
        assert_logprobs_match_the_exports(each)
    assert "checker: step 20/20" in job.out
    assert not audit(job.dir).problems
    assert (
        "cannot train longer"
        in job.run(
            "policies.checker={staleness.bound=3, train.groups_per_step=2, train.steps=21}",
            status=2,
        ).err
    )


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_even_from_a_torn_checkpoint(new_job, tiny):
    whole, killed = (with_policies(new_job(tiny()), tiny) for _ in range(2))
    keys = "staleness.bound=0", "checkpoint.keep=0"
    whole.run(*keys)
    killed.start(*keys).wait_for_step(8)
    killed.process.kill()
    killed.wait_for(lambda: killed.process.poll() is not None and not killed.processes())
    for later in (killed.dir / "policies/checker/checkpoints").glob("000[2-9]-*"):
        shutil.rmtree(later)
    assert "Resuming from version 3" in killed.run(*keys).out
    for pair in ((whole, killed), (checker_of(whole), checker_of(killed))):
        first, second = (
            sorted((e["group"], e["rewards"]) for e in each.lines("groups")) for each in pair
        )
        assert first == second
        weights = (load_file(each.dir / "final/model.safetensors") for each in pair)
        torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    assert not audit(killed.dir).problems
    assert "checker" in whole.run("--out=alone", command="eval").out


@pytest.mark.slow
def test_policies_run_on_ray(job, tiny):
    with closing(RayCluster()) as cluster:
        cluster.add("head", cpus=2)
        cluster.add("other", cpus=3)
        with_policies(job, tiny).run("cluster.launcher=ray", "train.steps=3", env=cluster.env)
    assert [len(each.lines("metrics")) for each in (job, checker_of(job))] == [3, 3]
    assert not audit(job.dir).problems


@pytest.mark.slow
def test_an_episode_need_not_call_every_policy_but_must_name_it_right(job, tiny):
    with_policies(job, tiny)
    (job.folder / "agent.py").write_text(SOMETIMES)
    job.run("train.steps=3", "data.eval=null")
    fates = {each.get("reason") or each["state"] for each in checker_of(job).lines("groups")}
    assert fates == {"committed", "unused"}
    assert "failures" not in job.out


def test_policies_take_gpus_one_after_another(tiny, tmp_path):
    (tmp_path / "agent.py").write_text("def play(episode): pass")
    settings = {
        "agent__fn": f"{tmp_path}/agent.py:play",
        "model__device": "cuda",
        "policies": {"checker": {"train.ranks": 2}, "judge": {"frozen": True}},
    }
    plan = run_plan_for(tiny(), cluster__gpus=6, **settings)
    places = [
        [*each.placement.trainers, *each.placement.engines[0]] for each in plan.policies.values()
    ]
    assert places == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3", "cuda:4"], ["cuda:5"]]
    assert gpus_needed(plan.recipe) == 6
    with pytest.raises(InputError, match=r"need 6 GPUs \(2 for policy, 3 for checker, 1 for judge"):
        plan_for(tiny(), cluster__gpus=5, **settings)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.fn=null", "policies need agent.fn"),
        ("policies.b.train.lrr=1", "did you mean policies.b.train.lr"),
        ("policies.b.engine.count=2", "as many engines"),
        ("policies.b.rollout.group_size=2", "may differ only in"),
        ("policies.b.replay.ratio=2", "policies.b: replay.ratio must be at most"),
        ("policies.a/b.frozen=true", "a name is letters"),
        ("sampling.prompts=thompson", "share their groups"),
        ("train.lr=-1", "^train.lr must be"),
    ],
)
def test_policies_that_cannot_work_together_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("demo", ["agent.fn=a.py:f", "policies.b.train.steps=3", override])


def test_a_missing_reward_is_a_failure_and_not_that_of_another_policy():
    outcome = Outcome(Score(1.0, {"episode/checker": 0.25}), True)
    assert outcome_for_policy(outcome, "checker", -1).score.reward == 0.25
    assert "no number named 'judge'" in outcome_for_policy(outcome, "judge", -1).score.detail
    assert (
        outcome_for_policy(replace(outcome, stop_reason="max_turns"), "judge", -1).score.reward
        == -1
    )
