import random

from tailrace.core.checkpoint import Snapshot
from tailrace.staleness.versions import Versions


def make_versions(engines, intervals):
    """`engines` are (audience, the version it starts with)."""
    versions = Versions(intervals, Snapshot())
    for index, (audience, serving) in enumerate(engines):
        versions.joined(index, audience, audience not in ("sglang", "vllm"), serving)
    return versions


def play(seed):
    """Trainer, sender and engines answer the commands in a random order."""
    rng = random.Random(seed)
    files = rng.random() < 0.5
    choices = (
        [(None, 0), (None, None)] if files else [("flat", 0), ("sglang", None), ("vllm", None)]
    )
    kinds, steps = rng.choices(choices, k=rng.randint(1, 4)), rng.randint(1, 9)
    intervals = {"often": rng.randint(1, 3), "ends": 0}
    versions = make_versions(kinds, intervals)
    serving = [-1 if version is None else 0 for _, version in kinds]
    spare, evaluated = [None] * len(kinds), []
    waiting = versions.wants_staging(generating=True)
    pending = [] if waiting else [("train", 1, None)]
    while True:
        for command in versions.advance(can_stage=waiting):
            if command.kind == "send":
                pending += [("fetch", command.version, engine) for engine in command.engines]
            waiting &= command.kind != "stage"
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
    versions, sends = make_versions([("sglang", None)] * 2, {"long": 0}), []

    def settle():
        while commands := versions.advance(can_stage=versions.wants_staging(generating=True)):
            for command in commands:
                if command.kind == "stage":
                    versions.staged()
                elif command.kind == "send":
                    sends.append((command.version, *command.engines))
                    versions.sent()
                    versions.fetched(*command.engines, command.version)
                elif command.kind == "switch":
                    versions.switched(*command.engines, command.version)

    for version in (1, 2, 3):
        settle()
        versions.published(version, last=False)
    settle()
    versions.evaluated("long")
    settle()
    assert sends == [(0, 0), (0, 1), (1, 0), (2, 0), (3, 0), (3, 1)]


def test_a_version_that_no_engine_needs_is_not_sent():
    versions = make_versions([(None, 0)], {})
    versions.published(1, last=True)
    assert not versions.wants_staging(generating=False)
