"""A checked recipe with every open value settled. It is all that a role is told."""

import hashlib
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from tailrace.core.checkpoint import counterpart
from tailrace.core.recipe.config import OnUpdate, Precision, Recipe, Transport
from tailrace.core.records import DEFAULT_POLICY, Sampling, Wire
from tailrace.core.rundir import RunDir

# Independent random streams from one seed.


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that changes wholly with any part, so that no two streams overlap."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


LOOPBACK = "127.0.0.1"
GPU_MARGIN = 0.1
"""The share of each GPU that a plan leaves free, for fragmentation and what it cannot foresee."""


class LoraPlan(Struct, frozen=True):
    rank: int
    alpha: float
    targets: tuple[str, ...]


class ModelPlan(Struct, frozen=True):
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
    has_stored_buffers: bool = False
    """Its files hold tensors that are no parameters, and so are in no update."""

    @property
    def reach(self) -> int:
        """The longest sequence that every engine takes, with room for what was not foreseen."""
        return min(self.context, 2 * self.longest + 1024)

    def cache_for(self, sequences: int) -> int:
        """The tokens of a KV cache in which so many sequences never wait for room."""
        return max(self.reach, sequences * self.longest) + 16 * sequences


class EvalPlan(Struct, frozen=True):
    name: str
    rows: int
    every: int
    samples: int
    sampling: Sampling
    max_new_tokens: int
    pass_reward: float


class Abilities(Struct, frozen=True, kw_only=True):
    """What a kind of engine can do. The defaults ask the least of it."""

    on_update: tuple[OnUpdate, ...] = ("recompute",)
    """The modes that it does safely; the first is the default."""
    broadcast: Wire | None = None
    """Without one it takes only files. With a server's, `fetch` already serves the version."""
    adapters: tuple[Transport, ...] = ()
    """How it takes a LoRA adapter alone. Otherwise it is sent merged weights."""
    temperatures: tuple[float, float] = (0.0, 1e6)
    """The range that it samples at exactly. It must also take 0."""
    starts_loaded: bool = True
    """It serves version 0 after `start`. Otherwise that version is sent like any other."""
    settings: tuple[str, ...] = ()
    """Which of `python`, `urls`, `tensor_parallel`, `args` and `cache_tokens` it obeys."""
    columns: tuple[str, ...] = ()
    """The token columns that it can put in `Chunk.columns`."""


class EnginePlan(Struct, frozen=True, kw_only=True):
    """One engine, with the settings of its set."""

    kind: str
    abilities: Abilities
    on_update: OnUpdate
    max_sequences: int
    prefill_tokens: int = 2048
    cuda_graphs: bool = False
    python: str | None = None
    url: str | None = None
    """Of a running server to attach to."""
    tensor_parallel: int = 1
    args: tuple[str, ...] = ()
    start_timeout_s: float = 1800.0
    cache_tokens: int | None = None
    """The size of its KV cache. None leaves that to the engine, which has its devices to itself."""
    cached_token_bytes: int = 0
    """What one token takes of that cache, on each of its devices."""


class Placement(Struct, frozen=True):
    trainers: tuple[str, ...]
    """The device of each rank. The sender shares the first, and the reference policy the last."""
    engines: tuple[tuple[str, ...], ...]
    """The devices of each engine; none for a server that is already running."""
    transport: Transport
    threads: int
    """The most of each trainer rank and of each engine."""
    spare: tuple[str, ...] = ()
    """The GPUs that are left for engines that are added."""
    max_engines: int = 1


class GpuSize(Struct, frozen=True):
    """The memory of the smallest GPU that a run may be given."""

    bytes: int
    source: str
    """How it is known, in words."""

    @property
    def usable(self) -> int:
        return int(self.bytes * (1 - GPU_MARGIN))


class Memory(Struct, frozen=True):
    """Estimates of the bytes needed on one device."""

    trainer: int
    reference: int
    weights: int
    """One copy, in the precision of computation."""
    sequence: int
    """The keys and values of the longest sequence."""
    beside_trainer: int = 0
    """On a CPU: the reference policy and the reward models, as far as the run has them."""
    gpu: GpuSize | None = None
    """None on a CPU, which leaves the rest empty."""
    loads: dict[str, dict[str, int]] = {}
    """What each differently used GPU holds, part by part."""
    chosen: dict[str, int | bool] = {}
    """The keys that the recipe leaves open, with the values that make the job fit."""

    def limit_of(self, role: str) -> int | None:
        """The most that a role may take of its GPU, which leaves the others half of the margin."""
        if self.gpu is None:
            return None
        return int(self.gpu.bytes * (1 - GPU_MARGIN / 2)) - self.others_beside(role)

    def others_beside(self, *parts: str) -> int:
        """The bytes of all else on the GPU that holds the first of these parts."""
        load = next((each for each in self.loads.values() if parts[0] in each), {})
        return sum(size for name, size in load.items() if name not in parts)


class PolicyPlan(Struct, frozen=True):
    recipe: Recipe
    model: ModelPlan
    lora: LoraPlan | None
    sends_adapter: bool
    """Only the LoRA adapter goes to the engines, not the weights with it merged."""
    engines: tuple[EnginePlan, ...]
    placement: Placement
    memory: Memory
    warnings: tuple[str, ...]
    evals: tuple[EvalPlan, ...]
    fingerprints: dict[str, int]
    """Of the models' files, the datasets and the user's code, by the recipe's key."""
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
    """Of an agent's answers and observations together."""
    policy: str = DEFAULT_POLICY
    reward_field: str = "reward"
    frozen: bool = False
    first_prompt: str = ""
    """For `check`: row 0 as the model reads it."""
    scoring: int = 0
    """The fingerprint of all the code and models that decide on a score."""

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
    recipe: Recipe
    folder: str
    thorough: bool
    """Only check: try the reward, tokenize every prompt, and allow for another machine's GPUs."""
    remote: bool = False
    """Only an engine will run here."""
    cluster_gpus: int | None = None
    """How many the Ray cluster has, if the roles will run there."""
    cluster_gpu_bytes: int | None = None
    """The memory of its smallest, if a node has told."""
    scores: bool = False
    """A guest runs the reward models too."""


class Rescoring(Struct, frozen=True):
    """For the role that scores saved samples again."""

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
    """The folder to go on from."""
    incarnation: str = ""
    """Tells a role from those that it replaces."""
    key: str | None = None
    """With it, `address` is another host's."""
    endpoints: tuple[ControlEndpoint, ...] = ()
    host: str = LOOPBACK
    """Where the other roles reach this one."""
    shared: str | None = None
    """A folder that all trainer ranks see, if `scratch` is none."""
    remote: bool = False
    """The worker shares no disk with the run."""
    sources: dict[str, bytes] = {}
    """The user's code as it was when the command started, by path."""
    policy: str = DEFAULT_POLICY
    """The policy that `plan`, `run_dir` and `checkpoint` are of."""

    @property
    def plan(self) -> PolicyPlan:
        return self.run.policies[self.policy]

    def of(self, policy: str) -> "Launch":
        """From the run's launch, that of the roles that serve one policy."""
        if policy == self.policy:
            return self
        run_dir = RunDir(self.run_dir).of(policy)
        saved = counterpart(run_dir, self.checkpoint)
        checkpoint = str(saved) if saved else None
        return replace(self, policy=policy, run_dir=str(run_dir.path), checkpoint=checkpoint)
