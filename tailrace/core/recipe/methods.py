"""The sections of a recipe that choose how it learns. `docs/algorithms.md` has the formulas."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from tailrace.core.recipe.keys import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Range,
    Section,
    Size,
    Text,
)

Share = Annotated[float, Meta(gt=0, le=1)]

CHOICES = {
    "algorithm.loss": ("ppo", "dapo", "gspo", "cispo", "bapo", "gppo", "clip_cov", "kl_cov"),
    "algorithm.advantage": ("grpo", "dr_grpo", "rloo", "remax", "spo", "reinforce"),
    "algorithm.correction": ("ratio", "decoupled", "tis", "icepop", "none"),
    "algorithm.masks": ("sequence", "m2po", "high_entropy"),
    "sampling.prompts": ("uniform", "thompson"),
    "sampling.sizes": ("fixed", "knapsack", "dars"),
    "sampling.subset": ("resample_on_correct",),
    "replay.choice": ("uniform", "priority"),
}
"""The built-in parts. Each key also takes a function of the user's."""
WITHOUT_COMPARISON = ("spo", "reinforce")
"""The advantages whose baseline does not come from the group itself."""


class AlgorithmConfig(Section, frozen=True):
    loss: Text = "ppo"
    advantage: Text = "grpo"
    correction: Text = "ratio"
    masks: tuple[Text, ...] = ()
    aggregate: Literal["token_mean", "sequence_mean", "sequence_sum", "constant"] = "token_mean"
    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: NonNegative = 3.0
    weight_range: Range = (0.0, 2.0)
    sequence_range: Range = (0.8, 1.25)
    m2po_tau: Positive = 0.04
    entropy_share: Share = 0.2
    cov_share: Share = 2e-4
    cov_range: Range = (1.0, 5.0)
    cov_coef: NonNegative = 0.1
    bapo_target: Positive = 1.0
    bapo_limits: Range = (0.8, 2.0)
    reward_scale: Positive = 1.0
    reward_bias: float = 0.0
    length_penalty: NonNegative = 0.0
    length_buffer: Count | None = None
    normalize_batch: bool = False
    value_decay: Fraction = 0.875
    entropy_coef: float = 0.0
    kl_coef: NonNegative = 0.0
    kl_estimator: Literal["k2", "k3"] = "k3"
    filter: Text = "none"
    filter_on: Text | None = None


class SamplingConfig(Section, frozen=True):
    prompts: Text = "uniform"
    candidates: Annotated[int, Meta(ge=2, le=4096)] = 32
    prior: Annotated[float, Meta(ge=0.01, le=100)] = 0.2
    sizes: Text = "fixed"
    min_size: Size = 2
    max_size: Size | None = None
    keep: Size | None = None
    subset: Text = "resample_on_correct"
    pass_reward: float = 1.0
    visit_decay: Fraction = 0.9
    step_decay: Fraction = 0.999

    @property
    def is_adaptive(self) -> bool:
        return (self.prompts, self.sizes) != ("uniform", "fixed")

    @property
    def width(self) -> int:
        """The rows among which each group's is chosen."""
        return 1 if self.prompts == "uniform" else self.candidates

    def size_range(self, mean: int) -> tuple[int, int]:
        """The fewest and the most samples of a group, where their mean is this."""
        return self.min_size, self.max_size or 4 * mean


class ReplayConfig(Section, frozen=True):
    ratio: NonNegative = 0.0
    choice: Text = "uniform"


_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("loss", "dapo"): {"clip_high": 0.28},
    ("loss", "gppo"): {"clip_high": 0.28},
    ("loss", "cispo"): {"clip_low": 1.0},
    ("loss", "bapo"): {"clip_low": 0.4},
    ("loss", "gspo"): {
        "clip_low": 3e-4,
        "clip_high": 4e-4,
        "aggregate": "sequence_mean",
        "correction": "tis",
    },
    ("advantage", "dr_grpo"): {"aggregate": "constant"},
    ("advantage", "spo"): {"normalize_batch": True},
    ("correction", "decoupled"): {"weight_range": (0.0, 5.0)},
    ("correction", "icepop"): {"weight_range": (0.5, 2.0)},
}


def with_presets(tree: dict[str, Any]) -> dict[str, Any]:
    """A recipe's tree, with the defaults that its chosen parts bring with them."""
    algorithm, train, rollout = (tree.get(each) or {} for each in ("algorithm", "train", "rollout"))
    if not all(isinstance(each, dict) for each in (algorithm, train, rollout)):
        return tree
    for (key, name), preset in _PRESETS.items():
        if key == "correction" and train.get("updates_per_step", 1) != 1:
            algorithm = {"correction": "decoupled"} | algorithm
        if algorithm.get(key) == name:
            algorithm = preset | algorithm
    if algorithm.get("advantage") == "spo":
        rollout = {"group_size": 1} | rollout
    return tree | {"algorithm": algorithm, "rollout": rollout}
