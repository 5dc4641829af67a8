"""A checked recipe with every open value settled. It is all that a role is told."""

from typing import Any

from msgspec import Struct

from tailrace.core.config import Precision, Recipe, Transport
from tailrace.core.records import Sampling


class ModelPlan(Struct, frozen=True):
    folder: str
    overrides: dict[str, Any]
    dtype: Precision
    """The precision of computation. Master weights are always fp32."""
    stop_ids: tuple[int, ...]
    context: int
    """The most tokens that the model can attend to."""
    longest: int
    """The longest prompt and answer expected in this run."""


class EvalPlan(Struct, frozen=True):
    name: str
    data: str
    rows: int
    every: int
    samples: int
    sampling: Sampling
    max_new_tokens: int
    pass_reward: float


class Placement(Struct, frozen=True):
    trainer: str
    engines: tuple[str, ...]
    transport: Transport
    threads: int
    """Of the trainer and of each engine."""


class Plan(Struct, frozen=True):
    recipe: Recipe
    model: ModelPlan
    placement: Placement
    evals: tuple[EvalPlan, ...]
    rows: int
    epochs: int | None
    """None repeats the data until the steps are done."""
    steps: int
    """Fewer are run if groups are dropped and the epochs run out."""
    lr: float
    max_new_tokens: int
    micro_batch_tokens: int
    max_sequences: int


class PlanRequest(Struct, frozen=True):
    recipe: Recipe
    folder: str
    thorough: bool
    """Try the reward, and tokenize every prompt however long it takes."""


class Launch(Struct, frozen=True):
    """One start of a plan: where its roles meet and write."""

    plan: Plan
    address: str
    run_dir: str
    started_at: float
