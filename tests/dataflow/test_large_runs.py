"""The coordinator under failed rewards, many drops, suspensions and changed rewards."""

import json

import pytest
from msgspec.structs import replace

from tailrace.core import checkpoint
from tailrace.core.rundir import RunDir, unpublished
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.policy import TRAINER
from tests.support.roles import UPDATE, Roles, handle

UNFILTERED = {"algorithm__filter": "none"}


def write_checkpoint(roles):
    """As the trainer does, for the coordinator's last order."""
    order = roles.orders[-1]
    folder = checkpoint.next_checkpoint(roles.run_dir, order.version)
    unpublished(folder).mkdir(parents=True)

    def next_part():
        ((_, part),) = handle(roles.coordinator, TRAINER, m.ReadState(), roles.now)
        return part.data

    checkpoint.publish(roles.run_dir, folder, iter(next_part, b""), 2, order.healthy)
    return checkpoint.read_snapshot(folder)


def stop(roles):
    roles.say(Peer("command"), m.Stop())
    roles.say(TRAINER, m.Halted())
    roles.wait(roles.now + 5)


@pytest.mark.parametrize(
    ("settings", "given", "trained"),
    [
        ({}, (1.0, 0.5, None), [1.0, 0.5, 0.0]),
        ({}, (1.0, -2.0, None), [1.0, -2.0, -2.0]),
        ({"algorithm__filter": "equal_rewards"}, (1.0, 1.0, None), [1.0, 1.0, 0.0]),
        ({"algorithm__advantage": "reinforce"}, (None, None, None), [0.0, 0.0, 0.0]),
        ({"reward__on_failure": "skip"}, (1.0, 0.5, None), [1.0, 0.5, None]),
    ],
)
def test_a_failed_reward_scores_the_lowest_and_is_counted(tiny, tmp_path, settings, given, trained):
    roles = Roles(tiny(), tmp_path, rollout__group_size=3, **UNFILTERED | settings)
    roles.complete(*roles.assigned[0], (0.0, 0.0, 3.0))
    roles.complete(*roles.assigned[1], given)
    assert [each.reward for each in roles.leases[-1].groups[-1].episodes] == trained
    roles.say(TRAINER, m.Commit(UPDATE))
    step = json.loads(roles.run_dir.metrics.read_text())
    rewards = [0, 0, 3, *(each for each in trained if each is not None)]
    assert step["reward_mean"] == pytest.approx(sum(rewards) / len(rewards))
    assert (step["samples"], step["reward_failures"]) == (len(rewards), given.count(None))


@pytest.mark.parametrize("advantage", ["grpo", "reinforce"])
def test_a_reward_that_begins_to_fail_always_ends_a_large_job_soon(tiny, tmp_path, advantage):
    settings = {"train__groups_per_step": 256, "algorithm__advantage": advantage}
    roles = Roles(tiny(), tmp_path, **settings)
    roles.complete(*roles.assigned[0])
    for each in (roles.assigned[n] for n in range(1, 65)):
        assert not roles.coordinator.status().failure
        roles.complete(*each, (None, None))
    assert roles.coordinator.status().failure.endswith("first cause: it raised")


@pytest.mark.parametrize(("easy_of_five", "fails"), [(2, False), (5, True)])
def test_only_drops_of_prompts_that_were_issued_in_a_row_end_a_job(
    tiny, tmp_path, easy_of_five, fails
):
    roles = Roles(tiny(), tmp_path, slots=256, train={"groups_per_step": 256, "steps": 1})
    for worker, assign in roles.assigned:
        if assign.group.id % 5 < easy_of_five:
            roles.complete(worker, assign, (1.0, 1.0))
    assert roles.coordinator.status().lead.totals.drops["filtered"] > 150
    assert ("groups in a row" in roles.coordinator.status().failure) == fails


def test_a_suspension_is_no_stall_but_a_stall_after_it_is_found(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path, run__stall_timeout_s=20)
    roles.coordinator.tick(now=1)
    roles.coordinator.tick(now=5000)
    assert (roles.coordinator.status().failure, roles.coordinator.status().losses) == ("", [])
    roles.now = 5000
    roles.wait(5022)
    assert "no progress for 20 s" in roles.coordinator.status().failure


