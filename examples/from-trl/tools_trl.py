"""Teaches a model to look prices up. Arguments: the model, and the number of steps."""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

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


GRPOTrainer(
    model=model,
    train_dataset=dataset,
    reward_funcs=[correct, used_a_tool],
    tools=[price, multiply],
    args=GRPOConfig(
        output_dir="runs/tools",
        max_steps=steps,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=256,
        max_tool_calling_iterations=4,
        chat_template_kwargs={"enable_thinking": False},
        bf16=False,
    ),
).train()
