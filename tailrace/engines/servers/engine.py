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
from typing import ClassVar

from msgspec.structs import replace

from tailrace.core.errors import FatalError, InputError, RunError, TailraceError
from tailrace.core.plan import Abilities, EnginePlan
from tailrace.core.records import BroadcastSource, FileSource, Probe, Sampling, WeightUpdate, Wire
from tailrace.dataflow.weights.collective import announce
from tailrace.dataflow.weights.files import check_weights, write_noise_adapter
from tailrace.engines.protocol import Chunk, Engine, EngineSpec, Health, Request, RequestError
from tailrace.engines.servers.client import KEY_VARIABLE, Refused, ServerClient, Unreachable
from tailrace.engines.servers.process import ServerProcess, installed_version
from tailrace.engines.servers.streams import Piece, Streams

SPARE_CACHE_TOKENS = 256
"""Added to the planned cache, of which a server keeps a few blocks to itself."""
_POLL_S = 0.25
_PING_S = 2.0
_PROBE_TOLERANCE = {"float32": 0.01, "bfloat16": 0.5}

_OWN_FLAGS = {
    **dict.fromkeys(("--host", "--port"), "Tailrace chooses the address"),
    **dict.fromkeys(
        ("--tp", "-tp", "--tp-size", "--tensor-parallel-size"), "set engine.tensor_parallel"
    ),
    **dict.fromkeys(("--model", "--model-path"), "set model.name"),
    "--dtype": "set model.dtype",
}


def server_abilities(wire: Wire, temperatures: tuple[float, float]) -> Abilities:
    # Not `keep`: its tokens could not be stamped, and old prefixes would serve new requests.
    return Abilities(
        broadcast=wire,
        adapters=("file",),
        temperatures=temperatures,
        starts_loaded=False,
        settings=("python", "urls", "tensor_parallel", "args", "cache_tokens"),
    )


class ServerEngine(Engine):
    name: ClassVar[str]
    versions: ClassVar[tuple[str, str]]
    """The first that is supported, and the first that no longer is."""
    ready_path: ClassVar[str]
    logprob_remedy: ClassVar[str]

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._on_cpu = spec.devices == ("cpu",)
        # Room for prompts that the plan's quick scan has missed.
        self._context = spec.model.reach
        self._process = None if spec.engine.url else ServerProcess(self.name, spec)
        self._url = self._process.url if self._process else str(spec.engine.url)
        self._key = secrets.token_hex(16) if self._process else os.environ.get(KEY_VARIABLE)
        self._streams = Streams(
            self._call,
            self._abort,
            spec.engine.max_sequences,
            spec.model.stop_ids,
            spec.weights.timeout_s,
        )
        self._updates = self._verified = 0
        self._adapter: str | None = None
        self._joined: BroadcastSource | None = None
        self._spare: WeightUpdate | None = None

    @classmethod
    def check_installed(cls, engine: EnginePlan) -> None:
        if engine.url:
            return
        for flag in (each.partition("=")[0].replace("_", "-") for each in engine.args):
            if flag in _OWN_FLAGS:
                raise InputError(f"engine.args cannot hold {flag}: {_OWN_FLAGS[flag]}")
        package, python = cls.name.lower(), engine.python or sys.executable
        version = installed_version(python, package)
        if version is None:
            raise InputError(
                f"{cls.name} is not installed for {python}: set engine.python to an environment "
                f'with "{cls._requirement()}"; without a GPU, `make {package}-cpu` builds one'
            )
        cls._check_version(version, python)

    @classmethod
    def _requirement(cls) -> str:
        return f"{cls.name.lower()}>={cls.versions[0]},<{cls.versions[1]}"

    @classmethod
    def _check_version(cls, version: str, where: str) -> None:
        first, end, found = (
            list(map(int, re.findall(r"\d+", v))) for v in (*cls.versions, version)
        )
        if not first <= found < end:
            raise InputError(
                f"{where} has {cls.name} {version}, which is not supported; "
                f'install "{cls._requirement()}"'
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
        """The server's end, which may take a moment to show, says more than a lost connection."""
        if not self._process:
            return error
        for _ in range(20 if isinstance(error, Unreachable) else 1):
            if failure := self._process.failure():
                return failure
            await asyncio.sleep(_POLL_S)
        return error

    async def _update(self, update: WeightUpdate) -> None:
        """The server has no spare buffer, so after a failure in here it serves nothing."""
        first, source = self._streams.version is None, update.source
        try:
            joins = isinstance(source, BroadcastSource) and source != self._joined
            if first or joins:
                await self._recover()
            if isinstance(source, BroadcastSource) and joins:
                await asyncio.to_thread(announce, source, self._spec.weights.timeout_s)
                await self._join(source)
                self._joined = source
            async with self._streams.stopped():
                await self._load(update, erase=first and update.probe is not None)
                # The first shows that every tensor arrives, and the second that a change does.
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
        # The server began with the same weights, so a tensor that it ignored would not show. But
        # a buffer, such as a router's bias, would stay erased.
        if erase and not self._spec.model.has_stored_buffers:
            await self._erase()
        if isinstance(source, FileSource):
            await self._read(source.path)
        else:
            await self._receive(update)
        await self._flush_and_resume()

    async def _use_adapter(self, name: str, folder: str) -> None:
        # Cached prefixes belong to an adapter's name, so a new name needs no flush.
        previous, self._adapter = self._adapter, f"{name}-{self._updates}"
        await self._swap_adapter(previous, self._adapter, folder)

    async def _check_adapters_act(self, folder: str, probe: Probe) -> None:
        """A young adapter changes too little to show whether the server applies it."""
        noise = Path(self._spec.scratch, "noise")
        write_noise_adapter(folder, noise)
        await self._use_adapter("noise", str(noise))
        if await self._gap(probe) <= _PROBE_TOLERANCE[self._spec.model.dtype]:
            raise FatalError(
                f"{self.name} ignores LoRA adapters for {self._spec.model.architecture}; "
                'weights.transport="collective" sends merged weights instead'
            )

    async def _next_token(self, ids: list[int], sampling: Sampling) -> tuple[int, float]:
        pieces = [each async for each in self._call(Request(ids, 1, sampling, 0), uuid.uuid4().hex)]
        for piece in pieces:
            if piece.tokens:
                return piece.tokens[0], piece.logprobs[0]
        raise RunError(f"{self.name} ended a request without a token")

    async def _gap(self, probe: Probe) -> float:
        answers = await asyncio.gather(*(self._next_token(p, Sampling(0)) for p in probe.prompts))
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
            raise FatalError(
                f"{self.name} reported success, but does not hold version {version} of "
                f"{self._spec.model.architecture}: {found}. It serves another model or precision, "
                "or cannot take this one's tensors; try engine.kind=builtin"
            )

    async def _check_logprobs(self) -> None:
        """The likeliest token's log-probability must change with the temperature."""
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
        """The server's version and its number of workers."""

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

    @abstractmethod
    async def _swap_adapter(self, previous: str | None, name: str, folder: str) -> None: ...
