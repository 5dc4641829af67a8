import random

from tailrace.core.plan import Abilities
from tailrace.staleness.versions import Versions

BUILT_IN = Abilities(broadcast="flat")
SERVERS = [Abilities(broadcast=wire, starts_loaded=False) for wire in ("sglang", "vllm")]


def play(seed):
    """Trainer, sender and engines answer the commands in a random order."""
    rng = random.Random(seed)
    kinds, steps = rng.choices([BUILT_IN, *SERVERS], k=rng.randint(1, 4)), rng.randint(1, 9)
    intervals, transport = (
        {"often": rng.randint(1, 3), "ends": 0},
        rng.choice(["file", "collective"]),
    )
    versions = Versions(kinds, transport, intervals)
    serving = [0 if kind.starts_loaded else -1 for kind in kinds]
    spare, evaluated = [None] * len(kinds), []
    waiting = versions.unstaged == 0
    pending = [] if waiting else [("train", 1, None)]
    while True:
        for command in versions.advance(can_stage=waiting):
            if command.kind == "send":
                pending += [("fetch", command.version, engine) for engine in command.engines]
            waiting &= command.kind != "stage"
            who = command.sets or command.engines[:1] or [None]
            pending += [(command.kind, command.version, each) for each in who]
        if transport == "file":
            assert sum(each[0] == "switch" for each in pending) <= 1, "engines load one by one"
        if not pending:
            return steps, intervals, serving, evaluated, versions
        kind, version, who = pending.pop(rng.randrange(len(pending)))
        if kind == "train":
            waiting = versions.published(version, last=version == steps, generating=True)
        elif kind == "stage":
            assert not any(each[0] == "send" for each in pending)
            versions.staged()
            pending += [("train", version + 1, None)] * (version < steps)
        elif kind == "send":
            versions.sent()
        elif kind == "fetch":
            spare[who] = version
            if transport == "collective" and kinds[who] is not BUILT_IN:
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
        assert versions.evaluations_done, seed


def test_a_server_that_evaluates_holds_up_no_other_and_then_gets_the_newest_version():
    versions, sends = Versions([SERVERS[0]] * 2, "collective", {"long": 0}), []

    def settle():
        while commands := versions.advance(can_stage=True):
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
        versions.published(version, last=False, generating=True)
    settle()
    versions.evaluated("long")
    settle()
    assert sends == [(0, 0), (0, 1), (1, 0), (2, 0), (3, 0), (3, 1)]


def test_a_version_that_no_engine_needs_is_not_sent():
    versions = Versions([BUILT_IN], "file", {})
    assert not versions.published(1, last=True, generating=False)
    assert versions.advance(can_stage=True) == []
