"""Teaches a model to guess a number. Arguments: the model, and the number of steps."""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

model = sys.argv[1] if sys.argv[1:] else "Qwen/Qwen3-0.6B"
steps = int(sys.argv[2]) if sys.argv[2:] else 50
dataset = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": "Find my number."}], "secret": secret, "top": top}
        for top in range(4, 16)
        for secret in range(1, top + 1)
    ]
)


class Guessing:
    def reset(self, secret, top, **kwargs):
        self.secret, self.guesses = secret, []
        return f" It is between 1 and {top}."

    def guess(self, number: int) -> str:
        """Tries a number.

        Args:
            number: The guess.
        """
        if self.secret in self.guesses:
            raise ValueError("The game is over.")
        self.guesses.append(number)
        return "Higher." if number < self.secret else "Lower." if number > self.secret else "Right."

    def get_reward(self):
        return float(self.secret in self.guesses)


def no_repeats(environments, **kwargs):
    return [-0.1 * (len(each.guesses) - len(set(each.guesses))) for each in environments]


GRPOTrainer(
    model=model,
    train_dataset=dataset,
    reward_funcs=no_repeats,
    environment_factory=Guessing,
    args=GRPOConfig(
        output_dir="runs/environment",
        max_steps=steps,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=256,
        max_tool_calling_iterations=4,
        chat_template_kwargs={"enable_thinking": False},
        bf16=False,
    ),
).train()
