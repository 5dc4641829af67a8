"""The demo job in Tailrace and in TRL, whole command against whole command.

Each command loads the model, trains and saves it. Neither evaluates: the saved models are scored
afterwards by plain `transformers`. The last line of output is one JSON object.
"""

import json
import shutil
import tempfile
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from benchmarks.commands import TAILRACE, measure, metrics_of
from benchmarks.report import parser_of, report
from tailrace import Sample
from tailrace.core.recipe.loading import load_recipe
from tailrace.models.hub import find_weights
from tailrace.rollout.data.dataset import arithmetic_rows
from tailrace.rollout.rewards.builtin import last_number_reward

RECIPE = Path(__file__).parents[2] / "recipes/demo.toml"
HELD_OUT_SAMPLES = 4


def held_out_accuracy(folder, max_new_tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = arithmetic_rows("test") * HELD_OUT_SAMPLES
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    torch.manual_seed(0)
    output = model.generate(
        **inputs, do_sample=True, temperature=1.0, top_k=0, max_new_tokens=max_new_tokens
    )
    rewards = []
    for row, ids in zip(rows, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
        text = tokenizer.decode(ids, skip_special_tokens=True)
        sample = Sample(text, ids, tokenizer.eos_token_id in ids, row, answer=row["answer"])
        rewards.append(last_number_reward(sample))
    return round(fmean(rewards), 3)


class Benchmark:
    def __init__(self, scratch, trl_python, steps):
        self.scratch, self.trl_python = scratch, trl_python
        self.recipe = load_recipe(RECIPE, {"train.steps": steps})
        self.model = str(find_weights(self.recipe.model.name))
        self.output = scratch / "output"

    def tailrace(self, seed, *overrides):
        return self._run(
            " ".join(["tailrace", f"seed={seed}", *overrides]),
            [
                *(*TAILRACE, "train", RECIPE, *overrides),
                *("data.eval=null", "model.device=cpu", "checkpoint.every=0"),
                f"train.steps={self.recipe.train.steps}",
                f"run.seed={seed}",
                f"run.dir={self.output}",
            ],
        )

    def trl(self, seed):
        train, rollout = self.recipe.train, self.recipe.rollout
        job = {
            "model": self.model,
            "rows": arithmetic_rows("train"),
            "steps": train.steps,
            "groups_per_step": train.groups_per_step,
            "lr": train.lr,
            "schedule": train.schedule,
            "group_size": rollout.group_size,
            "max_new_tokens": rollout.max_new_tokens,
            "reward": "last_number",
            "seed": seed,
        }
        path = self.scratch / "job.json"
        path.write_text(json.dumps(job))
        command = [self.trl_python, "-m", "benchmarks.trl.train_with_trl", path, self.output]
        return self._run(f"trl seed={seed}", command)

    def _run(self, name, command):
        result = measure(command, self.scratch / "log")
        rewards = [line["reward_mean"] for line in metrics_of(self.output)]
        assert len(rewards) == self.recipe.train.steps
        result["late_reward"] = round(fmean(rewards[len(rewards) // 2 :]), 3)
        limit = self.recipe.rollout.max_new_tokens
        result["held_out"] = held_out_accuracy(self.output / "final", limit)
        shutil.rmtree(self.output)
        print(f"{name}: {result}", flush=True)
        return result


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--trl-python", required=True, help="an interpreter that has TRL")
    parser.add_argument("--seeds", type=int, default=1, help="runs of each side, taken in turn")
    parser.add_argument("--steps", type=int, default=20, help="fewer give a quick look")
    args = parser.parse_args()
    logging.disable_progress_bar()
    runs = {"tailrace": [], "trl": [], "tailrace_no_skipping": []}
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(Path(scratch), args.trl_python, args.steps)
        for seed in range(args.seeds):
            runs["tailrace"].append(benchmark.tailrace(seed))
            runs["trl"].append(benchmark.trl(seed))
            no_skipping = benchmark.tailrace(seed, "train.skip_zero_advantage=false")
            runs["tailrace_no_skipping"].append(no_skipping)
    middle = {
        side: {key: round(median(run[key] for run in each), 3) for key in each[0]}
        for side, each in runs.items()
    }
    ratios = {
        name: round(middle["trl"]["seconds"] / middle[side]["seconds"], 2)
        for name, side in (("ratio", "tailrace"), ("ratio_no_skipping", "tailrace_no_skipping"))
    }
    names = {"trl": "TRL", "tailrace": "Tailrace", "tailrace_no_skipping": "Tailrace, no skipping"}
    panels = {
        title: {name: middle[side][key] for side, name in names.items()}
        for title, key in (("Whole command, seconds", "seconds"), ("Memory, GB", "memory_gb"))
    }
    report(ratios | middle | {"seeds": args.seeds}, args.plot, panels)


if __name__ == "__main__":
    main()
