"""Stand-ins for the roles, which check what the coordinator gives them."""

from collections import deque

from msgspec.structs import fields

from tailrace.core import checkpoint
from tailrace.core.metrics import EvalMetrics, UpdateMetrics
from tailrace.core.records import DEFAULT_POLICY, Outcome, Payload, Sampling, Score, Segment
from tailrace.core.rundir import unpublished
from tailrace.core.updates import FileSource, WeightLayout, WeightUpdate
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Channel, Peer
from tailrace.dataflow.wire import Codec
from tests.support.roles import heartbeat

CODEC, LAYOUT = Codec(), WeightLayout("float32", ())
UPDATE = UpdateMetrics(**dict.fromkeys(UpdateMetrics.__struct_fields__, 0) | {"nonfinite": False})


class Role:
    """It `hears` messages, and does one of its `tasks`, which are generators, a step at a time."""

    def __init__(self, world, peer):
        self.world, self.peer, self.rng = world, peer, world.rng
        self.up, self.down, self.tasks, self.unsent = deque(), deque(), [], []
        self.own_end, self.hub_end = Channel(CODEC), Channel(CODEC)
        self.frozen_until = 0
        world.roles[peer] = self

    def say(self, message):
        self.unsent.append(message)
        if self.rng.random() < 0.5:
            self.flush()

    def flush(self):
        messages, self.unsent = self.unsent, []
        for frames in self.own_end.pack(messages):
            self.world.carry(self, self.up, frames)


class Worker(Role):
    def __init__(self, world, peer):
        super().__init__(world, peer)
        self.wire = self.rng.choice([None, "flat", "sglang"])
        loaded = self.wire != "sglang"
        self.version, self.weights, self.spare = (0, 0, None) if loaded else (None, None, None)
        self.made, self.running, self.held = 0, {}, {}
        self.on_gpu, self.awaited = not world.plan.is_colocated, 0
        self.hosts = {peer.policy: self}
        for other in world.run_plan.trained[1:] if peer.policy == DEFAULT_POLICY else ():
            self.hosts[other.policy] = Worker(world, peer._replace(policy=other.policy))
        greeting = m.WorkerReady(self.rng.randint(1, 4), [], self.version, self.wire, 1, loaded)
        self.unsaid = None if self.on_gpu else greeting
        self.say(greeting if self.on_gpu else m.Asleep())

    def beat(self):
        if not self.unsaid:
            self.say(heartbeat(len(self.running), 0, 0, self.made, 0, 0))

    @property
    def is_held(self):
        return not self.on_gpu or self.version is None or self.version < self.awaited

    def hears(self, message):
        if not self.on_gpu and isinstance(message, m.Fetch | m.Switch):
            assert isinstance(message, m.Fetch) and self.world.coordinator._stop, "it is asleep"
            return
        match message:
            case m.Wake(version):
                assert not self.on_gpu
                self.on_gpu, self.awaited = True, version
                self.world.check_turns(self.peer.policy)
                if self.unsaid:
                    self.say(self.unsaid)
                    self.unsaid = None
            case m.Sleep():
                self.on_gpu = False
                self.say(m.Asleep())
            case m.Assign(group, attempt):
                self.running[group.id, attempt] = task = self.generate(group, attempt)
                self.tasks.append(task)
            case m.Recall(group, attempt):
                if task := self.running.pop((group, attempt), None):
                    self.tasks.remove(task)
                self.send_held([(group, attempt)])
                self.say(m.Returned(group, attempt))
            case m.Flush(version):
                assert version <= self.version
                self.send_held(list(self.held))
                self.say(m.Flushed(version))
            case m.Fetch(_, update):
                self.tasks.append(self.fetch(update))
            case m.Switch(version):
                assert self.spare[0] == version
                self.version, self.weights = self.spare
                self.say(m.Switched(version))
            case m.Evaluate(version, sets):
                self.tasks.append(self.evaluate(version, sets))

    def send_held(self, keys):
        for message in (each for key in keys for each in self.held.pop(key, ())):
            self.say(message)

    def fetch(self, update):
        yield
        if self.wire != "sglang" and self.world.chance(0.03):
            self.say(m.FetchFailed("damaged"))
            return
        self.spare = update.version, update.checksum
        if self.wire == "sglang":
            self.version, self.weights = self.spare
        self.say(m.Fetched(update.version))

    def evaluate(self, version, sets):
        for name in sets:
            yield from range(self.rng.randint(1, 6))
            while self.world.plan.is_colocated and self.is_held:
                yield
            assert self.version == version, "the evaluator was not pinned"
            result = {each.name: 0 for each in fields(EvalMetrics) if each.required}
            result |= {"name": name, "version": version, "sampling": Sampling(), "examples": []}
            self.say(m.Evaluated(EvalMetrics(**result), [], []))

    def generate(self, group, attempt):
        """Token `n` is the id of the weights that made it, and has the log-probability `n`."""
        for number, episode in enumerate(group.episodes):
            if episode.outcome:
                continue
            for turn, (policy, host) in enumerate(self.hosts.items()):
                head = group.id, attempt, number, turn
                stored = sum(count for _, count in episode.sampled(policy))
                self.say(m.Begin(*head, policy, Payload.of_ids([group.row])))
                for at in range(stored, self.world.length(group.id, number)):
                    yield
                    while self.world.plan.is_colocated and host.is_held:
                        yield
                    append = m.Append(*head, Segment.of(at, host.version, [host.weights], [at]))
                    self.held.setdefault(head[:2], []).append(append)
                    self.send_held([head[:2]] * (self.rng.random() < 0.5))
                    self.made += 1
                self.send_held([head[:2]])
            if self.world.chance(0.04):
                self.say(
                    m.Abandon(group.id, attempt, "error", "it failed", self.rng.random() < 0.5)
                )
                break
            score = (
                Score(None, {}, "error")
                if self.world.chance(0.05)
                else Score(self.rng.random(), {"other": -1})
            )
            self.say(m.Scored(group.id, attempt, number, Outcome(score, True)))
        del self.running[group.id, attempt]


