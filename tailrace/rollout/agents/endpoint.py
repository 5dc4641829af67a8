"""An OpenAI-compatible chat endpoint for each episode, on loopback under a secret path.

While a turn waits, filler bytes are sent so that the client does not time out. A client that
hangs up and asks again gets the same turn.
"""

import asyncio
import hashlib
import json
import os
import secrets
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from aiohttp import web

from tailrace.core.errors import describe, shorten
from tailrace.core.plan import LOOPBACK
from tailrace.core.records import DEFAULT_POLICY
from tailrace.models.tokenizer import TextStream, Tokenizer
from tailrace.rollout.agents.calls import OPENING
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.conversation import Conversation
from tailrace.rollout.agents.episode import EpisodeOver, GenerateRequest, Message, Reply
from tailrace.rollout.agents.threads import EpisodeClock
from tailrace.rollout.recorder import Answer

Generate = Callable[[GenerateRequest, Callable[[Answer], None] | None], Awaitable[Reply]]

STREAM_EVERY_S, IDLE_STREAM_EVERY_S = 0.05, 0.5
KEEP_ALIVE_S = 2.0
# The recipe overrides these fields, since the trainer must know how each token was sampled.
_SAMPLING = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
# These are for a provider's billing, logs and caches, and change no answer.
_BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
_DEFAULTS = {"response_format": {"type": "text"}, "modalities": ["text"]}
_REMEDIES = {
    "response_format": "ask for the format in the prompt",
    "chat_template_kwargs": "set data.chat_template_args",
    "reasoning_effort": "set it in data.chat_template_args",
    "functions": "give them as tools",
}
MAX_REQUEST_BYTES = 1 << 30
"""Large, since the tool results in a request have not been cut yet."""
BACKLOG = 65_535
CLIENT_CONNECTIONS = 1000
"""The most that one OpenAI client opens. Further requests wait inside the client."""
_SHARED = "shared"
TICK_S, BEHIND_S = 0.1, 0.15


class ChatRequest(msgspec.Struct):
    """The fields of an OpenAI chat request that take effect."""

    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    model: str = DEFAULT_POLICY
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    def to_request(self, policy: str) -> GenerateRequest:
        if self.n not in (None, 1):
            raise ValueError("n must be 1: each sample of a prompt is a separate episode")
        limits = [n for n in (self.max_tokens, self.max_completion_tokens) if n is not None]
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        tools = [] if self.tool_choice == "none" else self.tools or []
        messages = list(map(_from_wire, self.messages))
        return GenerateRequest(messages, tools, min(limits, default=None), stop, policy)


def overridden(fields: Mapping[str, Any], template_args: Mapping[str, Any]) -> list[str]:
    """The given fields that the recipe overrides. Raises ValueError for one that cannot apply."""
    for name, value in fields.items():
        if name in ChatRequest.__struct_fields__ or name in _SAMPLING | _BOOKKEEPING:
            continue
        keywords = value if name == "chat_template_kwargs" else {name: value}
        is_set = isinstance(keywords, dict) and keywords.items() <= template_args.items()
        is_off = value is None or (not value and name in ("logprobs", "top_logprobs", "functions"))
        if not (is_set or is_off or value == _DEFAULTS.get(name)):
            remedy = _REMEDIES.get(name, "leave it out")
            raise ValueError(f"the endpoint cannot apply {shorten(name, 60)}; {remedy}")
    is_forced = fields.get("tool_choice") not in (None, "auto", "none")
    given = [name for name in sorted(_SAMPLING) if fields.get(name) is not None]
    return given + ["tool_choice"] * is_forced


