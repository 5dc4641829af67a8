"""Choosing prompts, sizes, subsets and replays."""

import itertools
import random
from collections import Counter

import msgspec
import pytest

from tailrace.core.checkpoint import Snapshot
from tailrace.core.errors import FatalError, InputError
from tailrace.core.recipe.methods import AlgorithmConfig, SamplingConfig
from tailrace.core.records import Group
from tailrace.staleness.curriculum import Curriculum, Estimates, Replay, dars, knapsack, thompson
from tailrace.staleness.filters import Subset, rejection, resample_on_correct
from tests.support.learning import episode
from tests.support.plans import plan_for


def group_of(rewards, id=0, row=0):
    return Group(id, row, [episode([1], [([5], [-1.0])], each) for each in rewards])


def test_counts_fade_with_visits_and_steps_and_the_value_is_a_discounted_mean(tiny):
    decays = {"prompts": "thompson", "visit_decay": 0.5, "step_decay": 0.9}
    recipe = plan_for(tiny(), sampling=decays, algorithm__advantage="spo").recipe
    estimates = Estimates(recipe, 3, {})
    assert (estimates.rate(1, 0), estimates.value(1)) == (None, 0.5)
    estimates.observe(1, [1], version=1)
    estimates.observe(1, [0], version=3)
    restored = Estimates(recipe, 3, estimates.saved())
    assert restored.counts(1, 4) == pytest.approx((0.9**2 * 0.5 * 0.9, 0.9))
    alpha, beta = (0.5 * 0.875 + 1) * 0.875, 0.5 * 0.875**2 + 1
    assert restored.value(1) == pytest.approx(alpha / (alpha + beta))


def test_thompson_draws_have_the_mean_of_the_posteriors_gain():
    rng = random.Random(0)
    # For Beta(a, b), E[p (1 - p)^2] = a b (b + 1) / (n (n + 1) (n + 2)), with n = a + b.
    mean = sum(thompson(3, 7, rng) for _ in range(4000)) / 4000
    assert mean == pytest.approx(3 * 7 * 8 / (10 * 11 * 12), rel=0.02)


