"""Plans: a checked recipe with every open value settled, and the `Launch` that roles get."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from tailrace.core.checkpoint import counterpart
from tailrace.core.recipe.config import OnUpdate, Precision, Recipe, TransportName
from tailrace.core.records import DEFAULT_POLICY, Sampling, Wire
from tailrace.core.rundir import RunDir

LOOPBACK = "127.0.0.1"
GPU_MARGIN = 0.1
"""The share of each GPU that a plan leaves free, for fragmentation and what it cannot foresee."""


class LoraPlan(Struct, frozen=True):
    """The shape of a LoRA adapter, and the names of the layers that get one."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    excluded: tuple[str, ...] = ()
    """The full names of layers that get none although their name is a target, as in a tower."""


class ModelPlan(Struct, frozen=True):
    """What the trainer and the engines need to know of a policy's model."""

    folder: str
    architecture: str
    overrides: dict[str, Any]
    dtype: Precision
    """The precision of computation. Master weights are always fp32."""
    stop_ids: tuple[int, ...]
    context: int
    """The most tokens that the model can attend to."""
    longest: int
    """The longest prompt and answer expected in this run."""
    vocabulary: int
    has_fixed_tensors: bool = False
    """Whether its files hold tensors that no weight update carries: buffers, or a frozen tower."""
    trust_remote_code: bool = False
    processor: dict[str, Any] | None = None
    """The keywords for its processor of images, or None if this run can show it no images."""
    trains_vision: bool = False
    path: Literal["fast", "general"] = "fast"
    """Whether Tailrace packs its sequences, or calls the model as `transformers` does."""
    path_reason: str = ""
    policy_vocabulary: int = 0
    """For a second model: the size of the policy's output layer, which may be padded otherwise."""
    joined_ends: tuple[int, ...] = ()
    """For a teacher that ends its answers otherwise: the policy's end token, and then its own,
    whose probability goes to that one."""

    @property
    def reach(self) -> int:
        """The longest sequence that every engine takes, with room for what was not foreseen."""
        return min(self.context, 2 * self.longest + 1024)

    def cache_for(self, sequences: int) -> int:
        """The size in tokens of a KV cache in which this many sequences never wait for room."""
        return max(self.reach, sequences * self.longest) + 16 * sequences


class CriticPlan(Struct, frozen=True):
    """The open values of `[critic]`. A model of its own is in `PolicyPlan.second_models`."""

    warmup_steps: int
    lr: float = 0.0
    lora: LoraPlan | None = None
    """These two are of that model, which has an adapter if the policy has one."""


class EvalPlan(Struct, frozen=True):
    """One evaluation set: how much of it is sampled, how, and every how many steps."""

    name: str
    rows: int
    every: int
    samples: int
    sampling: Sampling
    max_new_tokens: int
    pass_reward: float


class Abilities(Struct, frozen=True, kw_only=True):
    """What a kind of engine can do. The defaults describe the simplest engine."""

    on_update: tuple[OnUpdate, ...] = ("recompute",)
    """The values of `engine.on_update` that it supports; the first is the default."""
    keeps_with_adapter: bool = True
    """Whether it can "keep" when it is sent only a LoRA adapter."""
    broadcast: Wire | None = None
    """The protocol by which it receives a broadcast of weights; with None it loads files. On a
    server's protocol, `fetch` already serves the version."""
    adapters: tuple[TransportName, ...] = ()
    """The transports by which it takes a LoRA adapter alone. By others it is sent merged weights.
    """
    temperatures: tuple[float, float] = (0.0, 1e6)
    """The range of temperatures at which it samples exactly. It must also take 0."""
    starts_loaded: bool = True
    """Whether it serves version 0 after `start`. If not, that version is sent like any other."""
    settings: tuple[str, ...] = ()
    """The keys it obeys, of python, urls, tensor_parallel, args, cache_tokens and speculate."""
    columns: tuple[str, ...] = ()
    """The token columns that it can put in `Chunk.columns`."""
    max_top_k: int | None = None
    """If given, it has the column "kept" only under a top-k, of at most this."""
    images: bool = False
    """Whether it reads `Request.images`."""
    sleeps: bool = False
    """Whether it has `sleep` and `wake`, which `cluster.colocate` needs."""


