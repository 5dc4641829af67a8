import numpy as np
import pytest

from tailrace.core.recipe.methods import AlgorithmConfig
from tailrace.core.records import Group
from tailrace.staleness.store import masked
from tailrace.training.advantages import Estimator
from tests.support.learning import episode


def group_of(rewards, lengths=None, value=None):
    pairs = zip(rewards, lengths or [1] * len(rewards), strict=True)
    return Group(0, 0, [episode([1], [([5] * n, [-1.0] * n)], r) for r, n in pairs], value=value)


def estimate(group, **settings):
    return [value for _, value in Estimator(AlgorithmConfig(**settings), limit=20)(group)]


REFERENCES = {
    "grpo": lambda r: (r - r.mean()) / (r.std(ddof=1) + 1e-6),
    "dr_grpo": lambda r: r - r.mean(),
    "rloo": lambda r: [r[n] - np.delete(r, n).mean() for n in range(len(r))],
    "reinforce": lambda r: r,
}


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize(
    "rewards",
    [[0, 1, 1, 5], [0.1, -2.0, 7.5], [0.35] * 7 + [0.4], list(np.float16([0.1, 0.2, 60000]))],
)
def test_advantages_equal_a_double_precision_reference(name, rewards):
    exact = (np.array(rewards, np.float64) - 0.5) * 10
    got = estimate(group_of(rewards), advantage=name, reward_scale=10, reward_bias=-0.5)
    assert got == pytest.approx(REFERENCES[name](exact))


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [4]])
def test_equal_rewards_give_exactly_zero(name, rewards):
    assert estimate(group_of(rewards), advantage=name) == [0.0] * len(rewards)


def test_a_missing_reward_is_left_out_and_not_taken_for_zero():
    assert estimate(group_of([5, None, 7])) == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)


def test_remax_and_spo_subtract_their_baselines_on_the_rewards_scale():
    group = group_of([1, 0, 9, 0.25])
    group.episodes[2].use, group.episodes[3].use = "spare", "baseline"
    assert estimate(group, advantage="remax", reward_scale=2, reward_bias=3) == [1.5, -0.5]
    assert estimate(group_of([1], value=0.75), advantage="spo", reward_bias=3) == [0.25]


def test_the_length_penalty_grows_through_its_buffer_and_counts_masked_tokens():
    group = group_of([1, 1, 1, 1], lengths=[3, 12, 14, 20])
    settings = {"advantage": "reinforce", "length_penalty": 0.5, "length_buffer": 8}
    assert estimate(group, **settings) == [1, 1, 0.875, 0.5]
    assert estimate(masked(group, oldest=1), **settings) == [1, 1, 0.875, 0.5]
