"""The bootstrap ledger with real stored groups, so that single tokens can be followed."""

import random
from collections import Counter
from copy import deepcopy

import pytest

from tailrace.core.records import Outcome, Payload, Score, Segment
from tailrace.staleness.bootstrap import make_ledger
from tailrace.staleness.curriculum import Sampler
from tailrace.staleness.ledger import State
from tailrace.staleness.store import Store
from tailrace.staleness.windows import cut_window, oldest_untrained, take_back, unsettled


def ledger_of(batch=1, bound=1, steps=100, rows=1000, engines=1, slots=100):
    sampler = Sampler(rows, epochs=1, shuffle=False, seed=0)
    ledger = make_ledger(sampler, "bootstrap", groups_per_step=batch, bound=bound, steps=steps)
    for engine in range(engines):
        ledger.engine_joined(engine, 0, slots)
    return ledger


def add(store, group, episode, version, count=1):
    store.begin(group, episode, 0, "policy", Payload.of_ids([1]))
    at = len(store[group].episodes[episode].trajectories[0].segments)
    store.append(group, episode, 0, Segment.of(at, version, [7] * count, [-1] * count))


def test_a_step_passes_a_straggler_once_its_engine_has_switched_and_flushed():
    ledger = ledger_of()
    ledger.assign()
    ledger.finish(1)
    assert (ledger.lease(9), ledger.commit()) == ([1], [1])
    ledger.engine_joined(1, 1, 100)
    assert [each.group for each in ledger.assign()] == [2]
    ledger.finish(2)
    assert ledger.lease(9) == [2]
    assert (ledger.flushes(), ledger.due(), ledger.step_is_whole) == ([], [], False)
    ledger.engine_switched(0, 1)
    assert (ledger.due(), ledger.flushes(), ledger.flushes()) == ([], [(0, 1)], [])
    ledger.flushed(0, 1)
    assert ledger.due() == [0]
    ledger.postpone(0, None, has_window=True)
    assert ledger.commit() == [2]
    assert (ledger.entries[0].deadline, ledger.entries[0].engine) == (2, 0)
    ledger.engine_switched(1, 2)
    assert len(ledger.assign()) == 2, "the straggler no longer counts against admission"


def test_a_window_has_the_episodes_with_due_tokens_and_can_be_taken_back():
    store = Store()
    store.open(0, 0, 5)
    for episode, version, count in [
        (0, 1, 2),
        (0, 2, 4),
        (0, 3, 32),
        (1, 1, 1),
        (2, 2, 8),
        (3, 1, 16),
    ]:
        add(store, 0, episode, version, count)
    store.score(0, 1, Outcome(Score(-2.0), True))
    store.score(0, 3, Outcome(Score(None, {}, "error"), True))
    before, skipping = deepcopy(group := store[0]), deepcopy(group)
    assert cut_window(group, version=2, bound=2, skips_failures=False) is None
    window = cut_window(group, version=3, bound=2, skips_failures=False)
    seen = [(each.length, each.reward, bool(each.outcome)) for each in window.episodes]
    assert seen[:4] == [(6, None, False), (1, -2, True), (0, None, False), (16, -2, True)]
    assert (group.windows[0].step, group.windows[0].tokens_by_version) == (4, {1: 19, 2: 4})
    assert oldest_untrained(group) == 2
    assert [each.length for each in unsettled(group).episodes] == [38, 0, 8, 0, 0]
    take_back(group, window)
    assert group == before
    cut_window(skipping, version=3, bound=2, skips_failures=True)
    assert (skipping.windows[0].tokens_by_version, oldest_untrained(skipping)) == ({1: 3, 2: 4}, 2)


def test_an_unscored_answer_keeps_its_last_tokens_for_its_reward_until_they_are_due():
    store = Store()
    store.open(0, 0, 1)
    add(store, 0, 0, version=0, count=5)
    add(store, 0, 0, version=1, count=3)
    for version, trained in ((2, 5), (3, 8)):
        cut_window(store[0], version, bound=2, skips_failures=False)
        assert store[0].trajectories()[0].trained == trained


