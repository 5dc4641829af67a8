"""The real command on users' own data, rewards and agents."""

import json
import os
import signal
import subprocess
import sys
from statistics import fmean

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from transformers import AutoConfig, AutoModelForSequenceClassification

from tailrace.cluster.audit import audit
from tailrace.engines.conformance.bench import make_tokenizer
from tests.support.agents import make_chat_model
from tests.support.runs import assert_logprobs_match_the_exports, assert_the_weights_moved

OWN = """
import openai, time

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    if extra_info["index"] == 1 and len(solution_str) % 2:
        raise KeyError("odd")
    return {"score": len(solution_str) % 5, "acc": ground_truth == "a", "pred": solution_str}

def by_rank(completions, **columns):
    return [sorted(completions).index(each) for each in completions]

def doubled(data_source, solution_str, ground_truth, extra_info=None):
    return 2 * (len(solution_str) % 5)

def lookup(turn: int) -> str:
    time.sleep(0.05)
    return f"result {turn}"

async def agent(episode):
    client, messages = openai.AsyncOpenAI(base_url=episode.base_url, api_key="x"), episode.messages
    for turn in range(3):
        reply = await client.chat.completions.create(model="policy", messages=messages)
        result = await episode.call({"function": {"name": "lookup", "arguments": {"turn": turn}}})
        messages += [reply.choices[0].message, result]
    await episode.generate([{"role": "user", "content": "Forget it all."}])
    episode.info["turns"] = 4
    await client.close()
"""


def command(job, *arguments, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "tailrace", *map(str, arguments)],
        cwd=job.folder,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.recovery
def test_turns_that_span_updates_and_a_killed_worker_match_plain_transformers(new_job, tmp_path):
    job = new_job(make_chat_model(tmp_path / "model"))
    (job.folder / "own.py").write_text(OWN)
    job.start(
        *("agent.fn=own.py:agent", 'agent.tools=["own.py:lookup"]', "train.steps=8"),
        *("staleness.bound=3", "train.groups_per_step=2", "train.lr=0.003", "data.eval=rows.jsonl"),
        *("run.record_samples=true", "run.export_every=1", "algorithm.kl_coef=0.01"),
        *("engine.on_update=recompute", "engine.max_sequences=12", "rollout.segment_tokens=4"),
    )
    job.wait_for_step(2)
    os.kill(job.pid("rollout"), signal.SIGKILL)
    job.finish()
    assert_logprobs_match_the_exports(job)
    assert_the_weights_moved(job)
    samples, steps = job.lines("samples"), job.lines("metrics")
    assert any(len(set(each["versions"])) > 2 and None in each["versions"] for each in samples)
    assert len(samples) >= 8 * 2 * 4 * 2
    trained = sum(version is not None for each in samples for version in each["versions"])
    assert sum(each["trained_tokens"] for each in steps) == trained
    assert steps[0]["logprob_gap"] < 1e-4
    assert {(each["turns_mean"], each["events"]["tool_call"]) for each in steps} == {(4, 24)}
    assert not any("diverged" in each["events"] for each in steps)
    assert [each["turns_mean"] for each in job.lines("evals")] == [4, 4]
    assert {each["info"]["turns"] for each in job.lines("examples")} == {4}
    assert job.lines("restarts")[0]["role"] == "rollout 0"
    assert not audit(job.dir).problems


