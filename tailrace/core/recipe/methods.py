"""The sections of a recipe that choose how it learns. `docs/algorithms.md` has the formulas."""

from typing import Annotated, Any, Literal

from tailrace.core.recipe.keys import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Range,
    Section,
    Share,
    Size,
    Text,
    Texts,
    declaration,
    key,
)

WITHOUT_COMPARISON = ("spo", "reinforce", "gae")
"""The advantages whose baseline does not come from the group itself."""
_LOSSES = ("ppo", "dapo", "gspo", "cispo", "bapo", "gppo", "clip_cov", "kl_cov", "mhpo")
_ADVANTAGES = ("grpo", "dr_grpo", "rloo", "remax", "spo", "reinforce", "gae")
_CORRECTIONS = ("lookback", "ratio", "decoupled", "tis", "icepop", "none")
_CLIPPING = "algorithm.loss=" + "|".join(each for each in _LOSSES if each not in ("kl_cov", "mhpo"))
_ADAPTIVE = "sampling.prompts|sampling.sizes"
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
    ("loss", "mhpo"): {"aggregate": "sequence_mean", "correction": "ratio"},
    ("advantage", "dr_grpo"): {"aggregate": "constant"},
    ("advantage", "spo"): {"normalize_batch": True},
    ("correction", "decoupled"): {"weight_range": (0.0, 5.0)},
    ("correction", "icepop"): {"weight_range": (0.5, 2.0)},
}
"""The defaults that a chosen part brings with it."""


