import math

import numpy as np
import pytest
import torch

from tailrace.core.config import AlgorithmConfig, TrainConfig
from tailrace.training.advantages import grpo
from tailrace.training.losses import ppo
from tailrace.training.optimizer import rate_factor


@pytest.mark.parametrize(
    "rewards",
    [[0, 1, 1, 5], [0.1, -2.0, 7.5], [0.35] * 7 + [0.4], list(np.float16([0.1, 0.2, 60000]))],
)
def test_advantages_equal_a_double_precision_reference(rewards):
    exact = np.array(rewards, np.float64)
    assert grpo(rewards) == pytest.approx((exact - exact.mean()) / (exact.std(ddof=1) + 1e-6))


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [4]])
def test_equal_rewards_give_exactly_zero(rewards):
    assert grpo(rewards) == [0.0] * len(rewards)


def test_a_missing_reward_is_left_out_and_not_taken_for_zero():
    low, missing, high = grpo([5, None, 7])
    assert missing is None
    assert (low, high) == pytest.approx((-(0.5**0.5), 0.5**0.5), abs=1e-5)


@pytest.mark.parametrize(
    ("ratio", "advantage", "dual", "loss", "gradient"),
    [
        (1.1, 2, 3, -2.2, -2.2),
        (1.5, 2, 3, -2.6, 0),
        (0.5, 2, 3, -1.0, -1.0),
        (0.5, -2, 3, 1.6, 0),
        (2.0, -2, 3, 4.0, 4.0),
        (5.0, -2, 3, 6.0, 0),
        (5.0, -2, 0, 10.0, 10.0),
    ],
)
def test_the_clipped_loss_and_its_gradient(ratio, advantage, dual, loss, gradient):
    logprob = torch.tensor([math.log(ratio) - 3], requires_grad=True)
    config = AlgorithmConfig(clip_low=0.2, clip_high=0.3, dual_clip=dual)
    value, clipped = ppo(logprob, torch.tensor([-3.0]), torch.tensor([float(advantage)]), config)
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, gradient), abs=1e-5)
    assert clipped.item() == (gradient == 0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup_steps": 2}, [0.5, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 2, "schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (
            {"warmup_steps": 3, "schedule": "cosine", "min_lr_ratio": 0.2},
            [1 / 3, 2 / 3, 1, 1, 0.8, 0.4],
        ),
    ],
)
def test_the_schedule(settings, expected):
    factors = [rate_factor(TrainConfig(**settings), step, 6) for step in range(1, 7)]
    assert factors == pytest.approx(expected)
