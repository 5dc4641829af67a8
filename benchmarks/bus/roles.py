"""The real coordinator among roles that compute nothing, but say all that the real ones say."""

import asyncio
import time

from benchmarks.bus.workload import GROUP_SIZE, GROUPS_PER_STEP, STEP_SIZE, Answers, rate_of
from tailrace.core.metrics import UpdateMetrics
from tailrace.core.plan import (
    Abilities,
    EnginePlan,
    Launch,
    Memory,
    ModelPlan,
    Placement,
    PolicyPlan,
    RunPlan,
)
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.records import DEFAULT_POLICY, Outcome, Payload, Score, Segment
from tailrace.core.updates import FileSource, WeightLayout, WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import AsyncLink, Link, Peer

SEQUENCES = 256
"""The default of an engine on a GPU."""
HEARTBEAT_S, PATIENCE_S = 0.25, 60.0
PROMPT, LAYOUT = Payload.of_ids(range(16)), WeightLayout("float32", ())
UPDATE = UpdateMetrics(**dict.fromkeys(UpdateMetrics.__struct_fields__, 0) | {"nonfinite": False})


def launch_of(folder, producers):
    """A run without a model and without an end. The staleness bound is the default."""
    recipe = {
        "model": {"name": "none"},
        "data": {"train": "arithmetic"},
        "reward": {"fn": "exact"},
        "rollout": {"group_size": GROUP_SIZE},
        "train": {"groups_per_step": GROUPS_PER_STEP},
    }
    engine = EnginePlan(kind="", abilities=Abilities(), on_update="keep", max_sequences=SEQUENCES)
    plan = PolicyPlan(
        recipe=load_recipe(recipe),
        model=ModelPlan("", "", {}, "float32", (), 0, 0, 0),
        lora=None,
        sends_adapter=False,
        engines=(engine,) * producers,
        placement=Placement(("cpu",), (("cpu",),) * producers, "collective", 1),
        memory=Memory(0, 0, 0, 0),
        warnings=(),
        evals=(),
        fingerprints={},
        rows=10_000,
        epochs=None,
        steps=10**9,
        lr=0,
        max_new_tokens=0,
        micro_batch_tokens=0,
        attention="blocks",
    )
    return Launch(RunPlan.of(plan), f"ipc://{folder}/bus", folder, folder, time.time())


class Producer:
    """A rollout worker whose engine answers at once."""

    def __init__(self, launch, index, tokens, segment_tokens):
        self._link = AsyncLink(launch.address, Peer("rollout", index))
        self._answers, self._version, self._done = Answers(tokens), 0, 0
        starts = range(0, 4 * tokens, 4 * segment_tokens)
        self._cuts = [slice(start, start + 4 * segment_tokens) for start in starts]

    async def run(self):
        link = self._link
        await link.send(m.WorkerReady(2 * SEQUENCES // GROUP_SIZE, [], 0, "flat", 1))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._beat())
            while True:
                match await link.receive():
                    case m.Assign(group, attempt):
                        tasks.create_task(self._generate(group.id, attempt))
                    case m.Fetch(_, update):
                        await link.send(m.Fetched(update.version))
                    case m.Switch(version):
                        self._version = version
                        await link.send(m.Switched(version))

    async def _beat(self):
        while True:
            await self._link.send(
                m.Heartbeat(SEQUENCES, 0, 0, self._done, self._done, 0, 0, 0, 0, 0)
            )
            await asyncio.sleep(HEARTBEAT_S)

    async def _generate(self, group, attempt):
        """As from an engine, each turn of the event loop brings one segment of each episode."""
        send = self._link.send
        answers = [self._answers[group * GROUP_SIZE + n] for n in range(GROUP_SIZE)]
        for sequence, cut in enumerate(self._cuts):
            for episode, (ids, logprobs, _) in enumerate(answers):
                if not sequence:
                    await send(m.Begin(group, attempt, episode, 0, DEFAULT_POLICY, PROMPT))
                segment = Segment(sequence, self._version, ids[cut], logprobs[cut])
                await send(m.Append(group, attempt, episode, 0, segment))
            await asyncio.sleep(0)
        for episode, answer in enumerate(answers):
            await send(m.Scored(group, attempt, episode, Outcome(Score(answer.reward), True)))
        self._done += 1


def produce(*arguments):
    async def serve():
        await Producer(*arguments).run()

    asyncio.run(serve())


def send_weights(launch):
    """Each version is offered, fetched and switched to, but has no tensors."""
    link = Link(launch.address, Peer("sender"))
    link.send(m.SenderReady())
    while True:
        order = link.receive()
        update = WeightUpdate(order.staged.version, LAYOUT, 0, FileSource(""))
        for engine in order.engines:
            link.send(m.Fetch(engine, update))
        link.send(m.Sent())


def consume(launch, tokens, seconds):
    """A trainer that checks what it is leased. Returns the trajectories a second."""
    link, answers, seen = Link(launch.address, Peer("trainer")), Answers(tokens), set()

    def ask(message):
        link.send(message)
        return link.receive(PATIENCE_S)

    def check(group):
        for number, episode in enumerate(group.episodes, group.id * GROUP_SIZE):
            (trajectory,) = episode.trajectories
            ids = b"".join([each.raw_tokens for each in trajectory.segments])
            logprobs = b"".join([each.raw_logprobs for each in trajectory.segments])
            answers.check(number, ids, logprobs, episode.reward)
            seen.add(number)

    def take_step(step):
        last = False
        while not last:
            lease = ask(m.Pull())
            for group in lease.groups:
                check(group)
            link.send(m.Working())
            last = lease.last
        if len(seen) != (step + 1) * STEP_SIZE:
            raise ValueError(f"step {step + 1} did not have {STEP_SIZE} new trajectories")
        if ask(m.Commit(UPDATE)).wanted:
            link.send(m.Staged(step + 1, "", LAYOUT, None))

    return rate_of(take_step, seconds)
