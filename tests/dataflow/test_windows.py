"""Windows in the real coordinator: what happens to a group while its window is being trained."""

import json

import pytest

from tailrace.core.records import Segment
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.policy import TRAINER
from tests.support.roles import UPDATE, Roles


@pytest.fixture
def roles(tiny, tmp_path):
    """Step 2 has its last lease: a window with the two tokens that group 0 has made so far."""
    roles = Roles(
        tiny(),
        tmp_path,
        algorithm__advantage="gae",
        algorithm__filter="none",
        staleness__straggler="bootstrap",
        staleness__bound=1,
        train__groups_per_step=1,
    )
    roles.generate(*roles.assigned[0])
    roles.complete(*roles.assigned[1])
    roles.say(TRAINER, m.Commit(UPDATE))
    for engine in range(2):
        roles.policy.ledger.engine_switched(engine, 1)
    roles.policy.activity.trainer = "pulling"
    roles.say(TRAINER, m.Pull())
    roles.complete(*roles.assigned[2])
    assert not roles.leases[-1].last
    roles.say(Peer("rollout", roles.assigned[0][0].number), m.Flushed(1))
    (window,) = roles.leases[-1].groups
    assert (roles.leases[-1].last, window.id, window.episodes[0].length) == (True, 0, 2)
    return roles


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("way", ["reward_failed", "timeout"])
def test_a_group_that_is_lost_meanwhile_is_dropped_after_the_step_with_its_window(roles, way):
    roles.policy.groups._has_rewards = False
    roles.lose(*roles.assigned[0], way)
    (flight,) = (each for each in roles.policy.groups.in_flight() if each.group.id == 0)
    assert not any(each.outcome for each in flight.group.episodes), "a resume must drop it again"
    roles.say(TRAINER, m.Commit(UPDATE))
    line, step = lines(roles.run_dir.groups)[-1], lines(roles.run_dir.metrics)[-1]
    assert (line["group"], line["reason"], line["trained_tokens"]) == (0, way, 2)
    assert line["windows"] == [{"step": 2, "tokens_by_version": {"0": 2}}]
    assert (step["groups"], step["trained_tokens"], step["unfinished_tokens"]) == (1, 6, 2)


def test_a_checkpoint_has_the_window_as_trained_only_after_its_step(roles):
    def saved():
        (flight,) = (each for each in roles.policy.groups.in_flight() if each.group.id == 0)
        (trajectory,) = flight.group.trajectories()
        return flight.deadline, len(flight.group.windows), trajectory.trained, trajectory.sampled

    more = Segment.of(1, 1, [9], [-1])
    roles.say(roles.assigned[0][0], m.Append(0, 1, 0, 0, more))
    assert saved() == (1, 0, 0, 3)
    roles.say(TRAINER, m.Commit(UPDATE))
    assert saved() == (2, 1, 2, 3)


def test_tokens_that_take_the_place_of_retracted_ones_are_still_to_be_trained(roles):
    worker, other = roles.assigned[0][0], Segment.of(0, 1, [9], [0])
    roles.say(worker, m.Retract(0, 1, 0, 0, 0))
    roles.say(worker, m.Append(0, 1, 0, 0, other))
    roles.say(TRAINER, m.Commit(UPDATE))
    (trajectory,) = roles.policy.groups.store[0].trajectories()
    assert list(trajectory.untrained()) == [(1, 1)]
