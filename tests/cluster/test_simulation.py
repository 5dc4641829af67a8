import json
from collections import Counter

import pytest

from tailrace.cluster import resume
from tailrace.cluster.audit import audit
from tailrace.dataflow import groups
from tailrace.dataflow.bus import Channel
from tailrace.dataflow.engine_pool import Membership
from tailrace.dataflow.turns import Turns
from tailrace.staleness import curriculum
from tailrace.staleness.bootstrap import BootstrapLedger
from tailrace.staleness.ledger import Ledger
from tests.support.plans import plan_for
from tests.support.runs import slow
from tests.support.simulation import World, simulate


@pytest.fixture(scope="module")
def base(tiny):
    return plan_for(tiny())


@pytest.mark.recovery
@pytest.mark.parametrize("block", [0, 1, slow(2), slow(3)])
def test_the_promises_hold_under_crashes_zombies_and_a_bad_network(base, block):
    met = sum((simulate(base, seed) for seed in range(250 * block, 250 * block + 250)), Counter())
    kinds = ("crash", "stop", "given up", "lost", "twice", "early", "masked", "rolled back")
    assert all(met[kind] for kind in (*kinds, "replayed", "handover", "window"))


def _ignore_gaps(self, frames):
    return self._codec.read(frames)[1]


PLANTED = {
    "no place is kept for a straggler": (Ledger, "_make_room", lambda *_: True),
    "old tokens are not masked": (groups, "masked", lambda group, _: group),
    "a window is cut before the flush": (BootstrapLedger, "_floor", lambda self, _: self.version),
    "a checkpoint forgets a group": (
        groups.Groups,
        "in_flight",
        lambda self, all=groups.Groups.in_flight: all(self)[1:],
    ),
    "files are not cut back": (resume.os, "truncate", lambda *_: None),
    "a group is replayed for too long": (curriculum, "_oldest", lambda _: 99),
    "the trainer does not wait for its turn": (Turns, "trainer_has_gpus", True),
    "zombies are heard": (Membership, "knows", lambda *_: True),
    "a lost message goes unnoticed": (Channel, "unpack", _ignore_gaps),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_the_simulation_finds_a_planted_fault_and_names_its_seed(base, monkeypatch, fault):
    monkeypatch.setattr(*PLANTED[fault])
    with pytest.raises(Exception, match=r"to repeat it: .*simulation \d+"):
        for seed in range(300):
            simulate(base, seed)
    monkeypatch.undo()
    simulate(base, seed)  # The planted fault was the cause.


def _aged(lines):
    line = next(each for each in reversed(lines) if each["state"] == "committed")
    line["tokens_by_version"] = {"-9": sum(line["tokens_by_version"].values())}


def _from_the_future(lines):
    line = next(each for each in lines if each["state"] == "committed")
    line["tokens_by_version"] = {str(line["step"]): sum(line["tokens_by_version"].values())}


@pytest.mark.parametrize(
    ("name", "tamper", "finding"),
    [
        ("groups", lambda lines: lines.append(lines[0]), "has ended 2 times"),
        ("groups", lambda lines: lines.pop(0), "was neither trained nor dropped"),
        (
            "groups",
            lambda lines: lines[0].update(row=lines[0]["row"] + 1),
            "was not issued for row",
        ),
        ("groups", lambda lines: lines[0].update(dropped_tokens=99), "do not add up"),
        ("groups", _aged, "the bound is"),
        ("groups", _from_the_future, "rolled back"),
        ("groups", lambda lines: lines.insert(1, "nonsense"), "line 2 cannot be read"),
        ("metrics", lambda lines: lines.insert(1, lines[0]), "line 2 of metrics.jsonl is step 1"),
        ("metrics", lambda lines: lines.pop(), "is not in metrics.jsonl"),
    ],
)
def test_the_audit_finds_a_planted_fault(base, tmp_path, name, tamper, finding):
    World(base, 3, tmp_path).run()
    path = tmp_path / f"{name}.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    tamper(lines)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert any(finding in problem for problem in audit(tmp_path).problems)
