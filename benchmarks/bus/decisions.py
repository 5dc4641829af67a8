"""What a decision of the ledger costs as the groups in flight grow. See docs/benchmarks.md."""

import gc
import random
import time
from statistics import median

from tailrace.staleness.curriculum import Sampler
from tailrace.staleness.ledger import Ledger

REPEATS = {1_000: 30, 10_000: 3, 100_000: 1}
BOUND, SLOTS, ROUNDS = 5, 25, 5


def full_ledger(groups, mask):
    """In the middle of a run: the engines are full, and so is every deadline but the newest."""
    batch = groups // BOUND
    sampler = Sampler(10**9, epochs=1, shuffle=False, seed=0, issued=groups)
    ledger = Ledger(sampler, groups_per_step=batch, bound=BOUND, steps=99, version=BOUND, mask=mask)
    for engine in range(groups // SLOTS):
        ledger.engine_joined(engine, BOUND, SLOTS)
    for group in range(groups):
        ledger.restore(group, group, BOUND + group // batch, masked=False, whole=False)
    assert len(ledger.assign()) == groups
    return ledger


def seconds_per_decision(groups, mask, seed):
    """A decision is all that the coordinator asks when a group ends. A tenth of them do."""
    ledger = full_ledger(groups, mask)
    ending = random.Random(seed).sample(range(groups), groups // 10)
    gc.collect()  # What the set-up owes is not the decisions' cost.
    began = time.process_time()
    for group in ending:
        ledger.finish(group, BOUND)
        ledger.stale()
        admitted = ledger.assign()
        ledger.rebalance()
        ledger.lease(256)
        assert len(admitted) == 1
    return (time.process_time() - began) / len(ending)


def decision_costs():
    """Microseconds a decision, as `{"wait": {groups in flight: cost}, "mask": {...}}`.

    Each is the median of its rounds, in which the sizes take turns.
    """

    def cost(groups, mask):
        runs = [seconds_per_decision(groups, mask, seed) for seed in range(REPEATS[groups])]
        return round(1e6 * sum(runs) / len(runs), 1)

    def costs(mask):
        rounds = [{n: cost(n, mask) for n in REPEATS} for _ in range(ROUNDS)]
        return {n: median(each[n] for each in rounds) for n in REPEATS}

    return {"wait": costs(mask=False), "mask": costs(mask=True)}
