"""Plans for tests that use a role's parts without the command."""

import json
import tempfile

from msgspec.structs import replace

from tailrace.core.plan import Launch, PlanRequest, RunPlan
from tailrace.core.recipe.loading import load_recipe
from tailrace.planning.planner import make_plan
from tailrace.rollout.controller import engine_spec


def write_rows(path, count=12):
    rows = [{"prompt": " ".join("abcdef"[: 1 + n % 6]), "number": n} for n in range(count)]
    path.write_text("".join(json.dumps(row | {"answer": "a"}) + "\n" for row in rows))
    return path


def plan_for(model, /, **overrides):
    return run_plan_for(model, **overrides).lead


def run_plan_for(model, /, **overrides):
    """Keys are written with `__` for the dot."""
    recipe = {
        "model": {"name": model, "device": "cpu"},
        "data": {"train": "arithmetic", "chat": True},
        "reward": {"fn": "exact"},
        "rollout": {"max_new_tokens": 16},
        "cluster": {"threads": 1},
    }
    loaded = load_recipe(recipe, {key.replace("__", "."): v for key, v in overrides.items()})
    return make_plan(PlanRequest(loaded, str(model), thorough=True))


def spec_for(plan, folder=None, images=""):
    """Of the first engine, for use in this process. Without a `folder` its scratch is gone."""
    with tempfile.TemporaryDirectory() as passing:
        folder = str(folder or passing)
        spec = engine_spec(Launch(RunPlan.of(plan), "", folder, folder, 0), 0)
        return replace(spec, images=str(images) or spec.images)