class Completion:
    """One turn, generated from the moment it is requested, and its delivery to the client."""

    def __init__(self, body: ChatRequest, policy: str, generate: Generate, chat: Chat) -> None:
        request = body.to_request(policy)
        self._stop, self._tokenizer = request.stop, chat.tokenizer
        self._with_usage = (body.stream_options or {}).get("include_usage")
        self._is_stream, self._one_call = body.stream, body.parallel_tool_calls is False
        has_prefill = body.messages[-1].get("role") == "assistant"
        self._has_whole_message = not has_prefill
        self._is_buffered = bool(request.tools) and (has_prefill or not chat.is_tagged)
        """Whether a stream must wait for the end, because calls look like text until then."""
        self._marks = [OPENING] if request.tools else []
        id = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": id, "created": int(time.time()), "model": body.model}
        self._answer: list[Answer] = []
        self._turn = asyncio.ensure_future(generate(request, self._answer.append))
        self._turn.add_done_callback(lambda turn: turn.cancelled() or turn.exception())
        self._connection: asyncio.BaseTransport | None = None
        self._has_arrived = False

    def is_lost(self, is_retry: bool) -> bool:
        """Whether the client hung up without the answer. A declared retry is proof of that."""
        has_hung_up = self._connection is None or self._connection.is_closing()
        return has_hung_up and not self._turn.cancelled() and (is_retry or not self._has_arrived)

    async def send(self, request: web.Request) -> web.StreamResponse:
        """Writes the response. Raises the turn's error, unless the response has begun."""
        self._connection = request.transport
        writer = _Writer(request, "text/event-stream" if self._is_stream else "application/json")
        try:
            await (self._send_stream(writer) if self._is_stream else self._send_whole(writer))
            await writer.response.write_eof()
            self._has_arrived = True
        except ConnectionError:
            if writer.has_content:  # The client has read as much as it wants.
                self._has_arrived = True
                self._turn.cancel()
        except Exception:
            if not writer.response.prepared:
                self._has_arrived = True
                raise
            if request.transport:  # Too late for a status: the client's retry gets the error.
                request.transport.abort()
        return writer.response

    async def _send_whole(self, writer: "_Writer") -> None:
        while not await self._is_done(writer.keep_alive_s):
            await writer.write("\n")
        reply = self._turn.result()
        message, reason = self._to_wire(reply)
        choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
        fields = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        await writer.write(json.dumps(self._head | fields))

    async def _send_stream(self, writer: "_Writer") -> None:
        async def send(delta: Message | None, reason: str | None = None, **more: Any) -> None:
            if not writer.has_content:
                await writer.write(self._chunk({"role": "assistant", "content": ""}, None))
                writer.has_content = True
            await writer.write(self._chunk(delta, reason, **more))

        settled, sent, pause_s = _SettledText(self._tokenizer), 0, STREAM_EVERY_S
        while not await self._is_done(min(pause_s, writer.keep_alive_s)):
            has_tokens = bool(self._answer and self._answer[0].tokens)
            pause_s = STREAM_EVERY_S if has_tokens else min(2 * pause_s, IDLE_STREAM_EVERY_S)
            if has_tokens and not self._is_buffered:
                answer = self._answer[0]
                if text := settled.more(answer.tokens, [*answer.stop, *self._marks]):
                    await send({"content": text})
                    sent += len(text)
            if time.monotonic() - writer.written_at >= writer.keep_alive_s:
                await writer.write(": waiting\n\n")
        reply = self._turn.result()
        message, reason = self._to_wire(reply)
        if rest := (message["content"] or "")[sent:]:
            await send({"content": rest})
        if reasoning := message.get("reasoning_content"):
            await send({"reasoning_content": reasoning})
        for index, call in enumerate(message.get("tool_calls", ())):
            await send({"tool_calls": [call | {"index": index}]})
        await send({}, reason)
        if self._with_usage:
            await send(None, usage=_usage(reply))
        await writer.write("data: [DONE]\n\n")

    async def _is_done(self, within_s: float) -> bool:
        """Waits so long for the turn's end, and at least until it can no longer be refused."""
        while not (await asyncio.wait([self._turn], timeout=within_s))[0]:
            if self._answer:
                return False
        return True

    def _chunk(self, delta: Message | None, reason: str | None, **more: Any) -> str:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": reason}]
        chunk = self._head | {"object": "chat.completion.chunk", "choices": choices} | more
        return f"data: {json.dumps(chunk)}\n\n"

    def _to_wire(self, reply: Reply) -> tuple[Message, str]:
        if not reply.tool_calls:
            said = reply.message if self._has_whole_message else {"content": reply.text}
            message = said | {"role": "assistant", "content": _before(said["content"], self._stop)}
            return message, "stop" if reply.finished else "length"
        calls = []
        for call in reply.tool_calls[: 1 if self._one_call else None]:
            arguments = json.dumps(call["function"]["arguments"])
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        message = reply.message | {"content": reply.message["content"] or None}
        return message | {"tool_calls": calls}, "tool_calls"


