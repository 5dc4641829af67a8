"""Whole runs at the size, and under the schedulers, that users have."""

import json
import shutil
import signal
import subprocess
import sys
import time

import peft
import pytest
import torch

from tailrace.cluster.audit import audit
from tailrace.core.checkpoint import checkpoints, read_snapshot, version_of
from tailrace.core.rundir import RunDir
from tailrace.engines.conformance.bench import load_plain
from tests.support.processes import signal_all
from tests.support.runs import slow
from tests.support.scripted_engine import HELD_AFTER, install

pytestmark = [pytest.mark.recovery, pytest.mark.timeout(600)]
KEY = "sk-0123456789abcdef"
CODE = """
import os, subprocess
import scale

def judged(sample, api_key, weights):
    assert api_key.startswith("sk-0123") and weights == {"gpt-4.1": 2}
    # The child gets the scheduler's signal too, and its death must not pass for a wrong answer.
    if subprocess.run(["sleep", "0.05"]).returncode:
        return -100
    return scale.OFFSET + sum(sample.tokens) % 7 / 10

def keyed(sample, api_key):
    return sum(sample.tokens) % 7 + len(api_key)

def easy_or_not(sample):
    return 1 if sample.row["prompt"] == "a" else sum(sample.tokens) % 7

def collapses(sample):
    return sum(sample.tokens) % 97 if sample.row["number"] < 9 else 0

def nan_from_step_10(tokens, config):
    factor = float("nan") if tokens.advantages.max() > 900 else 1
    return -tokens.advantages * tokens.ratio * factor

def blows_up(rewards, baseline):
    return [each + 1000 * (max(rewards) == 0) for each in rewards]

def fetch() -> str:
    "Gives a page."
    return "x " * 20_000

async def reads_a_page(episode):
    await episode.call({"function": {"name": "fetch", "arguments": {}}})
    await episode.generate()
    return 0
"""