class AlgorithmConfig(Section, frozen=True):
    """`[algorithm]`: the loss, the advantage, the off-policy correction, and their settings."""

    loss: Annotated[Text, key("The policy loss", choices=_LOSSES)] = "ppo"
    advantage: Annotated[
        Text, key("The advantage estimator", choices=_ADVANTAGES, on_resume="fixed")
    ] = "grpo"
    correction: Annotated[
        Text,
        key(
            "The off-policy correction",
            choices=_CORRECTIONS,
            default="`lookback`, [with exceptions](algorithms.md#corrections)",
        ),
    ] = "ratio"  # What a stored recipe without the key ran. `with_presets` chooses for a new one.
    masks: Annotated[
        Texts, key("Masks on the loss", choices=("sequence", "m2po", "high_entropy"))
    ] = ()
    aggregate: Annotated[
        Literal["token_mean", "sequence_mean", "sequence_sum", "constant"],
        key("How the tokens' losses are combined"),
    ] = "token_mean"
    clip_low: Annotated[Fraction, key("Clips at `1 - clip_low`", needs=_CLIPPING)] = 0.2
    clip_high: Annotated[NonNegative, key("Clips at `1 + clip_high`", needs=_CLIPPING)] = 0.2
    dual_clip: Annotated[
        NonNegative,
        key(
            "The largest ratio for a negative advantage; 0 is off",
            needs="algorithm.loss=ppo|dapo|gppo|bapo",
        ),
    ] = 3.0
    weight_range: Annotated[
        Range,
        key(
            "Limits of the importance weight",
            needs="algorithm.correction=lookback|decoupled|tis|icepop",
        ),
    ] = (0.0, 2.0)
    lookback_tokens: Annotated[
        int,
        key(
            "How many tokens are looked back on",
            ge=1,
            le=1024,
            needs="algorithm.correction=lookback",
        ),
    ] = 8
    lookback_range: Annotated[
        Range,
        key(
            "Limits of their joint weight, for a negative advantage",
            needs="algorithm.correction=lookback",
        ),
    ] = (0.85, 1.15)
    sequence_range: Annotated[
        Range, key("Limits of a sequence's mean weight", needs="algorithm.masks=sequence")
    ] = (0.8, 1.25)
    m2po_tau: Annotated[
        Positive, key("Limit on the mean squared log-ratio", needs="algorithm.masks=m2po")
    ] = 0.04
    entropy_share: Annotated[
        Share, key("The share of tokens that is kept", needs="algorithm.masks=high_entropy")
    ] = 0.2
    cov_share: Annotated[
        Share, key("The share of tokens that is held back", needs="algorithm.loss=clip_cov|kl_cov")
    ] = 2e-4
    cov_range: Annotated[
        Range, key("The covariance of tokens that may be left out", needs="algorithm.loss=clip_cov")
    ] = (1.0, 5.0)
    cov_coef: Annotated[
        NonNegative, key("Weight of the penalty", needs="algorithm.loss=kl_cov")
    ] = 0.1
    bapo_target: Annotated[
        Positive, key("The wanted ratio of positive to negative terms", needs="algorithm.loss=bapo")
    ] = 1.0
    bapo_limits: Annotated[
        Range, key("How far the two clips may be raised", needs="algorithm.loss=bapo")
    ] = (0.8, 2.0)
    mhpo_c: Annotated[
        Positive, key("The soft limit on the log-ratio", needs="algorithm.loss=mhpo")
    ] = 1.5
    mhpo_k_pos: Annotated[
        Positive, key("The power in the damping of a risen ratio", needs="algorithm.loss=mhpo")
    ] = 1.5
    mhpo_lam_pos: Annotated[
        Positive, key("Its scale; a smaller one damps more", needs="algorithm.loss=mhpo")
    ] = 1.0
    mhpo_k_neg: Annotated[
        Positive, key("The power in the damping of a fallen ratio", needs="algorithm.loss=mhpo")
    ] = 2.0
    mhpo_lam_neg: Annotated[
        Positive, key("The scale of that damping", needs="algorithm.loss=mhpo")
    ] = 0.8
    reward_scale: Annotated[Positive, key("Multiplies each reward, after the bias")] = 1.0
    reward_bias: Annotated[float, key("Added to each reward")] = 0.0
    length_penalty: Annotated[NonNegative, key("Taken off the reward at the length limit")] = 0.0
    length_buffer: Annotated[
        Count | None,
        key(
            "The last tokens, over which the penalty rises",
            default="a fifth of the limit",
            needs="algorithm.length_penalty",
        ),
    ] = None
    normalize_batch: Annotated[bool, key("Standardize the advantages of each step")] = False
    value_decay: Annotated[
        Fraction, key("The decay of a prompt's running value", needs="algorithm.advantage=spo")
    ] = 0.875
    entropy_coef: Annotated[float, key("Weight of the entropy bonus")] = 0.0
    kl_coef: Annotated[NonNegative, key("Weight of the divergence from the starting model")] = 0.0
    kl_estimator: Annotated[
        Literal["k2", "k3"], key("The estimator of that divergence", needs="algorithm.kl_coef")
    ] = "k3"
    filter: Annotated[
        Text, key("`equal_rewards`, or a function", names="code", on_resume="fixed", on_join=True)
    ] = "none"
    filter_on: Annotated[
        Text | None,
        key(
            "The field that `equal_rewards` compares",
            default="the reward",
            needs="algorithm.filter=equal_rewards",
            on_resume="fixed",
            on_join=True,
        ),
    ] = None


