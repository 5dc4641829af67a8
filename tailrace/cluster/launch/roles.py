"""The roles that a launcher can start. Importing this loads torch and transformers."""

from collections.abc import Callable
from typing import Any

from tailrace.core.plan import Launch, PlanRequest, Rescoring
from tailrace.dataflow.service import run_coordinator
from tailrace.dataflow.weights.sender import run_sender
from tailrace.models.lora import merge_adapter
from tailrace.planning.planner import make_plan
from tailrace.rollout.offline import evaluate_alone, rescore
from tailrace.rollout.rewards.stage import run_classifier
from tailrace.rollout.worker import run_worker
from tailrace.training.reference import run_reference
from tailrace.training.trainer import run_trainer

ROLES: dict[str, tuple[type, Callable[[Any, int], Any]]] = {
    "planner": (PlanRequest, make_plan),
    "merger": (str, merge_adapter),
    "coordinator": (Launch, run_coordinator),
    "rollout": (Launch, run_worker),
    "trainer": (Launch, run_trainer),
    "reference": (Launch, run_reference),
    "classifier": (Launch, run_classifier),
    "evaluator": (Launch, evaluate_alone),
    "rescorer": (Rescoring, rescore),
    "sender": (Launch, run_sender),
}
"""Each role's argument type, and its function of that argument and the role's index."""
