"""The recipe as one frozen, typed tree. `docs/recipe.md` describes every key.

None means that the value is worked out from the model, the data or the machine; the result
is in `Plan`.
"""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import asdict, astuple, replace

from tailrace.core.recipe.keys import (
    Beta,
    Count,
    Files,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Processes,
    Seconds,
    Section,
    Size,
    Text,
    TopP,
)
from tailrace.core.recipe.methods import AlgorithmConfig, ReplayConfig, SamplingConfig

VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"

Transport = Literal["collective", "shared", "file"]
OnUpdate = Literal["keep", "recompute"]
Precision = Literal["float32", "bfloat16"]


class ModelConfig(Section, frozen=True):
    name: Text
    device: Literal["cpu", "cuda"] | None = None
    dtype: Precision | None = None
    overrides: dict[str, Any] = {}


class LoraConfig(Section, frozen=True):
    rank: Annotated[int, Meta(ge=0, le=512)] = 0
    alpha: Positive | None = None
    targets: tuple[Text, ...] = ()
    merge_exports: bool = False


class RowSettings(Section, frozen=True, kw_only=True):
    """How a dataset is read. What a part of a mix or an evaluation leaves open, `data` sets."""

    subset: Text | None = None
    split: Text | None = None
    prompt_column: Text | None = None
    answer_column: Text | None = None
    source_column: Text | None = None
    system_prompt: str | None = None
    prompt_template: str | None = None
    ignore_columns: tuple[Text, ...] | None = None


class MixPart(RowSettings, frozen=True):
    data: Files
    weight: Annotated[float, Meta(gt=0, le=10**9)] = 1.0


class DataConfig(RowSettings, frozen=True):
    train: Files | None = None
    eval: Files | None = None
    mix: dict[str, MixPart] = {}
    shuffle: bool = True
    chat: bool | None = None
    chat_template_args: dict[str, Any] = {}
    max_prompt_tokens: Count | None = None
    overlong: Literal["error", "skip"] = "error"


class Source(RowSettings, frozen=True):
    """One dataset of a recipe, with the settings that it inherits."""

    files: tuple[str, ...]
    key: str = "data.train"
    name: str | None = None
    """The `data_source` of rows that have none."""
    weight: float = 1.0
    held_out: bool = False


class RewardPart(Section, frozen=True):
    fn: Text | None = None
    model: Text | None = None
    label: Text | None = None
    answer_only: bool = False
    args: dict[str, Any] = {}
    weight: float = 1.0
    sources: tuple[Text, ...] = ()


class RewardConfig(Section, frozen=True):
    fn: Text | None = None
    model: Text | None = None
    label: Text | None = None
    answer_only: bool = False
    args: dict[str, Any] = {}
    parts: dict[str, RewardPart] = {}
    timeout_s: Seconds = 10.0
    on_failure: Literal["lowest", "skip"] = "lowest"
    workers: Processes | None = None

    def all_parts(self) -> dict[str, RewardPart]:
        """By name. That of the section's own `fn` or `model` is empty."""
        own = RewardPart(self.fn, self.model, self.label, self.answer_only, self.args)
        return {"": own} if self.fn or self.model else self.parts

    def models(self) -> dict[str, RewardPart]:
        return {name: part for name, part in self.all_parts().items() if part.model}

    @staticmethod
    def key_of(name: str) -> str:
        return f"reward.parts.{name}" if name else "reward"


class AgentConfig(Section, frozen=True):
    fn: Text | None = None
    tools: tuple[Text, ...] = ()
    environment: Text | None = None
    args: dict[str, Any] = {}
    tool_format: Text | None = None
    max_turns: Size = 8
    max_tokens: Count | None = None
    max_observation_tokens: Count = 1024
    limit_reward: float = 0.0
    timeout_s: Seconds = 600.0
    tool_timeout_s: Seconds = 30.0
    tool_concurrency: Size = 64
    python_sandbox: bool = True
    python_memory_mb: Annotated[int, Meta(ge=64, le=10**6)] = 1024

    @property
    def is_set(self) -> bool:
        return bool(self.fn or self.tools or self.environment)


