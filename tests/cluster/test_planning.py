import json

import pytest

from tailrace.cluster.placement import place
from tailrace.core.errors import InputError
from tailrace.core.recipe import load_recipe
from tailrace.core.records import Sampling
from tests.support.plans import plan_for, write_rows


@pytest.mark.parametrize(
    ("steps", "epochs", "expected"),
    [(None, None, (1, 3)), (None, 2, (2, 5)), (50, None, (None, 50)), (50, 2, (2, 5))],
)
def test_a_run_ends_with_its_steps_or_its_epochs(tiny, tmp_path, steps, epochs, expected):
    rows = write_rows(tmp_path / "d", 10)
    plan = plan_for(tiny(), data__train=rows, train={"steps": steps, "epochs": epochs})
    assert (plan.epochs, plan.steps) == expected


def test_a_last_row_one_token_too_long_is_found(tiny, tmp_path):
    def plan(words):
        rows = [{"prompt": "a"}, {"prompt": "a " * words}]
        (tmp_path / "d").write_text("\n".join(map(json.dumps, rows)))
        return plan_for(tiny(), data__train=tmp_path / "d")

    assert plan(128 - 16 - 3).model.longest == 128
    with pytest.raises(InputError, match=r"line 2 \(row 1\): the prompt is too long: 113 tokens"):
        plan(128 - 16 - 2)


def test_a_sample_over_the_micro_batch_budget_is_refused(tiny):
    with pytest.raises(InputError, match=r"train.micro_batch_tokens=20 .* 24 tokens"):
        plan_for(tiny(), train__micro_batch_tokens=20)


def test_a_set_takes_its_own_settings_then_the_shared_ones_then_the_rollouts(tiny):
    own = {"data": "arithmetic", "samples": 8, "temperature": 0, "limit": 5}
    settings = {"samples": 2, "every": 3, "sets": {"greedy": own}}
    plan = plan_for(tiny(), data__eval="arithmetic", eval=settings, rollout__temperature=0.8)
    assert [(e.name, e.rows, e.every, e.samples, e.sampling) for e in plan.evals] == [
        ("eval", 59, 3, 2, Sampling(0.8)),
        ("greedy", 5, 3, 8, Sampling(0)),
    ]


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (0, ["engine.count=2"], ("cpu", ("cpu", "cpu"), "collective")),
        (1, [], ("cuda:0", ("cuda:0",), "file")),
        (4, ["engine.count=2"], ("cuda:0", ("cuda:1", "cuda:2"), "collective")),
        (0, ["model.device=cuda"], "sees no GPU"),
        (1, ["weights.transport=collective"], "needs two GPUs"),
        (2, ["engine.count=2"], "engine.count=2 needs 3 GPUs"),
    ],
)
def test_roles_are_placed_on_the_gpus_that_there_are(gpus, overrides, expected):
    recipe = load_recipe("demo", overrides)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            place(recipe, gpus, cores=2)
    else:
        placement = place(recipe, gpus, cores=2)
        assert (placement.trainer, placement.engines, placement.transport) == expected


@pytest.mark.parametrize(("cores", "engines", "threads"), [(2, 1, 2), (16, 3, 8), (2, 7, 1)])
def test_threads_are_shared_among_the_roles(cores, engines, threads):
    assert place(load_recipe("demo", {"engine.count": engines}), 0, cores).threads == threads
