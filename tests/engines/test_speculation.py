"""Speculative decoding: drafts change how many passes an answer takes, and nothing else."""

import math
import random
from array import array
from collections import defaultdict

import numpy as np
import pytest
import torch

from tailrace.core.errors import InputError
from tailrace.core.records import Sampling
from tailrace.engines.builtin import drafts
from tailrace.engines.builtin.sampling import draw
from tailrace.engines.builtin.scheduler import Scheduler, Sharing
from tailrace.engines.builtin.speculation import Speculator
from tailrace.engines.builtin.step import Member, Row
from tailrace.engines.conformance.bench import load_plain, perturbed, plain_logprobs
from tailrace.engines.protocol import Request
from tests.support.engine_loop import Loop
from tests.support.plans import plan_for

CHANCES = np.array([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8], [0.7, 0.2, 0.1]])
"""A model of three tokens: the chance of each after each."""
CRITICAL = 33.1
"""Chi-square with 6 degrees of freedom exceeds this once in 100,000."""


def generate(scheduler, requests, chances=CHANCES, on_pass=lambda step: None):
    """Each request's events, with the table as the model."""
    events = defaultdict(list)
    for number, request in enumerate(requests):
        scheduler.submit(number, request)
    while not scheduler.idle:
        places = (step := scheduler.schedule()).uniforms()
        logits = torch.tensor(chances[[step.tokens[at] for at in step.scored_at]]).log()
        draws = draw(logits, [row.sampling for row, _ in places], [each for _, each in places])
        on_pass(step)
        for event in scheduler.advance(step, draws):
            events[event.request].append(event)
    return [events[number] for number in range(len(requests))]


def drafting(sequences=16, stop_ids=(), speculator=None):
    speculator = speculator or Speculator(always=True)
    return Scheduler(sequences, 2048, stop_ids, sharing=Sharing(16), speculator=speculator)


def chi_square(scheduler, temperature=1.0):
    """How far the counts of pairs of tokens lie from the model's chances."""
    requests = [Request([1000 + n, 0, 1, 2, 0], 40, Sampling(temperature), n) for n in range(400)]
    expected = CHANCES ** (1 / temperature) / (CHANCES ** (1 / temperature)).sum(1, keepdims=True)
    counts, recorded = np.zeros((3, 3)), []
    for events in generate(scheduler, requests):
        for before, event in zip([0, *(each.token for each in events)], events, strict=False):
            counts[before, event.token] += 1
            recorded.append(event.logprob - math.log(expected[before, event.token]))
    assert scheduler.accepted_draft_tokens > 1000
    expected *= counts.sum(1, keepdims=True)
    return ((counts - expected) ** 2 / expected).sum(), np.abs(recorded).max()


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_tokens_come_with_the_models_chances_and_its_logprobs(temperature):
    distance, error = chi_square(drafting(), temperature)
    assert distance < CRITICAL
    assert error < 1e-9


@pytest.mark.parametrize(
    "also_accepts",
    [
        pytest.param(lambda chance, rng: chance == max(CHANCES[0]), id="the likeliest token"),
        pytest.param(lambda chance, rng: rng.random() < chance, id="may draw a rejected token"),
        pytest.param(lambda chance, rng: rng.random() < 0.2, id="is lenient"),
    ],
)
def test_that_statistic_finds_a_wrong_rule_of_acceptance(monkeypatch, also_accepts):
    accept, rng = Scheduler._accept, random.Random(0)

    def wrongly(self, row, draft, draws, events):
        draws = list(draws)
        for n, (before, token) in enumerate(zip([row.tokens[-1], *draft], draft, strict=False)):
            if token < 3 and also_accepts(CHANCES[before, token], rng):
                draws[n] = token, math.log(CHANCES[before, token]), {}
        return accept(self, row, draft, iter(draws), events)

    monkeypatch.setattr(Scheduler, "_accept", wrongly)
    assert chi_square(drafting())[0] > CRITICAL


def test_a_draft_ends_at_a_stop_token_and_at_the_limit():
    cycle, prompt = np.eye(3)[[1, 2, 0]], [0, 1, 2] * 6 + [0]
    for limit in range(1, 12):
        (events,) = generate(drafting(), [Request(prompt, limit, Sampling(), 0)], cycle)
        assert [each.end for each in events] == [None] * (limit - 1) + ["length"]
    scheduler = drafting(stop_ids=[0])
    (events,) = generate(scheduler, [Request(prompt, 20, Sampling(), 0)], cycle)
    assert [(each.token, each.end) for each in events] == [(1, None), (2, None), (0, "stop")]
    assert scheduler.drafted_tokens > scheduler.accepted_draft_tokens == 1


def test_the_drafts_of_an_evaluation_are_not_counted():
    scheduler, passes = drafting(), []
    request = Request([0, 1, 2] * 6 + [0], 30, Sampling(), 0, evaluates=True)
    generate(scheduler, [request], np.eye(3)[[1, 2, 0]], passes.append)
    assert len(passes) < 15
    assert scheduler.accepted_draft_tokens == 0


