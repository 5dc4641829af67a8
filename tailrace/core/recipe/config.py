"""The recipe as one frozen, typed tree, in which each key is declared once (see `keys.py`).

`methods.py` has the sections on the algorithm, and `agent.py` that on episodes. A default of None
often means that the value is worked out from the model, the data or the machine; the result is in
the plan. After a change here, `python -m tests.support.docs_recipe` rewrites the tables of
`docs/recipe.md`.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import astuple, replace

from tailrace.core.recipe.agent import EMPTY_PROMPTS, HAS_AGENT, VERIFIERS, AgentConfig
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
    Share,
    Size,
    Table,
    Text,
    Texts,
    key,
)
from tailrace.core.recipe.methods import AlgorithmConfig, ReplayConfig, SamplingConfig
from tailrace.core.records import Sampling

VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"

Device = Literal["cpu", "cuda"]
TransportName = Literal["collective", "shared", "file"]
OnUpdate = Literal["keep", "recompute"]
Precision = Literal["float32", "bfloat16"]
Straggler = Literal["wait", "mask", "bootstrap"]
Gibibytes = Annotated[float, Meta(ge=1, le=4096)]


class ModelConfig(Section, frozen=True):
    """`[model]`: the model to train, and where and how precisely it computes."""

    name: Annotated[
        Text, key("A hub id or a folder", names="model", on_resume="ignored", on_join=True)
    ]
    revision: Annotated[
        Text | None,
        key(
            "A hub id's branch, tag or commit", default="`main`", on_resume="ignored", on_join=True
        ),
    ] = None
    chat_template: Annotated[
        Text | None,
        key("A Jinja file, or the template's text", default="the model's", names="template"),
    ] = None
    device: Annotated[
        Device | None,
        key("Where it runs", default="`cuda` if there is a GPU", on_resume="free", on_join=True),
    ] = None
    dtype: Annotated[
        Precision | None,
        key("Precision of computation", default="`float32` on CPU, `bfloat16` on GPU"),
    ] = None
    overrides: Annotated[Table, key("Changes to its config, such as `{ rope_theta = 1e6 }`")] = {}
    trust_remote_code: Annotated[
        bool, key("Run the Python code in the model's files", on_resume="free", on_join=True)
    ] = False
    processor: Annotated[
        Table, key("Keywords for its image processor, such as `{ do_image_splitting = false }`")
    ] = {}
    path: Annotated[
        Literal["fast", "general"] | None,
        key(
            "[How it is run](models.md#the-two-paths)",
            default="`fast` if that agrees with `transformers`",
            on_resume="free",
        ),
    ] = None


class SecondModelConfig(Section, frozen=True):
    """The keys of each section that names a model which reads the policy's ids."""

    name: Annotated[
        Text | None,
        key(
            "A hub id or a folder, with the policy's tokenizer", names="model", on_resume="ignored"
        ),
    ] = None
    revision: Annotated[
        Text | None, key("As `model.revision`", default="`main`", on_resume="ignored")
    ] = None
    overrides: Annotated[Table, key("As `model.overrides`", on_resume="fixed")] = {}
    trust_remote_code: Annotated[bool, key("As `model.trust_remote_code`", on_resume="free")] = (
        False
    )
    path: Annotated[
        Literal["fast", "general"] | None,
        key("As `model.path`", default="`fast` if it can", on_resume="free"),
    ] = None


class TeacherConfig(SecondModelConfig, frozen=True):
    """`[teacher]`: a frozen model, towards whose distribution the policy is trained."""

    weight: Annotated[
        NonNegative, key("Weight of its term in each token's advantage", on_resume="free")
    ] = 1.0


