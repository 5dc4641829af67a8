"""Teaches a model to look prices up. Arguments: the model, and the number of steps."""

import sys

from datasets import Dataset

import tailrace

model = sys.argv[1] if sys.argv[1:] else "Qwen/Qwen3-0.6B"
steps = int(sys.argv[2]) if sys.argv[2:] else 50
PRICES = {"kettle": 31, "ladder": 74, "lantern": 18, "mattock": 42, "trowel": 9}
dataset = Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": f"What do {count} {item}s cost?"}],
            "cost": count * each,
        }
        for item, each in PRICES.items()
        for count in range(2, 30)
    ]
)


def price(item: str) -> int:
    """Gives the price of one item.

    Args:
        item: Its name, in the singular.
    """
    return PRICES[item]


async def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def correct(completions, cost, **kwargs):
    answers = [each[-1].get("content") or "" for each in completions]
    return [float(str(right) in answer) for answer, right in zip(answers, cost, strict=True)]


def used_a_tool(completions, **kwargs):
    return [0.2 * any(message["role"] == "tool" for message in each) for each in completions]


tailrace.train(
    {
        "model.name": model,
        "data.train": dataset,
        "reward.fn": [correct, used_a_tool],
        "agent.tools": [price, multiply],
        "run.dir": "runs/tools",
        "train.steps": steps,
        "train.groups_per_step": 2,
        "rollout.group_size": 4,
        "agent.max_tokens": 256,
        "agent.max_turns": 5,
        "data.chat_template_args": {"enable_thinking": False},
    }
)
