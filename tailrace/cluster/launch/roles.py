"""The functions that the fork server can run. Importing this loads torch and transformers."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from tailrace.core.plan import Launch, PlanRequest, Rescoring
from tailrace.core.roles import ROLES, stage_roles
from tailrace.dataflow.stages import run_stage
from tailrace.models.lora import merge_adapter
from tailrace.planning.planner import make_plan
from tailrace.rollout.offline import evaluate, rescore


def _main_of(role: str) -> Callable[[Launch, int], Any]:
    entry: Callable[..., Any] = resolve_name(ROLES[role].entry)
    return partial(run_stage, role, entry) if role in stage_roles() else entry


ENTRIES: dict[str, tuple[type, Callable[[Any, int], Any]]] = {
    **{role: (Launch, _main_of(role)) for role in ROLES},
    "planner": (PlanRequest, make_plan),
    "merger": (str, merge_adapter),
    "evaluator": (Launch, evaluate),
    "rescorer": (Rescoring, rescore),
}
"""For each role and one-off job, the type of its argument and `function(argument, index)`."""