class World:
    """Engines, workers that hold tokens back, and a trainer, which act in a random order."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.batch, self.bound = rng.randint(1, 3), rng.choice([1, 1, 2, 4])
        self.steps, self.rows, self.size = rng.randint(1, 12), rng.randint(1, 40), rng.randint(1, 3)
        self.served = [0] * rng.randint(1, 3)
        self.ledger = ledger_of(
            self.batch, self.bound, self.steps, self.rows, len(self.served), rng.randint(1, 8)
        )
        self.store, self.missing, self.unsent, self.asks = Store(), {}, {}, []
        self.made, self.trained, self.sizes, self.windows = Counter(), Counter(), [], 0

    def act(self):
        """Does one thing that is possible. Returns False if there is none."""
        ledger, rng = self.ledger, self.rng
        for each in ledger.assign():
            if each.group not in self.store:
                self.store.open(each.group, each.row, self.size)
                lengths = (min(30, 1 + int(rng.lognormvariate(0, 1.5))) for _ in range(self.size))
                self.missing[each.group] = dict(enumerate(lengths))
        running = [group for group, each in ledger.entries.items() if each.engine is not None]
        actions = [(self.generate, group) for group in running]
        actions += [(self.switch, n) for n, held in enumerate(self.served) if held < ledger.version]
        actions += [(self.flush, each) for each in self.asks]
        if (not actions or rng.random() < 0.3) and (self.train() or self.asks):
            return True
        if actions:
            action, argument = rng.choice(actions)
            action(argument)
        return bool(actions)

    def generate(self, group):
        episode = self.rng.choice(list(missing := self.missing[group]))
        version = self.served[self.ledger.entries[group].engine]
        self.unsent.setdefault(group, []).append((episode, version))
        missing[episode] -= 1
        is_moved = self.rng.random() < 0.05
        if is_moved or not missing[episode]:
            self.send(group)
        if not missing[episode]:
            del missing[episode]
            self.store.score(group, episode, Outcome(Score(1.0), True))
        if not missing:
            self.ledger.finish(group)
        elif is_moved:
            self.ledger.interrupt(group)

    def send(self, group):
        for episode, version in self.unsent.pop(group, ()):
            add(self.store, group, episode, version)
            self.made[group, episode, self.store[group].episodes[episode].length] += 1

    def switch(self, engine):
        self.served[engine] = self.rng.randint(self.served[engine] + 1, self.ledger.version)
        self.ledger.engine_switched(engine, self.served[engine])

    def flush(self, ask):
        self.asks.remove(ask := next(each for each in self.asks if each[0] == ask[0]))
        for group in [n for n in self.unsent if self.ledger.entries[n].engine == ask[0]]:
            self.send(group)
        self.ledger.flushed(*ask)

    def train(self):
        ledger = self.ledger
        if ledger.step_is_whole:
            self.sizes.append(len(ledger.commit()))
            ledger.discount(self.store.scored_share)
            return True
        for group in (leased := ledger.lease(self.rng.randint(1, 3))):
            self.take(unsettled(self.store[group]))
        for group in (due := ledger.due()[: self.rng.randint(1, 3)]):
            if window := cut_window(self.store[group], ledger.version, self.bound, False):
                self.windows += 1
                self.take(window)
            ledger.postpone(group, oldest_untrained(self.store[group]), bool(window))
        self.asks += ledger.flushes()
        return bool(leased or due)

    def take(self, group):
        for number, episode in enumerate(group.episodes):
            for each in episode.trajectories:
                for at, version in list(enumerate(each.versions(), 1))[each.trained :]:
                    assert 0 <= self.ledger.version - version <= self.bound
                    self.trained[group.id, number, at] += 1


@pytest.mark.parametrize("block", range(3))
def test_under_any_order_each_token_is_trained_once_within_the_bound(block):
    windows = 0
    for seed in range(block * 200, (block + 1) * 200):
        world = World(seed)
        while not world.ledger.done:
            assert world.act(), f"deadlock with seed {seed}"
        assert world.trained == world.made and set(world.made.values()) == {1}, seed
        groups = min(world.rows, world.steps * world.batch)
        assert +world.ledger.counts == {State.COMMITTED: groups}, seed
        assert all(size == world.batch for size in world.sizes[:-1]), seed
        windows += world.windows
    assert windows > 200
