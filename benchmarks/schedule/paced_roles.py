"""Roles that speak to a real coordinator, and sleep where the cost model says that they compute.

The worker goes a decode step at a time, and shares no code with the simulator's engine.
"""

import time
from collections import deque
from dataclasses import dataclass

import msgspec

from tailrace.core.metrics import SampleLine, UpdateMetrics
from tailrace.core.records import DEFAULT_POLICY, Outcome, Passage, Payload, Score, Segment
from tailrace.core.rundir import RunDir, write_json
from tailrace.core.updates import FileSource, WeightLayout, WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer, peer_of
from tailrace.monitoring.progress import Overview
from tailrace.simulator.scenario import Lengths

LAYOUT = WeightLayout("float32", ())
UPDATE = UpdateMetrics(**dict.fromkeys(UpdateMetrics.__struct_fields__, 0) | {"nonfinite": False})
HEARTBEAT_S = 0.25


@dataclass
class Sequence:
    group: int
    attempt: int
    episode: int
    missing: int
    segments: int
    unsent: int = 0


class Worker:
    def __init__(self, launch, index, scenario, seed):
        self.link = Link(launch.address, peer_of(launch, "rollout", index))
        self.scenario, self.lengths = scenario, Lengths(scenario, seed)
        self.segment_tokens = launch.plan.recipe.rollout.segment_tokens
        self.running, self.queue = [], deque()
        self.version = self.steps = 0
        self.due = self.beat_at = 0.0

    def run(self):
        self.link.send(m.WorkerReady(self.scenario.slots, [], 0, "flat", 1))
        while True:
            idle = not (self.running or self.queue)
            if idle:
                self.link.ready(HEARTBEAT_S)
                self.due = time.monotonic()
            while self.link.ready(0):
                self.obey(self.link.receive())
            if self.running or self.queue:
                self.decode()
            if time.monotonic() > self.beat_at or idle == bool(self.running or self.queue):
                self.beat_at = time.monotonic() + HEARTBEAT_S
                self.link.send(
                    m.Heartbeat(len(self.running), len(self.queue), 0, self.steps, 0, 0, 0, 0, 0, 0)
                )

    def spend(self, seconds):
        """Until a deadline, so that what each sleep overshoots does not add up."""
        self.due += seconds
        time.sleep(max(0.0, self.due - time.monotonic()))

    def obey(self, order):
        match order:
            case m.Assign(group, attempt):
                for number, episode in enumerate(group.episodes):
                    if not episode.outcome:
                        self.begin(group.id, attempt, number, episode)
            case m.Recall(group, attempt):
                self.flush(each for each in self.running if each.group == group)
                self.running = [each for each in self.running if each.group != group]
                self.queue = deque(each for each in self.queue if each.group != group)
                self.link.send(m.Returned(group, attempt))
            case m.Fetch(_, update):
                self.link.send(m.Fetched(update.version))
            case m.Switch(version):
                self.flush(self.running)
                self.spend(self.scenario.update_s * self.scenario.pause_share)
                self.version = version
                self.link.send(m.Switched(version))

    def begin(self, group, attempt, number, episode):
        self.link.send(m.Begin(group, attempt, number, 0, DEFAULT_POLICY, Payload.of_ids([0])))
        missing = self.lengths[group][number] - episode.length
        self.queue.append(Sequence(group, attempt, number, missing, len([*episode.sampled()])))

    def decode(self):
        scenario = self.scenario
        while self.queue and len(self.running) < scenario.max_sequences:
            self.running.append(self.queue.popleft())
        self.spend((scenario.decode_ms + scenario.sequence_ms * len(self.running)) / 1000)
        self.steps += 1
        for each in self.running:
            each.missing, each.unsent = each.missing - 1, each.unsent + 1
            if not each.missing or each.unsent == self.segment_tokens:
                self.flush([each])
            if not each.missing:
                self.score(each)
        self.running = [each for each in self.running if each.missing]

    def score(self, each):
        passages = [Passage("", self.version, self.lengths[each.group][each.episode])]
        line = SampleLine(0, 0, 0, "", "", passages, None, {}, finished=True, failure="")
        readable = Payload.of_json(msgspec.json.encode(line))
        outcome = Outcome(Score(float(each.episode)), finished=True, readable=readable)
        self.link.send(m.Scored(each.group, each.attempt, each.episode, outcome))

    def flush(self, sequences):
        for each in sequences:
            if each.unsent:
                zeros = bytes(4 * each.unsent)
                segment = Segment(each.segments, self.version, zeros, zeros)
                self.link.send(m.Append(each.group, each.attempt, each.episode, 0, segment))
                each.segments, each.unsent = each.segments + 1, 0


def run_worker(launch, index, scenario, seed):
    Worker(launch, index, scenario, seed).run()


def run_sender(launch, scenario):
    link = Link(launch.address, peer_of(launch, "sender", 0))
    link.send(m.SenderReady())
    while order := link.receive():
        time.sleep(scenario.update_s * (1 - scenario.pause_share))
        update = WeightUpdate(order.staged.version, LAYOUT, 0, FileSource(""))
        for engine in order.engines:
            link.send(m.Fetch(engine, update))
        link.send(m.Sent())


def run_trainer(launch, scenario, ranks):
    """One process for all ranks, as only the first is on the bus. It ends with the last step."""
    link, version, train_s = Link(launch.address, Peer("trainer")), 0, 0.0
    link.send(m.Pull())
    while True:
        match link.receive():
            case m.Lease(_, groups, last):
                tokens = sum(episode.length for group in groups for episode in group.episodes)
                began = time.monotonic()
                time.sleep(tokens / (ranks * scenario.train_tokens_per_s))
                train_s += time.monotonic() - began
                if last:
                    link.send(m.Commit(msgspec.structs.replace(UPDATE, train_s=train_s)))
                    version, train_s = version + 1, 0.0
                    continue
            case m.StageWeights(wanted=True):
                time.sleep(scenario.publish_s)
                link.send(m.Staged(version, "", LAYOUT, None))
            case m.Export():
                write_status(launch)
                return
        link.send(m.Pull())


def write_status(launch):
    """The coordinator's totals, as `tailrace train` leaves them."""
    link = Link(launch.address, Peer("command"))
    link.send(m.Watch())
    totals = link.receive().status.lead.totals
    overview = Overview(phase="done", started_at=0, updated_at=0, counters=totals)
    write_json(RunDir(launch.run_dir).status, overview)