def row_of(prompt, answer):
    member = Member(0, 100, random.Random(0), (hash(tuple(prompt)), len(prompt)))
    return Row(array("i", prompt + answer), Sampling(), [member])


def test_drafts_come_from_siblings_ended_answers_and_the_own_text(monkeypatch):
    def draft(row, *others):
        return [each.token for each in drafter.guesses([row, *others], 0)[row]]

    drafter, behind = drafts.Drafter(), row_of([1, 2], [7, 8])
    assert draft(behind) == []
    assert draft(behind, row_of([1, 2], [7, 8, 9, 10])) == [9, 10]
    assert draft(behind, row_of([3, 4], [7, 8, 9, 10])) == []
    assert draft(row_of([1, 2], [7, 8, 5, 6, 7, 8])) == [5, 6, 7, 8]
    assert draft(row_of([1, 7, 8, 4, 2], [7, 8])) == [4, 2, 7, 8]
    for answer in ([7, 8, 11], [7, 8, 11], [7, 8, 13], [6, 8, 13], [5, 8, 13]):
        drafter.remember(ended := row_of([1, 2], answer), ended.members[0], 12)
    assert draft(behind) == [11, 12]
    monkeypatch.setattr(drafts, "ALL_TOKENS", 50)
    drafter.remember(ended := row_of([3, 4], [7]), ended.members[0], 12)
    assert draft(behind) == []


@pytest.mark.parametrize(
    ("sequences", "fixed", "least", "most"),
    [(2, 50, 1.3, 3), (2, 0, 0.97, 1), (16, 0, 0.97, 1), (64, 1000, 1, 1)],
)
def test_auto_drafts_only_where_that_is_measured_to_pay(sequences, fixed, least, most):
    """The clock is simulated: a pass takes `fixed`, and 1 for each token, with noise."""
    now, rng = [0.0], random.Random(0)

    def on_pass(step):
        cost = fixed + len(step.tokens)
        now[0] += cost * rng.lognormvariate(0, 0.1)
        costs[-1] += cost

    costs = []
    requests = [
        Request([1000 + n, 0], 1200 // sequences + 150, Sampling(), n) for n in range(sequences)
    ]
    for speculator in (None, Speculator(always=False, clock=lambda: now[0])):
        costs.append(0)
        scheduler = Scheduler(sequences, 2048, (), sharing=Sharing(16), speculator=speculator)
        generate(scheduler, requests, on_pass=on_pass)
    assert least <= costs[0] / costs[1] <= most


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in ("qwen3", "gpt2")),
        *(pytest.param(each, "llama", marks=pytest.mark.gpu) for each in ("cuda", "graphs")),
    ],
)
def test_a_model_gives_the_same_answers_in_fewer_passes(tiny, name, device):
    samplings = [Sampling(0), Sampling(0.2), Sampling(0.3, top_p=0.8), Sampling(1)]
    requests = [Request([1, 5, 6 + n % 3] * 4, 45, samplings[n // 2], n) for n in range(8)]
    plain, quick = (
        Loop(tiny(name), 2, device=device, stop_ids=(), cache=130, speculate=each)
        for each in (False, True)
    )
    for loop in (plain, quick):
        for number, request in enumerate(requests):
            loop.scheduler.submit(number, request)
        loop.run()
    assert quick.tokens == plain.tokens
    for number in range(8):
        assert quick.logprobs[number] == pytest.approx(plain.logprobs[number], abs=2e-4)
    assert quick.scheduler.drafted_tokens > quick.scheduler.accepted_draft_tokens > 30
    assert quick.passes < plain.passes


def test_drafts_from_old_weights_get_the_logprobs_of_the_new_ones(tiny, tmp_path):
    loop = Loop(tiny(), stop_ids=(), speculate=True)
    new, request = perturbed(load_plain(tiny()), 1), Request([1, 5, 6], 60, Sampling(0.3), 0)
    loop.scheduler.submit(0, request)
    loop.run()
    before = loop.scheduler.drafted_tokens
    loop.switch(new, tmp_path / "w", recompute=False)
    loop.scheduler.submit(1, request)
    loop.run()
    assert loop.scheduler.drafted_tokens > before
    expected = plain_logprobs(new, request.ids, loop.tokens[1], 0.3)
    assert loop.logprobs[1] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("qwen3_5_text", "builtin", "recurrent layers"),
        ("bloom", "builtin", "general path"),
        ("llama", "vllm", "no effect on engine.kind=vllm"),
    ],
)
def test_where_nothing_can_be_drafted_true_is_refused(tiny, name, kind, cause):
    with pytest.raises(InputError, match=rf"engine\.speculate.*{cause}"):
        plan_for(tiny(name), engine={"kind": kind, "speculate": True})
