"""Whole runs: real processes, sockets and models."""

import json
import math
from collections import Counter
from statistics import fmean

import pytest
from transformers import AutoTokenizer

import tailrace
from tailrace.engines.conformance.bench import END
from tests.support.gpu import KIND
from tests.support.models import cached_plain, make_model
from tests.support.runs import assert_logprobs_match_the_exports, assert_the_weights_moved, slow


@pytest.mark.parametrize("bound", [slow(0), 4])
def test_reward_rises_within_the_bound(job, bound):
    job.run(
        "reward.fn=reward.py:early_letters",
        f"staleness.bound={bound}",
        "train.steps=45",
        "train.lr=5e-3",
        "rollout.group_size=8",
        "run.record_samples=true",
        "data.eval=rows.jsonl",
    )
    steps, samples = job.lines("metrics"), job.lines("samples")
    assert [line["step"] for line in steps] == list(range(1, 46))
    rewards = [line["reward_mean"] for line in steps]
    assert rewards[0] < 0.3 < 0.6 < fmean(rewards[-5:])
    before, after = job.lines("evals")
    assert (before["version"], after["version"]) == (0, 45)
    assert after["reward_mean"] > before["reward_mean"] + 0.3

    ages = [s["step"] - 1 - version for s in samples for version in s["versions"]]
    assert min(ages) >= 0
    assert max(ages) == max(line["staleness_max"] for line in steps) <= bound
    assert len(ages) == sum(line["trained_tokens"] for line in steps)
    assert Counter(sample["row"] for sample in samples) == dict.fromkeys(range(12), 15 * 8)
    if bound == 0:
        assert max(line["logprob_gap"] or 0 for line in steps) < 1e-4
        assert {line["clip_fraction"] for line in steps} == {0}
    else:
        assert max(ages) > 0
    assert "step 45/45" in job.out
    assert " the bottleneck: " in job.out
    assert "before [" in job.out
    assert "after  [" in job.out
    assert "\x1b" not in job.out
    assert json.loads((job.dir / "processes.json").read_text()) == []


@pytest.mark.parametrize(
    ("name", "temperature", "engines", "transport"),
    [
        ("qwen3", 0.6, 2, "collective"),
        ("gpt2", 1.5, 1, "file"),
        ("llama", 1.0, 2, "shared"),
        slow("qwen3", 0.6, 2, "file"),
        slow("gpt2", 1.5, 1, "collective"),
        slow("llama", 1.0, 1, "collective"),
        slow("llama", 1.0, 1, "file"),
    ],
)
def test_each_logprob_is_that_of_the_version_that_stamped_it(
    new_job, tiny, name, temperature, engines, transport
):
    job = new_job(tiny(name)).run(
        "engine.on_update=recompute",
        f"engine.count={engines}",
        "engine.max_sequences=6",
        f"weights.transport={transport}",
        f"rollout.temperature={temperature}",
        "rollout.max_new_tokens=60",
        "staleness.bound=3",
        "train.steps=10",
        "train.groups_per_step=2",
        "train.lr=3e-3",
        "run.export_every=1",
        "run.record_samples=true",
    )
    assert {line["weights_transport"] for line in job.lines("metrics")} == {transport}
    assert any(len(set(sample["versions"])) > 1 for sample in job.lines("samples"))
    assert_logprobs_match_the_exports(job, temperature)
    assert_the_weights_moved(job)


def test_overrides_end_ids_and_the_runs_sampling_reach_every_role(new_job, tmp_path):
    model = make_model(tmp_path / "model", pad="</s>")
    defaults = {"eos_token_id": [END, 9], "do_sample": False, "temperature": 0.1, "top_k": 1}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    job = new_job(model).run(
        "model.overrides.rms_norm_eps=0.05",
        "staleness.bound=0",
        "train.groups_per_step=5",
        "run.export_every=1",
        "run.record_samples=true",
    )
    steps, samples = job.lines("metrics"), job.lines("samples")
    assert [line["groups"] for line in steps] == [5, 5, 2]
    assert max(line["logprob_gap"] for line in steps) < 1e-4
    assert_logprobs_match_the_exports(job)
    final = cached_plain(job.dir / "final")
    assert (final.config.rms_norm_eps, final.generation_config.eos_token_id) == (0.05, [END, 9])
    assert AutoTokenizer.from_pretrained(job.dir / "final").chat_template
    assert {sample["tokens"][-1] for sample in samples if sample["finished"]} == {END, 9}
    assert len({tuple(sample["tokens"]) for sample in samples}) > 40


def test_each_set_is_evaluated_on_exactly_the_version_it_is_filed_under(job):
    greedy = {"data": job.folder / "rows.jsonl", "temperature": 0, "every": 2, "limit": 3}
    sampled = {"data": job.folder / "rows.jsonl", "samples": 4, "top_p": 0.9, "pass_reward": 5}
    overrides = {
        "eval.sets": {"greedy": greedy, "sampled": sampled},
        "engine.count": 2,
        "staleness.bound": 3,
        "rollout": {"top_p": 0.8, "top_k": 9},
        "train": {"steps": 7, "lr": 2e-2},
        "run.export_every": 1,
    }
    result = tailrace.train(job.recipe, overrides, quiet=True)
    lines, first = job.lines("evals"), job.lines("metrics")[0]
    assert first["logprob_gap"] < 1e-4 < first["entropy"] < math.log(9)
    assert {(e["sampling"]["top_p"], e["sampling"]["top_k"]) for e in lines} == {(1, 0), (0.9, 0)}
    assert [e["version"] for e in lines if e["name"] == "greedy"] == [0, 2, 4, 6, 7]
    assert [e["version"] for e in lines if e["name"] == "sampled"] == [0, 7]
    assert (result.steps, result.final) == (7, job.dir / "final")
    assert result.evals == {e["name"]: e["reward_mean"] for e in lines}
    for line in lines:
        if line["name"] == "sampled":
            assert line["k"] == 4
            assert 0 < line["avg_at_k"] < line["pass_at_k"]
            continue
        folder = job.dir / f"exports/version-{line['version']}"
        tokenizer, rewards = AutoTokenizer.from_pretrained(folder), []
        for text in ("a", "a b", "a b c"):
            ids = tokenizer(f"user {text} assistant", return_tensors="pt").input_ids
            answer = cached_plain(folder).generate(ids, max_new_tokens=12)[0, ids.shape[1] :]
            rewards.append(int(answer.sum()) % 7)
        assert line["reward_mean"] == pytest.approx(fmean(rewards))


