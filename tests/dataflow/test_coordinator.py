"""The real coordinator, with the test in the place of the other roles."""

import json
import re

import pytest

from tailrace.core.records import Outcome, Payload, Score, Segment
from tailrace.core.rundir import unpublished
from tailrace.core.updates import WeightLayout
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.policy import TRAINER
from tests.support.roles import REFERENCE, SENDER, UPDATE, Roles, handle, heartbeat


@pytest.mark.parametrize("way", ["filtered", "reward_failed", "error", "timeout", "cancelled"])
def test_a_lost_group_is_replaced_exactly_once_and_the_step_ends(tiny, tmp_path, way):
    roles = Roles(tiny(), tmp_path)
    assert {worker.number for worker, _ in roles.assigned} == {0, 1}
    for _ in range(2):
        roles.lose(*roles.assigned[0], way)
    assert len(roles.assigned) == 3
    for each in roles.assigned[1:]:
        roles.complete(*each)
    assert [group.id for lease in roles.leases for group in lease.groups] == [1, 2]
    assert roles.leases[-1].last
    roles.say(TRAINER, m.Commit(UPDATE))
    lines = [json.loads(line) for line in roles.run_dir.groups.read_text().splitlines()]
    assert [(line["state"], line.get("reason")) for line in lines] == [
        ("dropped", way),
        ("committed", None),
        ("committed", None),
    ]
    step = json.loads(roles.run_dir.metrics.read_text())
    assert (step["reward_mean"], step["trained_tokens"], step["dropped_groups"]) == (0.5, 8, 1)
    assert step["reward_mean_unfiltered"] == pytest.approx(4 / 6 if way == "filtered" else 0.5)


def test_a_retry_continues_from_the_stored_tokens_a_bounded_number_of_times(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path, rollout__retries=2)
    worker, first = roles.assigned[0]
    roles.generate(worker, first)
    for attempt in (1, 2):
        roles.say(worker, m.Abandon(0, attempt, "error", "busy", retry=True))
        worker, again = roles.assigned[-1]
        assert (again.group.id, again.attempt) == (0, attempt + 1)
        assert again.group.episodes[0].trajectories[0].tokens() == [7, 8]
    roles.complete(worker, first)
    assert roles.leases == [], "an earlier attempt must not be able to write"
    roles.say(worker, m.Abandon(0, 3, "error", "busy", retry=True))
    assert roles.coordinator.status().lead.totals.drops == {"error": 1}


@pytest.mark.parametrize(("way", "cause"), [("filtered", "every reward"), ("error", "cause 0")])
def test_lasting_drops_fail_the_run_with_the_first_cause_and_the_counts(tiny, tmp_path, way, cause):
    roles = Roles(tiny(), tmp_path, rollout__max_drops_in_a_row=5)
    for each in roles.assigned:
        roles.lose(*each, way)
    failure = roles.coordinator.status().failure
    assert re.match(f"5 groups in a row .*5 {way}.*first cause: .*{cause}", failure)
    assert roles.orders == [m.Halt()]


@pytest.mark.parametrize(
    ("reached", "stage"),
    [
        (0, "rollout: generating 2 groups on engine 0, 1"),
        (1, "reward: scoring 3 samples"),
        (2, "trainer: training step 1"),
        (3, "weights: sending version 1"),
    ],
)
def test_a_stall_names_its_stage(tiny, tmp_path, reached, stage):
    roles = Roles(tiny(), tmp_path, run__stall_timeout_s=10)
    if reached == 1:
        roles.say(Peer("rollout", 0), heartbeat(0, 0, 3, 0, 0, 0))
    if reached >= 2:
        for each in roles.assigned:
            roles.complete(*each)
    if reached == 3:
        roles.say(TRAINER, m.Commit(UPDATE))
        roles.say(TRAINER, m.Staged(1, "", WeightLayout("float32", ()), None))
        roles.say(TRAINER, m.Pull())
    roles.wait(5)
    assert roles.coordinator.status().failure == ""
    roles.wait(12)
    assert roles.coordinator.status().failure.endswith(f"stalled in {stage}")
    roles.wait(13)
    assert (roles.coordinator.phase == "stopped") == (reached == 2), "a live trainer gets to save"


@pytest.mark.parametrize("seeming", ["reward", "weights"])
def test_a_stall_is_put_down_to_a_silent_worker_until_it_is_heard(tiny, tmp_path, seeming):
    roles = Roles(tiny(), tmp_path)
    if seeming == "weights":
        for each in roles.assigned:
            roles.complete(*each)
        for message in (
            m.Commit(UPDATE),
            m.Staged(1, "", WeightLayout("float32", ()), None),
            m.Pull(),
        ):
            roles.say(TRAINER, message)
    load = heartbeat(0, 0, int(seeming == "reward"), 0, 0, 0)
    roles.say(Peer("rollout", 1), load)
    for now in range(1, 11):
        handle(roles.coordinator, Peer("rollout", 0), heartbeat(0, 0, 0, 0, 0, 0), now)
        roles.coordinator.tick(now)
    status = roles.coordinator.status().lead
    assert (status.blocking_stage, status.stages["rollout"]) == (
        "rollout",
        "no heartbeat from engine 1",
    )
    handle(roles.coordinator, Peer("rollout", 1), load, now=10)
    assert roles.coordinator.status().lead.blocking_stage == seeming


