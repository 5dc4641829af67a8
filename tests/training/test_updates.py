"""Whole steps of each kind, against plain `transformers` on one sequence at a time."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tailrace.core.errors import InputError
from tailrace.core.records import Payload, Trajectory
from tailrace.engines.conformance.bench import load_plain
from tests.support.learning import accumulate, awkward_groups, lone_learner
from tests.support.plans import plan_for


def scored(model, groups):
    """For each sequence: log-probabilities now and as sampled, and R - mean."""
    for group in groups:
        episodes = [each for each in group.episodes if each.reward is not None]
        for episode in episodes:
            (each,) = episode.trajectories
            ids = torch.tensor(each.prompt.ids() + each.tokens())
            now = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            at = [n for n, value in enumerate(each.logprobs()) if value is not None]
            sampled = torch.tensor([each.logprobs()[n] for n in at])
            advantage = episode.reward - np.mean([e.reward for e in episodes])
            yield now[len(each.prompt) - 1 :][at], sampled, advantage


def gradient_of(learner):
    return torch.cat([each.grad.flatten() for each in learner.network.parameters.values()])


@pytest.mark.parametrize(
    ("aggregate", "combine"),
    [
        ("token_mean", lambda rows: torch.cat(rows).mean()),
        ("sequence_mean", lambda rows: sum(each.mean() for each in rows) / len(rows)),
        ("sequence_sum", lambda rows: torch.cat(rows).sum() / len(rows)),
        ("constant", lambda rows: torch.cat(rows).sum() / len(rows) / 16),
    ],
)
def test_each_aggregation_with_advantages_normalised_over_the_batch(tiny, aggregate, combine):
    plain = load_plain(tiny())
    groups = awkward_groups(plain)
    rows = list(scored(plain, groups))
    raw = np.array([advantage for *_, advantage in rows])
    normal = (raw - raw.mean()) / raw.std(ddof=1)
    terms = [
        -a * (now - b).exp().detach().clamp(max=2) * now
        for (now, b, _), a in zip(rows, normal, strict=True)
        if len(b)
    ]
    combine(terms).backward()
    algorithm = {"advantage": "dr_grpo", "correction": "tis", "normalize_batch": True}
    plan = plan_for(
        tiny(), algorithm=algorithm | {"aggregate": aggregate}, train__micro_batch_tokens=32
    )
    learner = lone_learner(plan)
    assert accumulate(learner, groups[:2], last=False) == []
    accumulate(learner, groups[2:])
    got, wanted = (
        gradient_of(learner),
        torch.cat([each.grad.flatten() for each in plain.parameters()]),
    )
    torch.testing.assert_close(got / got.norm(), wanted / wanted.norm(), atol=1e-5, rtol=1e-3)
    assert learner.step().grad_norm == pytest.approx(wanted.norm().item(), rel=1e-3)


@pytest.mark.parametrize(
    "algorithm",
    [
        {"loss": "gspo", "correction": "ratio", "clip_low": 0.1, "clip_high": 0.1},
        {"loss": "cispo", "advantage": "rloo", "aggregate": "sequence_sum"},
        {"loss": "gppo", "masks": ["sequence"]},
        {"loss": "dapo", "correction": "icepop", "length_penalty": 1},
    ],
)
def test_the_gradient_does_not_depend_on_the_split_or_on_skipping(tiny, algorithm):
    groups = awkward_groups(load_plain(tiny()))
    train = {"micro_batch_tokens": 4096, "skip_zero_advantage": False}
    whole = lone_learner(plan_for(tiny(), algorithm=algorithm, train=train))
    split = lone_learner(plan_for(tiny(), algorithm=algorithm, train__micro_batch_tokens=32))
    assert len(accumulate(whole, groups)) == 1
    for group in groups:
        accumulate(split, [group])
    torch.testing.assert_close(gradient_of(split), gradient_of(whole), atol=1e-4, rtol=1e-3)
    assert split.step().grad_norm == pytest.approx(whole.step().grad_norm, rel=1e-4)


def test_later_updates_are_clipped_against_the_weights_that_the_step_began_with(tiny):
    plain = load_plain(tiny())
    groups = awkward_groups(plain)
    parts = groups[::2], groups[1::2]
    proximal = [[now.detach() for now, *_ in scored(plain, part)] for part in parts]
    adam, clipped = torch.optim.AdamW(plain.parameters(), 5e-3, weight_decay=0), 0
    for part, before in zip(parts, proximal, strict=True):
        terms = []
        for (now, sampled, a), old in zip(scored(plain, part), before, strict=True):
            r, w = (now - old).exp(), (old - sampled).exp()
            terms.append(w * (w <= 5) * torch.maximum(-a * r, -a * r.clamp(0.8, 1.2)))
            clipped += int((-a * r < -a * r.clamp(0.8, 1.2)).sum())
        torch.cat(terms).mean().backward()
        adam.step()
        adam.zero_grad()
    train = {"updates_per_step": 2, "lr": 5e-3, "max_grad_norm": 0, "micro_batch_tokens": 32}
    algorithm = {"advantage": "dr_grpo", "aggregate": "token_mean", "dual_clip": 0}
    learner = lone_learner(plan_for(tiny(), train=train, algorithm=algorithm))
    assert accumulate(learner, groups[2:], last=False) == []
    abandonable = [learner.can_abandon for _ in learner.learn(groups[:2])]
    assert (abandonable[0], abandonable[-1]) == (True, False)
    assert learner.step().clip_fraction == pytest.approx(clipped / 139) != 0
    assert (learner.version, learner.can_abandon) == (1, True)
    for name, expected in plain.named_parameters():
        torch.testing.assert_close(learner.network.parameters[name], expected, atol=3e-4, rtol=0)


OWN = """
def loss(tokens, config):
    return -tokens.advantages * tokens.ratio