class _Writer:
    """Writes an HTTP response, holding back its headers until the first bytes are sent."""

    def __init__(self, request: web.Request, kind: str) -> None:
        self._request, self.response = request, web.StreamResponse(headers={"Content-Type": kind})
        self.has_content, self.written_at = False, time.monotonic()
        # OpenAI's clients say how long they will wait for a byte.
        header = request.headers.get("x-stainless-read-timeout", "")
        timeout_s = float(header) if header.replace(".", "", 1).isdecimal() else 4 * KEEP_ALIVE_S
        self.keep_alive_s = min(max(timeout_s / 4, STREAM_EVERY_S), KEEP_ALIVE_S)

    async def write(self, text: str) -> None:
        await self.response.prepare(self._request)
        await self.response.write(text.encode())
        self.written_at = time.monotonic()


class _SettledText:
    """Decodes a growing answer, holding back a partial call, stop string or character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._text, self._unsent, self._ended = TextStream(tokenizer), "", False

    def more(self, tokens: list[int], marks: Sequence[str]) -> str:
        if self._ended:
            return ""
        self._unsent += self._text.more(tokens)
        text = _before(self._unsent, marks)
        self._ended = len(text) < len(self._unsent)
        held = (n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
        text = text[: len(text) - max(held, default=0)].rstrip()
        self._unsent = self._unsent[len(text) :]
        return text


def _from_wire(message: Message) -> Message:
    """Converts a message for chat templates, which lack `developer` and want dict arguments."""
    message = message | {"role": "system"} if message.get("role") == "developer" else message
    if message.get("role") == "assistant" and message.get("content") is None:
        message["content"] = message.pop("refusal", None) or ""
    for call in message.get("tool_calls") or ():
        try:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
        except (TypeError, KeyError):
            raise ValueError("a tool call needs a function with name and arguments") from None
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        call["function"] = {"name": name, "arguments": parsed}
    return message


def _before(text: str, marks: Sequence[str]) -> str:
    return text[: min((text.index(each) for each in marks if each in text), default=len(text))]


def _usage(reply: Reply) -> dict[str, int]:
    prompt, answer = reply.prompt_tokens, len(reply.tokens)
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}


@dataclass(frozen=True, slots=True)
class _ServedEpisode:
    generate: Generate
    conversations: dict[str, Conversation]
    clock: EpisodeClock
    completions: dict[bytes, list[Completion]] = field(default_factory=dict)
    """The turns so far, by the hash of their request."""


class _Addressed(msgspec.Struct):
    user: str


def shared_address(base_url: str) -> tuple[str, str]:
    """A base URL that all episodes share, and the `user` by which a request names this one."""
    server, secret, version = base_url.rsplit("/", 2)
    return f"{server}/{_SHARED}/{version}", secret


class Endpoint:
    """The worker's HTTP server for agents that use an OpenAI client."""

    def __init__(self) -> None:
        self._episodes: dict[str, _ServedEpisode] = {}
        self._runner: web.AppRunner | None = None
        self._port = self._requests = 0
        self._logged: set[str] = set()
        self._ticker: asyncio.TimerHandle | None = None
        self._ticks_cpu_s = (0.0, 0.0)

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post("/{secret}/v1/chat/completions", self._complete)
        app.router.add_get("/{secret}/v1/models", self._models)
        app.router.add_route("*", "/{path:.*}", _unserved)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0, backlog=BACKLOG).start()
        self._port = self._runner.addresses[0][1]
        self._tick()
        # Clients would send even this address to a proxy.
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if others != "*":
            exempt = f"{others},{LOOPBACK}" if others else LOOPBACK
            os.environ.update(no_proxy=exempt, NO_PROXY=exempt)

    async def close(self) -> None:
        if self._runner and self._ticker:
            self._ticker.cancel()
            await self._runner.cleanup()

    @contextmanager
    def serving(
        self, generate: Generate, conversations: dict[str, Conversation], clock: EpisodeClock
    ) -> Iterator[str]:
        """Serves an episode within the block, and yields its base URL."""
        secret = secrets.token_hex(16)
        self._episodes[secret] = _ServedEpisode(generate, conversations, clock)
        try:
            yield f"http://{LOOPBACK}:{self._port}/{secret}/v1"
        finally:
            del self._episodes[secret]

    def is_behind(self) -> bool:
        """Whether requests may be waiting unseen, for a busy event loop or in a full client."""
        before, last = self._ticks_cpu_s
        is_busy = max(last - before, time.thread_time() - last) > BEHIND_S
        return bool(self._ticker) and (is_busy or self._requests >= 0.9 * CLIENT_CONNECTIONS)

    def _tick(self) -> None:
        self._ticks_cpu_s = self._ticks_cpu_s[1], time.thread_time()
        self._ticker = asyncio.get_running_loop().call_later(TICK_S, self._tick)

    async def _models(self, request: web.Request) -> web.Response:
        if (served := self._episodes.get(request.match_info["secret"])) is None:
            return _refusal(EpisodeOver(), 404)
        model = {"object": "model", "created": 0, "owned_by": "tailrace"}
        models = [model | {"id": name} for name in served.conversations]
        return web.json_response({"object": "list", "data": models})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        if (secret := request.match_info["secret"]) == _SHARED:
            with suppress(msgspec.MsgspecError, ConnectionError):
                secret = msgspec.json.decode(await request.read(), type=_Addressed).user
        if (served := self._episodes.get(secret)) is None:
            return _refusal(EpisodeOver(), 404)
        self._requests += 1
        try:
            with served.clock.in_request():
                is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
                return await self._completion(served, await request.read(), is_retry).send(request)
        except Exception as error:  # With the status 500, a client would ask for another turn.
            return _refusal(error, 400)
        finally:
            self._requests -= 1

    def _completion(self, served: _ServedEpisode, data: bytes, is_retry: bool) -> Completion:
        """Starts a turn, unless the request repeats one whose answer was lost."""
        alike = served.completions.setdefault(hashlib.sha256(data).digest(), [])
        lost = (each for retry in (False, is_retry) for each in alike[::-1] if each.is_lost(retry))
        if found := next(lost, None):
            return found
        fields = msgspec.json.decode(data, type=dict)
        body, conversations = msgspec.convert(fields, ChatRequest), served.conversations
        # With one policy any name will do, so that an agent need not change.
        policy = body.model if len(conversations) > 1 else next(iter(conversations))
        if policy not in conversations:
            raise ValueError(f"model must be one of the policies: {', '.join(conversations)}")
        conversation = conversations[policy]
        if names := overridden(fields, conversation.template_args):
            conversation.events["ignored_setting"] += 1
        for name in set(names) - self._logged:
            self._logged.add(name)
            print(f"the agent's {name} is ignored: the recipe decides", file=sys.stderr)
        alike.append(Completion(body, policy, served.generate, conversation.chat))
        return alike[-1]


async def _unserved(request: web.Request) -> web.Response:
    return _refusal(ValueError("only chat/completions and models are served"), 404)


def _refusal(error: Exception, status: int) -> web.Response:
    over = isinstance(error, EpisodeOver)
    message = f"the episode is over: {error}".rstrip(": ") if over else describe(error)
    code = "episode_over" if over else "invalid_request"
    problem = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": problem}, status=status)
