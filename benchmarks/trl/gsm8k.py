"""Long answers: GSM8K in Tailrace and in TRL, and the built-in engine beside `transformers`.

The reward is a hash of the answer, so every group has a gradient and nothing is skipped. The last
line of output is one JSON object.
"""

import asyncio
import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from benchmarks import parts
from benchmarks.commands import apart, launchers_allocator, measure, metrics_of, train
from benchmarks.report import parser_of, report
from benchmarks.rewards import lottery
from tailrace.models.hub import find_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, NEW_TOKENS, RATE = 4, 8, 256, 1e-6
DEFAULT_BOUND = 1


def recipe_of(model, rows_file, steps):
    return {
        "model": {"name": model, "device": "cpu"},
        "data": {"train": str(rows_file), "chat": True},
        "reward": {"fn": f"{lottery.__file__}:reward"},
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS},
        "train": {"groups_per_step": GROUPS, "steps": steps, "lr": RATE},
        "checkpoint": {"every": 0},
    }


def speed(lines):
    tokens, seconds = (sum(line[key] for line in lines) for key in ("trained_tokens", "step_s"))
    return {"tokens_per_s": round(tokens / seconds, 1), "tokens": tokens}


def in_tailrace(recipe, folder, bound):
    lines = train(recipe, folder / f"bound-{bound}", f"staleness.bound={bound}")
    assert not any(line["zero_advantage_groups"] for line in lines)
    return speed(lines) | {"bound": bound}


def in_trl(recipe, folder, rows, python):
    job = {
        **recipe["train"],
        **recipe["rollout"],
        "model": recipe["model"]["name"],
        "rows": rows,
        "schedule": "constant",
        "reward": "lottery",
        "micro_batches": GROUPS,  # It generates a step at once, but cannot train it so in 24 GiB.
        "seed": 0,
    }
    (path := folder / "job.json").write_text(json.dumps(job))
    measure([python, "-m", "benchmarks.trl.train_with_trl", path, folder / "trl"], folder / "log")
    return speed(metrics_of(folder / "trl"))


def builtin_engine(plan, prompts):
    async def run():
        async with parts.running_engine(plan) as engine:
            return await parts.engine_rate(engine, prompts, [NEW_TOKENS] * len(prompts))

    return round(asyncio.run(run()), 1)


def generate(plan, prompts):
    return round(
        parts.generate_rate(parts.load_model(plan), prompts, NEW_TOKENS, plan.model.stop_ids), 1
    )


def continuous_batching(plan, prompts):
    model, ends = parts.load_model(plan), list(plan.model.stop_ids)
    sampling = GenerationConfig(
        do_sample=True, temperature=1.0, top_k=0, max_new_tokens=NEW_TOKENS, eos_token_id=ends
    )
    # Small pages let a group share its prompt, and small batches keep its mask small.
    cache = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=512)
    began = time.monotonic()
    answers = model.generate_batch(prompts, sampling, cache).values()
    seconds = time.monotonic() - began
    assert len(answers) == len(prompts) and not any(each.error for each in answers)
    return round(sum(len(each.generated_tokens) for each in answers) / seconds, 1)


def limit(plan):
    """The machine's matrix rate, and the tokens a second that it would generate and train."""
    rate = parts.matrix_rate("cpu", torch.float32, 1024)
    return {
        "gflops": round(rate / 1e9),
        "tokens_per_s": round(rate / 8 / (plan.memory.weights / 4)),
    }


def main():
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path, help="the folder of GSM8K's train.jsonl")
    parser.add_argument("--trl-python", required=True, help="an interpreter that has TRL")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    if not (source := args.data / "train.jsonl").is_file():
        parser.error(f"there is no {source}; give DATA=DIR")
    # Just so many that both sides meet the same ones.
    lines = map(json.loads, source.read_text().splitlines()[: GROUPS * args.steps])
    rows = [{"prompt": each["question"], "answer": each["answer"]} for each in lines]
    model = str(find_weights(MODEL))
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows[:GROUPS]] * GROUP_SIZE
    prompts = AutoTokenizer.from_pretrained(model).apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        recipe = recipe_of(model, folder / "rows.jsonl", args.steps)
        plan, decoders = parts.plan_of(recipe), (generate, continuous_batching, builtin_engine)
        with launchers_allocator():
            ceiling = apart(limit, plan)
            alone = {each.__name__: apart(each, plan, prompts) for each in decoders}
        ours = {DEFAULT_BOUND: apart(in_tailrace, recipe, folder, DEFAULT_BOUND)}
        trl = apart(in_trl, recipe, folder, rows, args.trl_python)["tokens_per_s"]
        ours |= {bound: apart(in_tailrace, recipe, folder, bound) for bound in (0, 4)}
    rates = {bound: ours[bound]["tokens_per_s"] for bound in sorted(ours)}
    result = {
        "ratio": round(rates[DEFAULT_BOUND] / trl, 2),
        "trl_tokens_per_s": trl,
        "tokens_per_s_by_bound": rates,
        "matrix_gflops": ceiling["gflops"],
        "share_of_matrix_rate": round(rates[DEFAULT_BOUND] / ceiling["tokens_per_s"], 2),
        "engine_tokens_per_s": alone,
    }
    names = "generate", "continuous batching", "Tailrace"
    panels = {
        "Trained tokens a second": {"TRL": trl}
        | {f"Tailrace, bound {bound}": rate for bound, rate in rates.items()}
        | {"bare matrix products": ceiling["tokens_per_s"]},
        "Generated tokens a second": dict(zip(names, alone.values(), strict=True)),
    }
    report(result, args.plot, panels)


if __name__ == "__main__":
    main()
