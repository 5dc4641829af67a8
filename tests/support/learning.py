"""Awkward groups, and their loss by the textbook."""

import random

import numpy as np
import torch

from tailrace.core.records import EpisodeRecord, Group, Outcome, Payload, Score, Segment, Trajectory
from tailrace.engines.conformance.bench import END, plain_logprobs
from tailrace.training.learner import Learner
from tailrace.training.parallel.mesh import Mesh


def episode(prompt, parts, reward):
    """`parts` are (tokens, logprobs), with None for the environment's."""
    segments = [
        Segment.of(n, known and 0, tokens, known) for n, (tokens, known) in enumerate(parts)
    ]
    trajectory = Trajectory("policy", Payload.of_ids(prompt), segments)
    return EpisodeRecord([trajectory], Outcome(Score(reward), True))


def accumulate(learner, groups, last=True):
    """Returns the micro-batches."""
    return list(learner.learn(groups, last))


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


def default_losses(ratio, advantages):
    """The default loss of one sequence's trained tokens, with the correction "lookback"."""
    weights = ratio.detach()
    kept = [a >= 0 or 0.85 <= weights[:t][-8:].prod() <= 1.15 for t, a in enumerate(advantages)]
    return -advantages * ratio / weights * weights.clamp(max=2) * torch.tensor(kept)


def naive_loss(model, groups, temperature=1.0, entropy_coef=0.0, clips=None, kl=None):
    """One padded batch through plain transformers, with the textbook formulas.

    With `clips`, which are the low, the high and the dual one, the correction is "ratio".
    """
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
    if clips:
        low, high, dual = clips
        loss = torch.maximum(-a * ratio, -a * ratio.clamp(1 - low, 1 + high))
        loss = torch.where(a < 0, torch.minimum(loss, -a * dual), loss)
    else:
        loss = torch.zeros_like(ratio)
        for row, own in enumerate(trained[:, 1:].bool()):
            loss[row, own] = default_losses(ratio[row, own], a[row].expand(int(own.sum())))
    loss = loss - entropy_coef * distribution.entropy()
    if kl:
        reference, weight, estimator = kl
        others = reference(ids.long(), attention_mask=attended.long()).logits[:, :-1] / temperature
        theirs = torch.distributions.Categorical(logits=others.detach()).log_prob(ids[:, 1:])
        x = distribution.log_prob(ids[:, 1:]) - theirs
        loss = loss + weight * (
            x**2 / 2 if estimator == "k2" else (x.neg().exp() + x - 1).clamp(max=10)
        )
    return (loss * trained[:, 1:]).sum() / trained.sum(), int(trained.sum())


def lone_learner(plan):
    return Learner(plan, Mesh(torch.device(plan.placement.trainers[0])))
