"""Under top-k and top-p, every model is normalised over the sets that the sampler kept."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tailrace.core.columns import KEPT, MAX_VOCABULARY
from tailrace.core.errors import FatalError
from tailrace.core.records import Payload, Sampling, Segment
from tailrace.engines.builtin.sampling import draw
from tailrace.engines.conformance.bench import load_plain
from tailrace.staleness.sets_limit import SetsLimit
from tailrace.training.forward import _Sets
from tailrace.training.packing import Sequence, pack
from tailrace.training.reference import group_logprobs
from tests.support.learning import accumulate, awkward_groups, lone_learner
from tests.support.plans import plan_for


def words(sets):
    return [word for each in sets for word in KEPT.words(each)]


def with_sets(groups, vocabulary=40):
    """Gives each sampled token a random set, so that equal answers have different ones."""
    rng = random.Random(0)
    for trajectory in (each for group in groups for each in group.trajectories()):
        for number, segment in enumerate(trajectory.segments):
            if segment.version is not None:
                others = (rng.sample(range(vocabulary), rng.choice([0, 3, 30])) for _ in range(999))
                sets = [[token, *next(others)] for token in segment.tokens.ids()]
                columns = {"kept": Payload.of_ids(words(sets))}
                trajectory.segments[number] = replace(segment, columns=columns)
    return groups


def score(logits, token, kept):
    sequence = Sequence(np.array([0, token]), np.array([1]), {}, (), np.int32(words([kept])))
    rows, targets = torch.tensor([[0], [token]])
    return _Sets(next(pack([sequence], 9))).scores(logits, rows, targets, np.array([0]), True)[0]


@given(st.lists(st.sets(st.integers(0, MAX_VOCABULARY - 1) | st.integers(0, 40), min_size=1)))
def test_sets_come_back_from_their_words(sets):
    column = Payload.of_ids(words(sets))
    assert KEPT.sets(column.ids()) == sets
    assert KEPT.sets(KEPT.first(column.ids(), 2)) == sets[:2]
    assert len(column) <= sum(map(len, sets))
    for tokens in (len(sets), len(sets) + 1):
        segment = Segment.of(0, 0, [0] * tokens, None, {"kept": column})
        assert KEPT.is_missing_in(segment) == (tokens != len(sets))


def test_the_values_that_were_worked_out_by_hand():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().requires_grad_()
    logprob, entropy = score(logits, 0, [0, 1])
    assert logprob.item() == pytest.approx(math.log(0.625))
    ((_, sampled, _),) = draw(logits.detach(), [Sampling(top_p=0.7)], [[0.9]])
    assert math.exp(logprob.item() - sampled) == pytest.approx(1)
    assert math.exp(logits.log_softmax(-1)[0, 0].item() - sampled) == pytest.approx(0.8)
    assert entropy.item() == pytest.approx(-0.625 * math.log(0.625) - 0.375 * math.log(0.375))
    (gradient,) = torch.autograd.grad(logprob, logits)
    assert gradient[0].tolist() == pytest.approx([0.375, -0.375, 0, 0])


def test_a_set_of_one_has_no_gradient_however_unlikely_its_token_has_become():
    logits = torch.tensor([[500.0, -500, 0]], requires_grad=True)
    both = score(logits, 1, [1])
    assert both.tolist() == [0, 0]
    assert not torch.autograd.grad(both.sum(), logits)[0].any()


@pytest.mark.parametrize("path", [None, "general"])
def test_packs_chunks_and_the_reference_agree_with_a_masked_softmax(tiny, path):
    plain = load_plain(tiny())
    groups = with_sets(awkward_groups(plain))
    settings = {"rollout__temperature": 0.7, "train__logit_chunk_tokens": 7, "model__path": path}
    network = lone_learner(plan_for(tiny(), **settings)).network
    trajectories = {Sequence.of(e): e for group in groups for e in group.trajectories()}
    expected = {}
    for packed in pack(trajectories, network.max_tokens):
        for sequence in packed.sequences:
            logits = plain(torch.tensor(sequence.ids[None])).logits[0, sequence.trained - 1] / 0.7
            sets = KEPT.sets(sequence.kept)
            kept = torch.tensor([[id in each for id in range(logits.shape[1])] for each in sets])
            policy = torch.distributions.Categorical(logits=logits.where(kept, -math.inf))
            targets = torch.tensor(sequence.ids[sequence.trained])
            expected[sequence] = torch.stack([policy.log_prob(targets), policy.entropy()])
        got = torch.stack(network.score(packed, with_entropy=True)[:2])
        wanted = torch.cat([expected[each] for each in packed.sequences], 1)
        torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)
        (got.sum() + wanted.sum()).backward()
    for name, each in plain.named_parameters():
        torch.testing.assert_close(network.parameters[name].grad, each.grad, atol=1e-3, rtol=1e-3)
    stage = group_logprobs(network, groups[0], network.max_tokens)
    for got, sequence in zip(stage, trajectories, strict=False):
        assert got.floats() == pytest.approx(expected[sequence][0].tolist(), abs=1e-5)


def test_a_trajectory_with_sets_for_only_some_tokens_is_not_trained(tiny):
    trajectory = with_sets(awkward_groups(load_plain(tiny())))[3].trajectories()[0]
    trajectory.segments[0] = replace(trajectory.segments[0], columns={})
    with pytest.raises(FatalError, match="'kept' does not cover"):
        Sequence.of(trajectory)


def test_samples_without_an_advantage_are_still_skipped(tiny):
    learner = lone_learner(plan_for(tiny(), rollout__top_p=0.9))
    accumulate(learner, with_sets(awkward_groups(load_plain(tiny())))[2:3])
    assert learner.step().computed_tokens == 0


def test_only_the_sets_that_are_still_held_count_against_the_limit(tiny):
    groups, held = with_sets(awkward_groups(load_plain(tiny()))), []
    segment = groups[0].trajectories()[1].segments[0]
    size = sum(len(e.column("kept").data) for e in groups[0].trajectories())
    limit = SetsLimit(plan_for(tiny(), rollout__top_p=0.9).recipe, 8 * size, lambda: held)
    held.append(groups[0])
    assert not any(limit.failure_after(segment) for _ in range(99))
    held.append(groups[1])
    assert "bytes a token, and have outgrown" in limit.failure_after(segment)
