import pytest

from tailrace.core.recipe.config import TrainConfig
from tailrace.training.optimizer import rate_factor


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup_steps": 2}, [0.5, 1, 1, 1, 1, 1]),
        ({"warmup_ratio": 0.4}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"warmup_ratio": 1, "schedule": "linear"}, [n / 6 for n in range(1, 7)]),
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
