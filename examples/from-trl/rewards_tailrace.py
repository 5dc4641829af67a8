"""Teaches sums with three rewards. Arguments: the model, and the number of steps."""

import re
import sys

from datasets import Dataset
from trl.rewards import get_soft_overlong_punishment

import tailrace

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if sys.argv[2:] else 20
pairs = Dataset.from_list([{"a": a, "b": b} for a in range(2, 21) for b in range(2, 21)])
dataset = pairs.shuffle(seed=0).map(
    lambda row: {
        "prompt": [{"role": "user", "content": f"What is {row['a']} + {row['b']}?"}],
        "total": str(row["a"] + row["b"]),
    }
)


def correct(completions, total, **kwargs):
    found = [re.findall(r"\d+", each[0]["content"])[-1:] for each in completions]
    return [float(last == [right]) for last, right in zip(found, total, strict=True)]


def at_most(words):
    def brief(completions, **kwargs):
        return [0.2 * (len(each[0]["content"].split()) <= words) for each in completions]

    return brief


rewards = [correct, at_most(8), get_soft_overlong_punishment(24, 8)]

tailrace.train(
    {
        "model.name": model,
        "data.train": dataset,
        "reward.fn": rewards,
        "run.dir": "runs/rewards",
        "train.steps": steps,
        "train.groups_per_step": 4,
        "rollout.group_size": 8,
        "rollout.max_new_tokens": 24,
        "train.lr": 2e-5,
        "train.schedule": "linear",
    }
)
