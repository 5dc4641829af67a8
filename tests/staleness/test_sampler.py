import random

import pytest

from tailrace.core.plan import derive_seed
from tailrace.staleness.curriculum import Sampler


def take(count, **settings):
    sampler = Sampler(20, **{"epochs": 2, "shuffle": True, "seed": 0} | settings)
    return [sampler.next_row() for _ in range(count)], sampler


def test_each_epoch_has_each_row_once_in_a_new_order():
    rows, sampler = take(40)
    assert sorted(rows[:20]) == sorted(rows[20:]) == list(range(20))
    assert rows[:20] != rows[20:]
    assert sampler.exhausted


def test_the_order_depends_on_the_seed_alone():
    assert take(20)[0] == take(20)[0] != take(20, seed=1)[0]


def test_without_shuffling_or_epochs_rows_repeat_in_order():
    rows, sampler = take(45, shuffle=False, epochs=None)
    assert rows == [n % 20 for n in range(45)]
    assert not sampler.exhausted


@pytest.mark.parametrize(("rows", "issued"), [(1, 0), (2, 0), (300, 0), (300, 455)])
def test_a_new_epoch_costs_no_pause_and_has_the_order_of_a_plain_shuffle(rows, issued, monkeypatch):
    wanted, draws = [], []
    for epoch in range(4):
        random.Random(derive_seed(7, "order", epoch)).shuffle(order := list(range(rows)))
        wanted += order
    sampler = Sampler(rows, epochs=4, shuffle=True, seed=7, issued=issued)
    assert sampler.next_row() == wanted[issued]
    draw = random.Random._randbelow
    monkeypatch.setattr(random.Random, "_randbelow", lambda *a: draws.append(1) or draw(*a))
    for row in wanted[issued + 1 :]:
        draws.clear()
        assert (sampler.next_row(), len(draws) <= 1) == (row, True)
