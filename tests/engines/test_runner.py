"""The built-in engine's scheduler and tensors, in this process."""

import math
import random
from collections import Counter

import pytest
import torch
from msgspec.structs import replace
from transformers import DynamicCache

from tailrace.core.columns import KEPT
from tailrace.core.errors import RunError
from tailrace.core.records import Sampling
from tailrace.engines.builtin import forward
from tailrace.engines.builtin.sampling import draw
from tailrace.engines.conformance.bench import (
    END,
    file_update,
    load_plain,
    perturbed,
    plain_logprobs,
)
from tailrace.engines.protocol import Request
from tests.support.engine_loop import Loop
from tests.support.gpu import ON_GPU, RecordedGraph, load_kernels

DEVICES = ["cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("cuda", "graphs"))]

FAST = ["llama", "qwen3", "gpt2", "mistral", "granite", "qwen3_moe"]
FAST += ["gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text", "qwen3_next"]


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in [*FAST, "lfm2", "bloom"]),
        *(("no gcc", name) for name in ["llama", "gpt_oss"]),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in [*FAST, "lfm2"]),
        *(pytest.param("graphs", name, marks=pytest.mark.gpu) for name in FAST),
        pytest.param("cpu", "rwkv", marks=pytest.mark.slow),  # Its cache cannot be branched.
    ],
)
def test_any_mix_of_requests_has_the_logprobs_of_plain_transformers(tiny, name, device):
    rng, loop = random.Random(0), Loop(tiny(name), prefill=13, device=device, turns=True)
    assert isinstance(loop.runner.forward, forward.PackedForward) == (name in FAST)
    stem = [rng.randrange(4, 40) for _ in range(40)]
    requests = []
    for _ in range(14):
        ids = stem[: rng.randint(0, 40)] + [rng.randrange(4, 40)] * rng.randint(1, 3)
        sampling = Sampling(rng.choice([0.2, 0.6, 1.0, 1.5]))
        for _ in range(rng.randint(1, 4)):
            requests.append(Request(ids, rng.randint(1, 20), sampling, seed=len(requests)))
            loop.scheduler.submit(len(requests) - 1, requests[-1])
        loop.run(rng.randint(0, 5))
    replays = RecordedGraph.replays
    loop.run()
    assert (RecordedGraph.replays > replays) == (device == "graphs" and not ON_GPU)
    plain = load_plain(tiny(name))
    for number, request in enumerate(requests):
        tokens = loop.tokens[number]
        expected = plain_logprobs(plain, request.ids, tokens, request.sampling.temperature)
        assert loop.logprobs[number] == pytest.approx(expected, abs=2e-4)
        assert END not in tokens[:-1]
        assert loop.ends[number] == ("stop" if tokens[-1] == END else "length")
        assert tokens[-1] == END or len(tokens) == request.max_new_tokens


