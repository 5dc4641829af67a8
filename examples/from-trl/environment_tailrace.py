"""Teaches a model to guess a number. Arguments: the model, and the number of steps."""

import sys

from datasets import Dataset

import tailrace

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


tailrace.train(
    {
        "model.name": model,
        "data.train": dataset,
        "reward.fn": no_repeats,
        "agent.environment_factory": Guessing,
        "run.dir": "runs/environment",
        "train.steps": steps,
        "train.groups_per_step": 2,
        "rollout.group_size": 4,
        "agent.max_tokens": 256,
        "agent.max_turns": 5,
        "data.chat_template_args": {"enable_thinking": False},
    }
)