class CriticConfig(SecondModelConfig, frozen=True):
    """`[critic]`: the values for the advantage "gae". Without a `name`, a head on the policy."""

    warmup_steps: Annotated[
        Natural | None,
        key(
            "First steps, in which only the critic learns",
            default="a twentieth of the steps, from 1 to 10",
            on_resume="fixed",
        ),
    ] = None
    gamma: Annotated[Share, key("The discount for each of the policy's tokens")] = 1.0
    lam: Annotated[
        Fraction | None,
        key("GAE's lambda", default="`1 - 20 / tokens`, and 0.95 at least"),
    ] = None
    target_lam: Annotated[Fraction, key("The lambda of the returns that the critic learns")] = 1.0
    clip: Annotated[NonNegative, key("How far a value is pushed in one step; 0 is off")] = 0.5
    head_lr: Annotated[NonNegative, key("The value head's learning rate")] = 0.2
    lr: Annotated[
        NonNegative | None,
        key("Its own model's rate", default="as `train.lr`'s, for its size", needs="critic.name"),
    ] = None
    policy_share: Annotated[
        NonNegative, key("Weight of a head's loss in the policy's gradient")
    ] = 0.1


class LoraConfig(Section, frozen=True):
    """`[lora]`: training a low-rank adapter instead of all weights."""

    rank: Annotated[int, key("The adapter's rank; 0 trains all weights", ge=0, le=512)] = 0
    alpha: Annotated[
        Positive | None, key("The adapter is scaled by `alpha / rank`", default="twice the rank")
    ] = None
    targets: Annotated[
        Texts, key("The layers to adapt", default="every linear layer in the blocks")
    ] = ()
    merge_exports: Annotated[bool, key("Export whole models", on_resume="free")] = False


class RowSettings(Section, frozen=True, kw_only=True):
    """How a dataset's rows are read. Mix parts and evaluation sets fall back on `[data]`."""

    subset: Annotated[
        Text | None, key("Subset of a hub id or a folder", default="the dataset's default")
    ] = None
    split: Annotated[Text | None, key("Split of a hub id or a folder", default="`train`")] = None
    prompt_column: Annotated[Text | None, key("The prompt's column", default="by name")] = None
    answer_column: Annotated[Text | None, key("The answer's column", default="by name")] = None
    source_column: Annotated[Text | None, key("The source's column", default="by name")] = None
    image_column: Annotated[
        Text | None, key("The column with the row's images", default="`images` or `image`")
    ] = None
    system_prompt: Annotated[str | None, key("Leads the prompts that have none")] = None
    prompt_template: Annotated[str | None, key("A prompt with `{column}` to fill in")] = None
    ignore_columns: Annotated[
        Texts | None, key("Columns and message keys to keep from the model", on_resume="free")
    ] = None


class MixPart(RowSettings, frozen=True):
    data: Annotated[
        Files, key("The part's rows, as `data.train`", names="data", on_resume="ignored")
    ]
    weight: Annotated[float, key("Its weight in the mix", gt=0, le=10**9)] = 1.0


class DataConfig(RowSettings, frozen=True):
    """`[data]`: the datasets, and how their rows become prompts."""

    train: Annotated[
        Files | None,
        key("The training rows", default="required, or a mix", names="data", on_resume="ignored"),
    ] = None
    eval: Annotated[
        Files | None, key("The evaluation set named `eval`", names="data", on_resume="free")
    ] = None
    mix: Annotated[dict[str, MixPart], key("Several training datasets, by name")] = {}
    shuffle: Annotated[bool, key("A new order of rows in each epoch")] = True
    chat: Annotated[
        bool | None, key("Send a text prompt as a user's message", default="by the column")
    ] = None
    chat_template_args: Annotated[Table, key("Keywords for the model's chat template")] = {}
    max_prompt_tokens: Annotated[
        Count | None, key("The longest prompt", default="what the context leaves", on_resume="free")
    ] = None
    overlong: Annotated[
        Literal["error", "skip"], key("What to do with a longer prompt", on_resume="free")
    ] = "error"
    fetch_images: Annotated[
        bool, key("Download the images that rows give as URLs", on_resume="free")
    ] = False


class Source(RowSettings, frozen=True):
    """One dataset of a recipe, with the settings that it inherits."""

    files: tuple[str, ...]
    key: str = "data.train"
    name: str | None = None
    """The `data_source` of rows that have none."""
    weight: float = 1.0
    held_out: bool = False