class EnginePlan(Struct, frozen=True, kw_only=True):
    """One engine, with the settings of its set."""

    kind: str
    abilities: Abilities
    on_update: OnUpdate
    must_keep: bool = False
    """Whether the recipe asks for "keep". If not, a server that finds it cannot will recompute."""
    max_sequences: int
    prefill_tokens: int = 2048
    cuda_graphs: bool = False
    speculate: bool | Literal["auto"] = "auto"
    python: str | None = None
    url: str | None = None
    """The address of a running server to attach to."""
    tensor_parallel: int = 1
    args: tuple[str, ...] = ()
    start_timeout_s: float = 1800.0
    cache_tokens: int | None = None
    """The size of its KV cache. None leaves that to the engine, which has its devices to itself."""
    cached_token_bytes: int = 0
    """What one token takes of that cache, on each of its devices."""
    sequence_bytes: int = 0
    """What each of its `max_sequences` takes beside that: sliding windows and recurrent states."""


class Placement(Struct, frozen=True):
    """Which devices a policy's roles get, and how weights travel between them."""

    trainers: tuple[str, ...]
    """The device of each rank. Other roles share these, by their `beside_rank`."""
    engines: tuple[tuple[str, ...], ...]
    """The devices of each engine; none for a server that is already running."""
    transport: TransportName
    threads: int
    """The most CPU threads that a trainer rank or an engine may use."""
    spare: tuple[str, ...] = ()
    """The GPUs that are left for engines that are added."""
    max_engines: int = 1


class GpuSize(Struct, frozen=True):
    """The memory of the smallest GPU that a run may be given."""

    bytes: int
    source: str
    """Where the figure comes from, in words."""

    @property
    def usable(self) -> int:
        return int(self.bytes * (1 - GPU_MARGIN))


class Memory(Struct, frozen=True):
    """Estimates of the bytes needed on one device."""

    trainer: int
    reference: int
    weights: int
    """One copy of the weights, in the precision of computation."""
    sequence: int
    """The keys and values of the longest sequence."""
    teacher: int = 0
    critic: int = 0
    """As `weights`, of a critic's own model."""
    beside_trainer: int = 0
    """On a CPU: the reference policy, the teacher and the reward models, if the run has them."""
    gpu: GpuSize | None = None
    """None on a CPU, where the fields below are empty."""
    loads: dict[str, dict[str, int]] = {}
    """What each differently used GPU holds, part by part."""
    chosen: dict[str, int | bool] = {}
    """The keys that the recipe leaves open, with the values that make the job fit."""

    def limit_of(self, role: str) -> int | None:
        """The most bytes that a role may take of its GPU: its own, and half of the margin."""
        if self.gpu is None:
            return None
        return int(self.gpu.bytes * (1 - GPU_MARGIN / 2)) - self.others_beside(role)

    def others_beside(self, *parts: str) -> int:
        """The bytes of all else on the GPU that holds the first of these parts."""
        load = next((each for each in self.loads.values() if parts[0] in each), {})
        return sum(size for name, size in load.items() if name not in parts)


class PolicyPlan(Struct, frozen=True):
    """The plan of one policy: its recipe, model, engines, devices and length of training."""

    recipe: Recipe
    """The recipe with this policy's sections in place of the top-level ones."""
    model: ModelPlan
    lora: LoraPlan | None
    sends_adapter: bool
    """Whether the engines are sent only the LoRA adapter, and not the merged weights."""
    engines: tuple[EnginePlan, ...]
    placement: Placement
    memory: Memory
    warnings: tuple[str, ...]
    evals: tuple[EvalPlan, ...]
    fingerprints: dict[str, int]
    """Checksums of the models' files, the datasets and the user's code, by the recipe's key."""
    rows: int
    epochs: int | None
    """None repeats the data until the steps are done."""
    steps: int
    """Fewer are run if groups are dropped and the epochs run out."""
    lr: float
    max_new_tokens: int
    micro_batch_tokens: int
    attention: Literal["blocks", "flex"]
    max_episode_tokens: int = 0
    """The limit on an agent's answers and observations together."""
    policy: str = DEFAULT_POLICY
    reward_field: str = "reward"
    """The field of the score that this policy is trained on."""
    frozen: bool = False
    first_prompt: str = ""
    """For `check`: row 0 as the model reads it."""
    scoring: int = 0
    """The fingerprint of all the code and models that decide on a score."""
    second_models: dict[str, ModelPlan] = {}
    """Those of `Recipe.second_models`. An engine without a trainer has none."""
    critic: CriticPlan | None = None

    @property
    def is_colocated(self) -> bool:
        """Whether its engines take turns with a trainer. Those of `join` and `eval` have none."""
        return self.recipe.cluster.colocate and bool(self.placement.trainers)

    def of_model(self, section: str) -> "PolicyPlan":
        """The plan with a second model in the policy's place, to make a `Network` of it."""
        lora = self.critic.lora if self.critic and section == "critic" else None
        return replace(self, model=self.second_models[section], lora=lora)

    def with_engine(self, index: int, devices: tuple[str, ...] | None = None) -> "PolicyPlan":
        """The plan for one worker. An engine that was added later is like the first."""
        like = index if index < len(self.engines) else 0
        devices = self.placement.engines[like] if devices is None else devices
        placement = replace(self.placement, engines=(devices,) * (index + 1))
        return replace(self, engines=(self.engines[like],) * (index + 1), placement=placement)


