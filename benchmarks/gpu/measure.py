"""The engine, the trainer, a weight update and the whole loop on one GPU.

The model is random, of Qwen3-0.6B's shape, so nothing is downloaded. Without a GPU a tiny one runs
on the CPU, which only checks this script. The last line of output is one JSON object.
"""

import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks import parts
from benchmarks.commands import apart, train, update_seconds
from benchmarks.report import parser_of, report
from benchmarks.rewards import lottery
from tailrace.core.records import (
    POLICY,
    Episode,
    FileSource,
    Group,
    Outcome,
    Payload,
    Score,
    Segment,
    Trajectory,
    WeightUpdate,
)
from tailrace.dataflow.weights.files import write_weights
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.engines.conformance.models import SERVED_SHAPE, WORDS, write_model
from tailrace.training.learner import Learner

QWEN3_06B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40960,
    "initializer_range": 0.02,
    "dtype": "bfloat16",
}
ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"
GROUP_SIZE = 8
GROUPS, PROMPT, ANSWER = (32, 128, 256) if ON_GPU else (4, 16, 16)
WARM_STEPS, STEPS = 2, 10


def prepare(folder):
    """Writes the model and the data, and returns the recipe."""
    write_model(folder / "model", "qwen3", QWEN3_06B if ON_GPU else SERVED_SHAPE)
    rng = random.Random(0)
    rows = ({"prompt": " ".join(rng.choices(WORDS[6:], k=PROMPT - 3))} for _ in range(1000))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": {"name": str(folder / "model"), "device": DEVICE},
        "data": {"train": str(folder / "rows.jsonl")},
        "reward": {"fn": f"{lottery.__file__}:reward"},
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": ANSWER},
        "train": {"groups_per_step": GROUPS, "steps": STEPS, "lr": 1e-6},
        "engine": {"cuda_graphs": True},
        "cluster": {"gpus": 1} if ON_GPU else {},
        "checkpoint": {"every": 0},
    }


def prompts_of(groups, seed):
    rng = random.Random(seed)
    prompts = [rng.choices(range(6, len(WORDS)), k=PROMPT) for _ in range(groups)]
    return [each for each in prompts for _ in range(GROUP_SIZE)]


def measure_engine(recipe):
    plan = parts.plan_of(recipe, rollout__max_new_tokens=4 * ANSWER if ON_GPU else ANSWER)
    model = parts.load_model(plan)
    tensors = dict(model.named_parameters())
    weights = FlatWeights.allocate(layout_of(tensors, plan.model.dtype), torch.device("cpu"))
    weights.fill(tensors)
    write_weights(weights, folder := Path(plan.model.folder).with_name("weights"))
    rng, many = random.Random(0), 4 * GROUPS * GROUP_SIZE
    varied = [
        min(4 * ANSWER, 1 + int(rng.lognormvariate(0, 0.9) * ANSWER / 2)) for _ in range(many)
    ]

    async def run():
        async with parts.running_engine(plan) as engine:

            async def rate(groups, seed, limits=(ANSWER,) * many):
                return round(await parts.engine_rate(engine, prompts_of(groups, seed), limits))

            await rate(GROUPS, 0, [4] * many)
            result = {"full": await rate(GROUPS, 1), "one_group": await rate(1, 2)}
            result["varied"] = await rate(4 * GROUPS, 3, varied)
            for version in range(1, 6):
                source = FileSource(str(folder))
                await engine.fetch(
                    WeightUpdate(version, weights.layout, weights.checksum(), source)
                )
                await engine.switch(version)
            return result | {"switch_ms": round(engine.health().paused_s / 5 * 1000, 2)}

    return asyncio.run(run())


def measure_generate(recipe):
    plan = parts.plan_of(recipe)
    model = parts.load_model(plan).to(DEVICE)
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in the engine: it plans anew for each length.

    def rate(groups, seed, limit=ANSWER):
        prompts = prompts_of(groups, seed)
        return round(parts.generate_rate(model, prompts, limit, plan.model.stop_ids))

    rate(GROUPS, 0, 4)
    return {"full": rate(GROUPS, 1), "one_group": rate(1, 2)}


def random_groups(version, vocabulary):
    rng = random.Random(version)

    def episode(prompt):
        ids, logprobs = rng.choices(range(vocabulary), k=ANSWER), [-12.0] * ANSWER
        segment = Segment(0, version, Payload.of_ids(ids), Payload.of_floats(logprobs))
        trajectory = Trajectory(POLICY, Payload.of_ids(prompt), [segment])
        return Episode([trajectory], Outcome(Score(rng.random()), True))

    prompts = prompts_of(GROUPS, version)[::GROUP_SIZE]
    return [Group(n, n, [episode(p) for _ in range(GROUP_SIZE)]) for n, p in enumerate(prompts)]


def measure_trainer(recipe):
    plan = parts.plan_of(recipe)
    learner, times = Learner(plan), []
    for version in range(WARM_STEPS + 3):
        groups, began = random_groups(version, plan.model.vocabulary), time.monotonic()
        list(learner.learn(groups))
        computed = learner.step().computed_tokens
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.monotonic() - began)
    seconds = median(times[WARM_STEPS:])
    peak_memory = torch.cuda.max_memory_allocated() if ON_GPU else 0
    operations = 6 * computed * sum(each.numel() for each in learner.network.parameters.values())
    limit = parts.matrix_rate(DEVICE, getattr(torch, plan.model.dtype), 8192 if ON_GPU else 512)
    return {
        "tokens_per_s": round(GROUPS * GROUP_SIZE * ANSWER / seconds),
        "tflops": round(operations / seconds / 1e12, 3),
        "matrix_tflops": round(limit / 1e12, 3),
        "utilisation": round(operations / seconds / limit, 3),
        "memory_gb": round(peak_memory / 1e9, 1),
        "estimated_gb": round(plan.memory.trainer / 1e9, 1),
    }


def measure_loop(recipe, folder, transport):
    lines = train(recipe, folder / transport, f"weights.transport={transport}")
    # The first steps compile, and the last generates nothing.
    steady = lines[WARM_STEPS:-1]
    tokens, seconds = (sum(line[key] for line in steady) for key in ("trained_tokens", "step_s"))
    return {
        "tokens_per_s": round(tokens / seconds),
        "update_ms": round(1000 * median(update_seconds(folder / transport / "run")), 1),
        "first_step_s": lines[0]["elapsed_s"],
        "logprob_gap": round(max(line["logprob_gap"] for line in lines), 4),
    }


def main():
    args = parser_of(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        recipe = prepare(folder := Path(scratch))
        ours, theirs = apart(measure_engine, recipe), apart(measure_generate, recipe)
        trainer = apart(measure_trainer, recipe)
        loops = {each: apart(measure_loop, recipe, folder, each) for each in ("shared", "file")}
    result = {
        "ratio": round(ours["full"] / theirs["full"], 2),
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu, with a tiny model: no figures",
        "torch": torch.__version__,
        "engine": ours,
        "generate": theirs,
        "trainer": trainer,
        "loop": loops,
    }
    panels = {
        f"Decoding {GROUPS * GROUP_SIZE} sequences, tokens a second": {
            "generate": theirs["full"],
            "Tailrace": ours["full"],
        },
        "Whole loop, trained tokens a second": {
            f"Tailrace, {name}": each["tokens_per_s"] for name, each in loops.items()
        },
    }
    report(result, args.plot, panels)


if __name__ == "__main__":
    main()