class RewardSettings(Section, frozen=True):
    """One reward function or reward model: the keys that `[reward]` and its parts share."""

    fn: Annotated[
        Text | None,
        key(
            "A built-in name, `file.py:function` or `module:function`; in `[reward]`, also a list",
            names="code",
        ),
    ] = None
    model: Annotated[Text | None, key("A classifier, instead of `fn`", names="model")] = None
    label: Annotated[Text | None, key("The classifier's label that is the reward")] = None
    answer_only: Annotated[bool, key("The classifier reads only the last answer")] = False
    args: Annotated[Table, key("More keywords for the function")] = {}


class RewardPart(RewardSettings, frozen=True):
    weight: Annotated[float, key("The part's weight in the sum")] = 1.0
    sources: Annotated[Texts, key("The data sources that it scores", default="all")] = ()


class RewardConfig(RewardSettings, frozen=True):
    """`[reward]`: how answers are scored."""

    parts: Annotated[dict[str, RewardPart], key("Several by name, each with the keys above")] = {}
    timeout_s: Annotated[Seconds, key("Time limit for one sample", on_resume="free")] = 10.0
    on_failure: Annotated[
        Literal["lowest", "skip"], key("What a failed reward counts as", on_resume="free")
    ] = "lowest"
    workers: Annotated[
        Processes | None,
        key("Processes per worker", default="half the cores, from 2 to 16", on_resume="free"),
    ] = None

    def all_parts(self) -> dict[str, RewardPart]:
        """The parts by name. An `fn` or `model` of the section itself is the part named ""."""
        single = RewardPart(self.fn, self.model, self.label, self.answer_only, self.args)
        return {"": single} if self.fn or self.model else self.parts

    def models(self) -> dict[str, RewardPart]:
        return {name: part for name, part in self.all_parts().items() if part.model}

    @staticmethod
    def key_of(name: str) -> str:
        return f"reward.parts.{name}" if name else "reward"


class RolloutConfig(Section, frozen=True):
    """`[rollout]`: how the answers to a prompt are sampled."""

    group_size: Annotated[
        Size, key("Samples of each prompt", default="`8`; 1 with `spo` or `gae`")
    ] = 8
    max_new_tokens: Annotated[
        Count | None, key("The most tokens in a turn", default="256, or what the context leaves")
    ] = None
    temperature: Annotated[NonNegative, key("Above 0. The trainer uses it too")] = 1.0
    top_p: Annotated[Share, key("Nucleus sampling. The trainer uses the set that it keeps")] = 1.0
    top_k: Annotated[Natural, key("Top-k sampling, likewise; 0 is off")] = 0
    sets_memory_gb: Annotated[
        Positive | None,
        key(
            "The most that those sets may take",
            default="see below",
            needs="rollout.top_p|rollout.top_k",
            on_resume="free",
        ),
    ] = None
    stop: Annotated[Texts, key("Strings that end an answer, and stay in it")] = ()
    segment_tokens: Annotated[Size, key("Tokens sent to the store at once", on_resume="free")] = 64
    retries: Annotated[Natural, key("Further attempts at a failed group", on_resume="free")] = 2
    timeout_s: Annotated[Seconds | None, key("A slower group is dropped", on_resume="free")] = None
    max_drops_in_a_row: Annotated[
        Count | None, key("Drops that end the run", default="64 failed groups", on_resume="free")
    ] = None

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k)


