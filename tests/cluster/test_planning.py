import json

import pytest

from tailrace.core.errors import InputError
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