def test_slow_scoring_is_progress_and_a_finished_run_cannot_stall(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path, run__stall_timeout_s=10, train__steps=1)
    for scored in range(5):
        handle(
            roles.coordinator, Peer("rollout", 0), heartbeat(0, 0, 9, 0, scored, 0), now=8 * scored
        )
        roles.wait(8 * scored + 7)
    for each in roles.assigned:
        roles.complete(*each)
    unpublished(roles.run_dir.final).mkdir()
    for message in (m.Commit(UPDATE), m.Pull(), m.Exported()):
        roles.say(TRAINER, message)
    roles.wait(60)
    status = roles.coordinator.status()
    assert (status.phase, status.failure, roles.run_dir.final.exists()) == ("done", "", True)


def test_a_stop_reaches_the_trainer_in_mid_step_and_a_commit_that_crosses_it_counts(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path)
    for each in roles.assigned:
        roles.complete(*each)
    roles.say(Peer("command"), m.Stop())
    assert roles.orders == [m.Halt()]
    for message in (m.Commit(UPDATE), m.Halted(), m.Pull(), m.Saved(), m.Exported()):
        roles.say(TRAINER, message)
    _, save, export = roles.orders
    assert (save.version, export) == (1, m.Export(final=False))
    assert roles.coordinator.status().phase == "stopped"


@pytest.mark.parametrize("order", ["sent fetched", "fetched sent", "fetched switched sent"])
def test_draining_an_engine_in_mid_broadcast_costs_no_other_role(tiny, tmp_path, order):
    roles, worker = Roles(tiny(), tmp_path, wire="flat"), Peer("rollout", 1)
    for each in roles.assigned:
        roles.complete(*each)
    for message in (m.Commit(UPDATE), m.Staged(1, "", WeightLayout("float32", ()), None), m.Pull()):
        roles.say(TRAINER, message)
    roles.say(Peer("command"), m.GetWorkerState(1, drain=True))
    events = {
        "sent": (SENDER, m.Sent()),
        "fetched": (worker, m.Fetched(1)),
        "switched": (worker, m.Switched(1)),
    }
    for name in order.split():
        assert not roles.policy.membership.losses
        roles.say(*events[name])
    if order == "fetched sent":
        roles.say(*events["switched"])
    assert {peer: loss.cause for peer, loss in roles.policy.membership.losses.items()} == {
        worker: ""
    }


def test_a_group_waits_for_the_reference_stage_whose_stall_is_named(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path, algorithm__kl_coef=0.1, run__stall_timeout_s=10)
    for each in roles.assigned:
        roles.complete(*each)
    assert roles.leases == []
    stages = roles.coordinator.status().lead.stages
    assert stages["reference"] == "computing for 2 groups"
    ((peer, order),) = handle(roles.coordinator, REFERENCE, m.Pull(), now=1)
    assert (peer, [task.group.id for task in order.tasks]) == (REFERENCE, [0, 1])
    roles.say(
        REFERENCE,
        m.StageResult(
            order.tasks[1].ticket, {"reference": [Payload.of_floats([-n, -n]) for n in (2, 3)]}
        ),
    )
    ((group,),) = [lease.groups for lease in roles.leases]
    assert group.episodes[1].trajectories[0].column("reference").floats() == [-3, -3]
    roles.wait(15)
    assert "stalled in reference" in roles.coordinator.status().failure


def test_groups_survive_resumes_that_move_the_reference_out_of_the_trainer_and_back(tiny, tmp_path):
    keys = {"algorithm__kl_coef": 0.1, "replay__ratio": 1, "staleness__bound": 3}
    first = Roles(tiny(), tmp_path, train__ranks=2, **keys)
    for each in first.assigned[:4]:
        first.complete(*each)
    first.say(TRAINER, m.Commit(UPDATE))
    start = first.policy.groups.snapshot()
    assert len(start.replayable) == 2

    def ids(lease):
        return sorted(each.id for each in lease.groups), sorted(each.id for each in lease.replays)

    second = Roles(tiny(), tmp_path, start=start, **keys)
    ((_, order),) = handle(second.coordinator, REFERENCE, m.Pull(), now=1)
    assert len(order.tasks) == 4
    column = {"reference": [Payload.of_floats([-2, -2])] * 2}
    for task in reversed(order.tasks):
        assert second.policy.groups.lease() is None
        second.say(REFERENCE, m.StageResult(task.ticket, column))
    lease = second.policy.groups.lease()
    assert sorted(each.id for each in lease.groups + lease.replays) == sorted(
        assign.group.id for _, assign in first.assigned[:4]
    )
    trajectories = [t for each in lease.groups + lease.replays for t in each.trajectories()]
    assert all(each.column("reference").floats() == [-2, -2] for each in trajectories)

    start = second.policy.groups.snapshot()
    third = Roles(tiny(), tmp_path, start=start, train__ranks=2, **keys)
    assert ids(third.policy.groups.lease()) == ids(lease)