class TrainConfig(Section, frozen=True):
    """`[train]`: the run's length, the optimizer, and the trainer's ranks and memory."""

    steps: Annotated[Count | None, key("Steps to train", default="until the epochs end")] = None
    epochs: Annotated[
        Count | None, key("Passes over the data", default="1, or as many as `train.steps` needs")
    ] = None
    groups_per_step: Annotated[
        Size,
        key("Prompts in a step", default="`4`; 32 with `gae` and groups of one", on_resume="fixed"),
    ] = 4
    lr: Annotated[
        NonNegative | None, key("Peak learning rate", default="`2e-5 * (576 / hidden size) ^ 1.5`")
    ] = None
    warmup_steps: Annotated[Natural, key("Warm-up step `n` has `n / warmup_steps` of the rate")] = 0
    warmup_ratio: Annotated[Fraction, key("The warm-up as a share of all steps, rounded up")] = 0.0
    schedule: Annotated[
        Literal["constant", "linear", "cosine"], key("The learning rate after the warm-up")
    ] = "constant"
    min_lr_ratio: Annotated[
        Fraction,
        key("The share of the rate that it falls to", needs="train.schedule=linear|cosine"),
    ] = 0.0
    weight_decay: Annotated[NonNegative, key("AdamW's weight decay, on matrices only")] = 0.0
    betas: Annotated[tuple[Beta, Beta], key("AdamW's betas")] = (0.9, 0.999)
    max_grad_norm: Annotated[NonNegative, key("Gradients are clipped to it; 0 is off")] = 1.0
    vision: Annotated[
        bool, key("The vision tower and its projector learn too", on_resume="fixed")
    ] = False
    micro_batch_tokens: Annotated[
        Count | None,
        key(
            "Tokens in a forward pass",
            default="768 to 1,536 on CPU, or the longest sample; fitted on GPU",
        ),
    ] = None
    logit_chunk_tokens: Annotated[Count, key("Tokens in a chunk of logits; two may exist")] = 512
    skip_zero_advantage: Annotated[bool, key("Do not compute samples whose gradient is 0")] = True
    ranks: Annotated[Processes, key("Trainer processes, each on a GPU if there are any")] = 1
    shard_size: Annotated[
        Processes | None, key("Ranks that share one copy of the model", default="`train.ranks`")
    ] = None
    context_parallel: Annotated[Processes, key("Ranks that share each sequence's tokens")] = 1
    timeout_s: Annotated[Seconds, key("For the ranks to meet, and for each collective")] = 600.0
    offload_optimizer: Annotated[bool, key("Master weights and optimizer in host memory")] = False
    offload_reference: Annotated[
        bool,
        key("The reference and the teacher in host memory", needs="algorithm.kl_coef|teacher.name"),
    ] = False
    # It is chosen anew for the GPUs at hand, and changes no result.
    activation_checkpointing: Annotated[
        bool | None,
        key("Recompute each layer", default="`false` on CPU; fitted on GPU", on_resume="ignored"),
    ] = None
    attention: Annotated[
        Literal["blocks", "flex"] | None,
        key("The kernel for packed sequences", default="`flex` on GPU if it can; else `blocks`"),
    ] = None
    updates_per_step: Annotated[Size, key("Optimizer updates, each on its share of the groups")] = 1
    step_tokens: Annotated[Natural, key("A step takes groups until it has so many; 0 is off")] = 0


class StalenessConfig(Section, frozen=True):
    bound: Annotated[
        int, key("The most versions from a token's sampling to its training", ge=0, le=1024)
    ] = 1
    straggler: Annotated[Straggler, key("How to treat a late group")] = "wait"


class EngineSetConfig(Section, frozen=True):
    """A set of inference engines of one kind: `[engine]` itself, or one of `engine.sets`."""

    kind: Annotated[Text, key("`builtin`, `sglang`, `vllm`, or an installed adapter")] = "builtin"
    count: Annotated[
        Processes | None,
        key(
            "Rollout workers, each with an engine",
            default="1; or one a URL; or with `cluster.colocate`, all that fit on the ranks' GPUs",
            on_join=False,
        ),
    ] = None
    on_update: Annotated[
        OnUpdate | None,
        key("The KV cache at a weight switch", default="`keep` where the engine can"),
    ] = None
    max_sequences: Annotated[
        Size | None, key("Decoded at once, if they fit the cache", default="64 on CPU, 256 on GPU")
    ] = None
    cache_tokens: Annotated[Count | None, key("Tokens in the KV cache", default="fitted")] = None
    prefill_tokens: Annotated[Count, key("Prompt tokens in a pass of the built-in engine")] = 2048
    cuda_graphs: Annotated[bool, key("The built-in engine decodes under CUDA graphs")] = False
    speculate: Annotated[
        bool | Literal["auto"], key("The built-in engine verifies drafts; `auto` where that pays")
    ] = "auto"
    python: Annotated[
        Text | None, key("The servers' interpreter", default="Tailrace's own", names="program")
    ] = None
    urls: Annotated[Texts, key("Running servers to use instead of starting any")] = ()
    tensor_parallel: Annotated[Processes, key("GPUs of each server")] = 1
    args: Annotated[Texts, key("More flags for the servers, as a list")] = ()
    start_timeout_s: Annotated[Seconds, key("Time limit for a server to start")] = 1800.0


