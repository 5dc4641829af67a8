"""The engine protocol: what a worker needs of an inference engine, and how one is found by name."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator
from importlib.metadata import EntryPoint, entry_points
from typing import ClassVar, Literal, Protocol

from msgspec import Struct

from tailrace.core.errors import InputError, RunError, describe, shorten, suggestion
from tailrace.core.plan import Abilities, EnginePlan, LoraPlan, ModelPlan
from tailrace.core.recipe.config import WeightsConfig
from tailrace.core.records import ImageRef, Sampling
from tailrace.core.updates import WeightUpdate

GROUP = "tailrace.engines"
IF_OUT_OF_MEMORY = "lower engine.cache_tokens or engine.max_sequences"
End = Literal["stop", "length", "interrupted"]


class EngineSpec(Struct, frozen=True, kw_only=True):
    """All that an engine is told when it is made: its settings, model, devices and folders."""

    index: int
    engine: EnginePlan
    model: ModelPlan
    lora: LoraPlan | None = None
    """Set if updates hold only this adapter, over the weights in the model's folder."""
    devices: tuple[str, ...]
    """Such as "cpu" or "cuda:3"; none for a server that is already running."""
    reserved_bytes: int = 0
    """What other roles need of the engine's device while it is awake."""
    colocated: bool = False
    """Whether it takes turns with the trainer on its devices, and so will be told to `sleep`."""
    weights: WeightsConfig
    """Its `transport` is the one in use."""
    threads: int = 1
    seed: int = 0
    """A seed for an engine that cannot use each request's own."""
    scratch: str
    """A private folder, which goes with the run."""
    log: str
    """A file for the output of the engine's processes."""
    columns: tuple[str, ...] = ()
    """Which of `Abilities.columns` the run needs in every chunk, or "kept" on request."""
    sampling: Sampling = Sampling()
    """That of the run's training requests."""
    images: str = ""
    """The folder with the files that `Request.images` name."""
    has_turns: bool = False
    """Whether the run has an agent, whose requests may continue ones that have ended."""


class Request(Struct, frozen=True):
    """A request to continue `ids` by at least one and at most `max_new_tokens` tokens."""

    ids: list[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int
    images: tuple[ImageRef, ...] = ()
    """The images in `ids`, in order. Their placeholders are expanded already."""
    with_sets: bool = False
    """Whether its chunks need the column "kept". Only if `EngineSpec.columns` names that."""
    evaluates: bool = False
    """Whether it is for an evaluation."""

    def check(self, context: int) -> None:
        if not self.ids or not 0 < self.max_new_tokens <= context - len(self.ids):
            raise RequestError(
                f"cannot add {self.max_new_tokens} tokens to {len(self.ids)} "
                f"in a context of {context}"
            )


class Chunk(Struct, frozen=True):
    """Tokens of one version, each with its log-probability as sampled.

    That is after temperature; at temperature 0, it is the model's own. In a request `with_sets`
    it is normalised over the kept set; in another it may be from before top-k and top-p or after.
    Exactly the last chunk of a request has an `end`, and may have no tokens.
    """

    tokens: list[int]
    logprobs: list[float]
    version: int
    end: End | None = None
    columns: dict[str, list[float]] = {}
    """The values of each of `EngineSpec.columns`, token after token. Those of "kept" are
    `KEPT.words` of the ids that each token was drawn from."""


class Health(Struct, frozen=True):
    """An engine's state at one moment, which the worker's heartbeat reports."""

    version: int | None = 0
    running: int = 0
    queued: int = 0
    work_done: int = 0
    """Rises whenever tokens are made, so that a slow engine is told from a stalled one."""
    paused_s: float = 0.0
    """How long, in all, updates have kept it from decoding."""
    slots: int | None = None
    """How many requests it can run at once just now, if that may be below `max_sequences`."""
    accepted_draft_tokens: int = 0
    """How many tokens, in all, it had drafted before it drew them. Evaluations do not count."""


class RequestError(RunError):
    """One request failed; the engine lives, and the request may be tried again."""


class Engine(Protocol):
    """An inference engine: it streams tokens, and takes new weights in two steps, `fetch` and
    `switch`. Subclass it to inherit the optional methods, which are those that are not abstract."""

    abilities: ClassVar[Abilities] = Abilities()

    def __init__(self, spec: EngineSpec) -> None:
        """Called in a new process, before its event loop starts. If `spec.colocated`, it must
        leave its devices alone until `start`."""

    @classmethod
    def check_installed(cls, engine: EnginePlan) -> None:
        """Raises InputError, with the remedy, if this machine cannot start the engine."""

    @abstractmethod
    async def start(self) -> None:
        """Returns when the engine serves version 0, or else can fetch it."""

    @abstractmethod
    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Streams the answer. Closing the stream early cancels the request."""

    @abstractmethod
    async def interrupt(self) -> None:
        """Ends every running and queued request as "interrupted"."""

    @abstractmethod
    async def fetch(self, update: WeightUpdate) -> None:
        """Receives and verifies a version, while still serving the one before.

        Only with a server's broadcast protocol may it serve the new one at once.
        """

    @abstractmethod
    async def switch(self, version: int) -> None:
        """Serves the fetched version from now on. Running requests go on, or are interrupted."""

    @abstractmethod
    def health(self) -> Health: ...

    async def sleep(self) -> None:
        """Frees its devices' memory. No request is running, and only `wake` or `close` follows."""

    async def wake(self) -> None:
        """Takes that memory back, and serves the same version as before, with an empty cache."""

    def pids(self) -> list[int]:
        """The processes that the engine runs on this host."""
        return []

    def ranks(self) -> int:
        """How many of its workers join a broadcast."""
        return 1

    async def watch(self) -> None:
        """Raises when the engine has failed for good, and never returns."""
        await asyncio.Event().wait()

    async def close(self) -> None:
        """Ends what the engine started. In a run its processes are killed instead."""


def engine_point(kind: str, key: str) -> EntryPoint:
    points = entry_points(group=GROUP)
    if kind not in points.names:
        hint = suggestion(kind.lower(), points.names) or f"; install an adapter for it ({GROUP})"
        known = ", ".join(sorted(points.names))
        raise InputError(f"{key} must be one of {known}, not {shorten(repr(kind), 60)}{hint}")
    return points[kind]


def engine_class(kind: str, key: str = "engine.kind") -> type[Engine]:
    point = engine_point(kind, key)
    try:
        found: type[Engine] = point.load()
    except Exception as error:  # A third party's import may raise anything.
        raise InputError(f"{key}: cannot load {point.value}: {describe(error)}") from error
    return found
