"""The built-in engine's scheduler and tensors, in this process."""

import random
from collections import Counter, defaultdict

import pytest
import torch
from msgspec.structs import replace
from transformers import DynamicCache

from tailrace.core.errors import RunError
from tailrace.core.records import Sampling
from tailrace.engines.builtin.cache import KVCache
from tailrace.engines.builtin.graphs import donors_are_ready
from tailrace.engines.builtin.runner import Runner
from tailrace.engines.builtin.sampling import draw
from tailrace.engines.builtin.scheduler import Scheduler
from tailrace.engines.conformance.bench import file_update
from tailrace.engines.conformance.models import END, load_plain, perturbed, plain_logprobs
from tailrace.engines.protocol import Request
from tests.support.plans import plan_for, spec_for

DEVICES = ["cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("cuda", "graphs"))]


class Loop:
    def __init__(self, folder, slots=8, prefill=2048, stop_ids=(END,), device="cpu"):
        model = {"model__device": "cpu" if device == "cpu" else "cuda", "model__dtype": "float32"}
        plan = plan_for(folder, **model, engine__cuda_graphs=device == "graphs")
        self.runner = Runner(spec_for(plan))
        self.scheduler = Scheduler(slots, prefill, stop_ids)
        self.tokens, self.logprobs, self.ends = defaultdict(list), defaultdict(list), {}
        self.computed = 0

    def run(self, steps=10_000):
        for _ in range(steps):
            if self.scheduler.idle:
                break
            step = self.scheduler.schedule()
            self.computed += len(step.tokens)
            for event in self.scheduler.advance(step, self.runner.run(step)):
                self.tokens[event.request].append(event.token)
                self.logprobs[event.request].append(event.logprob)
                self.ends[event.request] = event.end

    def switch(self, model, path, recompute):
        self.runner.fetch(file_update(model, 1, path))
        self.runner.switch(1)
        self.scheduler.weights_changed(recompute)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "mistral", "granite", "qwen3_moe"])
@pytest.mark.parametrize("device", DEVICES)
def test_any_mix_of_requests_has_the_logprobs_of_plain_transformers(tiny, name, device):
    rng, loop = random.Random(0), Loop(tiny(name), prefill=13, device=device)
    stem = [rng.randrange(4, 40) for _ in range(40)]
    requests = []
    for _ in range(14):
        ids = stem[: rng.randint(0, 40)] + [rng.randrange(4, 40)] * rng.randint(1, 3)
        sampling = Sampling(rng.choice([0.2, 0.6, 1.0, 1.5]))
        for _ in range(rng.randint(1, 4)):
            requests.append(Request(ids, rng.randint(1, 20), sampling, seed=len(requests)))
            loop.scheduler.submit(len(requests) - 1, requests[-1])
        loop.run(rng.randint(0, 5))
    loop.run()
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
        ids = [*range(4, 24), 30 + number // 8, 5]
        loop.scheduler.submit(number, Request(ids, 4, Sampling(temperature=0), number))
    loop.run()
    assert loop.computed == 20 + 2 * 2 + 2 * 3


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
    with torch.no_grad():
        (new if recompute else old)(torch.tensor([prompt + tokens[:2]]), cache=cache)
        logits = new(torch.tensor([tokens[2:-1]]), cache=cache).logits[0]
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


@pytest.mark.parametrize(("ids", "ready"), [([1, 2, 3, 8, 9], True), ([1, 2, 3, 7, 9], False)])
def test_a_graph_never_copies_what_a_donor_computes_in_the_same_step(ids, ready):
    alone, together = (Scheduler(4, 64, ()) for _ in range(2))
    for scheduler in (alone, together):
        scheduler.submit(0, Request([1, 2, 3], 9, Sampling(), 0))
    alone.advance(alone.schedule(), [(7, 0.0)])
    for scheduler in (alone, together):
        scheduler.submit(1, Request(ids, 9, Sampling(), 0))
    assert donors_are_ready(alone.schedule()) == ready
    assert not donors_are_ready(together.schedule())


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_the_kernels_attend_to_each_tokens_own_history(window, dtype, tolerance):
    from tailrace.engines.builtin.kernels import KernelAttention

    torch.manual_seed(0)
    places = [(2, 1999), (0, 0), (1, 64), (1, 65), (-1, 0)]
    shapes = (6, 24), (2, 24), (2, 40)
    query, key, value = (torch.randn(1, h, 5, size, dtype=dtype).cuda() for h, size in shapes)
    cache = KVCache({0: (key[0, :, 0], value[0, :, 0])}, slots=3, length=2000)
    keys, values = (each.normal_().clone() for each in cache.layers[0])
    attention = KernelAttention(cache, *torch.tensor(places).T.contiguous().cuda())
    output = attention(0, query, key, value, 0.3, window)[0]
    for n, (slot, position) in enumerate(places[:-1]):
        keys[slot, :, position], values[slot, :, position] = key[0, :, n], value[0, :, n]
        seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
        k, v = (each[slot, :, seen].float().repeat_interleave(3, 0) for each in (keys, values))
        odds = (0.3 * (k * query[0, :, n, None]).sum(-1, keepdim=True)).softmax(1)
        torch.testing.assert_close(output[n].float(), (odds * v).sum(1), atol=tolerance, rtol=0)
    assert not output[-1].any()
    assert all(map(torch.equal, (keys, values), cache.layers[0]))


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
    counts = Counter(token for token, _ in draws)
    assert [counts[token] / 1000 for token in range(5)] == pytest.approx(expected, abs=2e-3)
    for token, logprob in set(draws):
        assert torch.tensor(logprob).exp() == pytest.approx(expected[token], abs=1e-5)