class EngineConfig(EngineSetConfig, frozen=True):
    sets: Annotated[
        dict[str, EngineSetConfig], key("More sets by name, with the keys above", on_join=False)
    ] = {}


class WeightsConfig(Section, frozen=True):
    transport: Annotated[TransportName | None, key("How weights travel", default="see below")] = (
        None
    )
    timeout_s: Annotated[Seconds, key("Time limit for each part of a transfer")] = 300.0
    verify: Annotated[bool, key("Check that a server holds the first versions")] = True


class EvalSettings(RowSettings, frozen=True, kw_only=True):
    """How a set is evaluated. A set falls back on `[eval]` for what it leaves open."""

    every: Annotated[Natural | None, key("Steps between evaluations", default="`0`")] = None
    samples: Annotated[Size | None, key("Samples of each prompt", default="`1`")] = None
    temperature: Annotated[NonNegative | None, key("0 is greedy", default="as `rollout`")] = None
    top_p: Annotated[Share | None, key("Nucleus sampling", default="`1`")] = None
    top_k: Annotated[Natural | None, key("Top-k sampling; 0 is off", default="`0`")] = None
    max_new_tokens: Annotated[Count | None, key("Tokens in a turn", default="as `rollout`")] = None
    limit: Annotated[Count | None, key("Use only the first rows", default="all")] = None
    pass_reward: Annotated[float | None, key("The least reward that passes", default="`1`")] = None


class EvalSetConfig(EvalSettings, frozen=True):
    data: Annotated[Files, key("The set's rows, as `data.train`", names="data")]


class EvalConfig(EvalSettings, frozen=True):
    sets: Annotated[dict[str, EvalSetConfig], key("Evaluation sets by name", on_join=True)] = {}


class ClusterConfig(Section, frozen=True):
    """`[cluster]`: where the roles run, and when one is given up."""

    launcher: Annotated[Literal["local", "ray"], key("What starts the roles")] = "local"
    address: Annotated[
        Text | None,
        key("`HOST:PORT` of a running Ray head", default="see below", needs="cluster.launcher=ray"),
    ] = None
    placement_timeout_s: Annotated[Seconds, key("For Ray to find room for the roles")] = 600.0
    cpus: Annotated[Size | None, key("Cores to plan for", default="all")] = None
    gpus: Annotated[Processes | None, key("GPUs to plan for", default="all that are seen")] = None
    colocate: Annotated[bool, key("Engines and ranks take turns on the same GPUs")] = False
    gpu_memory_gb: Annotated[
        Gibibytes | None, key("The GiB of one GPU to plan for", default="the smallest GPU's")
    ] = None
    threads: Annotated[
        Processes | None,
        key("The most CPU threads of a rank or an engine", default="see below", on_join=True),
    ] = None
    listen: Annotated[Text, key("Where `join` and `drain` reach the run")] = "127.0.0.1:0"
    max_restarts: Annotated[Natural, key("Restarts of each role without progress in between")] = 3
    heartbeat_timeout_s: Annotated[
        float, key("A silent worker or a frozen process is given up after this", ge=1, le=10**6)
    ] = 20.0
    progress_timeout_s: Annotated[
        Seconds, key("An engine that has requests and makes no token is given up after this")
    ] = 300.0


class AutoscaleConfig(Section, frozen=True):
    max_engines: Annotated[Processes | None, key("The most engines", default="none, off")] = None
    min_engines: Annotated[Processes, key("The fewest engines")] = 1
    window_s: Annotated[float, key("Time watched before each change", ge=1, le=10**6)] = 60.0


