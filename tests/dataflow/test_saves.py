"""When the real coordinator saves, with a trainer whose steps and saves take simulated time."""

import math

import pytest

from tailrace.core.rundir import unpublished
from tailrace.dataflow import coordinator
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.policy import SAVER, TRAINER
from tailrace.staleness.ledger import State
from tests.support.roles import UPDATE, Roles

TICK_S, STEP_S = 20, 300


@pytest.fixture(autouse=True)
def long_ticks(monkeypatch):
    monkeypatch.setattr(coordinator, "_SUSPENDED_S", TICK_S)


class Paced(Roles):
    """Rollouts take no time, so whenever the trainer does not train, a checkpoint holds it up."""

    def __init__(self, model, folder, save_s, every=None, steps=10_000):
        settings = {"checkpoint__every": every, "train__steps": steps, "staleness__bound": 1000}
        super().__init__(model, folder, cluster__progress_timeout_s=10**6, **settings)
        self.policy.versions.wants_staging = lambda _: False  # At this bound, version 0 will do.
        self.save_s, self.saves, self.idle_s, self.disk_answers = save_s, [], 0, True
        self._step_ends = self._save_ends = math.inf

    def run(self, seconds):
        for now in range(self.now, self.now + seconds, TICK_S):
            self.now = now
            self.wait(now)
            if self.now >= self._step_ends:
                self._step_ends = math.inf
                self.say(TRAINER, m.Commit(UPDATE))
                self.say(TRAINER, m.Pull())
            if self.now >= self._save_ends:
                self._save_ends = math.inf
                self.say(SAVER, m.Saved())
            elif self._save_ends < math.inf and self.disk_answers:
                self.say(SAVER._replace(number=31), m.Working())
            while self.assigned and self.policy.ledger.counts[State.READY] < 2:
                self.complete(*self.assigned.pop(0))
            while self.orders:
                self._obey(self.orders.pop(0))
            if self.leases and self.leases[-1].last:
                self.leases, self._step_ends = [], self.now + STEP_S
            self.idle_s += TICK_S * (self._step_ends == math.inf)
        self.now += TICK_S
        return self.coordinator.status()

    def _obey(self, order):
        if isinstance(order, m.Save):
            assert self._save_ends == math.inf, "two saves at once"
            self.saves.append((self.now, order.version))
            self._save_ends = self.now + self.save_s
        elif isinstance(order, m.Halt):
            self._step_ends = math.inf
            self.say(TRAINER, m.Halted())
        else:
            unpublished(self.run_dir.final).mkdir()
            self.say(TRAINER, m.Exported())
        self.say(TRAINER, m.Pull())


@pytest.mark.parametrize(("save_s", "interval_s"), [(20, 600), (60, 1200), (1200, 24_000)])
def test_timed_saves_hold_up_no_step_and_grow_rarer_with_their_cost(
    tiny, tmp_path, save_s, interval_s
):
    roles = Paced(tiny(), tmp_path, save_s)
    status = roles.run(1500 + save_s + interval_s)
    (first, _), (second, _) = roles.saves[:2]
    assert 600 <= first <= 600 + STEP_S + TICK_S
    assert 0 <= second - (first + save_s) - interval_s <= STEP_S
    assert (roles.idle_s, status.failure, status.warnings) == (0, "", [])


@pytest.mark.parametrize(("save_s", "warned"), [(60, False), (1200, True)])
def test_every_saves_at_exactly_those_steps_and_warns_once_of_a_high_cost(
    tiny, tmp_path, save_s, warned
):
    roles = Paced(tiny(), tmp_path, save_s, every=2, steps=9)
    status = roles.run(7500)
    assert [version for _, version in roles.saves] == [2, 4, 6, 8, 9]
    assert (status.phase, status.failure) == ("done", "")
    said = [each.partition(" of the time")[0] for each in status.warnings]
    assert said == ["checkpoint.every=2 has held up the trainer for 50%"] * warned


def test_a_stop_outlasts_the_save_under_way_and_its_own(tiny, tmp_path):
    roles = Paced(tiny(), tmp_path, 1200)
    roles.run(1400)
    roles.say(Peer("command"), m.Stop())
    status = roles.run(2500)
    assert [version for _, version in roles.saves] == [2, 4]
    assert (status.phase, status.failure) == ("stopped", "")


def test_a_save_that_hangs_is_warned_of_and_stalls_only_the_end(tiny, tmp_path):
    roles = Paced(tiny(), tmp_path, 10**9, steps=8)
    roles.disk_answers = False
    status = roles.run(2300)
    assert (roles.idle_s, status.failure) == (0, "")
    (warning,) = status.warnings
    assert warning.startswith("nothing of the checkpoint of version 2 has been written for 900 s")
    assert roles.run(1200).failure.endswith("stalled in checkpoint: writing")


def test_a_suspension_in_the_middle_of_a_save_does_not_put_off_the_next(tiny, tmp_path):
    roles = Paced(tiny(), tmp_path, 60)
    roles.run(640)
    roles.now += 50_000
    roles.run(1000)
    assert len(roles.saves) == 2
