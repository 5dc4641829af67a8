"""The real coordinator, with a test in the place of the other roles."""

from msgspec.structs import replace

from tailrace.core.checkpoint import Snapshot
from tailrace.core.metrics import UpdateMetrics
from tailrace.core.plan import RunPlan
from tailrace.core.records import Outcome, Payload, Score, Segment
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.coordinator import Coordinator
from tailrace.dataflow.groups import PolicyStart
from tailrace.dataflow.journal import Journal
from tailrace.dataflow.policy import TRAINER
from tests.support.plans import plan_for

SENDER, REFERENCE = Peer("sender"), Peer("reference")
UPDATE = UpdateMetrics(
    **dict.fromkeys(UpdateMetrics.__struct_fields__, 0) | {"nonfinite": False},
)


def heartbeat(*first, **named):
    """With zero for each count that is not given."""
    names = m.Heartbeat.__struct_fields__
    return m.Heartbeat(**dict.fromkeys(names, 0) | dict(zip(names, first, strict=False)) | named)


def handle(coordinator, peer, message, now):
    """Has it hear one message, and returns those that it sends."""
    coordinator.hear(peer, [message], now)
    return coordinator.answer()


class Roles:
    def __init__(self, model, folder, wire=None, start=None, scoring=0, slots=4, **overrides):
        settings = {
            "engine__count": 2,
            "rollout__group_size": 2,
            "train__groups_per_step": 2,
            "staleness__bound": 0,
            "checkpoint__every": 0,
            "algorithm__filter": "equal_rewards",
        }
        self.run_dir = RunDir(folder)
        plan = replace(plan_for(model, **settings | overrides), scoring=scoring)
        start = start or Snapshot()
        self.coordinator = Coordinator(
            RunPlan.of(plan),
            [PolicyStart(plan, Journal(self.run_dir, plan, start.account), start)],
            now=0,
        )
        (self.policy,) = self.coordinator.policies
        self.assigned, self.leases, self.orders, self.now = [], [], [], 1
        self.say(SENDER, m.SenderReady())
        for index in range(2):
            self.say(Peer("rollout", index), m.WorkerReady(slots, [], 0, wire, 1))
        self.say(TRAINER, m.Pull())

    def say(self, peer, message):
        self._take(handle(self.coordinator, peer, message, self.now))

    def _take(self, outbox):
        for to, answer in outbox:
            if isinstance(answer, m.Assign):
                self.assigned.append((to, answer))
            elif isinstance(answer, m.Halt | m.Save | m.Export):
                self.orders.append(answer)
            elif isinstance(answer, m.Lease):
                self.leases.append(answer)
                if not answer.last:
                    self.say(TRAINER, m.Pull())
        counts = self.policy.ledger.counts
        assert sum(counts.values()) == self.policy.ledger.admitted
        assert len(self.policy.groups.store) == len(self.policy.ledger.entries)

    def wait(self, until):
        """Lets the time pass in ticks, as it does for a coordinator that is not suspended."""
        for now in range(self.now, until + 1):
            self.now = now
            for index in range(2):
                self.coordinator.hear(Peer("keepalive", index), [m.Working()], self.now)
            self._take(self.coordinator.tick(self.now))

    def generate(self, worker, assign, episode=0):
        head = assign.group.id, assign.attempt, episode, 0
        self.say(worker, m.Begin(*head, "policy", Payload.of_ids([1])))
        segment = Segment.of(0, 0, [7, 8], [-1, -1])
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
