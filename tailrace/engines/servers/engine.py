"""What the adapters of all servers share: starting or attaching, updating, verifying, watching."""

import asyncio
import contextlib
import math
import os
import re
import secrets
import sys
import uuid
from abc import abstractmethod
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from tailrace.core.errors import FatalError, InputError, RunError, TailraceError
from tailrace.core.plan import Abilities, EnginePlan
from tailrace.core.records import (
    BroadcastSource,
    FileSource,
    ImageRef,
    Probe,
    Sampling,
    WeightUpdate,
    Wire,
)
from tailrace.dataflow.weights.broadcast import announce, installed_version
from tailrace.dataflow.weights.files import check_weights, write_noise_adapter
from tailrace.engines.protocol import Chunk, Engine, EngineSpec, Health, Request, RequestError
from tailrace.engines.servers.client import (
    KEY_VARIABLE,
    Piece,
    Refused,
    ServerClient,
    Streams,
    Unreachable,
)
from tailrace.engines.servers.images import HOOKS, ServerImages
from tailrace.engines.servers.process import ServerProcess
from tailrace.models.config import changed_settings

SPARE_CACHE_TOKENS = 256
"""Added to the planned size of the KV cache, since a server reserves a few blocks of it."""
_POLL_S = 0.25
_PING_S = 2.0
_PROBE_TOLERANCE = {"float32": 0.01, "bfloat16": 0.5}
_RESERVED_FLAGS = {
    **dict.fromkeys(("--host", "--port"), "Tailrace chooses the address"),
    **dict.fromkeys(
        ("--tp", "-tp", "--tp-size", "--tensor-parallel-size"), "set engine.tensor_parallel"
    ),
    **dict.fromkeys(("--model", "--model-path"), "set model.name"),
    "--dtype": "set model.dtype",
    **dict.fromkeys(("--mm-process-config", "--mm-processor-kwargs"), "set model.processor"),
}


def server_abilities(wire: Wire, temperatures: tuple[float, float]) -> Abilities:
    # No on_update="keep": tokens would have no known version, and old prefixes would be reused.
    return Abilities(
        broadcast=wire,
        adapters=("file",),
        temperatures=temperatures,
        starts_loaded=False,
        settings=("python", "urls", "tensor_parallel", "args", "cache_tokens"),
        images=True,
    )


