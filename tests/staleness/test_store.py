import pytest

from tailrace.core.records import Outcome, Payload, Score, Segment
from tailrace.staleness.store import Store


def segment(sequence, version, tokens):
    logprobs = None if version is None else Payload.of_floats([-0.5] * len(tokens))
    return Segment(sequence, version, Payload.of_ids(tokens), logprobs)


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
