from tailrace.staleness.sampler import Sampler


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
