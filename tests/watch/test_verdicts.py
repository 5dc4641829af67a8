"""What the bottleneck's sentence and the autoscaler make of where the time went."""

import copy

import pytest

from tailrace.cluster.autoscaler import Autoscaler
from tailrace.cluster.watch.bottleneck import find_bottleneck, limit_of
from tailrace.cluster.watch.progress import Progress
from tailrace.cluster.watch.shares import Shares
from tailrace.core.config import AutoscaleConfig
from tailrace.core.metrics import Status, Totals
from tailrace.dataflow import messages as m
from tailrace.dataflow.lane import TRAINER
from tests.support.roles import UPDATE, Roles


def minute(training, rest, engines_busy):
    return {
        "trainer": {"training": 60 * training, rest: 60 * (1 - training)},
        "engine": {"generating": 60 * engines_busy, "idle": 60 * (1 - engines_busy)},
    }


def status(version, engines, seconds):
    known = {"version": version, "serving": list(range(engines)), "new_steps": [None]}
    return Status(
        **dict.fromkeys(Status.__struct_fields__) | known | {"totals": Totals(seconds=seconds)}
    )


@pytest.mark.parametrize(
    ("seconds", "stage", "words"),
    [
        (minute(0.9, "waiting for rollout", 0.3), "trainer", "or run fewer engines"),
        (minute(0.4, "waiting for rollout", 0.9), "rollout", "60% of the time for rollouts; add"),
        (minute(0.5, "waiting for rollout", 0.5), "staleness", "raise staleness.bound"),
        (minute(0.4, "waiting for straggler", 0.9), "rollout", "staleness.straggler"),
        (minute(0.2, "waiting for reward", 0.1), "reward", "raise reward.workers"),
        (minute(0.2, "waiting for reference", 0.1), "reference", "algorithm.kl_coef"),
        (minute(0.2, "waiting for evaluation", 0.9), "evaluation", "raise eval.every"),
        (minute(0.2, "publishing", 0.1), "weights", "80% of the trainer's time"),
        (minute(0.2, "saving", 0.1), "checkpoint", "raise checkpoint.every"),
    ],
)
def test_the_bottleneck_is_named_with_its_remedy(seconds, stage, words):
    found = limit_of(Shares(seconds, {}))
    assert (found.stage, words in found.sentence) == (stage, True)


def test_the_checkpoint_that_ends_a_run_is_not_its_bottleneck(tiny, tmp_path):
    roles, progress = Roles(tiny(), tmp_path, train__steps=1, checkpoint__every=None), Progress()

    def watch_at(now):
        roles.now = now
        roles.coordinator.tick(now)
        progress.update(copy.deepcopy(roles.coordinator.status()), stopping=False)

    watch_at(1)
    watch_at(2)
    for each in roles.assigned:
        roles.complete(*each)
    watch_at(6)
    for message in (m.Commit(UPDATE), m.Pull()):
        roles.say(TRAINER, message)
    assert [type(each) for each in roles.orders] == [m.Save]
    watch_at(15)
    shares = progress.shares_of_training()
    assert shares.by_role["trainer"] == {"waiting for rollout": 0.2, "training": 0.8}
    assert limit_of(shares).stage == "trainer"
    live = find_bottleneck(progress.status, Shares(progress.counters.seconds, {}), 5)
    assert live == ("", "Finishing: no step is left; checkpoint: writing.")


@pytest.mark.parametrize(
    ("engines", "training", "engines_busy", "wanted"),
    [
        (4, 0.75, 1.0, 5),
        (4, 0.1, 1.0, 8),
        (8, 0.1, 1.0, 10),
        (10, 0.1, 1.0, 10),
        pytest.param(4, 0.5, 0.5, 4, id="more engines cannot lift the staleness bound"),
        (4, 1.0, 0.5, 3),
        pytest.param(4, 1.0, 0.7, 4, id="three would be too busy"),
        (2, 1.0, 0.1, 2),
    ],
)
def test_engines_are_added_while_the_trainer_starves_and_drained_while_they_idle(
    engines, training, engines_busy, wanted
):
    scaler = Autoscaler(AutoscaleConfig(min_engines=2, max_engines=10, window_s=60))
    seconds = minute(training, "waiting for rollout", engines_busy)
    assert scaler.decide(0, status(0, engines, {}), engines)[0] == engines
    assert scaler.decide(59, status(2, engines, seconds), engines)[0] == engines
    assert scaler.decide(60, status(1, engines, seconds), engines)[0] == engines
    assert scaler.decide(60, status(2, engines, seconds), engines)[0] == wanted


def test_none_is_added_while_one_is_starting_or_unless_asked_for():
    starving = minute(0.1, "waiting for rollout", 1.0)
    for config, engines in ((AutoscaleConfig(max_engines=8), 3), (AutoscaleConfig(), 2)):
        scaler = Autoscaler(config)
        scaler.decide(0, status(0, 2, {}), engines)
        assert scaler.decide(600, status(9, 2, starving), engines)[0] == engines
