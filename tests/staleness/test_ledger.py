import random
from collections import Counter

import pytest

from tailrace.staleness.curriculum import Sampler
from tailrace.staleness.ledger import Ledger, State


def make_ledger(batch=2, bound=1, steps=100, rows=1000, engines=1, slots=100, version=0, **more):
    sampler = Sampler(rows, epochs=1, shuffle=False, seed=0)
    ledger = Ledger(
        sampler, groups_per_step=batch, bound=bound, steps=steps, version=version, **more
    )
    for engine in range(engines):
        ledger.engine_joined(engine, version, slots)
    return ledger


def finish(ledger, *groups):
    for group in groups:
        ledger.finish(group)


def test_admission_stops_at_what_can_be_trained_within_the_bound():
    assert len(make_ledger(batch=4, bound=0).assign()) == 4
    assert len(make_ledger(batch=4, bound=2).assign()) == 12


def test_no_more_groups_are_admitted_than_the_steps_can_train():
    assert len(make_ledger(batch=4, bound=8, steps=2).assign()) == 8


def test_a_place_is_kept_for_a_straggler():
    ledger = make_ledger(batch=2, bound=1)
    ledger.assign()
    finish(ledger, 1, 2, 3)
    assert ledger.lease(9) == [1, 2]
    ledger.commit()
    ledger.engine_switched(0, 1)
    finish(ledger, *(each.group for each in ledger.assign()))
    assert ledger.lease(9) == [3]
    assert not ledger.step_is_whole
    finish(ledger, 0)
    assert ledger.lease(9) == [0]


def test_a_dropped_group_frees_exactly_one_place():
    ledger = make_ledger(batch=2, bound=0)
    ledger.assign()
    ledger.drop(0)
    assert [each.group for each in ledger.assign()] == [2]
    assert ledger.assign() == []


def test_an_interrupted_group_keeps_its_deadline_and_avoids_older_engines():
    ledger = make_ledger(batch=1, bound=2, engines=2, slots=1)
    finish(ledger, *(each.group for each in ledger.assign()))
    ledger.lease(1)
    ledger.commit()
    ledger.engine_switched(1, 1)
    newer = next(each for each in ledger.assign() if each.engine == 1)
    ledger.drop(next(g for g, entry in ledger.entries.items() if entry.engine == 0))
    ledger.interrupt(newer.group)
    again = next(each for each in ledger.assign() if each.group == newer.group)
    assert (again.engine, again.attempt, ledger.entries[newer.group].deadline) == (1, 2, 3)
    assert not ledger.accepts(newer.group, 1)
    assert ledger.accepts(newer.group, 2)


def test_a_leased_group_cannot_be_dropped_or_returned_alone():
    ledger = make_ledger()
    ledger.assign()
    finish(ledger, 0, 1)
    ledger.lease(2)
    for action in (ledger.drop, ledger.interrupt):
        with pytest.raises(ValueError, match="leased"):
            action(0)
    assert ledger.commit() == [0, 1]


def test_the_last_step_trains_what_the_data_has_left():
    ledger = make_ledger(batch=2, bound=4, rows=3)
    finish(ledger, *(each.group for each in ledger.assign()))
    sizes = []
    while not ledger.done:
        ledger.lease(9)
        sizes.append(len(ledger.commit()))
    assert sizes == [2, 1]


def test_a_masked_straggler_gives_up_its_place_and_is_later_trained_first_or_stale():
    for newest, stale in ((1, []), (0, [0])):
        ledger = make_ledger(batch=2, bound=1, mask=True)
        ledger.assign()
        finish(ledger, 1, 2, 3)
        ledger.lease(9)
        ledger.commit()
        ledger.engine_switched(0, 1)
        finish(ledger, *(each.group for each in ledger.assign()))
        assert ledger.lease(9) == [3, 4]
        ledger.commit()
        ledger.finish(0, newest)
        assert ledger.stale() == stale
        assert stale or ledger.lease(1) == [0]


def test_an_idle_engine_takes_a_crowded_ones_surplus_nearest_its_deadline_first():
    ledger = make_ledger(batch=3, bound=1, slots=8)
    ledger.assign()
    finish(ledger, 0, 1, 2)
    ledger.lease(9)
    ledger.commit()
    ledger.engine_switched(0, 1)
    assert len(ledger.assign()) == 3
    ledger.engine_joined(1, 1, slots=8)
    assert [each.group for each in ledger.rebalance()] == [3, 4]
    assert ledger.rebalance() == []
    for group in (3, 4):
        ledger.interrupt(group)
    assert [(each.group, each.engine) for each in ledger.assign()] == [(3, 1), (4, 1)]


def test_a_group_goes_to_the_emptiest_engine_and_of_equals_to_the_newest():
    ledger = make_ledger(batch=6, bound=1, engines=0, version=1)
    for engine, (version, slots) in enumerate([(0, 2), (1, 2), (1, 4)]):
        ledger.engine_joined(engine, version, slots)
    assert [each.engine for each in ledger.assign()] == [1, 2, 0, 2, 1, 2, 0, 2]
    for _ in range(50):
        ledger.interrupt(2)
        assert [(each.group, each.engine) for each in ledger.assign()] == [(2, 0)]
    ledger.drain(2)
    ledger.engine_left(1)
    finish(ledger, 1, 6)
    # Groups 0 and 4 wait for an engine of version 1.
    assert [(each.group, each.engine) for each in ledger.assign()] == [(8, 0)]


