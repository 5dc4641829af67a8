"""Whole runs on real SGLang and vLLM servers, which the command starts itself."""

import os
import signal
from statistics import fmean

import pytest

from tailrace.cluster.audit import audit
from tailrace.engines.conformance.bench import SERVED_SHAPE
from tailrace.engines.conformance.replay import kept_logprobs
from tests.support.models import cached_plain, make_model
from tests.support.runs import assert_logprobs_match_the_exports, assert_the_weights_moved, slow
from tests.support.servers import PYTHONS

pytestmark = [pytest.mark.servers, pytest.mark.timeout(900)]
RECORD = "run={export_every=1, record_samples=true}"


@pytest.fixture
def job(new_job, tmp_path):
    model = make_model(tmp_path / "model", "qwen3", **SERVED_SHAPE, tie_word_embeddings=True)
    job = new_job(model)
    job.deadline_s = 800
    return job


def assert_logprobs_match_a_kept_cache(job, temperature):
    def export(version):
        return cached_plain(job.dir / f"exports/version-{version}")

    for each in job.lines("samples"):
        answer = each["prompt_ids"], each["tokens"], each["versions"]
        expected = kept_logprobs(export, *answer, temperature)
        assert each["logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("server", ["sglang", slow("sglang-0.5"), "vllm"])
def test_reward_rises_with_rollouts_that_span_broadcasts(job, server):
    job.run(
        f"engine={{kind='{server.split('-')[0]}', python='{PYTHONS[server]}', max_sequences=24}}",
        "engine.cache_tokens=2048",
        "model.overrides.rope_theta=500",
        "reward.fn=reward.py:early_letters",
        "rollout={group_size=8, max_new_tokens=16, temperature=0.9}",
        "train={steps=12, lr=4e-3}",
        "staleness.bound=2",
        "data.eval=rows.jsonl",
        RECORD,
    )
    steps = job.lines("metrics")
    assert {line["weights_transport"] for line in steps} == {"collective"}
    assert steps[0]["reward_mean"] + 0.3 < fmean(line["reward_mean"] for line in steps[-4:])
    assert [line["version"] for line in job.lines("evals")] == [0, 12]
    assert any(len(set(sample["versions"])) > 1 for sample in job.lines("samples"))
    assert max(line["staleness_max"] for line in steps) <= 2
    assert max(len(sample["tokens"]) for sample in job.lines("samples")) == 16
    assert not audit(job.dir).problems
    assert_logprobs_match_a_kept_cache(job, temperature=0.9)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["sglang", "vllm"])
def test_a_server_takes_turns_with_the_trainer(job, server):
    job.run(
        f"engine={{kind='{server}', python='{PYTHONS[server]}', max_sequences=6}}",
        "cluster.colocate=true",
        "rollout.max_new_tokens=60",
        "staleness.bound=2",
        "train={steps=5, groups_per_step=2, lr=3e-3}",
        RECORD,
    )
    assert any(len(set(sample["versions"])) > 1 for sample in job.lines("samples"))
    assert not audit(job.dir).problems
    assert_logprobs_match_the_exports(job)  # No cache outlasts a turn.
    assert_the_weights_moved(job)


@pytest.mark.slow
def test_three_kinds_of_engine_serve_one_run_and_take_only_the_adapter(job):
    job.run(
        "engine={on_update='recompute', max_sequences=2}",
        *(
            f"engine.sets.{kind}={{kind='{kind}', python='{PYTHONS[kind]}', max_sequences=8}}"
            for kind in ("sglang", "vllm")
        ),
        "lora.rank=4",
        "train={steps=8, lr=1e-2, groups_per_step=6}",
        RECORD,
    )
    assert "adapter by file" in job.out
    assert {line["engine"] for line in job.lines("groups")} == {0, 1, 2}
    assert_logprobs_match_the_exports(job)
    assert_the_weights_moved(job)


@pytest.mark.slow
def test_a_server_that_is_killed_is_replaced_and_joins_the_next_broadcast(job):
    job.start(
        "engine={on_update='recompute', max_sequences=2}",
        f"engine.sets.other={{kind='vllm', python='{PYTHONS['vllm']}', max_sequences=8}}",
        "engine.sets.other.on_update=recompute",
        "reward.fn=reward.py:paced",
        "train={steps=100000, lr=3e-3}",
        RECORD,
    ).wait_for_step(3)
    server = next(each for each in job.roles() if (each["role"], each["index"]) == ("engine", 1))
    os.kill(server["pid"], signal.SIGKILL)
    job.wait_for_step(job.step() + 4)
    count = len(job.lines("groups"))
    job.wait_for(lambda: [line["engine"] for line in job.lines("groups")[count:]].count(1) > 8)
    job.process.terminate()
    job.finish(status=143)
    assert "all" not in {line["role"] for line in job.lines("restarts")}
    assert not audit(job.dir).problems
    assert_logprobs_match_the_exports(job)


@pytest.mark.slow
def test_eval_starts_a_server_and_scores_without_a_trainer(job):
    engine = f"engine={{kind='vllm', python='{PYTHONS['vllm']}'}}"
    job.run(engine, "data.eval=rows.jsonl", "--out=run", command="eval")
    samples = job.lines("evals/eval-version-0")
    assert [each["reward"] for each in samples] == [sum(each["tokens"]) % 7 for each in samples]
    assert len(samples) == 12
