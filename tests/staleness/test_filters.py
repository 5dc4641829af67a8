import pytest

from tailrace.core.recipe.methods import AlgorithmConfig
from tailrace.core.records import EpisodeRecord, Group, Outcome, Score
from tailrace.staleness.filters import rejection


@pytest.mark.parametrize(
    ("field", "detail"),
    [
        (None, None),
        ("length", None),
        ("acc", "every acc of the group was 1"),
        ("pred", "every pred of the group was '7'"),
        ("ac", "no sample has ac; there are reward, acc, length, pred"),
    ],
)
def test_a_filter_compares_any_field_of_the_scored_samples(field, detail):
    scores = [Score(n / 2, {"acc": 1.0, "length": n}, notes={"pred": "7"}) for n in range(2)]
    scores.append(Score(None, {"acc": 0.0}, failure="error"))
    group = Group(0, 0, [EpisodeRecord([], Outcome(each, True)) for each in scores])
    found = rejection(group, AlgorithmConfig(filter="equal_rewards", filter_on=field))
    assert found.detail.endswith(detail) if detail else found is None


def test_a_part_named_reward_does_not_hide_the_sum_from_the_filter():
    scores = [Score(1.0 + n, {"reward": 1.0, "format": n}) for n in range(2)]
    group = Group(0, 0, [EpisodeRecord([], Outcome(each, True)) for each in scores])
    assert rejection(group, AlgorithmConfig(filter="equal_rewards")) is None
