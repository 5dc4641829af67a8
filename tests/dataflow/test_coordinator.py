"""The real coordinator, with the test in the place of the other roles."""

import json

import pytest

from tailrace.core.errors import RunError
from tailrace.core.metrics import UpdateMetrics
from tailrace.core.records import Outcome, Payload, Score, Segment, WeightLayout
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.coordinator import SENDER, TRAINER, Coordinator
from tailrace.dataflow.journal import Journal
from tests.support.plans import plan_for

UPDATE = UpdateMetrics(
    **dict.fromkeys(UpdateMetrics.__struct_fields__, 0) | {"nonfinite": False},
)


class Roles:
    def __init__(self, model, folder, **overrides):
        settings = {
            "engine__count": 2,
            "rollout__group_size": 2,
            "train__groups_per_step": 2,
            "staleness__bound": 0,
            "algorithm__filter": "equal_rewards",
        }
        self.run_dir = RunDir(folder)
        plan = plan_for(model, **settings | overrides)
        self.coordinator = Coordinator(plan, Journal(self.run_dir, "file"), now=0)
        self.assigned, self.leases = [], []
        self.say(SENDER, m.SenderReady())
        for index in range(2):
            self.say(Peer("rollout", index), m.WorkerReady(4, []))
        self.say(TRAINER, m.Pull())

    def say(self, peer, message):
        for to, answer in self.coordinator.handle(peer, message, now=1):
            if isinstance(answer, m.Assign):
                self.assigned.append((to, answer))
            elif isinstance(answer, m.Lease):
                self.leases.append(answer)
                if not answer.last:
                    self.say(TRAINER, m.Pull())
        counts = self.coordinator.ledger.counts
        assert sum(counts.values()) == self.coordinator.ledger.admitted
        assert len(self.coordinator.store) == len(self.coordinator.ledger.entries)

    def generate(self, worker, assign, episode=0):
        head = assign.group.id, assign.attempt, episode, 0
        self.say(worker, m.Begin(*head, "policy", Payload.of_ids([1])))
        segment = Segment(0, 0, Payload.of_ids([7, 8]), Payload.of_floats([-1, -1]))
        self.say(worker, m.Append(*head, segment))

    def complete(self, worker, assign, rewards=(0.0, 1.0)):
        for episode, reward in enumerate(rewards):
            self.generate(worker, assign, episode)
            score = Score(reward, {}, "error" if reward is None else None, "it raised")
            self.say(
                worker, m.Scored(assign.group.id, assign.attempt, episode, Outcome(score, True))
            )

    def lose(self, worker, assign, way):
        if way == "filtered":
            self.complete(worker, assign, (1.0, 1.0))
        elif way == "reward_failed":
            self.complete(worker, assign, (None, None))
        else:
            detail = f"cause {assign.group.id}"
            self.say(worker, m.Abandon(assign.group.id, assign.attempt, way, detail, False))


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
    assert roles.coordinator.status().totals.drops == {"error": 1}


@pytest.mark.parametrize(("way", "cause"), [("filtered", "every reward"), ("error", "cause 0")])
def test_lasting_drops_fail_the_run_with_the_first_cause_and_the_counts(tiny, tmp_path, way, cause):
    roles = Roles(tiny(), tmp_path, rollout__max_drops_in_a_row=5)
    with pytest.raises(RunError, match=f"5 groups in a row .*5 {way}.*first cause: .*{cause}"):
        for each in roles.assigned:
            roles.lose(*each, way)


def test_a_stall_names_its_stage(tiny, tmp_path):
    roles = Roles(tiny(), tmp_path, run__stall_timeout_s=10)

    def stalled(pattern):
        roles.coordinator.check_progress(now=5)
        with pytest.raises(RunError, match=f"stalled in {pattern}"):
            roles.coordinator.check_progress(now=12)

    stalled("rollout: generating 2 groups on engine 0, 1")
    roles.say(Peer("rollout", 0), m.Load(0, 0, 3, 0, 0))
    stalled("reward: scoring 3")
    roles.say(Peer("rollout", 0), m.Load(0, 0, 0, 0, 0))
    for each in roles.assigned:
        roles.complete(*each)
    stalled("trainer: training step 1")
    roles.say(TRAINER, m.Commit(UPDATE))
    roles.say(TRAINER, m.Staged(1, "", WeightLayout("float32", ())))
    roles.say(TRAINER, m.Pull())
    stalled("weights: sending version 1")