class Sender(Role):
    def __init__(self, world, peer):
        super().__init__(world, peer)
        self.say(m.SenderReady(streams=self.rng.random() < 0.7 and not world.plan.is_colocated))

    def hears(self, order):
        version, weights, kept = self.world.staging[self.peer.policy]
        assert kept or order.stream, "the staging buffer is not whole"
        assert version == order.staged.version, "the staging buffer was overwritten"
        for engine in order.engines:
            self.say(m.Fetch(engine, WeightUpdate(version, LAYOUT, weights, FileSource(""))))
        self.say(m.Sent())


class Reference(Role):
    def __init__(self, world, peer):
        super().__init__(world, peer)
        self.say(m.Pull())

    def hears(self, order):
        for task in order.tasks:
            values = [Payload.of_floats(each.logprobs()) for each in task.group.trajectories()]
            self.say(m.StageResult(task.ticket, {"reference": values}))
        self.say(m.Pull())


class Saver(Role):
    def __init__(self, world, peer):
        super().__init__(world, peer)
        self.parts = []

    def hears(self, part):
        self.parts.append(part.data)
        if part.data:
            self.say(m.ReadState())


class Trainer(Role):
    def __init__(self, world, plan, history):
        """`history` has, for each version, the id of its weights and the tokens that made it."""
        super().__init__(world, Peer("trainer", policy=plan.policy))
        self.plan, self.run_dir = plan, world.run_dir.of(plan.policy)
        self.history, self.tokens, self.on_gpu = list(history), [], True
        self.saver = Saver(world, self.peer._replace(incarnation="saver"))
        self.say(m.Pull())

    def hears(self, order):
        version, world = len(self.history) - 1, self.world
        if m.needs_device(order):
            self.on_gpu = True
            world.check_turns(self.peer.policy)
        match order:
            case m.Sleep():
                self.on_gpu = False
                world.faults["handover"] += 1
                self.say(m.Asleep())
                return
            case m.Lease(_, groups, last, replays):
                assert order.version == version
                earlier = {token[0] for _, trained in self.history for token in trained}
                assert {token[0] for each in replays for token in self.check(each)} <= earlier
                world.faults["replayed"] += len(replays)
                self.tokens += (token for each in groups for token in self.check(each))
                if last:
                    self.history.append((world.new_id(), self.tokens))
                    self.tokens = []
                    self.say(m.Commit(UPDATE))
                    return
            case m.StageWeights(True):
                world.staging[self.peer.policy] = version, self.history[-1][0], order.keep
                staged = m.Staged(version, "", LAYOUT, None)
                if order.stream:
                    self.say(m.Streaming(staged, m.Stream("", "")))
                self.say(staged)
            case m.Save():
                assert order.version == version
                self.tasks.append(self.save(order, list(self.history)))
            case m.Export(final):
                if final:
                    unpublished(self.run_dir.final).mkdir(exist_ok=True)
                self.say(m.Exported())
            case m.Halt():
                self.say(m.Halted())
        self.say(m.Pull())

    def check(self, group):
        """Returns the group, episode and place of each token that the policy's loss takes."""
        version, recipe, trained = len(self.history) - 1, self.plan.recipe, []
        has_windows = recipe.staleness.straggler == "bootstrap"
        for number, episode in enumerate(group.episodes):
            if has_windows and not episode.trajectories:
                continue
            (each,) = episode.trajectories
            self.world.faults["window"] += not episode.outcome
            assert each.policy == self.plan.policy
            assert episode.reward is None or (episode.reward < 0) == (each.policy != DEFAULT_POLICY)
            is_whole = len(each.tokens()) == self.world.length(group.id, number)
            assert is_whole if episode.outcome else has_windows, "tokens were lost"
            rows = zip(each.tokens(), each.versions(), each.logprobs(), strict=True)
            for at, (weights, made_by, logprob) in enumerate(rows):
                if made_by is None:
                    assert recipe.staleness.straggler == "mask"
                    continue
                assert logprob == at, "tokens are out of order"
                assert weights == self.history[made_by][0], "a rolled-back token is trained"
                if at >= each.trained and (episode.reward is not None or not episode.outcome):
                    assert 0 <= version - made_by <= recipe.staleness.bound, "the bound is broken"
                    trained.append((group.id, number, at))
            if recipe.algorithm.kl_coef and not (self.plan.is_colocated or has_windows):
                assert each.column("reference").floats() == [
                    x for x in each.logprobs() if x is not None
                ]
        assert trained or has_windows
        return trained

    def save(self, order, history):
        run_dir, parts = self.run_dir, self.saver.parts
        folder = checkpoint.next_checkpoint(run_dir, order.version)
        unpublished(folder).mkdir(parents=True)
        yield from range(self.rng.randint(0, 4))
        parts.clear()
        self.saver.say(m.ReadState())
        while b"" not in parts:
            yield
        checkpoint.publish(run_dir, folder, parts, keep=2, healthy=order.healthy)
        self.world.saved[folder] = history
        self.say(m.Saved())
