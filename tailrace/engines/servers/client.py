"""Talking to an inference server: HTTP calls, and the streaming requests that are in flight.

Neither server stamps streamed tokens with a version. So an update first aborts every call and
waits for its last token; the calls are then made again, from where they were.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from tailrace.core.errors import RunError, TailraceError, describe, shorten
from tailrace.core.plan import derive_seed
from tailrace.engines.protocol import Chunk, End, EngineSpec, Health, Request, RequestError

KEY_VARIABLE = "TAILRACE_ENGINE_KEY"

_HINTS = {
    **dict.fromkeys(("unauthorized", "api-key", "api key"), f"put its key in {KEY_VARIABLE}"),
    "transfer not configured": 'give it --weight-transfer-config, or set weights.transport="file"',
}
_ABORT_AGAIN_S = 0.05
Abort = Callable[[str | None], Awaitable[None]]  # Ends the call with this id, or every call.


class Unreachable(RunError):
    """The server did not answer, or broke off its answer."""


class Refused(RunError):
    """The server answered with an error."""


class ServerClient:
    """Makes JSON calls with a deadline, and reads streams of events, from one server."""

    def __init__(self, name: str, url: str, key: str | None, timeout_s: float) -> None:
        self._name, self._url, self._timeout_s = name, url.rstrip("/"), timeout_s
        # It ignores proxy variables. No connection is reused: servers close them unannounced.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def get(self, path: str) -> Any:
        return await self._call("GET", path, None)

    async def post(self, path: str, **body: Any) -> Any:
        """Also raises Refused if the status is 200 but the answer's body reports a failure."""
        return await self._call("POST", path, body)

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Yields server-sent events. It has no deadline, since the coordinator detects stalls."""
        try:
            async with self._session.post(self._url + path, json=body) as response:
                if not response.ok:
                    raise self._refusal(path, response.status, _parse(await response.read()))
                rest = b""
                # Not by `readline`, whose limit on a line is too low for a cumulative event.
                async for data in response.content.iter_any():
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            event = _parse(line[6:])
                            if not isinstance(event, dict) or "error" in event:
                                raise self._refusal(path, 400, event)
                            yield event
        except aiohttp.ClientError as error:
            raise Unreachable(f"{self._name} broke off {path}: {describe(error)}") from error

    async def close(self) -> None:
        await self._session.close()

    async def _call(self, method: str, path: str, body: dict[str, Any] | None) -> Any:
        limit = aiohttp.ClientTimeout(total=self._timeout_s)
        try:
            async with self._session.request(
                method, self._url + path, json=body, timeout=limit, allow_redirects=False
            ) as response:
                answer = _parse(await response.read())
        except TimeoutError:
            raise Unreachable(
                f"{self._name} did not answer {path} in {self._timeout_s:g} s (weights.timeout_s)"
            ) from None
        except aiohttp.ClientError as error:
            raise Unreachable(f"{self._name} did not answer {path}: {describe(error)}") from error
        if response.status >= 300 or (isinstance(answer, dict) and answer.get("success") is False):
            raise self._refusal(path, response.status, answer)
        return answer

    def _refusal(self, path: str, status: int, answer: Any) -> Refused:
        for key in ("error", "message"):
            if isinstance(answer, dict):
                answer = answer.get(key, answer)
        hint = next(
            (f"; {text}" for sign, text in _HINTS.items() if sign in str(answer).lower()), ""
        )
        return Refused(f"{self._name} refused {path} ({status}): {shorten(str(answer), 300)}{hint}")


def _parse(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return data.decode(errors="replace")


class Piece(Struct, frozen=True):
    """The new tokens of one event of a call."""

    tokens: list[int]
    logprobs: list[float]
    columns: dict[str, list[float]] = {}


Call = Callable[[Request, str], AsyncGenerator[Piece, None]]  # Streams one call, under this id.


@dataclass(slots=True, eq=False)
class _Stream:
    """One request, which takes another call to the server after each update."""

    request: Request
    prompt: int  # A hash, which tells which requests share a prompt.
    chunks: asyncio.Queue[Chunk | TailraceError] = field(default_factory=asyncio.Queue)
    tokens: list[int] = field(default_factory=list)
    unwanted: bool = False
    aborting: bool = False


class Streams:
    """Runs requests on a server, `max_sequences` at a time, and stamps tokens' versions."""

    def __init__(self, call: Call, abort: Abort, spec: EngineSpec) -> None:
        self.version: int | None = None
        self._call, self._abort = call, abort
        self._stop_ids, self._timeout_s = spec.model.stop_ids, spec.weights.timeout_s
        self._slots = asyncio.Semaphore(spec.engine.max_sequences)
        self._tasks: dict[_Stream, asyncio.Task[None]] = {}
        self._calling: set[_Stream] = set()
        self._open, self._quiet = asyncio.Event(), asyncio.Event()
        self._stopping = asyncio.Lock()
        self.failure: TailraceError | None = None
        self._made, self._paused_s = 0, 0.0

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        if self.failure:
            raise self.failure
        stream = _Stream(request, hash((tuple(request.ids), request.images)))
        # A task of its own, so that a slow reader cannot hold up an update.
        task = self._tasks[stream] = asyncio.create_task(self._serve(stream))
        task.add_done_callback(lambda _: self._tasks.pop(stream))
        try:
            while True:
                chunk = await stream.chunks.get()
                if isinstance(chunk, TailraceError):
                    raise chunk
                yield chunk
                if chunk.end:
                    return
        finally:
            stream.unwanted = True

    async def interrupt(self) -> None:
        for stream in self._tasks:
            stream.unwanted = True
        if self.version is not None:
            async with self.stopped():
                pass

    @contextlib.asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        """Keeps all calls off the server during the block, and for good if the block raises."""
        async with self._stopping:
            if self.failure:
                raise self.failure
            self._open.clear()
            began = time.monotonic()
            await self._end_calls()
            yield
            self._open.set()
            self._paused_s += time.monotonic() - began

    def fail(self, error: TailraceError) -> None:
        self.failure = self.failure or error
        for stream, task in self._tasks.items():
            task.cancel()
            stream.chunks.put_nowait(self.failure)

    def health(self) -> Health:
        running = len(self._calling)
        return Health(self.version, running, len(self._tasks) - running, self._made, self._paused_s)

    def mean_length(self) -> float | None:
        """The server's cached tokens for each running request. A shared prompt counts once."""
        prompts = {each.prompt: len(each.request.ids) for each in self._calling}
        tokens = sum(prompts.values()) + sum(len(each.tokens) for each in self._calling)
        return tokens / len(self._calling) if self._calling else None

    async def _end_calls(self) -> None:
        for stream in self._calling:
            stream.aborting = True
        try:
            async with asyncio.timeout(self._timeout_s):
                # Repeated, since an abort can overtake the call that it is meant for.
                while self._calling:
                    self._quiet.clear()
                    await self._abort(None)
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._quiet.wait(), _ABORT_AGAIN_S)
        except TimeoutError:
            raise RunError(
                f"the server did not end its requests in {self._timeout_s:g} s (weights.timeout_s)"
            ) from None

    async def _serve(self, stream: _Stream) -> None:
        try:
            # The slot is kept across updates, so that requests end in the order they came.
            async with self._slots:
                while not (end := self._end_of(stream)):
                    if self._open.is_set():
                        await self._continue(stream)
                    else:
                        await self._open.wait()
            stream.chunks.put_nowait(Chunk([], [], self.version or 0, end))
        except Exception as error:  # Whatever it is, the reader must hear of it.
            stream.chunks.put_nowait(RequestError(describe(error)))

    def _end_of(self, stream: _Stream) -> End | None:
        if stream.tokens and stream.tokens[-1] in self._stop_ids:
            return "stop"
        if len(stream.tokens) >= stream.request.max_new_tokens:
            return "length"
        return "interrupted" if stream.unwanted else None

    async def _continue(self, stream: _Stream) -> None:
        first, made, version = stream.request, len(stream.tokens), self.version
        assert version is not None
        seed = derive_seed(first.seed, made)
        ids, left = first.ids + stream.tokens, first.max_new_tokens - made
        request = Request(ids, left, first.sampling, seed, first.images)
        # Ids have one length, because SGLang aborts by prefix.
        call = uuid.uuid4().hex
        self._calling.add(stream)
        try:
            async with contextlib.aclosing(self._call(request, call)) as pieces:
                async for piece in pieces:
                    if piece.tokens:
                        stream.tokens += piece.tokens
                        self._made += len(piece.tokens)
                        chunk = Chunk(piece.tokens, piece.logprobs, version, columns=piece.columns)
                        stream.chunks.put_nowait(chunk)
                    if stream.unwanted and not stream.aborting:
                        stream.aborting = True
                        await self._abort(call)
            if len(stream.tokens) == made and not stream.aborting:
                raise RunError("the server ended a request without a token")
        finally:
            stream.aborting = False
            self._calling.remove(stream)
            if not self._calling:
                self._quiet.set()