def issue(curriculum, count):
    """Every tenth row passes in a third of its samples, and the others always or never."""
    issued = []
    for _ in range(count):
        id, row = curriculum.issued, curriculum.next_row()
        rewards = [row % 2 if row % 10 else n % 3 == 0 for n in range(curriculum.sizes.pop(id))]
        curriculum.observe(group_of(rewards, id, row), id // 4)
        issued.append((row, len(rewards)))
    return issued


def test_prompts_with_signal_come_to_be_chosen_and_the_choice_survives_a_checkpoint(tiny):
    plan = plan_for(tiny(), sampling={"prompts": "thompson", "sizes": "knapsack"}, train__steps=999)
    plan = msgspec.structs.replace(plan, rows=100)
    first = Curriculum(plan, Snapshot())
    early = issue(first, 402)
    state = {"planned": list(first.planned), "estimates": first.estimates.saved()}
    second = Curriculum(plan, Snapshot(version=100, admitted=402, **state))
    late = issue(first, 198)
    assert issue(second, 198) == late
    assert sum(row % 10 == 0 for row, _ in late) > 0.7 * len(late)
    assert sum(size for _, size in early + late) == 600 * 8


def test_the_knapsack_is_the_best_of_all_ways_to_share_the_budget():
    for seed in range(20):
        rng = random.Random(seed)
        rates = [rng.uniform(0.01, 0.99) for _ in range(4)]

        def value(sizes, rates=rates):
            pairs = zip(rates, sizes, strict=True)
            return sum((1 - p**n - (1 - p) ** n) * p * (1 - p) ** 2 for p, n in pairs)

        ways = (each for each in itertools.product(range(2, 10), repeat=4) if sum(each) == 20)
        assert tuple(knapsack(rates, 5, 2, 9)) == max(ways, key=value)


def test_dars_gives_hard_prompts_their_share_and_an_unseen_one_the_mean():
    # 1 / (p (1 - p)) is 4 from a half on, 6.25 at 0.2 and 11.1 at 0.1: of 32, 5.0, 7.9 and 14.0.
    assert dars([0.9, 0.5, None, 0.2, 0.1], 8, 2, 32) == [5, 5, 8, 8, 14]
    assert dars([0.9, 0.01], 8, 2, 10) == [6, 10]


def test_the_cleanest_successes_are_kept_and_both_kinds_survive():
    def sample(passed, calls=0, errors=0, **more):
        return {"passed": passed, "events": {"tool_call": calls, "tool_error": errors}, **more}

    good = [sample(True, 2, 2), sample(True), sample(True, 4, 1), sample(True, 1, penalty=1.5)]
    assert resample_on_correct(good + [sample(False)] * 4, 4) == [2, 1, 4, 5]
    assert resample_on_correct([sample(False)] * 15 + good[:1], 2) == [15, 0]
    assert resample_on_correct(good * 4 + [sample(False)], 2) == [2, 16]
    group = group_of([0, None, 0, 1, 0])
    Subset(SamplingConfig(keep=2)).choose(group)
    assert [each.reward for each in group.episodes] == [0, None, None, 1, None]
    assert group.sampled_rewards() == [0, 0, 1, 0]


def test_custom_functions_choose_and_a_wrong_result_names_its_key(tiny, tmp_path):
    (custom := tmp_path / "custom.py").write_text("def same(*given):\n    return [3] * 4")
    plan = plan_for(tiny(), sampling__sizes=f"{custom}:same")
    assert [size for _, size in issue(Curriculum(plan, Snapshot()), 4)] == [3] * 4
    with pytest.raises(FatalError, match=r"sampling\.subset returned .* 4 different indices"):
        Subset(SamplingConfig(keep=4, subset=f"{custom}:same")).choose(group_of([0] * 5))
    curriculum = Curriculum(plan_for(tiny(), sampling__prompts=f"{custom}:same"), Snapshot())
    assert len(issue(curriculum, 1)) == 1
    assert "sampling.prompts returned [3, 3, 3, 3], not a finite" in curriculum.failure


@pytest.mark.parametrize(
    "keys",
    [
        {"sampling__prompts": ""},
        {"sampling__sizes": ""},
        {"sampling__subset": "", "sampling__keep": 2},
        {"replay__choice": "", "replay__ratio": 1},
    ],
)
def test_a_custom_function_with_the_wrong_parameters_is_refused_at_the_start(tiny, tmp_path, keys):
    (custom := tmp_path / "custom.py").write_text("def none(): pass")
    with pytest.raises(InputError, match="takes 0 positional arguments"):
        plan_for(tiny(), **{key: value or f"{custom}:none" for key, value in keys.items()})


def test_a_length_buffer_is_held_to_the_limit_that_is_worked_out(tiny):
    with pytest.raises(InputError, match="length_buffer must be within"):
        plan_for(tiny(), algorithm={"length_penalty": 1, "length_buffer": 4096})


def test_a_row_whose_groups_are_dropped_counts_as_failing(tiny):
    curriculum = Curriculum(plan_for(tiny(), sampling__prompts="thompson"), Snapshot())
    curriculum.observe_waste(group_of([None] * 8), version=0)
    assert curriculum.estimates.counts(0, 0) == (0, 8)


def test_the_filter_keeps_equal_samples_that_differ_from_the_greedy_one():
    algorithm = AlgorithmConfig(advantage="remax", filter="equal_rewards")
    groups = [group_of([1, 1, greedy]) for greedy in (0, 1)]
    for each in groups:
        each.episodes[-1].use = "baseline"
    assert [rejection(each, algorithm) is None for each in groups] == [True, False]


@pytest.mark.parametrize(("choice", "shares"), [("uniform", [1, 1, 1]), ("priority", [0, 1, 3])])
def test_replays_are_drawn_by_weight_at_the_ratio_and_only_within_the_bound(tiny, choice, shares):
    recipe = plan_for(tiny(), replay={"ratio": 0.125, "choice": choice}, staleness__bound=2).recipe
    replay = Replay(recipe, [])
    replay.add([group_of([0.1, 0.1 + gap], id) for id, gap in enumerate([0, 1, 3])], version=2)
    drawn = Counter(group.id for version in range(4000) for group in replay.draw(version))
    assert drawn.total() == 2000
    assert [drawn[id] for id in range(3)] == pytest.approx(
        [2000 * n / sum(shares) for n in shares], rel=0.1
    )
    replay.add([], version=3)
    assert replay.draw(3) == []