class SamplingConfig(Section, frozen=True):
    """`[sampling]`: which prompts are issued, how often each is sampled, and what is trained."""

    prompts: Annotated[Text, key("Choice of rows", choices=("uniform", "thompson"))] = "uniform"
    candidates: Annotated[
        int, key("Rows that compete for a group", ge=2, le=4096, needs="sampling.prompts=thompson")
    ] = 32
    prior: Annotated[
        float,
        key("Added to both of a row's counts", ge=0.01, le=100, needs="sampling.prompts=thompson"),
    ] = 0.2
    sizes: Annotated[Text, key("Group sizes", choices=("fixed", "knapsack", "dars"))] = "fixed"
    min_size: Annotated[Size, key("The smallest group", needs="sampling.sizes=knapsack|dars")] = 2
    max_size: Annotated[
        Size | None,
        key("The largest group", default="`4 * group_size`", needs="sampling.sizes=knapsack|dars"),
    ] = None
    keep: Annotated[Size | None, key("Samples of a group that are trained", default="all")] = None
    subset: Annotated[
        Text, key("Which samples are kept", choices=("resample_on_correct",), needs="sampling.keep")
    ] = "resample_on_correct"
    pass_reward: Annotated[float, key("A sample is a success with at least this reward")] = 1.0
    visit_decay: Annotated[
        Fraction, key("What stays of a row's counts at each of its groups", needs=_ADAPTIVE)
    ] = 0.9
    step_decay: Annotated[Fraction, key("The same for each step", needs=_ADAPTIVE)] = 0.999

    @property
    def is_adaptive(self) -> bool:
        return (self.prompts, self.sizes) != ("uniform", "fixed")

    @property
    def width(self) -> int:
        """How many rows compete for each group."""
        return 1 if self.prompts == "uniform" else self.candidates

    def size_range(self, mean: int) -> tuple[int, int]:
        """The fewest and the most samples of a group, given the mean group size."""
        return self.min_size, self.max_size or 4 * mean


class ReplayConfig(Section, frozen=True):
    """`[replay]`: training recent groups again."""

    ratio: Annotated[NonNegative, key("Replays for each fresh group")] = 0.0
    choice: Annotated[
        Text,
        key(
            "Which groups are replayed",
            choices=("uniform", "priority"),
            needs="replay.ratio",
            on_resume="free",
        ),
    ] = "uniform"


_SECTIONS = {"algorithm.": AlgorithmConfig, "sampling.": SamplingConfig, "replay.": ReplayConfig}
CHOICES = {
    name: declared.choices
    for prefix, section in _SECTIONS.items()
    for name, declared in declaration(section).walk(prefix)
    if declared.choices
}
"""The built-in parts, by the key that chooses among them."""


def with_presets(tree: dict[str, Any], began_with: str = "") -> dict[str, Any]:
    """A recipe's tree, with the defaults that its chosen parts bring with them.

    `began_with` is the correction of the run that it resumes, which keeps "ratio" as its default.
    """
    sections = [tree.get(each) or {} for each in ("algorithm", "train", "rollout", "staleness")]
    if not all(isinstance(each, dict) for each in sections):
        return tree
    algorithm, train, rollout, staleness = sections
    if staleness.get("straggler") == "bootstrap":
        # Under any other, a window of one token would weigh as much as a whole answer.
        algorithm = {"aggregate": "token_mean"} | algorithm
    for (part, name), preset in _PRESETS.items():
        if part == "correction":
            usual = "ratio" if began_with == "ratio" or _needs_ratio(tree) else "lookback"
            several = train.get("updates_per_step", 1) != 1
            algorithm = {"correction": "decoupled" if several else usual} | algorithm
        if algorithm.get(part) == name:
            algorithm = preset | algorithm
    if algorithm.get("advantage") in ("spo", "gae"):
        rollout = {"group_size": 1} | rollout
    if algorithm.get("advantage") == "gae" and rollout["group_size"] == 1:
        # As many samples as 4 groups of 8.
        tree = tree | {"train": {"groups_per_step": 32} | train}
    return tree | {"algorithm": algorithm, "rollout": rollout}


def _needs_ratio(tree: dict[str, Any]) -> bool:
    """Only under "ratio" do a loss, its clips and a mask see a stale token's ratio differ from 1.
    And "lookback" would leave out more of a teacher's pushes down than of those up."""
    algorithm, teacher = tree.get("algorithm") or {}, tree.get("teacher")
    has_clip = algorithm.keys() & {"clip_low", "clip_high", "dual_clip"}
    shapes_ratio = has_clip or algorithm.get("masks") or algorithm.get("loss", "ppo") != "ppo"
    has_teacher = isinstance(teacher, dict) and teacher.get("name")
    return bool(shapes_ratio or has_teacher or (tree.get("staleness") or {}).get("bound") == 0)