@pytest.mark.parametrize(
    ("beats", "cause"), [(False, "no heartbeat for 20"), (True, "no token for 300")]
)
def test_a_silent_worker_or_a_hung_engine_loses_its_group_to_another(tiny, tmp_path, beats, cause):
    roles = Roles(tiny(), tmp_path)
    worker, assign = roles.assigned[0]
    roles.generate(worker, assign)
    orders = []
    for now in range(1, 305):
        if beats:
            handle(roles.coordinator, worker, heartbeat(2, 0, 0, 0, 0, 0), now)
        handle(roles.coordinator, Peer("rollout", 1), heartbeat(2, 0, 0, now, 0, 0), now)
        orders += roles.coordinator.tick(now)
    (loss,) = roles.coordinator.status().losses
    assert (loss.index, cause in loss.cause) == (0, True)
    ((other, again),) = orders
    assert (other.number, again.group.episodes[0].trajectories[0].tokens()) == (1, [7, 8])


def writes_of(assign, episode, reward):
    head = assign.group.id, assign.attempt, episode
    return [
        m.Begin(*head, 0, "policy", Payload.of_ids([1])),
        *(m.Append(*head, 0, Segment.of(sequence, 0, [7, 8], [-1, -1])) for sequence in range(3)),
        m.Scored(*head, Outcome(Score(reward), True)),
    ]


def test_what_is_heard_together_is_answered_once_with_its_tokens_on_disk(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path)
    for worker, assign in roles.assigned:
        roles.coordinator.hear(worker, writes_of(assign, 0, 0.0) + writes_of(assign, 1, 1.0), now=1)
    ((peer, lease),) = roles.coordinator.answer()
    assert (peer, [group.id for group in lease.groups], lease.last) == (TRAINER, [0, 1], True)
    assert lease.groups[1].episodes[1].trajectories[0].tokens() == [7, 8] * 3
    assert roles.run_dir.generated() == 24


def test_the_tokens_of_a_group_are_counted_on_disk_before_its_line_is_written(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path)
    worker, assign = roles.assigned[0]
    roles.coordinator.hear(worker, writes_of(assign, 0, 1.0) + writes_of(assign, 1, 1.0), now=1)
    assert json.loads(roles.run_dir.groups.read_text())["dropped_tokens"] == 12
    assert roles.run_dir.generated() == 12


def test_a_worker_that_is_given_up_in_mid_packet_is_heard_no_further(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path)
    worker, assign = roles.assigned[0]
    before, after = writes_of(assign, 0, 0.0), writes_of(assign, 1, 1.0)
    scoring = heartbeat(0, 0, 3, 0, 0, 0)
    roles.coordinator.hear(worker, [*before, scoring, m.Gap(), *after, scoring], now=1)
    _noted, (other, again) = roles.coordinator.answer()
    assert (other.number, [each.length for each in again.group.episodes]) == (1, [6, 0])
    assert roles.coordinator.status().lead.stages["reward"] == "idle"


def test_an_engine_is_given_as_many_groups_as_it_last_had_slots_for(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path, train__groups_per_step=64)
    ledger, worker = roles.policy.ledger, Peer("rollout", 0)

    def announce(slots):
        roles.say(worker, heartbeat(0, 0, 0, 0, 0, 0, slots=slots))
        roles.coordinator.tick(roles.now)

    announce(6)
    assert (ledger.running_on(0), ledger.running_on(1)) == (6, 4)
    announce(2)
    for to, assign in [each for each in roles.assigned if each[0].number == 0][:3]:
        roles.complete(to, assign)
    assert ledger.running_on(0) == 3


@pytest.mark.parametrize(
    ("name", "lengths"),
    [("Reference", (2, 2)), ("reference", (2, 3)), ("reference", (1, 2)), ("reference", (2,))],
)
def test_a_stages_result_that_does_not_fit_the_tokens_ends_the_run(tiny, tmp_path, name, lengths):
    roles = Roles(tiny(), tmp_path, algorithm__kl_coef=0.1)
    roles.complete(*roles.assigned[0])
    ((_, batch),) = handle(roles.coordinator, REFERENCE, m.Pull(), now=1)
    arrays = [Payload.of_floats([-1] * each) for each in lengths]
    roles.say(REFERENCE, m.StageResult(batch.tasks[0].ticket, {name: arrays}))
    status = roles.coordinator.status()
    assert status.failure.startswith("the stage reference must return the column 'reference'")
    assert (status.fatal, roles.leases) == (True, [])