class RunPlan(Struct, frozen=True):
    """The plan of a whole run: that of each policy, by name. Most runs have one."""

    policies: dict[str, PolicyPlan]

    @classmethod
    def of(cls, *plans: PolicyPlan) -> "RunPlan":
        return cls({each.policy: each for each in plans})

    @property
    def lead(self) -> PolicyPlan:
        """The first policy. It is given each prompt, and the shared roles follow its plan."""
        return next(iter(self.policies.values()))

    @property
    def recipe(self) -> Recipe:
        """The recipe as the user gave it."""
        return self.lead.recipe

    @property
    def trained(self) -> list[PolicyPlan]:
        return [each for each in self.policies.values() if not each.frozen]

    def map(self, change: Callable[[PolicyPlan], PolicyPlan]) -> "RunPlan":
        return RunPlan({name: change(each) for name, each in self.policies.items()})

    def with_engine(self, index: int, devices: tuple[str, ...]) -> "RunPlan":
        """The plan for one worker. Only a run of one policy has `devices` that are not planned."""
        own = devices if len(self.policies) == 1 else None
        return self.map(lambda each: each.with_engine(index, own))


class PlanRequest(Struct, frozen=True):
    """What the planner's process is asked to plan."""

    recipe: Recipe
    folder: str
    thorough: bool
    """For `check`: try the reward, tokenize every prompt, and allow for another machine's GPUs."""
    remote: bool = False
    """Plan for an engine without a trainer, as `join` and `eval` run it."""
    cluster_gpus: int | None = None
    """The number of GPUs in the Ray cluster, if the roles will run there."""
    cluster_gpu_bytes: int | None = None
    """The memory of that cluster's smallest GPU, if known."""
    scores: bool = False
    """With `remote`: the reward models run here too."""


class Rescoring(Struct, frozen=True):
    """The argument of the process that scores saved samples again."""

    recipe: Recipe
    model_folder: str
    files: tuple[str, ...]
    output: str


class ControlEndpoint(Struct, frozen=True):
    """Where the coordinator listens for other hosts, and its secret key."""

    address: str
    secret: str


class Launch(Struct, frozen=True):
    """All that a role's process is told: the plan, where the roles meet, and where they write."""

    run: RunPlan
    address: str
    scratch: str
    """A short path to a private folder, which goes with the run."""
    run_dir: str
    started_at: float
    checkpoint: str | None = None
    """The checkpoint to resume from."""
    incarnation: str = ""
    """An id that tells this process from earlier ones with the same role and index."""
    key: str | None = None
    """The CURVE key that `address` needs, if that is on another host."""
    endpoints: tuple[ControlEndpoint, ...] = ()
    host: str = LOOPBACK
    """The address at which the other roles reach this one."""
    shared: str | None = None
    """A folder that all trainer ranks see, if they do not share `scratch`."""
    remote: bool = False
    """Whether this worker lacks access to the run's disk."""
    sources: dict[str, bytes] = {}
    """The user's code as it was when the command started, by path."""
    policy: str = DEFAULT_POLICY
    """The policy that `plan`, `run_dir` and `checkpoint` are of."""
    earlier_s: float = 0.0
    """How long the run had taken before this command resumed it."""

    @property
    def origin(self) -> float:
        """The time from which the run's elapsed seconds count, as if it had never stopped."""
        return self.started_at - self.earlier_s

    @property
    def plan(self) -> PolicyPlan:
        return self.run.policies[self.policy]

    @property
    def images(self) -> str:
        """The folder in which this process finds the file of each `ImageRef`."""
        own = Path(self.run_dir)
        run = own if self.policy == DEFAULT_POLICY else own.parents[1]
        return f"{self.scratch if self.remote else run}/images"

    def of(self, policy: str) -> "Launch":
        """From the run's launch, that of the roles that serve one policy."""
        if policy == self.policy:
            return self
        run_dir = RunDir(self.run_dir).of(policy)
        saved = counterpart(run_dir, self.checkpoint)
        checkpoint = str(saved) if saved else None
        return replace(self, policy=policy, run_dir=str(run_dir.path), checkpoint=checkpoint)


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that changes wholly with any part, so that no two streams overlap."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
