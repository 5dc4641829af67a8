"""A hybrid and a vision model, each trained on the same job in Tailrace and in TRL.

Whole command against whole command, as in `compare`. The reward is a hash of the answer, so no
work is skipped. The last line of output is one JSON object, whose `ratio` is the lower speed-up.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig, logging

from benchmarks.commands import TAILRACE, measure, metrics_of
from benchmarks.report import parser_of, report
from benchmarks.rewards import lottery
from recipes.vision import draw
from tailrace.models.hub import find_weights
from tailrace.rollout.data.dataset import arithmetic_rows

GROUP_SIZE, RATE = 8, 1e-6
HYBRID = {  # Qwen3.5-0.8B at half its width and depth, with heads of the same sizes.
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def hybrid_job(folder, steps):
    """The demo's prompts, for a random model that is written to `folder`."""
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = {name: getattr(tokenizer, name) for name in ("eos_token_id", "pad_token_id")}
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(vocab_size=len(tokenizer), **HYBRID, **ids)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    steps, groups = steps or 8, 4
    rows = arithmetic_rows("train")[: steps * groups]
    return {"model": str(folder / "model"), "rows": rows, "steps": steps, "groups_per_step": groups}


def vision_job(_, steps):
    """No picture comes twice, so that only the samples of one group can share its features."""
    steps, groups = steps or 3, 2
    rows = draw.rows(steps, seed=0)[: steps * groups]
    return {
        "model": str(find_weights("HuggingFaceTB/SmolVLM-256M-Instruct")),
        "processor": {"do_image_splitting": False},
        "rows": [row | {"prompt": "Describe this picture."} for row in rows],
        "steps": steps,
        "groups_per_step": groups,
    }


JOBS = {"hybrid": hybrid_job, "vision": vision_job}


def tailrace_command(job, folder):
    (rows := folder / "rows.jsonl").write_text("".join(json.dumps(e) + "\n" for e in job["rows"]))
    recipe = {
        "model": {"name": job["model"], "device": "cpu", "processor": job.get("processor", {})},
        "data": {"train": str(rows), "chat": True},
        "reward": {"fn": f"{lottery.__file__}:reward"},
        "rollout": {key: job[key] for key in ("group_size", "max_new_tokens")},
        "train": {key: job[key] for key in ("steps", "groups_per_step", "lr", "schedule")},
        "checkpoint": {"every": 0},
        "run": {"dir": str(folder / "output"), "seed": job["seed"]},
    }
    (path := folder / "recipe.json").write_text(json.dumps(recipe))
    return [*TAILRACE, "train", path, "train.skip_zero_advantage=false"]


def trl_command(job, folder, python):
    (path := folder / "job.json").write_text(json.dumps(job))
    return [python, "-m", "benchmarks.trl.train_with_trl", path, folder / "output"]


def compare(name, folder, args):
    job = JOBS[name](folder, args.steps) | {
        "group_size": GROUP_SIZE,
        "max_new_tokens": args.new_tokens,
        "lr": RATE,
        "schedule": "constant",
        "reward": "lottery",
        "seed": 0,
    }
    commands = {
        "tailrace": tailrace_command(job, folder),
        "trl": trl_command(job, folder, args.trl_python),
    }
    sides = {}
    for side, command in commands.items():
        sides[side] = measure(command, folder / "log")
        lines = metrics_of(folder / "output")
        assert len(lines) == job["steps"]
        sides[side]["trained_tokens"] = sum(line["trained_tokens"] for line in lines)
        shutil.rmtree(folder / "output")
        print(f"{name} in {side}: {sides[side]}", flush=True)
    ours, theirs = sides["tailrace"], sides["trl"]
    return {
        "ratio": round(theirs["seconds"] / ours["seconds"], 2),
        "memory_share": round(ours["memory_gb"] / theirs["memory_gb"], 2),
        **sides,
    }


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--trl-python", required=True, help="an interpreter that has TRL")
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, help="of each model, instead of its own number")
    parser.add_argument("--new-tokens", type=int, default=24, help="the longest answer")
    args = parser.parse_args()
    logging.disable_progress_bar()
    results = {}
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = compare(name, Path(scratch), args)
    worst = {
        "ratio": min(each["ratio"] for each in results.values()),
        "memory_share": max(each["memory_share"] for each in results.values()),
    }
    panels = {
        title: {
            f"{label}, {name}": result[side][key]
            for name, result in results.items()
            for side, label in (("trl", "TRL"), ("tailrace", "Tailrace"))
        }
        for title, key in (("Whole command, seconds", "seconds"), ("Memory, GB", "memory_gb"))
    }
    report(worst | results, args.plot, panels)


if __name__ == "__main__":
    main()