class CheckpointConfig(Section, frozen=True):
    every: Annotated[
        Natural | None, key("Steps between saves", default="[timed](recovery.md#checkpoints)")
    ] = None
    keep: Annotated[Natural, key("How many checkpoints stay; 0 is all")] = 2
    start_from: Annotated[
        Text | None,
        key("Another run's checkpoint, as version 0", names="folder", on_resume="fixed"),
    ] = None


class MetricsConfig(Section, frozen=True):
    port: Annotated[int, key("The dashboard's port; 0 is any free one", ge=0, le=65_535)] = 0
    tensorboard: Annotated[bool, key("Write `tensorboard/` in the run directory")] = False
    wandb: Annotated[Text | None, key("A Weights & Biases project to log to")] = None


class RunConfig(Section, frozen=True):
    """`[run]`: the run directory and what is written to it, the seed and the environment."""

    dir: Annotated[
        Text | None,
        key("The run directory", default="`runs/RECIPE`", names="folder", on_resume="ignored"),
    ] = None
    seed: Annotated[int, key("The random seed", ge=0, le=2**63 - 1, on_resume="fixed")] = 0
    record_samples: Annotated[bool, key("Write `samples.jsonl`")] = False
    export_every: Annotated[Natural, key("Steps between exports, from version 0; 0 is none")] = 0
    export_dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], key("For exports, `best/` and `final/`")
    ] = "float32"
    keep_best: Annotated[Text | None, key("The evaluation set that picks `best/`")] = None
    stall_timeout_s: Annotated[
        Seconds | None, key("The run restarts if no stage moves for so long", default="see below")
    ] = None
    env: Annotated[Texts, key('Variables that the run needs, such as `["HF_TOKEN"]`')] = ()


class PolicyConfig(Section, frozen=True):
    """An entry of `[policies]`. The keys that it leaves open come from the recipe's sections."""

    model: ModelConfig
    frozen: Annotated[bool, key("The policy answers, and is not trained")] = False
    reward: Annotated[
        Text | None, key("Which of the episode's numbers is its reward", default="its name")
    ] = None
    lora: LoraConfig = LoraConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    teacher: TeacherConfig = TeacherConfig()
    replay: ReplayConfig = ReplayConfig()
    staleness: StalenessConfig = StalenessConfig()
    engine: EngineConfig = EngineConfig()
    weights: WeightsConfig = WeightsConfig()


POLICY_SECTIONS = tuple(n for n in PolicyConfig.__struct_fields__ if n not in ("frozen", "reward"))