def test_common_prefixes_and_equal_answers_are_computed_once(tiny):
    loop = Loop(tiny(), slots=16, stop_ids=())
    for number in range(16):
        ids = [*range(4, 36), 38 + number // 8, 5]
        loop.scheduler.submit(number, Request(ids, 4, Sampling(temperature=0), number))
    loop.run()
    assert loop.computed == 32 + 2 * 2 + 2 * 3


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss", "lfm2"])
def test_a_groups_prompt_is_computed_once_and_its_states_are_forked(tiny, name):
    loop = Loop(tiny(name), stop_ids=())
    for number in range(8):
        loop.scheduler.submit(number, Request(list(range(4, 34)), 4, Sampling(), number))
    loop.run()
    assert len({tuple(each) for each in loop.tokens.values()}) > 4
    assert loop.computed <= 30 + 8 * 3


def test_a_sliding_layer_caches_only_its_window(tiny):
    made = Loop(tiny("gpt_oss")).runner.forward
    ((keys, values),) = made.states.rings.values()
    assert keys.shape == values.shape == (8, 2, 6, 16)
    assert len(made.cache.layers) == 1


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss", "lfm2"])
def test_no_state_outlives_a_preemption_or_a_recomputing_switch(tiny, tmp_path, name):
    loop, prompts = Loop(tiny(name), stop_ids=(), cache=100), [[4 + n % 2] * 5 for n in range(4)]
    new = perturbed(load_plain(tiny(name)), 1)
    for number, prompt in enumerate(prompts):
        loop.scheduler.submit(number, Request(prompt, 30, Sampling(), number))
    loop.run(3)
    loop.switch(new, tmp_path / "w", recompute=True)
    loop.run(22)
    assert loop.scheduler.queued
    loop.run()
    for number, prompt in enumerate(prompts):
        expected = plain_logprobs(new, prompt, loop.tokens[number])
        assert loop.logprobs[number][3:] == pytest.approx(expected[3:], abs=2e-4)


def test_a_seed_gives_the_same_answer_in_any_batch_and_seeds_differ(tiny):
    answers = []
    for slots in (1, 8):
        loop = Loop(tiny(), slots, stop_ids=())
        for number in range(8):
            loop.scheduler.submit(number, Request([1, 7], 10, Sampling(), seed=number))
        loop.run()
        answers.append(dict(loop.tokens))
    assert answers[0] == answers[1]
    assert len({tuple(each) for each in answers[0].values()}) == 8


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_after_a_switch_only_running_requests_may_use_old_keys(tiny, tmp_path, recompute, device):
    old = load_plain(tiny())
    new, prompt = perturbed(old, 1), list(range(4, 34))
    loop = Loop(tiny(), stop_ids=(), device=device)
    loop.scheduler.submit(0, Request(prompt, 8, Sampling(), 0))
    loop.run(3)
    loop.switch(new, tmp_path / "w", recompute)
    loop.scheduler.submit(1, Request(prompt, 8, Sampling(), 1))
    loop.run()
    assert loop.logprobs[1] == pytest.approx(plain_logprobs(new, prompt, loop.tokens[1]), abs=1e-4)

    tokens, cache = loop.tokens[0], DynamicCache()
    # By position, since the versions of transformers give the cache different names.
    with torch.no_grad():
        (new if recompute else old)(torch.tensor([prompt + tokens[:2]]), None, None, cache)
        logits = new(torch.tensor([tokens[2:-1]]), None, None, cache).logits[0]
    expected = plain_logprobs(old, prompt, tokens[:3])
    expected += logits.log_softmax(-1)[range(5), tokens[3:]].tolist()
    assert loop.logprobs[0] == pytest.approx(expected, abs=1e-4)


def test_weights_that_arrived_damaged_are_never_served(tiny, tmp_path):
    plain, loop = load_plain(tiny()), Loop(tiny())
    with pytest.raises(RunError, match="checksum"):
        loop.runner.fetch(replace(file_update(perturbed(plain, 1), 1, tmp_path / "w"), checksum=0))
    with pytest.raises(RunError, match="not wholly arrived"):
        loop.runner.switch(1)
    loop.scheduler.submit(0, Request([1, 5], 4, Sampling(), 0))
    loop.run()
    assert loop.logprobs[0] == pytest.approx(
        plain_logprobs(plain, [1, 5], loop.tokens[0]), abs=1e-4
    )


@pytest.mark.parametrize("device", DEVICES)
def test_sequences_that_outgrow_the_cache_wait_and_go_on_as_if_they_had_not(tiny, device):
    requests = [Request([1, 4 + n // 4] * 9, 60, Sampling(), seed=n) for n in range(8)]
    tight, roomy = (Loop(tiny(), stop_ids=(), device=device, cache=n) for n in (280, None))
    for loop in (tight, roomy):
        for number, request in enumerate(requests):
            loop.scheduler.submit(number, request)
    # Three of full length would fill it.
    assert tight.scheduler.slots(78) < 4
    tight.run(2)
    assert tight.scheduler.running == tight.scheduler.slots(78) == 8
    tight.run(55)
    assert tight.scheduler.running == tight.scheduler.slots(78) == 4  # A group shares its prompt.
    for loop in (tight, roomy):
        loop.run()
    assert tight.tokens == roomy.tokens
    for number in range(8):
        assert tight.logprobs[number] == pytest.approx(roomy.logprobs[number], abs=2e-4)


def test_the_pages_of_ended_sequences_are_used_again_before_new_ones(tiny):
    loop = Loop(tiny(), stop_ids=())
    for number in range(20):
        loop.scheduler.submit(number, Request([4 + number] * 60, 2, Sampling(), 0))
        loop.run()
    assert loop.runner.forward.cache.pages.opened <= 6


@pytest.mark.gpu
def test_the_engine_on_its_kernels_has_the_logprobs_of_plain_transformers(tiny, monkeypatch):
    kernels = load_kernels(monkeypatch)
    monkeypatch.setattr(forward, "token_attention", lambda *_: kernels.KernelAttention)
    monkeypatch.setattr(kernels, "PROGRAMS", 1)  # The interpreter takes its time for each.
    loop, prompt = Loop(tiny("mistral"), stop_ids=(), device="kernels"), list(range(4, 19))
    for number in range(2):
        loop.scheduler.submit(number, Request(prompt, 4, Sampling(), number))
    loop.run()
    for number in range(2):
        expected = plain_logprobs(load_plain(tiny("mistral")), prompt, loop.tokens[number])
        assert loop.logprobs[number] == pytest.approx(expected, abs=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "graphs"])
def test_a_step_reads_from_the_device_once(tiny, monkeypatch, device):
    loop, reads = Loop(tiny(), stop_ids=(), device=device), []
    for number in range(4):
        loop.scheduler.submit(number, Request([1, 5, 6 + number % 2], 20, Sampling(), number))
    for name in ("cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, read=read: reads.append(1) or read(t))
    loop.run(5)
    assert len(reads) == 5


def test_a_token_without_probability_is_not_drawn_when_the_sums_are_rounded(monkeypatch):
    rounded = torch.tensor([[0.25, 0.2500001, 1.0]])
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda *_: rounded)
    draws = draw(torch.tensor([[0.25, 0, 0.75]]).log(), [Sampling()], [[0.7499999, 0.9]])
    assert [token for token, _, _ in draws] == [2, 0]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0, 0.1, 0.2, 0.3, 0.4]),
        (Sampling(temperature=0.5), [0, 1 / 30, 4 / 30, 9 / 30, 16 / 30]),
        (Sampling(top_k=2), [0, 0, 0, 3 / 7, 4 / 7]),
        (Sampling(top_p=0.75), [0, 0, 2 / 9, 3 / 9, 4 / 9]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_reported_probability(sampling, expected):
    logits = torch.tensor([[0, 0.1, 0.2, 0.3, 0.4]]).log()
    draws = draw(logits, [sampling], [[n / 1000 for n in range(1000)]])
    counts = Counter(token for token, _, _ in draws)
    assert [counts[token] / 1000 for token in range(5)] == pytest.approx(expected, abs=2e-3)
    for token, logprob in {each[:2] for each in draws}:
        assert torch.tensor(logprob).exp() == pytest.approx(expected[token], abs=1e-5)


@pytest.mark.parametrize(
    ("chances", "sampling", "kept", "chance"),
    [
        ([0.5, 0.3, 0.15, 0.05], Sampling(top_p=0.7), {0, 1}, 0.625),  # Worked out by hand.
        ([0.5, 0.3, 0.15, 0.05], Sampling(top_p=0.6, top_k=2), {0}, 1),
        ([0.4, 0.2, 0.2, 0.1, 0.1], Sampling(top_k=2), {0, 1, 2}, 0.5),
        ([0.02] * 50, Sampling(top_p=0.69), set(range(35)), 1 / 35),
        ([0.25, 0, 0.75], Sampling(top_p=1 - 1e-9, top_k=99), {0, 2}, 0.25),
    ],
)
def test_the_kept_set_is_what_the_token_was_drawn_from(chances, sampling, kept, chance):
    logits, settings = torch.tensor([chances] * 3).log(), [sampling, Sampling(), sampling]
    first, evaluated, last = draw(logits, settings, [[0.999]] * 3, ["kept"], {sampling})
    assert first == last == (0, pytest.approx(math.log(chance)), {"kept": KEPT.words(kept)})
    assert evaluated[2] == {}
