"""What a rollout worker needs of an inference engine."""

from collections.abc import AsyncGenerator
from typing import Literal, Protocol

from msgspec import Struct

from tailrace.core.config import OnUpdate
from tailrace.core.errors import RunError
from tailrace.core.plan import ModelPlan
from tailrace.core.records import Sampling, WeightUpdate

End = Literal["stop", "length", "interrupted"]


class EngineSpec(Struct, frozen=True):
    index: int
    model: ModelPlan
    device: str
    shares_device: bool
    """With the trainer."""
    on_update: OnUpdate
    max_sequences: int
    prefill_tokens: int
    weights_timeout_s: float
    threads: int


class Request(Struct, frozen=True):
    """Continue `ids` by at least one and at most `max_new_tokens` tokens."""

    ids: list[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int


class Chunk(Struct, frozen=True):
    """Tokens of one version, each with its log-probability as sampled.

    That is after temperature, top-k and top-p; at temperature 0, it is the model's own.
    Exactly the last chunk of a request has an `end`, and may have no tokens.
    """

    tokens: list[int]
    logprobs: list[float]
    version: int
    end: End | None = None


class Health(Struct, frozen=True):
    version: int = 0
    running: int = 0
    queued: int = 0
    decode_steps: int = 0


class RequestError(RunError):
    """One request failed; the engine lives, and the request may be tried again."""


class Engine(Protocol):
    async def start(self) -> None:
        """Returns when the engine serves version 0."""

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Streams the answer. Closing the stream early cancels the request."""

    async def interrupt(self) -> None:
        """Ends every running and queued request as "interrupted"."""

    async def fetch(self, update: WeightUpdate) -> None:
        """Receives and verifies a version, while still serving the one before."""

    async def switch(self, version: int) -> None:
        """Serves the fetched version from now on."""

    def health(self) -> Health: ...

    def pids(self) -> list[int]:
        """The processes that the engine runs on this host."""

    async def watch(self) -> None:
        """Raises when the engine has failed for good, and never returns."""

    async def close(self) -> None: ...