class Recipe(Section, frozen=True):
    """All settings of a run, by section."""

    model: ModelConfig
    data: Annotated[DataConfig, key(on_join=True)]
    reward: Annotated[RewardConfig, key(on_join=True)]
    agent: Annotated[AgentConfig, key(on_join=True, needs=HAS_AGENT)] = AgentConfig()
    lora: Annotated[LoraConfig, key(needs="lora.rank")] = LoraConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: Annotated[TrainConfig, key(on_resume="free")] = TrainConfig()
    algorithm: Annotated[AlgorithmConfig, key(on_resume="free")] = AlgorithmConfig()
    critic: Annotated[CriticConfig, key(on_resume="free", needs="algorithm.advantage=gae")] = (
        CriticConfig()
    )
    teacher: Annotated[TeacherConfig, key(needs="teacher.name")] = TeacherConfig()
    sampling: SamplingConfig = SamplingConfig()
    replay: ReplayConfig = ReplayConfig()
    staleness: StalenessConfig = StalenessConfig()
    engine: Annotated[EngineConfig, key(on_resume="free", on_join=True)] = EngineConfig()
    weights: Annotated[WeightsConfig, key(on_resume="free")] = WeightsConfig()
    eval: Annotated[EvalConfig, key(on_resume="free")] = EvalConfig()
    cluster: Annotated[ClusterConfig, key(on_resume="free")] = ClusterConfig()
    autoscale: Annotated[
        AutoscaleConfig,
        key(on_resume="free", needs="autoscale.max_engines"),
    ] = AutoscaleConfig()
    checkpoint: Annotated[CheckpointConfig, key(on_resume="free")] = CheckpointConfig()
    metrics: Annotated[MetricsConfig, key(on_resume="free")] = MetricsConfig()
    run: Annotated[RunConfig, key(on_resume="free")] = RunConfig()
    policies: Annotated[dict[str, PolicyConfig], key("More policies, by name")] = {}

    def of(self, policy: str) -> "Recipe":
        """The recipe of one entry of `policies`, with that policy's sections in place of these."""
        config = self.policies[policy]
        sections = {name: getattr(config, name) for name in POLICY_SECTIONS}
        if config.frozen:
            sections["weights"] = replace(config.weights, transport="file")
            sections |= {"lora": LoraConfig(), "replay": ReplayConfig(), "teacher": TeacherConfig()}
            sections["critic"] = CriticConfig()
        sections["metrics"] = replace(self.metrics, wandb=None)
        sections["checkpoint"] = replace(self.checkpoint, start_from=None)
        return replace(self, policies={}, **sections)

    def second_models(self) -> dict[str, ModelConfig]:
        """The other models that read this policy's ids, by the section that names each."""
        sections = ((name, getattr(self, name)) for name in self.__struct_fields__)
        keys = SecondModelConfig.__struct_fields__
        return {
            name: ModelConfig(**{key: getattr(each, key) for key in keys})
            for name, each in sections
            if isinstance(each, SecondModelConfig) and each.name
        }

    @property
    def has_reward(self) -> bool:
        """Whether anything may score an episode. If not, only the teacher gives a signal."""
        return bool(self.reward.all_parts() or self.agent.drivers)

    @property
    def fresh_bound(self) -> int:
        """The staleness bound for a token's first training. The rest is left for replays."""
        return self.staleness.bound - math.ceil(self.replay.ratio)

    @property
    def stall_timeout_s(self) -> float:
        """`run.stall_timeout_s`, or by default longer than the user's code may take."""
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
        own = VERIFIERS if self.agent.verifiers else EMPTY_PROMPTS * self.agent.gives_prompts
        if data.train or (own and not data.mix):
            return [_source(data.train or own, [data], key="data.train")]
        return [
            _source(part.data, [part, data], key=f"data.mix.{n}.data", name=n, weight=part.weight)
            for n, part in data.mix.items()
        ]

    def eval_source(self, name: str) -> Source:
        config = self.eval_sets()[name]
        key = f"eval.sets.{name}.data" if name in self.eval.sets else "data.eval"
        # It never inherits the training split, and the subset only if the dataset is the same.
        subset = self.data.subset if config.data == self.data.train else None
        shared = replace(self.data, split=None, subset=subset)
        origin = name if name in self.data.mix else None
        layers = [config, self.eval, shared]
        return _source(config.data, layers, key=key, name=origin, held_out=True)

    def data_names(self) -> list[str]:
        """Every file, dataset and task that the recipe trains or evaluates on."""
        sources = [*self.train_sources(), *map(self.eval_source, self.eval_sets())]
        return list(dict.fromkeys(name for each in sources for name in each.files))

    def engine_sets(self) -> dict[str, EngineSetConfig]:
        """Every set of engines, by the prefix of its keys. The `engine` section is the first."""
        first = EngineSetConfig(*astuple(self.engine)[:-1])
        if self.cluster.colocate and not (first.count or first.urls or self.engine.sets):
            first = replace(first, count=max(1, self.train.ranks // first.tensor_parallel))
        return {"engine": first} | {f"engine.sets.{n}": s for n, s in self.engine.sets.items()}

    def engine_count(self) -> int:
        return sum(len(each.urls) or each.count or 1 for each in self.engine_sets().values())


def _source(files: Files, layers: Sequence[RowSettings], **fields: Any) -> Source:
    """A source that takes each row setting from the first layer that gives it."""
    for name in RowSettings.__struct_fields__:
        given = (getattr(layer, name) for layer in layers)
        fields[name] = next((value for value in given if value is not None), None)
    return Source((files,) if isinstance(files, str) else files, **fields)