def test_a_worker_whose_loop_is_busy_is_kept_until_it_is_overdue_with_tokens(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path)
    roles.wait(290)
    assert not roles.coordinator.status().losses
    roles.wait(305)
    assert "made no token for 300 s" in roles.coordinator.status().losses[0].cause


def test_a_snapshot_is_of_its_moment_however_late_it_is_read(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "PART_BYTES", 50)
    roles = Roles(tiny(), tmp_path)
    roles.generate(*roles.assigned[0])
    stop(roles)
    roles.complete(*roles.assigned[0])
    snapshot = write_checkpoint(roles)
    episodes = snapshot.flights[0].group.episodes
    assert [(each.length, each.outcome) for each in episodes] == [(2, None), (0, None)]
    assert snapshot.account.totals.generated_tokens == 2


@pytest.mark.parametrize(("scoring", "unscored"), [(1, {1: 2}), (2, {0: 2, 1: 2})])
def test_stored_answers_are_scored_anew_so_that_no_group_mixes_rewards(
    tiny, tmp_path, scoring, unscored
):
    roles = Roles(tiny(), tmp_path, scoring=1)
    roles.complete(*roles.assigned[0])
    roles.complete(*roles.assigned[1], (1.0,))
    stop(roles)
    resumed = Roles(tiny(), tmp_path, start=write_checkpoint(roles), scoring=scoring)
    groups = [assign.group for _, assign in resumed.assigned]
    assert {g.id: sum(each.outcome is None for each in g.episodes) for g in groups} == unscored
    assert all(each.episodes[0].length == 2 for each in groups)


@pytest.mark.parametrize("trouble", [None, "no step", "not finite", "collapse"])
def test_a_checkpoint_is_healthy_after_a_sound_step_without_trouble(tiny, tmp_path, trouble):
    roles = Roles(tiny(), tmp_path, rollout__max_drops_in_a_row=1, staleness__bound=1)
    for each in roles.assigned[: 2 * (trouble != "no step")]:
        roles.complete(*each)
    if trouble != "no step":
        update = replace(UPDATE, nonfinite=trouble == "not finite")
        roles.say(TRAINER, m.Commit(update))
    if trouble == "collapse":
        roles.lose(*roles.assigned[2], "filtered")
    stop(roles)
    assert roles.orders[-1].healthy == (trouble is None)


def test_pruning_spares_the_last_healthy_checkpoint_until_there_is_a_newer(tmp_path):
    run_dir = RunDir(tmp_path)

    def publish(version, healthy):
        folder = checkpoint.next_checkpoint(run_dir, version)
        unpublished(folder).mkdir(parents=True)
        checkpoint.publish(run_dir, folder, [b""], 2, healthy)
        return sorted(map(checkpoint.version_of, checkpoint.checkpoints(run_dir)))

    publish(8, True)
    assert [publish(each, False) for each in (16, 24, 32)][1:] == [[8, 16, 24], [8, 24, 32]]
    assert publish(40, True) == [32, 40]


@pytest.mark.parametrize("starts_with", [0, None])
def test_a_server_that_joins_has_the_trainer_make_probes(tiny, tmp_path, starts_with):
    roles = Roles(tiny(), tmp_path)
    for each in roles.assigned:
        roles.complete(*each)
    roles.say(Peer("command"), m.Join())
    roles.say(Peer("rollout", 2), m.WorkerReady(4, [], starts_with, None, 1))
    orders = handle(roles.coordinator, TRAINER, m.Commit(UPDATE), now=1)
    assert (TRAINER, m.StageWeights(True, probe=starts_with is None)) in orders


def test_retracted_tokens_are_not_trained_and_count_as_dropped(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path)
    worker, assign = roles.assigned[0]
    roles.generate(worker, assign)
    roles.say(worker, m.Retract(assign.group.id, assign.attempt, 0, 0, 0))
    for each in roles.assigned:
        roles.complete(*each)
    roles.say(TRAINER, m.Commit(UPDATE))
    line = json.loads(roles.run_dir.groups.read_text().splitlines()[0])
    assert (line["trained_tokens"], line["dropped_tokens"], roles.run_dir.generated()) == (4, 2, 10)
