import random

from tailrace.core.checkpoint import Snapshot
from tailrace.staleness.versions import Versions


def make_versions(engines, intervals, streams=False):
    """`engines` are (audience, the version it starts with)."""
    versions = Versions(intervals, Snapshot())
    versions.streams = streams
    for index, (audience, serving) in enumerate(engines):
        join(versions, index, audience, serving)
    return versions


def join(versions, index, audience, serving=None):
    probes = 2 * (serving is None)
    versions.joined(index, audience, audience not in ("sglang", "vllm"), serving, probes)


def settle(versions):
    """Obeys until nothing moves, except in evaluating. Returns the stagings and sends, in words."""
    done = []
    while commands := versions.advance(can_stage=versions.wants_staging(generating=True)):
        for command in commands:
            how = "buffer"
            if command.kind == "stage":
                done.append(f"stage {command.version}{' keep' * command.keep}")
                done[-1] += " probe" * command.probe
                command, how = versions.streaming() or command, "stream"
                versions.staged()
            if command.kind == "send":
                done.append(f"{how} to {' '.join(map(str, command.engines))}")
                versions.sent()
                for engine in command.engines:
                    versions.fetched(engine, command.version)
            elif command.kind == "switch":
                versions.switched(*command.engines, command.version)
    return done


def step(versions, version):
    versions.published(version, last=False)
    return settle(versions)


def play(seed):
    """Trainer, sender and engines answer the commands in a random order."""
    rng = random.Random(seed)
    files = rng.random() < 0.5
    choices = (
        [(None, 0), (None, None)] if files else [("flat", 0), ("sglang", None), ("vllm", None)]
    )
    kinds, steps = rng.choices(choices, k=rng.randint(1, 4)), rng.randint(1, 9)
    intervals = {"often": rng.randint(1, 3), "ends": 0}
    versions = make_versions(kinds, intervals, streams=rng.random() < 0.7)
    serving = [-1 if version is None else 0 for _, version in kinds]
    spare, evaluated = [None] * len(kinds), []
    waiting = versions.wants_staging(generating=True)
    pending = [] if waiting else [("train", 1, None)]
    while True:
        for command in versions.advance(can_stage=waiting):
            if command.kind == "stage":
                waiting, staged = False, command
            if command.kind == "send":
                assert (staged.version, staged.keep) == (command.version, True)
                pending += [("fetch", command.version, engine) for engine in command.engines]
            who = command.sets or command.engines[:1] or [None]
            pending += [(command.kind, command.version, each) for each in who]
        if files:
            assert sum(each[0] == "switch" for each in pending) <= 1, "engines load one by one"
        if not pending:
            return steps, intervals, serving, evaluated, versions
        kind, version, who = pending.pop(rng.randrange(len(pending)))
        if kind == "train":
            versions.published(version, last=version == steps)
            waiting = versions.wants_staging(generating=True)
        elif kind == "stage":
            assert not any(each[0] == "send" for each in pending)
            if staged.engines:
                assert versions.streaming().engines == staged.engines
                pending += [
                    ("send", version, None),
                    *(("fetch", version, n) for n in staged.engines),
                ]
            versions.staged()
            pending += [("train", version + 1, None)] * (version < steps)
        elif kind == "send":
            versions.sent()
        elif kind == "fetch":
            spare[who] = version
            if kinds[who][0] in ("sglang", "vllm"):
                serving[who] = version
            versions.fetched(who, version)
        elif kind == "switch":
            assert spare[who] == version >= serving[who]
            serving[who] = version
            versions.switched(who, version)
        else:
            assert serving[-1] == version
            evaluated.append((who, version))
            versions.evaluated(who)


def test_every_due_version_is_evaluated_once_on_a_pinned_engine_and_nothing_deadlocks():
    for seed in range(3000):
        steps, intervals, serving, evaluated, versions = play(seed)
        often = {*range(0, steps, intervals["often"]), steps}
        expected = [("ends", 0), ("ends", steps), *(("often", v) for v in sorted(often))]
        assert sorted(evaluated) == expected, seed
        assert set(serving) == {steps}, seed
        assert not versions.due, seed


def test_a_server_that_evaluates_holds_up_no_other_and_then_gets_the_newest_version():
    versions = make_versions([("sglang", None)] * 3, {"long": 0}, streams=True)
    assert settle(versions) == ["stage 0 keep probe", "stream to 0 1", "buffer to 2"]
    for version in (1, 2, 3):
        assert step(versions, version) == [f"stage {version} keep probe", "stream to 0 1"]
    versions.evaluated("long")
    assert settle(versions) == ["buffer to 2"]
    assert step(versions, 4) == ["stage 4 keep", "stream to 0 1", "buffer to 2"]


def test_a_version_is_kept_and_probed_only_for_an_engine_that_needs_it():
    versions = make_versions([("vllm", None)] * 2, {}, streams=True)
    assert settle(versions) == ["stage 0 keep probe", "stream to 0 1"]
    assert step(versions, 1) == ["stage 1 keep probe", "stream to 0 1"]
    assert step(versions, 2) == ["stage 2", "stream to 0 1"]
    join(versions, 2, None, 0)
    assert settle(versions) == ["stage 2 keep", "buffer to 2"]
    join(versions, 3, "vllm")
    assert settle(versions) == ["stage 2 keep probe", "stream to 3"]
    assert step(versions, 3) == ["stage 3 keep probe", "stream to 0 1 3", "buffer to 2"]


def test_a_stream_whose_sender_is_lost_is_staged_again():
    versions = make_versions([("flat", 0)], {}, streams=True)
    versions.published(1, last=False)
    (command,) = versions.advance(can_stage=True)
    assert (command.engines, command.keep) == ((0,), False)
    versions.sender_left()
    assert versions.streaming() is None
    assert settle(versions) == [], "the trainer is still gathering"
    versions.staged()
    assert settle(versions) == ["stage 1", "stream to 0"]


def test_a_version_that_cannot_be_sent_yet_waits_whole_in_the_buffer():
    versions = make_versions([("flat", 0)], {}, streams=True)
    versions.published(1, last=False)
    (command,) = versions.advance(can_stage=True, can_send=False)
    assert (command.engines, command.keep) == ((), True)
    versions.staged()
    assert settle(versions) == ["buffer to 0"]


def test_a_version_that_no_engine_needs_is_not_sent():
    versions = make_versions([(None, 0)], {})
    versions.published(1, last=True)
    assert not versions.wants_staging(generating=False)


def test_engines_that_read_files_switch_one_at_a_time_unless_they_are_colocated():
    def switches(together):
        versions = make_versions([(None, 0)] * 8, {})
        versions.switches_together = together
        for index in range(8):
            versions.fetched(index, 1)
        return len(versions.advance(can_stage=False))

    assert (switches(False), switches(True)) == (1, 8)