def test_rows_whose_reward_fails_are_dropped_with_a_reason_and_the_rest_train(job):
    job.run("reward.fn=reward.py:fails_on_some_rows", "reward.timeout_s=1.5")
    groups = {line["row"]: line for line in job.lines("groups")}
    assert sorted(groups) == list(range(12))
    assert sorted(row for row, line in groups.items() if line["state"] == "dropped") == [1, 2]
    assert "timed out" in groups[1]["detail"]
    assert [line["groups"] for line in job.lines("metrics")] == [4, 4, 2]
    assert job.lines("metrics")[0]["reward_extras"]["length"] > 1
    assert "4 timeout" in job.out
    assert "4 crash" in job.out


@pytest.mark.slow
def test_a_constant_reward_and_one_that_fails_in_evaluation_are_pointed_out(job):
    (job.folder / "test.jsonl").write_text('{"prompt": "a"}\n')
    overrides = "reward.fn=reward.py:constant", "data.eval=test.jsonl"
    job.run(*overrides)
    assert "nothing has been learned" in job.out
    assert "warning: evaluating eval, reward" in job.out
    assert "reward failures: 2 error" in job.out
    job.run(*overrides, command="check", status=2)
    assert "test.jsonl line 1 (row 0): reward" in job.err
    assert "KeyError: 'number'" in job.err


def test_sharded_ranks_with_a_reference_learn_and_send_their_true_weights(job):
    job.run(
        "reward.fn=reward.py:early_letters",
        "train={ranks=2, steps=30, lr=5e-3, activation_checkpointing=true}",
        "train.offload_reference=true",
        "algorithm.kl_coef=0.01",
        "engine.on_update=recompute",
        "rollout.group_size=8",
        "staleness.bound=0",
        "run={export_every=1, record_samples=true}",
    )
    steps = job.lines("metrics")
    assert steps[0]["reward_mean"] < 0.3 < 0.5 < fmean(line["reward_mean"] for line in steps[-5:])
    assert steps[0]["kl"] < 1e-6 < 0.1 < steps[-1]["kl"]
    assert max(line["logprob_gap"] for line in steps) < 1e-4
    assert_logprobs_match_the_exports(job)


@pytest.mark.parametrize("others", [slow("train.ranks=2"), "weights.transport=file"])
def test_only_the_adapter_is_sent_and_exported(job, others):
    job.run(
        "lora.rank=4",
        others,
        "train={steps=6, lr=1e-2}",
        "engine.on_update=recompute",
        "run={export_every=1, record_samples=true}",
    )
    assert "adapter by" in job.out
    assert not (job.dir / "final/model.safetensors").exists()
    assert_logprobs_match_the_exports(job)
    assert_the_weights_moved(job)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("transport", "graphs", "dtype", "tolerance"),
    [
        ("file", "false", "bfloat16", 0.3),
        ("shared", "true", "float32", 1e-3),
        slow("file", "false", "float32", 1e-3),
        slow("shared", "true", "bfloat16", 0.3),
    ],
)
def test_a_run_on_cuda_learns_with_true_logprobs(job, dtype, tolerance, transport, graphs):
    job.run(
        f"weights.transport={transport}",
        f"engine.cuda_graphs={graphs}",
        f"model.device={KIND}",
        f"model.dtype={dtype}",
        "reward.fn=reward.py:early_letters",
        "engine.on_update=recompute",
        "train.steps=45",
        "train.lr=5e-3",
        "rollout.group_size=8",
        "run.export_every=1",
        "run.record_samples=true",
    )
    last = job.lines("metrics")[-1]
    assert last["reward_mean"] > 0.6
    assert last["weights_transport"] == transport
    assert_logprobs_match_the_exports(job, tolerance=tolerance)


def test_a_trainer_that_runs_out_of_memory_names_the_size_and_the_key(job):
    (job.folder / "loss.py").write_text(
        "def huge(tokens, config):\n"
        "    # The planner's trial has few tokens.\n"
        "    return tokens.logprobs.new_empty(2**58) if len(tokens.old) > 6 else -tokens.ratio\n"
    )
    job.run("algorithm.loss=loss.py:huge", "cluster.max_restarts=0", status=1)
    assert (
        "the trainer ran out of memory asking for 1,073,741,824.00 GiB; lower train.mi" in job.err
    )


@pytest.mark.gpu
def test_a_run_whose_cache_is_too_small_says_so_and_stays_exact(job):
    job.run(
        f"model={{device='{KIND}', dtype='float32'}}",
        "engine={cache_tokens=300, on_update='recompute'}",
        "rollout={group_size=16, max_new_tokens=100}",
        "train={steps=2, groups_per_step=4}",
        "run={export_every=1, record_samples=true}",
    )
    assert "has room for 2 sequences of 109 tokens" in job.out
    assert job.out.count("fewer than engine.max_sequences, since its KV cache") == 1
    assert len(job.lines("samples")) == 2 * 4 * 16
    assert_logprobs_match_the_exports(job)