@pytest.mark.slow
def test_a_mix_with_routed_rewards_is_reported_by_source_and_can_be_scored_again(job):
    (job.folder / "own.py").write_text(OWN)
    rows = [
        {
            "data_source": "verl",
            "prompt": [{"role": "user", "content": "a " * (200 if n == 3 else n + 1)}],
            "reward_model": {"ground_truth": "a"},
            "extra_info": {"index": n},
        }
        for n in range(6)
    ]
    parquet.write_table(pa.Table.from_pylist(rows), job.folder / "verl.parquet")
    (job.folder / "trl.csv").write_text("Prompt;Level\r\nb;1\r\nc;2\r\n", "utf-8-sig")
    kept = [each for each in job.recipe.read_text().splitlines() if each[:4] not in "data rewa"]
    job.recipe.write_text(
        "\n".join(kept)
        + """
        data = { overlong = "skip", eval = "verl.parquet", mix = { a.data = "verl.parquet", trl.data = "*.csv" } }
        reward.parts.right = { fn = "own.py:compute_score", sources = ["verl"], weight = 0.5 }
        reward.parts.rank = { fn = "own.py:by_rank", sources = ["trl"] }
        run.record_samples = true
        """  # noqa: E501
    )
    slip = job.run('reward.parts.right.sources=["a"]', "reward.parts.rank.sources=[]", status=2).err
    assert "names 'a', which no row has; no part names the data_source 'trl', 'verl'" in slip
    assert "rows to skip: 1" in job.run(command="check").out
    assert "answer 'a'; source 'verl'" in job.out
    command(job, "eval", job.recipe, "data.eval=null", "eval.limit=2", "--out=alone")
    tried = [(e["rows"], *e["reward_by_source"]) for e in read(job.folder / "alone/evals.jsonl")]
    assert tried == [(2, "verl"), (2, "trl")]
    assert "1 too_long" in job.run().out
    examples, step = job.lines("examples"), job.lines("metrics")[0]
    first = [each for each in examples if each["step"] == 1 and each["state"] == "trained"]
    for source, mean in step["reward_by_source"].items():
        assert mean == pytest.approx(fmean(e["reward"] for e in first if e["source"] == source))
    accuracies = [each["reward_extras"].get("right/acc") for each in job.lines("metrics")]
    assert set(accuracies) - {None} == {1}
    for each in (e for e in examples if e["source"] == "verl" and e["reward"] is not None):
        assert (each["notes"]["right/pred"], each["reward"]) == (
            each["text"],
            len(each["text"]) % 5 / 2,
        )
    failed = [each for each in examples if each["state"] == "reward_failed"]
    assert failed and all('raise KeyError("odd")' in each["traceback"] for each in failed)
    assert [(each["rows"], each["skipped_rows"]) for each in job.lines("evals")] == [(5, 1)] * 2
    assert not audit(job.dir).problems

    output = command(job, "rescore", "run", "reward.parts.right.fn=own.py:doubled")
    again = read(job.dir / "rescored-1.jsonl")
    assert f"{len(examples) + 10} samples" in output
    for each in again:
        wanted = len(each["text"]) % 5 if each["source"] == "verl" else each["reward_before"]
        assert each["reward"] == wanted
    assert job.lines("examples") == examples
    changed = command(job, "rescore", "run", "data.prompt_template=Now {prompt}", status=2)
    assert "is not the one that was sampled" in changed


@pytest.mark.slow
def test_a_reward_model_scores_as_plain_transformers_in_a_run_and_alone(job, tmp_path):
    torch.manual_seed(0)
    shape = {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 32, "initializer_range": 0.3}
    config = AutoConfig.for_model(
        "distilbert",
        vocab_size=40,
        max_position_embeddings=16,
        id2label={0: "BAD", 1: "GOOD"},
        **shape,
    )
    judge, tokenizer = (
        AutoModelForSequenceClassification.from_config(config).eval(),
        make_tokenizer(None),
    )
    for each in (judge, tokenizer):
        each.save_pretrained(tmp_path / "judge")
    keys = "reward.fn=null", f"reward.model={tmp_path}/judge", "data.chat=false"
    assert "among BAD, GOOD" in job.run(*keys, command="check", status=2).err
    keys += ("reward.label=good",)
    job.start(*keys, "train.steps=30", "run.record_samples=true").wait_for_step(2)
    os.kill(job.pid("classifier"), signal.SIGKILL)
    assert [each["role"] for each in job.finish().lines("restarts")] == ["classifier 0"]
    assert "reward" in command(job, "eval", job.recipe, *keys, "--out=alone")
    alone = read(job.folder / "alone/evals/eval-version-0.jsonl")
    assert (len(alone), len(job.lines("examples"))) == (12, 30 * 16)
    for each in alone + job.lines("examples")[::9]:
        start, *ids = tokenizer.encode(each["prompt"] + each["text"])
        with torch.no_grad():
            wanted = judge(torch.tensor([[start, *ids[-15:]]])).logits.softmax(-1)[0, 1]
        assert each["reward"] == pytest.approx(float(wanted), abs=1e-5)
    (result,) = read(job.folder / "alone/evals.jsonl")
    assert result["reward_mean"] == pytest.approx(fmean(each["reward"] for each in alone))
    assert "not an empty folder" in command(job, "eval", job.recipe, "--out=alone", status=2)