def half(tokens, config):
    return tokens.entropies * 0 + 0.5

def centred(rewards, baseline):
    return [each - sum(rewards) / len(rewards) for each in rewards]

def summed(tokens, config):
    return loss(tokens, config).sum()

def frozen(tokens, config):
    return tokens.sampled

def short(rewards, baseline):
    return [1]
"""


def test_the_users_own_parts_take_the_place_of_the_built_in_ones(tiny, tmp_path):
    (own := tmp_path / "own.py").write_text(OWN)
    groups = awkward_groups(load_plain(tiny()))
    parts = {"loss": f"{own}:loss", "masks": [f"{own}:half"], "advantage": f"{own}:centred"}
    usual = {"advantage": "dr_grpo", "clip_low": 1, "clip_high": 99, "dual_clip": 0}
    first, second = (lone_learner(plan_for(tiny(), algorithm=each)) for each in (parts, usual))
    for each in (first, second):
        accumulate(each, groups)
    torch.testing.assert_close(2 * gradient_of(first), gradient_of(second), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("algorithm__loss", "summed", r"returned torch.Size\(\[\]\), not a tensor with a value"),
        ("algorithm__loss", "frozen", "has no gradient"),
        ("algorithm__correction", "centred", r"raised TypeError.*own.py, line 9"),
        ("algorithm__advantage", "short", r"returned \[1\], not a list of 8 numbers"),
        ("sampling__prompts", "los", "has no function los; did you mean loss"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_weights_load(tiny, tmp_path, key, name, message):
    (own := tmp_path / "own.py").write_text(OWN)
    with pytest.raises(InputError, match=message):
        plan_for(tiny(), **{key: f"{own}:{name}"})


def test_covariances_are_centred_on_the_update_though_each_answer_is_a_micro_batch(tiny):
    plain = load_plain(tiny())
    groups = awkward_groups(plain)
    rows = [row for row in scored(plain, groups) if len(row[1])]
    advantages = torch.cat([torch.full_like(b, a) for _, b, a in rows])
    now, sampled = (torch.cat([row[n] for row in rows]) for n in range(2))
    covariance = (advantages - advantages.mean()) * (now.detach() - sampled.mean())
    left_out = (covariance > 0.01) & (covariance < 50)
    assert 0 < left_out.sum() < len(left_out)
    (-advantages * (now - now.detach()).exp() * ~left_out).mean().backward()
    algorithm = {"loss": "clip_cov", "cov_share": 1, "cov_range": [0.01, 50], "correction": "none"}
    plan = plan_for(tiny(), algorithm=algorithm | {"advantage": "dr_grpo"})
    learner = lone_learner(replace(plan, micro_batch_tokens=1))
    assert accumulate(learner, groups[:2], last=False) == []
    accumulate(learner, groups[2:])
    wanted = torch.cat([each.grad.flatten() for each in plain.parameters()])
    torch.testing.assert_close(gradient_of(learner) / len(now), wanted, atol=1e-5, rtol=1e-3)


def test_a_trajectory_that_was_retracted_whole_changes_no_gradient(tiny):
    gradients = []
    for extra in (0, 1):
        groups = awkward_groups(load_plain(tiny()))
        groups[0].episodes[0].trajectories += [Trajectory("policy", Payload.of_ids([1]))] * extra
        accumulate(learner := lone_learner(plan_for(tiny())), groups)
        gradients.append(gradient_of(learner))
    torch.testing.assert_close(*gradients)