class RolloutConfig(Section, frozen=True):
    group_size: Size = 8
    max_new_tokens: Count | None = None
    temperature: NonNegative = 1.0
    top_p: TopP = 1.0
    top_k: Natural = 0
    stop: tuple[Text, ...] = ()
    segment_tokens: Size = 64
    retries: Natural = 2
    timeout_s: Seconds | None = None
    max_drops_in_a_row: Count | None = None


class TrainConfig(Section, frozen=True):
    steps: Count | None = None
    epochs: Count | None = None
    groups_per_step: Size = 4
    lr: NonNegative | None = None
    warmup_steps: Natural = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    min_lr_ratio: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    max_grad_norm: NonNegative = 1.0
    micro_batch_tokens: Count | None = None
    logit_chunk_tokens: Count = 512
    skip_zero_advantage: bool = True
    ranks: Processes = 1
    shard_size: Processes | None = None
    timeout_s: Seconds = 600.0
    offload_optimizer: bool = False
    offload_reference: bool = False
    activation_checkpointing: bool | None = None
    attention: Literal["blocks", "flex"] | None = None
    updates_per_step: Size = 1
    step_tokens: Natural = 0


class StalenessConfig(Section, frozen=True):
    bound: Annotated[int, Meta(ge=0, le=1024)] = 1
    straggler: Literal["wait", "mask"] = "wait"


class EngineSetConfig(Section, frozen=True):
    kind: Text = "builtin"
    count: Processes | None = None
    on_update: OnUpdate | None = None
    max_sequences: Size | None = None
    cache_tokens: Count | None = None
    prefill_tokens: Count = 2048
    cuda_graphs: bool = False
    python: Text | None = None
    urls: tuple[Text, ...] = ()
    tensor_parallel: Processes = 1
    args: tuple[Text, ...] = ()
    start_timeout_s: Seconds = 1800.0


class EngineConfig(EngineSetConfig, frozen=True):
    sets: dict[str, EngineSetConfig] = {}


class WeightsConfig(Section, frozen=True):
    transport: Transport | None = None
    timeout_s: Seconds = 300.0
    verify: bool = True


class EvalSettings(RowSettings, frozen=True, kw_only=True):
    every: Natural | None = None
    samples: Size | None = None
    temperature: NonNegative | None = None
    top_p: TopP | None = None
    top_k: Natural | None = None
    max_new_tokens: Count | None = None
    limit: Count | None = None
    pass_reward: float | None = None


class EvalSetConfig(EvalSettings, frozen=True):
    data: Files


class EvalConfig(EvalSettings, frozen=True):
    sets: dict[str, EvalSetConfig] = {}


class ClusterConfig(Section, frozen=True):
    launcher: Literal["local", "ray"] = "local"
    address: Text | None = None
    placement_timeout_s: Seconds = 600.0
    cpus: Size | None = None
    gpus: Processes | None = None
    gpu_memory_gb: Annotated[float, Meta(ge=1, le=4096)] | None = None
    threads: Processes | None = None
    listen: Text = "127.0.0.1:0"
    max_restarts: Natural = 3
    heartbeat_timeout_s: Annotated[float, Meta(ge=1, le=10**6)] = 20.0
    progress_timeout_s: Seconds = 300.0


class AutoscaleConfig(Section, frozen=True):
    max_engines: Processes | None = None
    min_engines: Processes = 1
    window_s: Annotated[float, Meta(ge=1, le=10**6)] = 60.0


class CheckpointConfig(Section, frozen=True):
    every: Natural | None = None
    keep: Natural = 2
    start_from: Text | None = None


class MetricsConfig(Section, frozen=True):
    port: Annotated[int, Meta(ge=0, le=65_535)] = 0
    tensorboard: bool = False
    wandb: Text | None = None


class RunConfig(Section, frozen=True):
    dir: Text | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    record_samples: bool = False
    export_every: Natural = 0
    export_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    keep_best: Text | None = None
    stall_timeout_s: Seconds | None = None
    env: tuple[Text, ...] = ()