@pytest.fixture
def scripted(job):
    """Starts the job on an engine without a model, with a row for each of these prompts."""
    variables = install(job.folder) | {"SCRIPTED_MEDIAN": "1000"}
    (job.folder / "code.py").write_text(CODE)
    (job.folder / "scale.py").write_text("OFFSET = 0\n")

    def start(prompts, *overrides):
        rows = ({"prompt": each, "number": n} for n, each in enumerate(prompts))
        (job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return job.start("engine.kind=scripted", *overrides, env=variables)

    return start


def saved_versions(job):
    return [version_of(each) for each in checkpoints(RunDir(job.dir))]


def test_a_job_loses_nothing_to_a_scheduler_and_mixes_no_rewards_after_an_edit(job, scripted):
    recipe = ("reward={fn='code.py:judged', workers=2}", "run.stall_timeout_s=15")
    recipe += ("reward.args.weights={'gpt-4.1'=2}", "train.steps=1000", "staleness.bound=2")
    scripted("b" * 12, *recipe, f"reward.args.api_key={KEY}").wait_for_step(1)
    (job.folder / "scale.py").write_text("OFFSET = 10\n")
    processes = signal_all(job, signal.SIGSTOP)
    time.sleep(16)
    coordinator = job.pid_of("coordinator")
    next(each for each in processes if each.pid == coordinator).resume()
    time.sleep(0.5)
    signal_all(job, signal.SIGCONT)
    job.wait_for_step(job.step() + 1)
    assert not job.lines("restarts")

    old_worker = job.pid_of("rollout")
    next(each for each in processes if each.pid == old_worker).terminate()
    job.wait_for(lambda: job.lines("restarts"))
    job.wait_for_step(job.step() + 4)
    signal_all(job, signal.SIGTERM)
    time.sleep(0.4)
    signal_all(job, signal.SIGTERM)
    # The second may come once the stop is over.
    assert job.process.wait(job.deadline_s) in (143, -signal.SIGTERM), job.err
    job.wait_for(lambda: not job.processes())
    steps = job.step()
    assert saved_versions(job) == [steps]

    scripted("b" * 12, *recipe, f"train.steps={steps + 4}", f"reward.args.api_key={KEY}-renewed")
    job.finish()
    assert "rolled back: 0 steps, 0 tokens" in job.out
    assert "changed: the contents of reward.fn" in job.out
    for line in job.lines("groups"):
        offset = 10 * (line["step"] > steps)
        assert all(offset <= each < offset + 1 for each in line["rewards"]), line
    assert not audit(job.dir).problems
    files = [path for path in job.dir.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


@pytest.mark.slow
def test_256_prompts_of_which_the_easy_ones_end_first_and_are_filtered(job, scripted):
    recipe = ("reward.fn=code.py:easy_or_not", "algorithm.filter=equal_rewards")
    recipe += ("train={groups_per_step=256, steps=1}", "engine.max_sequences=2048")
    scripted("aabbb" * 100, *recipe, "rollout.max_new_tokens=100").finish()
    (step,) = job.lines("metrics")
    assert (step["groups"], step["dropped_groups"] > 64) == (256, True)


@pytest.mark.slow
def test_a_checkpoint_holds_80_mb_of_tool_results_and_every_token(job, scripted):
    recipe = ("agent={fn='code.py:reads_a_page', tools=['code.py:fetch'], max_turns=1}",)
    recipe += ("train={groups_per_step=256, steps=1}", "engine.max_sequences=2048")
    scripted("z" * 256, *recipe, "rollout={group_size=8, segment_tokens=1}")
    job.wait_for(lambda: RunDir(job.dir).generated() == 2048 * HELD_AFTER or job.process.poll())
    job.process.terminate()
    job.finish(status=143)
    flights = read_snapshot(checkpoints(RunDir(job.dir))[0]).flights
    episodes = [each for flight in flights for each in flight.group.episodes]
    assert [each.length for each in episodes] == [HELD_AFTER] * 2048
    assert sum(len(text) for each in episodes for text in each.results.values()) == 2048 * 40_000


@pytest.mark.slow
def test_sigterm_to_every_process_ends_with_a_checkpoint_of_the_last_step(job, scripted):
    scripted("b" * 12, "train.steps=100000").wait_for_step(5)
    signal_all(job, signal.SIGTERM)
    assert saved_versions(job.finish(status=143)) == [job.step()]


@pytest.mark.slow
def test_a_key_is_in_no_file_of_the_run_and_rescoring_still_gets_it(job, scripted):
    job.recipe.write_text(f'{job.recipe.read_text()}reward.args.api_key = "{KEY}"\n')
    scripted("b" * 4, "reward.fn=code.py:keyed").finish()
    assert not [p for p in job.dir.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]
    said = subprocess.check_output([sys.executable, "-m", "tailrace", "rescore", job.dir])
    assert b"4 samples, 0 changed" in said


@pytest.mark.slow
def test_a_run_does_not_go_on_under_another_config(job, scripted, tiny):
    model = shutil.copytree(tiny(), job.folder / "model")
    scripted("b" * 4, f"model.name={model}", "train.steps=1").finish()
    (config := model / "config.json").write_text(config.read_text().replace("1e-06", "1e-05"))
    scripted("b" * 4, f"model.name={model}", "train.steps=2").finish(status=2)
    assert "config.json has other contents" in job.err


@pytest.mark.slow
def test_a_stop_that_fails_names_the_role_and_the_cause(job, scripted):
    scripted("b" * 12, "train.steps=100000").wait_for_step(1)
    trainer = next(each for each in job.processes() if each.pid == job.pid_of("trainer"))
    trainer.suspend()
    job.process.terminate()
    time.sleep(1)
    trainer.kill()
    assert "error: the stop failed: trainer 0 was killed by SIGKILL" in job.finish(status=1).err


@pytest.mark.parametrize(
    "trouble",
    [
        slow("algorithm={filter='equal_rewards'}"),
        slow("algorithm={loss='code.py:nan_from_step_10', advantage='code.py:blows_up'}"),
    ],
)
def test_the_last_good_checkpoint_outlasts_every_rerun(job, scripted, trouble):
    recipe = ("reward.fn=code.py:collapses", "checkpoint.every=4", "data.shuffle=false")
    for _ in range(3):
        scripted("b" * 999, *recipe, trouble, "train.groups_per_step=1", "staleness.bound=0")
        job.finish(status=1)
        assert 8 in saved_versions(job)
    assert len(saved_versions(job)) <= 3


@pytest.mark.slow
def test_an_exported_adapter_is_evaluated_and_trained_further(new_job, tmp_path):
    home = {"HF_HOME": str(tmp_path / "hf")}
    first = new_job().run("lora.rank=2", "train={steps=2, lr=0.1}")
    adapter, job = first.dir / "final", new_job()
    job.run(f"model.name={adapter}", command="eval", env=home)
    job.run(f"model.name={adapter}", "lora.rank=2", "train.steps=1", "run.export_every=1", env=home)
    base = load_plain(peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path)
    ids = torch.tensor([[1, 7, 8, 9]])
    before, wanted = base(ids).logits, peft.PeftModel.from_pretrained(base, adapter)(ids).logits
    assert not torch.allclose(before, wanted, atol=0.01)
    torch.testing.assert_close(load_plain(job.dir / "exports/version-0")(ids).logits, wanted)
