import random

import pytest

from tailrace.core.records import Outcome, Payload, Score, Segment
from tailrace.staleness.store import Store


def segment(sequence, version, tokens):
    logprobs = None if version is None else [-0.5] * len(tokens)
    return Segment.of(sequence, version, tokens, logprobs)


@pytest.fixture
def store():
    store = Store()
    store.open(7, row=3, size=2)
    store.begin(7, 0, 0, "policy", Payload.of_ids([1]))
    return store


def test_a_resend_changes_nothing(store):
    for each in (segment(0, 4, [5, 6]), segment(1, None, [7]), segment(0, 4, [5, 6])):
        store.append(7, 0, 0, each)
    store.begin(7, 0, 0, "policy", Payload.of_ids([1]))
    for reward in (1.0, 2.0):
        store.score(7, 0, Outcome(Score(reward), True))
    (trajectory,) = store[7].episodes[0].trajectories
    assert trajectory.tokens() == [5, 6, 7]
    assert trajectory.versions() == [4, 4, None]
    assert trajectory.logprobs() == [-0.5, -0.5, None]
    assert store[7].episodes[0].reward == 1.0
    assert not store.is_whole(7)


def test_a_gap_in_the_segments_is_an_error(store):
    with pytest.raises(ValueError, match="missing"):
        store.append(7, 0, 0, segment(1, 0, [5]))


def test_compacting_joins_only_neighbours_of_one_version(store):
    parts = [(4, [5, 6]), (4, [7]), (None, [8]), (None, [9]), (4, [10]), (5, [11]), (5, [12])]
    for sequence, (version, tokens) in enumerate(parts):
        store.append(7, 0, 0, segment(sequence, version, tokens))
    store.compact(7)
    assert store[7].episodes[0].trajectories[0].segments == [
        segment(0, 4, [5, 6, 7]),
        segment(1, None, [8, 9]),
        segment(2, 4, [10]),
        segment(3, 5, [11, 12]),
    ]


def row(attempt, episode, trajectory, each):
    arrays = each.raw_tokens, each.raw_logprobs
    return 7, attempt, episode, trajectory, each.sequence, each.version, *arrays


def is_current(group, attempt):
    return attempt == 2


def test_a_gap_within_a_batch_is_an_error(store):
    rows = [row(2, 0, 0, segment(sequence, 0, [5])) for sequence in (0, 2)]
    with pytest.raises(ValueError, match="got number 2 after 1"):
        store.extend(rows, is_current, "policy")


@pytest.mark.parametrize("seed", range(20))
def test_batches_store_and_count_what_single_segments_would(seed):
    """With resends, an outdated attempt, two policies, context, and copies taken on the way."""
    rng, single, batched = random.Random(seed), Store(), Store()
    places = {(0, 0): "policy", (0, 1): "other", (1, 0): "policy"}
    for each in (single, batched):
        each.open(7, row=3, size=2)
        for place, policy in places.items():
            each.begin(7, *place, policy, Payload.of_ids([1]))
    sent, copies, counted = {place: [] for place in places}, [], 0
    for _ in range(12):
        rows = []
        for place in rng.choices(list(places), k=8):
            new = segment(len(sent[place]), rng.choice([4, 4, 4, 5]), [rng.randrange(99)] * 2)
            sent[place].append(new)
            single.append(7, *place, new)
            rows += [row(1, *place, segment(new.sequence, 4, [0]))] * rng.randrange(2)
            rows += [row(2, *place, new), row(2, *place, rng.choice(sent[place]))]
        counted += batched.extend(rows, is_current, "policy")
        if rng.random() < 0.1:
            copies.append((single.copy(7), batched.copy(7)))
        elif rng.random() < 0.1:
            context = segment(len(sent[0, 0]), None, [8])
            sent[0, 0].append(sent[0, 0][0])
            assert single.append(7, 0, 0, context) == batched.append(7, 0, 0, context)
    for each in (single, batched) if seed % 4 else ():
        each.compact(7)
    assert batched.remove(7) == (whole := single.remove(7))
    assert counted == sum(e.sampled for e in whole.trajectories() if e.policy == "policy")
    assert all(one == other for one, other in copies)