class PolicyConfig(Section, frozen=True):
    """A further policy. What it leaves open of these sections, the recipe's own set."""

    model: ModelConfig
    frozen: bool = False
    reward: Text | None = None
    lora: LoraConfig = field(default_factory=LoraConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    staleness: StalenessConfig = field(default_factory=StalenessConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    weights: WeightsConfig = field(default_factory=WeightsConfig)


POLICY_SECTIONS = tuple(n for n in PolicyConfig.__struct_fields__ if n not in ("frozen", "reward"))


class Recipe(Section, frozen=True):
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig
    agent: AgentConfig = field(default_factory=AgentConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    staleness: StalenessConfig = field(default_factory=StalenessConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    weights: WeightsConfig = field(default_factory=WeightsConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    autoscale: AutoscaleConfig = field(default_factory=AutoscaleConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    run: RunConfig = field(default_factory=RunConfig)
    policies: dict[str, PolicyConfig] = {}

    def of(self, policy: str) -> "Recipe":
        """As a further policy has it."""
        own = self.policies[policy]
        sections = {name: getattr(own, name) for name in POLICY_SECTIONS}
        if own.frozen:
            sections |= {"lora": LoraConfig(), "weights": replace(own.weights, transport="file")}
            sections["replay"] = ReplayConfig()
        metrics, saves = (
            replace(self.metrics, wandb=None),
            replace(self.checkpoint, start_from=None),
        )
        return replace(self, policies={}, metrics=metrics, checkpoint=saves, **sections)

    @property
    def fresh_bound(self) -> int:
        """The oldest that a token is when first trained. The rest of the bound is for replays."""
        return self.staleness.bound - math.ceil(self.replay.ratio)

    @property
    def stall_timeout_s(self) -> float:
        """By default, a stall is longer than the user's own code may take."""
        episode_s = self.agent.timeout_s * self.agent.is_set
        group_s = self.reward.timeout_s * self.rollout.group_size
        return self.run.stall_timeout_s or max(900.0, episode_s + 300, group_s + 300)

    def eval_sets(self) -> dict[str, EvalSetConfig]:
        """Every evaluation set by name. `data.eval` is the set named "eval"."""
        first = {"eval": EvalSetConfig(self.data.eval)} if self.data.eval else {}
        return first | self.eval.sets

    def eval_setting(self, name: str, key: str, default: Any) -> Any:
        values = getattr(self.eval_sets()[name], key), getattr(self.eval, key), default
        return next((value for value in values if value is not None), None)

    def train_sources(self) -> list[Source]:
        data = self.data
        if data.train:
            return [_source(data.train, [data], key="data.train")]
        return [
            _source(part.data, [part, data], key=f"data.mix.{n}.data", name=n, weight=part.weight)
            for n, part in data.mix.items()
        ]

    def eval_source(self, name: str) -> Source:
        own = self.eval_sets()[name]
        key = f"eval.sets.{name}.data" if name in self.eval.sets else "data.eval"
        # Never the training data's split, and its subset only from the same dataset.
        subset = self.data.subset if own.data == self.data.train else None
        shared = replace(self.data, split=None, subset=subset)
        origin = name if name in self.data.mix else None
        return _source(own.data, [own, self.eval, shared], key=key, name=origin, held_out=True)

    def engine_sets(self) -> dict[str, EngineSetConfig]:
        """Every set of engines, by the prefix of its keys. The `engine` section is the first."""
        first = EngineSetConfig(*astuple(self.engine)[:-1])
        return {"engine": first} | {f"engine.sets.{n}": s for n, s in self.engine.sets.items()}

    def engine_count(self) -> int:
        return sum(len(each.urls) or each.count or 1 for each in self.engine_sets().values())


def _source(files: Files, layers: list[RowSettings], **own: Any) -> Source:
    return Source((files,) if isinstance(files, str) else files, **_row_settings(layers), **own)


def _row_settings(layers: list[RowSettings]) -> dict[str, Any]:
    """Of each setting, the first that is given."""
    given = [asdict(each) for each in layers]
    return {
        name: next((each[name] for each in given if each[name] is not None), None)
        for name in RowSettings.__struct_fields__
    }
