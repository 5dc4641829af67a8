import random

from tailrace.staleness.versions import Versions


def play(seed):
    """Trainer, sender and engines answer the commands in a random order."""
    rng = random.Random(seed)
    engines, steps = rng.randint(1, 3), rng.randint(1, 9)
    intervals = {"often": rng.randint(1, 3), "ends": 0}
    versions = Versions(engines, intervals)
    serving, spare, evaluated = [0] * engines, [None] * engines, []
    pending = [("train", 1, None)]
    while True:
        for command in versions.advance():
            if command.kind == "send":
                spare = [None] * engines
                pending += [("fetch", command.version, e) for e in range(engines)]
            if command.kind == "evaluate":
                pending += [("evaluate", command.version, name) for name in command.sets]
            else:
                pending.append((command.kind, command.version, command.engine))
        if not pending:
            return steps, intervals, serving, evaluated, versions
        kind, version, who = pending.pop(rng.randrange(len(pending)))
        if kind == "train":
            versions.published(version, last=version == steps, generating=True)
        elif kind == "stage":
            assert not any(each[0] == "send" for each in pending)
            versions.staged()
            pending += [("train", version + 1, None)] * (version < steps)
        elif kind == "send":
            versions.sent()
        elif kind == "fetch":
            spare[who] = version
            versions.fetched(who, version)
        elif kind == "switch":
            assert spare[who] == version > serving[who]
            serving[who] = version
            versions.switched(who, version)
        else:
            assert serving[-1] == version
            evaluated.append((who, version))
            versions.evaluated(who)


def test_every_due_version_is_evaluated_once_on_a_pinned_engine_and_nothing_deadlocks():
    for seed in range(1000):
        steps, intervals, serving, evaluated, versions = play(seed)
        often = {*range(0, steps, intervals["often"]), steps}
        expected = [("ends", 0), ("ends", steps), *(("often", v) for v in sorted(often))]
        assert sorted(evaluated) == expected, seed
        assert set(serving) == {steps}, seed
        assert versions.evaluations_done, seed


def test_a_version_that_no_engine_needs_is_not_sent():
    versions = Versions(1, {})
    assert not versions.published(1, last=True, generating=False)
    assert versions.advance() == []
