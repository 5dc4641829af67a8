import pytest

from tailrace.core.errors import InputError
from tailrace.core.recipe.loading import load_recipe
from tailrace.daemon.submission import Machine, decide, demand
from tailrace.web.records import Job

FOUR_GPUS, NO_GPU = Machine(16, ("a", "b", "c", "d")), Machine(16, ())


def verdicts(*needs, placing=False):
    common = {"name": "", "state": "queued", "run_dir": "", "submitted_at": 0}
    jobs = [Job(id=id, **common | each) for id, each in enumerate(needs)]
    return list(decide(jobs, FOUR_GPUS, placing).values())


def needs(machine, *overrides):
    recipe = {"model": {"name": "m"}, "data": {"train": "arithmetic"}, "reward": {"fn": "exact"}}
    return demand(load_recipe(recipe, overrides), machine)


def test_jobs_that_fit_start_together_on_gpus_of_their_own():
    running = {"state": "running", "gpus": 1, "devices": ["b"]}
    found = verdicts(running, {"gpus": 2}, {"gpus": 1}, {"gpus": 1})
    assert found == [["a", "c"], ["d"], "Waiting for 1 GPU."]


def test_a_job_passes_an_earlier_one_only_with_what_that_does_not_need():
    running = {"state": "cancelling", "gpus": 2, "cpus": 8, "devices": ["a", "b"]}
    found = verdicts(running, {"gpus": 4, "cpus": 4}, {"gpus": 1}, {"cpus": 4}, {"cpus": 1})
    assert found == ["Waiting for 4 GPUs.", "Waiting for 1 GPU.", [], "Waiting for 1 CPU."]


def test_a_job_that_no_longer_fits_the_machine_holds_up_none():
    too_large, small = verdicts({"gpus": 8}, {"gpus": 1})
    assert ("larger machine" in too_large, small) == (True, ["a"])


def test_jobs_take_turns_at_a_port_and_at_finding_room_on_ray():
    assert verdicts({"port": 9000}, {"port": 9000})[1] == "Waiting for metrics.port 9000."
    ray, waiting = {"launcher": "ray"}, "Waiting for an earlier job to find room on Ray."
    assert verdicts(ray, ray, {}) == [[], waiting, []]
    assert verdicts(ray, placing=True) == [waiting]


def test_a_job_gets_half_the_cpus_or_those_that_go_with_its_gpus():
    assert needs(NO_GPU) == needs(FOUR_GPUS, "model.device=cpu") == (8, 0)
    assert needs(FOUR_GPUS, "train.ranks=2") == (12, 3)
    assert needs(Machine(16, ("a",))) == (16, 1)
    assert needs(FOUR_GPUS, "cluster.launcher=ray", "train.ranks=64") == (0, 0)


@pytest.mark.parametrize(
    ("machine", "override", "message"),
    [
        (FOUR_GPUS, "train.ranks=4", "needs 5 GPUs, and the daemon has 4"),
        (NO_GPU, "model.device=cuda", "the daemon has 0"),
        (NO_GPU, "cluster.cpus=17", "the daemon has 16"),
    ],
)
def test_a_job_that_could_never_start_is_refused(machine, override, message):
    with pytest.raises(InputError, match=message):
        needs(machine, override)
