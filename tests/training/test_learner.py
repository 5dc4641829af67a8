import math
import random

import numpy as np
import pytest
import torch

from tailrace.core.errors import RunError
from tailrace.core.records import Episode, Group, Outcome, Payload, Score, Segment, Trajectory
from tailrace.training import attention
from tailrace.training.learner import Learner
from tests.support.models import END, load_plain, make_model, plain_logprobs
from tests.support.plans import plan_for


def episode(prompt, parts, reward):
    """`parts` are (tokens, logprobs), with None for the environment's."""
    segments = [
        Segment(n, known and 0, Payload.of_ids(tokens), known and Payload.of_floats(known))
        for n, (tokens, known) in enumerate(parts)
    ]
    trajectory = Trajectory("policy", Payload.of_ids(prompt), segments)
    return Episode([trajectory], Outcome(Score(reward), True))


def accumulate(learner, groups):
    for micro_batch in learner.micro_batches(groups):
        learner.backward(micro_batch)


def awkward_groups(model, temperature=1.0, noise=0.6):
    """Lengths of 1 and 99, shared and equal answers, a masked sample, and a failed reward."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, 40) for _ in range(count)]

    def sampled(prompt, answer, reward):
        true = plain_logprobs(model, prompt, answer, temperature)
        return episode(prompt, [(answer, [x + rng.gauss(0, noise) for x in true])], reward)

    system, start = tokens(6), tokens(5)
    one, two, three = system + tokens(3), system + tokens(2), tokens(1)
    with_tool = [(tokens(3), [-3.0] * 3), (tokens(4), None), ([9, END], [-4.0] * 2), ([7], None)]
    episodes = [
        [sampled(one, [END], 1), sampled(one, tokens(99), 0), sampled(one, start, 0.5)],
        [sampled(two, [*start, END], 1), sampled(two, [*start, END], 0), sampled(two, start, 2)],
        [sampled(one, tokens(7), 0.35), sampled(one, tokens(3), 0.35)],
        [
            episode(three, with_tool, 3),
            episode(three, [(tokens(4), None)], 1),
            sampled(three, tokens(5), None),
            sampled(three, tokens(2), 0),
        ],
    ]
    return [Group(n, n, each) for n, each in enumerate(episodes)]


def naive_loss(model, groups, temperature=1.0, entropy_coef=0.0, low=0.2, high=0.2, dual=3.0):
    """One padded batch through plain transformers, with the textbook formulas."""
    rows = []
    for group in groups:
        scored = [each for each in group.episodes if each.reward is not None]
        rewards = np.array([each.reward for each in scored], float)
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
        rows += zip((each.trajectories[0] for each in scored), advantages, strict=True)
    ids, attended, trained, sampled = torch.zeros(4, len(rows), 120)
    for row, (trajectory, _) in enumerate(rows):
        whole = trajectory.prompt.ids() + trajectory.tokens()
        ids[row, : len(whole)], attended[row, : len(whole)] = torch.tensor(whole), 1
        for at, logprob in enumerate(trajectory.logprobs(), len(trajectory.prompt)):
            trained[row, at], sampled[row, at] = logprob is not None, logprob or 0
    logits = model(ids.long(), attention_mask=attended.long()).logits[:, :-1] / temperature
    distribution = torch.distributions.Categorical(logits=logits)
    ratio = (distribution.log_prob(ids[:, 1:]) - sampled[:, 1:]).exp()
    a = torch.tensor([advantage for _, advantage in rows]).float()[:, None]
    loss = torch.maximum(-a * ratio, -a * ratio.clamp(1 - low, 1 + high))
    loss = torch.where(a < 0, torch.minimum(loss, -a * dual), loss)
    loss = loss - entropy_coef * distribution.entropy()
    return (loss * trained[:, 1:]).sum() / trained.sum(), int(trained.sum())


def assert_same_gradient(learner, plain, tokens):
    for name, expected in plain.named_parameters():
        got = learner.decoder.parameters()[name].grad / tokens
        torch.testing.assert_close(got, expected.grad, atol=2e-6, rtol=1e-3, msg=name)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "mistral", "granite", "qwen3_moe"])
@pytest.mark.parametrize(("budget", "chunk", "block"), [(4096, 512, 256), (32, 7, 4)])
def test_the_packed_gradient_is_that_of_a_padded_batch(
    tiny, monkeypatch, name, budget, chunk, block
):
    monkeypatch.setattr(attention, "MIN_BLOCK_TOKENS", block)
    plain = load_plain(tiny(name))
    groups = awkward_groups(plain)
    loss, tokens = naive_loss(plain, groups)
    loss.backward()
    learner = Learner(
        plan_for(tiny(name), train__micro_batch_tokens=budget, train__logit_chunk_tokens=chunk)
    )
    accumulate(learner, groups)
    assert_same_gradient(learner, plain, tokens)
    metrics = learner.step()
    assert metrics.loss == pytest.approx(loss.item(), abs=1e-5)
    assert (metrics.micro_batches == 1) == (budget == 4096)
    assert 0 < metrics.clip_fraction < 1


@pytest.mark.parametrize(("entropy", "skip"), [(0.0, False), (0.05, True)])
def test_every_loss_term_is_the_same_when_groups_stream_in(tiny, entropy, skip):
    plain = load_plain(tiny())
    groups = awkward_groups(plain, temperature=0.7)
    loss, tokens = naive_loss(plain, groups, 0.7, entropy, low=0.1, high=0.4, dual=1.5)
    loss.backward()
    plan = plan_for(
        tiny(),
        rollout__temperature=0.7,
        algorithm={"clip_low": 0.1, "clip_high": 0.4, "dual_clip": 1.5, "entropy_coef": entropy},
        train={"skip_zero_advantage": skip, "logit_chunk_tokens": 16},
    )
    learner = Learner(plan)
    for group in reversed(groups):
        accumulate(learner, [group])
    assert_same_gradient(learner, plain, tokens)


def test_steps_equal_those_of_plain_adamw_with_clipping_decay_and_warm_up(tmp_path):
    plain = load_plain(make_model(tmp_path, pad="</s>"))
    groups = awkward_groups(plain)
    settings = {"lr": 1e-2, "betas": [0.8, 0.9], "weight_decay": 0.1, "max_grad_norm": 0.05}
    learner = Learner(plan_for(tmp_path, train=settings | {"warmup_steps": 2}, staleness__bound=9))
    adam = torch.optim.AdamW(
        [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in plain.parameters()],
        betas=(0.8, 0.9),
    )
    for lr, batch in [(5e-3, groups), (1e-2, groups[2:3]), (1e-2, groups[:2])]:
        naive_loss(plain, batch)[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        for group in adam.param_groups:
            group["lr"] = lr
        adam.step()
        adam.zero_grad()
        accumulate(learner, batch)
        metrics = learner.step()
        assert metrics.grad_norm == pytest.approx(norm.item(), rel=1e-3, abs=1e-7)
        assert (metrics.computed_tokens == 0) == (len(batch) == 1)
    for name, expected in plain.named_parameters():
        torch.testing.assert_close(learner.decoder.parameters()[name], expected, atol=2e-4, rtol=0)


def test_a_shared_prefix_is_computed_once(tiny):
    prompt = list(range(4, 24))
    answers = [[30, 31, END], [30, 31, END], [30, 32, 33, END]]
    episodes = [episode(prompt, [(a, [-3.0] * len(a))], n * n) for n, a in enumerate(answers)]
    learner = Learner(plan_for(tiny()))
    accumulate(learner, [Group(0, 0, episodes)])
    assert learner.step().computed_tokens == 20 + len([30, 31, 32, 33])


def test_small_updates_add_up_under_bfloat16_as_they_do_in_float32(tiny):
    groups = awkward_groups(load_plain(tiny()), noise=0)[1:2]
    moved = {}
    for dtype in ("float32", "bfloat16"):
        learner = Learner(
            plan_for(tiny(), model__dtype=dtype, train__lr=1e-6, staleness__bound=100)
        )
        start = torch.nn.utils.parameters_to_vector(learner.decoder.model.parameters()).detach()
        for _ in range(100):
            accumulate(learner, groups)
            learner.step()
        moved[dtype] = (
            torch.nn.utils.parameters_to_vector(learner.decoder.model.parameters()) - start
        )
    assert moved["bfloat16"].abs().median().item() == pytest.approx(1e-4, rel=0.1)
    assert torch.cosine_similarity(*moved.values(), dim=0) > 0.95


def test_a_huge_ratio_is_harmless_and_a_nan_gradient_changes_nothing(tiny):
    def group(logprob):
        return Group(0, 0, [episode([1], [([6 + n], [logprob])], n) for n in range(2)])

    learner = Learner(plan_for(tiny(), staleness__bound=99))
    accumulate(learner, [group(-1e30)])
    assert learner.step().grad_norm == 0
    before = {name: each.clone() for name, each in learner.decoder.parameters().items()}
    accumulate(learner, [group(-3.0)])
    next(iter(learner.decoder.parameters().values())).grad[0, 0] = math.nan
    metrics = learner.step()
    assert (metrics.nonfinite, metrics.grad_norm, learner.version) == (True, None, 2)
    assert all(torch.equal(before[n], p) for n, p in learner.decoder.parameters().items())
    accumulate(learner, [group(-3.0)])
    assert learner.step().grad_norm > 0
    assert all(each.isfinite().all() for each in learner.decoder.parameters().values())


def test_the_trainer_refuses_a_token_beyond_the_bound(tiny):
    groups = awkward_groups(load_plain(tiny()))[2:3]
    learner = Learner(plan_for(tiny(), staleness__bound=1))
    for _ in range(2):
        accumulate(learner, groups)
        learner.step()
    with pytest.raises(RunError, match="bound of 1 is broken"):
        accumulate(learner, groups)