def test_a_group_of_two_policies_passes_over_an_engine_that_is_too_old_for_one():
    lead, other = make_ledger(bound=0, engines=2), make_ledger(bound=0, engines=0, version=1)
    other.engine_joined(0, 0, 100)
    assert lead.assign([other]) == []
    other.engine_joined(1, 1, 100)
    assert [each.engine for each in lead.assign([other])] == [1, 1]


def test_the_youngest_straggler_is_masked_first_and_late_groups_keep_their_order():
    ledger = make_ledger(batch=3, bound=1, version=1, engines=0, mask=True)
    for group, deadline in enumerate([1, 1, 1, 2, 2]):
        ledger.restore(group, group, deadline, masked=False, whole=True)
    finish(ledger, 3, 4)
    assert ledger.lease(9) == [3, 4]
    assert [ledger.entries[group].masked for group in (0, 1, 2)] == [False, True, True]
    finish(ledger, 0)
    ledger.lease(9)
    ledger.commit()
    ledger.finish(2, newest=2)
    ledger.finish(1, newest=1)
    assert ledger.lease(9) == [2, 1]


class World:
    """Engines and a trainer that act in a random order, with their own record of each group."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.batch, self.bound = rng.randint(1, 4), rng.choice([0, 0, 1, 2, 5])
        start = rng.choice([0, 50])
        self.steps, self.rows = start + rng.randint(1, 12), rng.randint(1, 60)
        self.held = [start] * rng.randint(1, 3)
        self.ledger = make_ledger(
            self.batch, self.bound, self.steps, self.rows, len(self.held), rng.randint(1, 8), start
        )
        self.drop_rate = rng.choice([0, 0.1, 0.5])
        self.state, self.oldest, self.row, self.slowness = {}, {}, {}, {}
        self.trained = []

    def having(self, state):
        return [group for group, each in self.state.items() if each is state]

    def settle(self):
        for each in self.ledger.assign():
            assert self.state.get(each.group, State.WAITING) is State.WAITING
            self.state[each.group], self.row[each.group] = State.GENERATING, each.row
            self.oldest[each.group] = min(self.oldest.get(each.group, 999), self.held[each.engine])
            self.slowness.setdefault(each.group, self.rng.lognormvariate(0, 2))

    def act(self):
        """Does one thing that is possible. Returns False if there is none."""
        self.settle()
        ledger = self.ledger
        actions = [(1 / self.slowness[g], self.end, g) for g in self.having(State.GENERATING)]
        lagging = [e for e, version in enumerate(self.held) if version < ledger.version]
        actions += [(0.5 / (1 + 9 * engine), self.switch, engine) for engine in lagging]
        if ledger.step_is_whole:
            actions.append((1, self.close_step, None))
        if not actions or self.rng.random() < 0.5:
            for group in (leased := ledger.lease(self.rng.randint(1, 3))):
                assert self.state[group] is State.READY
                self.state[group] = State.LEASED
            if leased or not actions:
                return bool(leased)
        ((_, action, argument),) = self.rng.choices(actions, [each[0] for each in actions])
        action(argument)
        return True

    def end(self, group):
        chance = self.rng.random()
        if chance < self.drop_rate:
            action, self.state[group] = self.ledger.drop, State.DROPPED
        elif chance > 0.85:
            action, self.state[group] = self.ledger.interrupt, State.WAITING
        else:
            action, self.state[group] = self.ledger.finish, State.READY
        action(group)

    def switch(self, engine):
        self.held[engine] = self.rng.randint(self.held[engine] + 1, self.ledger.version)
        self.ledger.engine_switched(engine, self.held[engine])

    def close_step(self, _):
        leased = self.having(State.LEASED)
        assert all(self.ledger.version - self.oldest[group] <= self.bound for group in leased)
        assert sorted(self.ledger.commit()) == sorted(leased)
        self.state |= dict.fromkeys(leased, State.COMMITTED)
        self.trained.append(len(leased))


@pytest.mark.parametrize("block", range(10))
def test_under_any_order_the_bound_holds_states_add_up_and_nothing_deadlocks(block):
    for seed in range(block * 200, (block + 1) * 200):
        world = World(seed)
        ledger = world.ledger
        while not ledger.done:
            assert world.act(), f"deadlock with seed {seed}"
            assert +ledger.counts == Counter(world.state.values()), seed
            assert ledger.admitted == len(world.state), seed
        assert set(world.state.values()) <= {State.COMMITTED, State.DROPPED}, seed
        assert sorted(world.row.values()) == list(range(len(world.row))), seed
        assert ledger.version == world.steps or len(world.row) == world.rows, seed
        assert all(size == world.batch for size in world.trained[:-1]), seed


def test_a_step_with_a_budget_takes_groups_until_it_has_the_tokens_even_at_bound_0():
    ledger, sizes = make_ledger(batch=2, bound=0, step_tokens=100), []
    for tokens in (10, 80):
        while not ledger.step_is_whole:
            for each in ledger.assign():
                ledger.finish(each.group, tokens=tokens)
            ledger.lease(9)
        sizes.append(len(ledger.commit()))
        ledger.engine_switched(0, ledger.version)
    assert sizes == [10, 2]
