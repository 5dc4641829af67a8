"""A turn reuses what the built-in engine has cached of its episode."""

import random

import pytest

from tailrace.core.records import Sampling
from tailrace.engines.conformance.bench import load_plain, perturbed, plain_logprobs
from tailrace.engines.protocol import Request
from tests.support.engine_loop import Loop


def play(loop, episodes, turns):
    """Plays episodes whose turns end at different times. Returns each one's requests."""
    rng, requests, playing = random.Random(0), [], {}

    def ask(episode, ids, turn):
        playing[len(requests)] = episode, turn
        requests.append(Request(ids, rng.randint(1, 3), Sampling(), len(requests)))
        loop.scheduler.submit(len(requests) - 1, requests[-1])

    for episode in range(episodes):
        ask(episode, [1, 5, 6, 7], 1)
    lengths = {}
    while playing:
        loop.run(1)
        for number in [each for each in playing if loop.ends.get(each)]:
            episode, turn = playing.pop(number)
            lengths[episode] = len(ids := requests[number].ids + loop.tokens[number])
            if turn < turns:
                ask(episode, ids + [rng.randrange(4, 40)] * rng.randint(0, 2), turn + 1)
    return requests, sum(lengths.values())


def assert_exact(loop, model, requests, numbers):
    for number in numbers:
        expected = plain_logprobs(model, requests[number].ids, loop.tokens[number])
        assert loop.logprobs[number] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in ("llama", "gpt_oss", "qwen3_5_text")),
        *(
            pytest.param(device, name, marks=pytest.mark.gpu)
            for device, name in (("cuda", "gemma2"), ("graphs", "llama"), ("graphs", "qwen3_next"))
        ),
    ],
)
def test_episodes_of_32_turns_compute_each_token_once(tiny, device, name):
    # As in a worker, twice as many episodes are played as can run.
    loop = Loop(tiny(name), slots=2, stop_ids=(), device=device, cache=1000, turns=True)
    requests, tokens = play(loop, episodes=4, turns=32)
    assert loop.computed <= 1.1 * tokens
    assert_exact(loop, load_plain(tiny(name)), requests, range(7, len(requests), 10))


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_ended_turns_give_way_when_the_cache_is_tight(tiny, name):
    loop = Loop(tiny(name), slots=2, stop_ids=(), cache=90, turns=True)
    requests, tokens = play(loop, episodes=6, turns=10)
    assert loop.computed > 1.5 * tokens
    assert_exact(loop, load_plain(tiny(name)), requests, range(2, len(requests), 3))


def test_a_turn_that_was_cut_short_or_rewritten_reuses_what_is_left(tiny):
    loop, prompt = Loop(tiny(), stop_ids=(), turns=True), list(range(4, 34))
    loop.scheduler.submit(0, Request(prompt, 20, Sampling(), 0))
    loop.run(6)
    loop.scheduler.cancel(0)  # As at a stop string.
    requests = {1: [*prompt, *loop.tokens[0][:3], 1, 1], 2: [*prompt[:21], 1, 1]}
    for number, ids in requests.items():
        requests[number], loop.computed = Request(ids, 1, Sampling(), 0), 0
        loop.scheduler.submit(number, requests[number])
        loop.run()
        assert loop.computed == 2
    assert_exact(loop, load_plain(tiny()), requests, requests)


@pytest.mark.parametrize("ends_before", [True, False])
def test_no_turn_reuses_what_other_weights_computed(tiny, tmp_path, ends_before):
    loop, prompt = Loop(tiny(), stop_ids=(), turns=True), list(range(4, 34))
    new = perturbed(load_plain(tiny()), 1)
    loop.scheduler.submit(0, Request(prompt, 4, Sampling(), 0))
    loop.run(4 if ends_before else 2)
    loop.switch(new, tmp_path / "w", recompute=False)
    loop.run()
    request, loop.computed = Request([*prompt, *loop.tokens[0], 5], 1, Sampling(), 0), 0
    loop.scheduler.submit(1, request)
    loop.run()
    assert loop.computed == len(request.ids)
    assert_exact(loop, new, {1: request}, [1])
