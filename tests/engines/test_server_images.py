"""Images on the real servers: further families of models, and whole runs."""

import contextlib
import json

import pytest

from tailrace.core.errors import FatalError
from tailrace.core.plan import ModelPlan
from tailrace.core.records import ImageRef
from tailrace.engines.conformance.bench import Bench, load_plain
from tailrace.engines.conformance.suite import check_images
from tailrace.engines.conformance.vision import Album
from tests.support import vision
from tests.support.servers import PYTHONS

pytestmark = [pytest.mark.servers, pytest.mark.slow, pytest.mark.timeout(1200)]
SHAPE = {"head_dim": 64, "intermediate_size": 64}  # The smallest that both take on a CPU.
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}


def bench_of(server, family, processor):
    def write(folder):
        vision.build(folder, family, **SHAPE)
        return processor

    return contextlib.closing(Bench(server, vision=write, python=PYTHONS[server]))


def test_vllm_serves_tiles_with_tokens_between_them():
    with bench_of("vllm", "idefics3", {}) as bench:
        bench.run(bench.start())
        check_images(bench)


def test_sglang_is_refused_a_model_that_it_runs_through_transformers():
    refusal = pytest.raises(FatalError, match="no code of its own for this model")
    with bench_of("sglang", "idefics3", {}) as bench, refusal:
        bench.run(bench.start())


def test_vllm_without_a_tower_takes_updates_that_have_one():
    with bench_of("vllm", "idefics3", None) as bench:
        bench.run(bench.start())
        for transport in bench.transports:
            bench.run(bench.update(transport))
            bench.assert_true(bench.run(bench.ask(list(range(20, 40)), 8)))


@pytest.mark.parametrize(
    "learning", ["train.vision=true", "lora={rank=4, merge_exports=true}"], ids=["tower", "lora"]
)
def test_both_servers_serve_a_run_with_images(new_job, tmp_path, learning):
    rope = ROPE | {"mrope_interleaved": True}
    model = vision.build(tmp_path / "model", "qwen3_vl", **SHAPE, rope_parameters=rope)
    job, options = new_job(model), {"size": {"shortest_edge": 1024, "longest_edge": 2048}}
    job.deadline_s = 1100
    with (job.folder / "rows.jsonl").open("w") as rows:
        for number in range(12):
            vision.picture(number, (70, 40 + number)).save(job.folder / f"{number}.jpg")
            print(json.dumps({"prompt": "What is it?", "image": f"{number}.jpg"}), file=rows)
    job.run(
        f"engine={{kind='sglang', python='{PYTHONS['sglang']}', max_sequences=8}}",
        f"engine.sets.other={{kind='vllm', python='{PYTHONS['vllm']}', max_sequences=8}}",
        "model.processor.size={shortest_edge=1024, longest_edge=2048}",
        "rollout.max_new_tokens=24",
        "train={steps=5, lr=1e-2, groups_per_step=4}",
        "staleness.bound=2",
        "run={export_every=1, record_samples=true}",
        learning,
    )
    assert {line["engine"] for line in job.lines("groups")} == {0, 1}
    models = [load_plain(job.dir / f"exports/version-{version}") for version in range(5)]
    plan = ModelPlan(str(model), "", {}, "float32", (), 0, 0, 0, processor=options)
    album = Album(plan, str(job.dir / "images"), models[0].config.image_token_id)
    samples = job.lines("samples")
    assert max(max(each["versions"]) for each in samples) > 0
    for sample in samples:
        prompt, tokens = sample["prompt_ids"], sample["tokens"]
        (image,) = (ImageRef(**each) for each in sample["images"])
        # With whole weights they keep their cache, so later tokens differ from a fresh pass.
        for version in set(sample["versions"][: None if "lora" in learning else 1]):
            logits = album.logits(models[version], prompt + tokens, [image])[len(prompt) - 1 :]
            rows = zip(sample["versions"], sample["logprobs"], tokens, logits, strict=False)
            gaps = [got - row.log_softmax(-1)[id] for v, got, id, row in rows if v == version]
            assert max(map(abs, gaps)) < 1e-3