class ServerEngine(Engine):
    """An engine behind HTTP. A subclass supplies one server's flags and routes."""

    name: ClassVar[str]
    versions: ClassVar[str]  # Those that are supported, as pip writes a range.
    ready_path: ClassVar[str]  # A route that answers once the server has started.
    adapter_prefix: ClassVar[str]  # What comes before the routes for LoRA adapters.
    logprob_remedy: ClassVar[str]  # How to start it for log-probabilities after temperature.
    hook_remedy: ClassVar[str]  # How to start it with the hook that places images.

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._on_cpu = spec.devices == ("cpu",)
        # More than the longest known prompt needs, since planning may not have seen every row.
        self._context = spec.model.reach
        self._process = None if spec.engine.url else ServerProcess(self.name, spec)
        self._url = self._process.url if self._process else str(spec.engine.url)
        self._key = secrets.token_hex(16) if self._process else os.environ.get(KEY_VARIABLE)
        self._images = None if spec.model.processor is None else ServerImages(spec)
        self._streams = Streams(self._call, self._abort, spec)
        self._updates = self._verified = 0
        self._adapter: str | None = None
        self._joined: BroadcastSource | None = None
        self._spare: WeightUpdate | None = None

    @classmethod
    def check_installed(cls, engine: EnginePlan) -> None:
        if engine.url:
            return
        for flag in (each.partition("=")[0].replace("_", "-") for each in engine.args):
            if flag in _RESERVED_FLAGS:
                raise InputError(f"engine.args cannot hold {flag}: {_RESERVED_FLAGS[flag]}")
        package, python = cls.name.lower(), engine.python or sys.executable
        version = installed_version(python, package)
        if version is None:
            raise InputError(
                f"{cls.name} is not installed for {python}: set engine.python to an environment "
                f'with "{package}{cls.versions}"; without a GPU, `make {package}-cpu` builds one'
            )
        cls._check_version(version, python)

    @classmethod
    def _check_version(cls, version: str, where: str) -> None:
        release = re.match(r"\d+(\.\d+)*", version)  # So "1.0rc1" counts as "1.0".
        if not release or release[0] not in SpecifierSet(cls.versions):
            raise InputError(
                f"{where} has {cls.name} {version}, which is not supported; "
                f'install "{cls.name.lower()}{cls.versions}"'
            )

    async def start(self) -> None:
        self._client = ServerClient(self.name, self._url, self._key, self._spec.weights.timeout_s)
        if self._process:
            self._process.start(*self._command(self._process.port))
            await self._wait_until_ready(self._process)
        try:
            version, self._ranks = await self._describe()
        except (Refused, Unreachable, KeyError, TypeError) as error:
            if self._process:
                raise
            cause = error if isinstance(error, RunError) else "its answers are another server's"
            raise InputError(
                f"engine.urls: no usable {self.name} at {self._url}: {cause}"
            ) from None
        self._check_version(version, self._url)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        request.check(self._spec.model.context)
        try:
            async with contextlib.aclosing(self._streams.generate(request)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except RequestError:
            # A retry cannot help if the server is gone, and would hide the cause.
            await self._check_alive()
            raise

    async def interrupt(self) -> None:
        await self._streams.interrupt()

    async def fetch(self, update: WeightUpdate) -> None:
        self._spare = None
        if isinstance(update.source, FileSource):
            check_weights(update.source.path, update.layout)
            self._spare = update
        else:
            await self._update(update)

    async def switch(self, version: int) -> None:
        if self._spare and self._spare.version == version:
            update, self._spare = self._spare, None
            await self._update(update)
        elif version != self._streams.version:
            raise RunError(f"version {version} cannot be served: it has not wholly arrived")

    def health(self) -> Health:
        engine, health = self._spec.engine, self._streams.health()
        if not engine.cache_tokens:
            return health
        fitting = engine.cache_tokens / (self._streams.mean_length() or self._spec.model.longest)
        return replace(health, slots=max(1, min(engine.max_sequences, int(fitting))))

    def pids(self) -> list[int]:
        return [self._process.pid] if self._process else []

    def ranks(self) -> int:
        return self._ranks

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_PING_S)
            await self._check_alive()

    async def close(self) -> None:
        self._streams.fail(RunError("the engine is closed"))
        await self._client.close()
        if self._process:
            self._process.kill()

    def _changed_settings(self) -> dict[str, Any]:
        model = self._spec.model
        trusted = model.trust_remote_code
        return changed_settings(model.folder, model.overrides, trust_remote_code=trusted)

    def _check_prompt(self, request: Request, seen: list[int] | None) -> None:
        """Raises unless the prompt that the server says it read is the request's."""
        if seen != request.ids:
            raise RunError(
                f"{self.name} changed a prompt with images: it read {len(seen or ())} tokens that "
                f"differ from the {len(request.ids)} that it was sent. Start it with "
                f"PYTHONPATH={HOOKS} and {self.hook_remedy}"
            )

    async def _wait_until_ready(self, process: ServerProcess) -> None:
        limit = self._spec.engine.start_timeout_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while not (failure := process.failure()):
                    process.note_children()
                    with contextlib.suppress(Refused, Unreachable):
                        await self._client.get(self.ready_path)
                        return
                    await asyncio.sleep(_POLL_S)
                raise failure
        raise RunError(
            f"{self.name} did not start in {limit:g} s "
            f"(engine.start_timeout_s; see {self._spec.log})"
        )

    async def _check_alive(self) -> None:
        if self._streams.failure is None:
            try:
                await self._client.get(self.ready_path)
            except (Refused, Unreachable) as error:
                self._streams.fail(await self._cause_of(error))
        if self._streams.failure:
            raise self._streams.failure

    async def _cause_of(self, error: TailraceError) -> TailraceError:
        """The server's exit if one shows within a moment, since it says more than `error` does."""
        if not self._process:
            return error
        for _ in range(20 if isinstance(error, Unreachable) else 1):
            if failure := self._process.failure():
                return failure
            await asyncio.sleep(_POLL_S)
        return error

    async def _update(self, update: WeightUpdate) -> None:
        """Loads and verifies a version. Having no spare buffer, a server that fails is lost."""
        first, source = self._streams.version is None, update.source
        try:
            if isinstance(source, BroadcastSource) and source != self._joined:
                await self._recover()
                await asyncio.to_thread(announce, source, self._spec.weights.timeout_s)
                await self._join(source)
                self._joined = source
            elif first:
                await self._recover()
            async with self._streams.stopped():
                await self._load(update, erase=first and update.probe is not None)
                # The first probe shows that all tensors arrive, and the second that changes do.
                if update.probe and self._verified < 2:
                    await self._verify(update.version, update.probe)
                    self._verified += 1
                if first:
                    await self._check_logprobs()
                self._streams.version = update.version
                self._updates += 1
        except TailraceError as error:
            self._streams.fail(cause := await self._cause_of(error))
            raise cause from None

    async def _load(self, update: WeightUpdate, erase: bool) -> None:
        source = update.source
        if self._spec.lora:
            assert isinstance(source, FileSource)
            if erase and update.probe:
                await self._check_adapters_act(source.path, update.probe)
            await self._use_adapter(f"version-{update.version}", source.path)
            return
        await self._pause()
        # The server started with the same weights, so without erasing them a tensor that it ignores
        # would go unnoticed. But what is not sent, such as a router's bias, would be lost.
        if erase and not self._spec.model.has_fixed_tensors:
            await self._erase()
        if isinstance(source, FileSource):
            await self._read(source.path)
        else:
            await self._receive(update)
        await self._flush_and_resume()

    async def _use_adapter(self, name: str, folder: str) -> None:
        # Cached prefixes belong to an adapter's name, so a new name needs no flush.
        previous, self._adapter = self._adapter, f"{name}-{self._updates}"
        post, prefix = self._client.post, self.adapter_prefix
        if previous:
            await post(f"{prefix}/unload_lora_adapter", lora_name=previous)
        await post(f"{prefix}/load_lora_adapter", lora_name=self._adapter, lora_path=folder)

    async def _check_adapters_act(self, folder: str, probe: Probe) -> None:
        """Checks that adapters are applied, with a random one: a new one changes too little."""
        noise = Path(self._spec.scratch, "noise")
        write_noise_adapter(folder, noise)
        await self._use_adapter("noise", str(noise))
        if await self._gap(probe) <= _PROBE_TOLERANCE[self._spec.model.dtype]:
            raise FatalError(
                f"{self.name} ignores LoRA adapters for {self._spec.model.architecture}; "
                'weights.transport="collective" sends merged weights instead'
            )

    async def _next_token(
        self, ids: list[int], sampling: Sampling, images: tuple[ImageRef, ...] = ()
    ) -> tuple[int, float]:
        request = Request(ids, 1, sampling, 0, images)
        pieces = [each async for each in self._call(request, uuid.uuid4().hex)]
        for piece in pieces:
            if piece.tokens:
                return piece.tokens[0], piece.logprobs[0]
        raise RunError(f"{self.name} ended a request without a token")

    async def _gap(self, probe: Probe) -> float:
        """The mean distance between the server's and the trainer's log-probabilities."""
        asked = (self._next_token(ids, Sampling(0), probe.images) for ids in probe.prompts)
        answers = await asyncio.gather(*asked)
        gaps = [
            abs(logprob - expected.get(token, math.inf))
            for (token, logprob), expected in zip(answers, probe.expected, strict=True)
        ]
        return sum(gaps) / len(gaps)

    async def _verify(self, version: int, probe: Probe) -> None:
        gap = await self._gap(probe)
        if not gap <= _PROBE_TOLERANCE[self._spec.model.dtype]:
            found = (
                f"its log-probabilities are off by {gap:.2g}"
                if gap < math.inf
                else "it gives other tokens"
            )
            if probe.images:
                raise self._no_images(found)
            raise FatalError(
                f"{self.name} reported success, but does not hold version {version} of "
                f"{self._spec.model.architecture}: {found}. It serves another model or precision, "
                "or cannot take this one's tensors; try engine.kind=builtin"
            )
        if probe.with_image:
            try:
                await self._verify(version, probe.with_image)
            except Refused as error:
                raise self._no_images(str(error)) from None

    def _no_images(self, cause: str) -> FatalError:
        hook = f", or start it with PYTHONPATH={HOOKS} and {self.hook_remedy}"
        return FatalError(
            f"{self.name} does not show images to {self._spec.model.architecture} as the trainer "
            f"does: {cause}. Use engine.kind=builtin{'' if self._process else hook}"
        )

    async def _check_logprobs(self) -> None:
        """Checks that the likeliest token's log-probability changes with the temperature."""
        _, raw = await self._next_token([5, 6, 7], Sampling(0))
        _, tempered = await self._next_token([5, 6, 7], Sampling(2.0, top_p=0.001))
        if abs(raw - tempered) < 1e-3 * abs(raw):
            raise InputError(
                f"{'engine.args' if self._process else 'engine.urls'}: {self.name} reports "
                "log-probabilities from before the temperature; "
                f"start it {self.logprob_remedy}"
            )

    # What differs between servers

    @abstractmethod
    def _command(self, port: int) -> tuple[list[str], dict[str, str]]:
        """The interpreter's arguments, and the variables to add to its environment."""

    @abstractmethod
    async def _describe(self) -> tuple[str, int]:
        """The server's version, and how many of its processes join a broadcast."""

    @abstractmethod
    def _call(self, request: Request, call: str) -> AsyncGenerator[Piece, None]: ...

    @abstractmethod
    async def _abort(self, call: str | None) -> None: ...

    @abstractmethod
    async def _recover(self) -> None:
        """Leaves the broadcast group, and any update that an earlier run left open."""

    @abstractmethod
    async def _join(self, source: BroadcastSource) -> None: ...

    @abstractmethod
    async def _pause(self) -> None: ...

    @abstractmethod
    async def _erase(self) -> None:
        """Overwrites every weight."""

    @abstractmethod
    async def _read(self, folder: str) -> None: ...

    @abstractmethod
    async def _receive(self, update: WeightUpdate) -> None: ...

    @abstractmethod
    async def _flush_and_resume(self) -> None: ...
