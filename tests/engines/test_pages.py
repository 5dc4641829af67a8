"""The scheduler and the table of pages together, with token ids standing for keys and values."""

import math
import random

import numpy as np
import pytest

from tailrace.core.records import Sampling
from tailrace.engines.builtin.paged_cache import PAGE, PageTable
from tailrace.engines.builtin.scheduler import Scheduler, Sharing
from tailrace.engines.builtin.speculation import Speculator
from tailrace.engines.protocol import Request


@pytest.mark.parametrize("seed", range(16))
def test_every_row_finds_its_own_history_however_tight_the_cache(seed):
    rng = random.Random(seed)
    slots, tokens, shelved = (
        rng.choice([3, 16]),
        rng.choice([120, 300, 5000]),
        rng.choice([0, 2, 9]),
    )
    sharing = Sharing(PAGE, shelf=range(slots, slots + shelved))
    speculator = Speculator(always=True) if seed % 2 else None
    scheduler = Scheduler(slots, rng.choice([7, 64]), (), tokens, sharing, speculator)
    table = PageTable(slots + shelved, 120, tokens)
    cells, texts = np.full((table.pages, PAGE), -1), [[rng.randrange(3) for _ in range(70)]]
    due, recompute = {}, rng.random() < 0.5
    while len(due) < 60 or not scheduler.idle:
        if len(due) < 60 and (scheduler.idle or rng.random() < 0.1):
            ids = [*rng.choice(texts[-3:])[: rng.choice([rng.randint(1, 69), 69])], 2]
            request = Request(ids, rng.randint(1, 50), Sampling(), 0)
            for _ in range(rng.randint(1, 6)):
                scheduler.submit(len(due), request)
                due[len(due)] = request.max_new_tokens
        if rng.random() < 0.03:
            scheduler.weights_changed(recompute)
        step = scheduler.schedule()
        if copies := table.update(step):
            sources, targets = np.transpose(copies)
            cells[targets] = cells[sources]
        positions = np.array(step.positions)
        cells[table.lines[step.slots, positions // PAGE], positions % PAGE] = step.tokens
        for row in step.sampled:
            whole = [*row.tokens, *step.drafts.get(row, ())]
            assert cells[table.lines[row.slot]].ravel()[: len(whole)].tolist() == whole
            texts += [list(row.tokens)] * (row.members[0].remaining == 1)
        assert (cells[0] == -1).all()
        draws = [(int(rng.random() < 0.1), 0.0, {}) for _, each in step.uniforms() for _ in each]
        for event in scheduler.advance(step, draws):
            due[event.request] -= 1
        if rng.random() < 0.02 and due[number := rng.choice(list(due))]:
            scheduler.cancel(number)
            due[number] = 0
    assert set(due.values()) == {0}


def test_a_group_is_charged_for_its_long_prompt_once():
    scheduler = Scheduler(256, 2048, (), 45_000, Sharing(PAGE))
    for number in range(48):
        scheduler.submit(number, Request([number // 8] * 8000, 500, Sampling(), number))
    scheduler.schedule()
    assert scheduler.running == 5 * 8


def prefilled(scheduler, table, prompts, switch_at=None):
    """Runs a group of 8 on each prompt. Returns the tokens that were prefilled, pass by pass."""
    rng, counts = random.Random(0), []
    for number in range(8 * len(prompts)):
        scheduler.submit(number, Request(prompts[number // 8], 20, Sampling(), number))
    while not scheduler.idle:
        if len(counts) == switch_at:
            scheduler.weights_changed(recompute=True)
        table.update(step := scheduler.schedule())
        counts.append(sum(each.stop - each.start for each in step.prefills))
        draws = [(rng.randrange(999), 0.0, {}) for _, each in step.uniforms() for _ in each]
        scheduler.advance(step, draws)
    return counts


def test_prompts_that_wait_for_their_prefill_share_what_is_computed_meanwhile():
    prompts = [[n % 4] * 1504 + [n] * 150 for n in range(4, 36)]
    scheduler = Scheduler(256, 2048, (), sharing=Sharing(PAGE))
    assert sum(prefilled(scheduler, PageTable(256, 2000, 10**5), prompts)) == 4 * 1504 + 32 * 150


@pytest.mark.parametrize("cut_until", [math.inf, 128, 0])
def test_recomputing_groups_with_long_prompts_stays_within_a_tight_cache(cut_until):
    scheduler = Scheduler(64, 2048, (), 24_000, Sharing(PAGE, cut_until))
    counts = prefilled(scheduler, PageTable(64, 2100, 24_000), [[n] * 2000 for n in range(8)], 12)
    assert 16_000 < sum(counts[12:]) < (17_000 if cut_until == math.inf else 64 * 2020)
