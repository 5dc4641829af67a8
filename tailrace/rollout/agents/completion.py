"""One turn of an episode as the chat endpoint sends it, whole or as a stream.

While the turn waits, bytes without meaning are sent, so that no client gives up on it. If one does
and asks again, it gets this same turn.
"""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from aiohttp import web

from tailrace.core.errors import shorten
from tailrace.core.records import DEFAULT_POLICY
from tailrace.models.tokenizer import TextStream
from tailrace.rollout.agents.calls import OPENING
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.episode import GenerateRequest, Message, Reply
from tailrace.rollout.recorder import Answer

# The fields of a request to the chat endpoint: each takes effect, is counted or is refused.


# The recipe decides on these, since the trainer must know what each token was drawn from.
_SAMPLING = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
# These are for a provider's billing, logs and caches, and change no answer.
_BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
_ALREADY_SO = {"response_format": {"type": "text"}, "modalities": ["text"]}
_REMEDIES = {
    "response_format": "ask for the format in the prompt",
    "chat_template_kwargs": "set data.chat_template_args",
    "reasoning_effort": "set it in data.chat_template_args",
    "functions": "give them as tools",
}


class ChatRequest(msgspec.Struct):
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

    def ask(self, policy: str) -> GenerateRequest:
        if self.n not in (None, 1):
            raise ValueError("n must be 1: the samples of a prompt are episodes of their own")
        limits = [n for n in (self.max_tokens, self.max_completion_tokens) if n is not None]
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        tools = [] if self.tool_choice == "none" else self.tools or []
        messages = list(map(_from_wire, self.messages))
        return GenerateRequest(messages, tools, min(limits, default=None), stop, policy)


def overridden(fields: Mapping[str, Any], template_args: Mapping[str, Any]) -> list[str]:
    """The fields on which the recipe decides. Raises ValueError for any other without effect."""
    for name, value in fields.items():
        if name in ChatRequest.__struct_fields__ or name in _SAMPLING | _BOOKKEEPING:
            continue
        keywords = value if name == "chat_template_kwargs" else {name: value}
        is_set = isinstance(keywords, dict) and keywords.items() <= template_args.items()
        is_off = value is None or (not value and name in ("logprobs", "top_logprobs", "functions"))
        if not (is_set or is_off or value == _ALREADY_SO.get(name)):
            remedy = _REMEDIES.get(name, "leave it out")
            raise ValueError(f"the endpoint cannot apply {shorten(name, 60)}; {remedy}")
    is_forced = fields.get("tool_choice") not in (None, "auto", "none")
    given = [name for name in sorted(_SAMPLING) if fields.get(name) is not None]
    return given + ["tool_choice"] * is_forced


def _from_wire(message: Message) -> Message:
    """Chat templates know no developer, and take arguments as a dict."""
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


Generate = Callable[[GenerateRequest, Callable[[Answer], None] | None], Awaitable[Reply]]

STREAM_EVERY_S, IDLE_STREAM_EVERY_S = 0.05, 0.5
KEEP_ALIVE_S = 2.0


class Completion:
    def __init__(
        self, body: ChatRequest, ask: GenerateRequest, generate: Generate, chat: Chat
    ) -> None:
        self._stop, self._tokenizer = ask.stop, chat.tokenizer
        self._with_usage = (body.stream_options or {}).get("include_usage")
        self._is_stream, self._one_call = body.stream, body.parallel_tool_calls is False
        is_begun = body.messages[-1].get("role") == "assistant"
        self._is_held = bool(ask.tools) and (is_begun or not chat.is_tagged)
        """Its calls cannot be told from its text before it ends."""
        self._marks = [OPENING] if ask.tools else []
        id = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": id, "created": int(time.time()), "model": body.model}
        self._answer: list[Answer] = []
        self._turn = asyncio.ensure_future(generate(ask, self._answer.append))
        self._turn.add_done_callback(lambda turn: turn.cancelled() or turn.exception())
        self._connection: asyncio.BaseTransport | None = None
        self._has_arrived = False

    def is_lost(self, is_retry: bool) -> bool:
        """Whether its client has hung up without the answer. One that retries says so itself."""
        has_hung_up = self._connection is None or self._connection.is_closing()
        return has_hung_up and not self._turn.cancelled() and (is_retry or not self._has_arrived)

    async def send(self, request: web.Request) -> web.StreamResponse:
        """Raises what the turn does, unless the response has begun."""
        self._connection = request.transport
        kind = "text/event-stream" if self._is_stream else "application/json"
        line = _Line(request, kind)
        try:
            await (self._stream(line) if self._is_stream else self._whole(line))
            await line.response.write_eof()
            self._has_arrived = True
        except ConnectionError:
            if line.has_content:  # The client has read as much as it wants.
                self._has_arrived = True
                self._turn.cancel()
        except Exception:
            if not line.response.prepared:
                self._has_arrived = True
                raise
            if request.transport:  # The client asks again, and is then told why.
                request.transport.abort()
        return line.response

    async def _whole(self, line: "_Line") -> None:
        while not await self._is_done(line.patience_s):
            await line.write("\n")
        reply = self._turn.result()
        message, reason = self._to_wire(reply)
        choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
        fields = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        await line.write(json.dumps(self._head | fields))

    async def _stream(self, line: "_Line") -> None:
        async def send(delta: Message | None, reason: str | None = None, **more: Any) -> None:
            if not line.has_content:
                await line.write(self._chunk({"role": "assistant", "content": ""}, None))
                line.has_content = True
            await line.write(self._chunk(delta, reason, **more))

        settled, sent, pause_s = _Settled(TextStream(self._tokenizer)), 0, STREAM_EVERY_S
        while not await self._is_done(min(pause_s, line.patience_s)):
            has_tokens = bool(self._answer and self._answer[0].tokens)
            pause_s = STREAM_EVERY_S if has_tokens else min(2 * pause_s, IDLE_STREAM_EVERY_S)
            if has_tokens and not self._is_held:
                answer = self._answer[0]
                if text := settled.more(answer.tokens, [*answer.stop, *self._marks]):
                    await send({"content": text})
                    sent += len(text)
            if time.monotonic() - line.written_at >= line.patience_s:
                await line.write(": waiting\n\n")
        reply = self._turn.result()
        message, reason = self._to_wire(reply)
        if rest := (message["content"] or "")[sent:]:
            await send({"content": rest})
        for index, call in enumerate(message.get("tool_calls", ())):
            await send({"tool_calls": [call | {"index": index}]})
        await send({}, reason)
        if self._with_usage:
            await send(None, usage=_usage(reply))
        await line.write("data: [DONE]\n\n")

    async def _is_done(self, within_s: float) -> bool:
        """Not before the turn is accepted, so that a refusal is still a status."""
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
            content = _before(reply.text, self._stop)
            return {"role": "assistant", "content": content}, "stop" if reply.finished else "length"
        calls = []
        for call in reply.tool_calls[: 1 if self._one_call else None]:
            arguments = json.dumps(call["function"]["arguments"])
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        message = {"role": "assistant", "content": reply.message["content"] or None}
        return message | {"tool_calls": calls}, "tool_calls"


class _Line:
    """A response whose headers go with its first bytes."""

    def __init__(self, request: web.Request, kind: str) -> None:
        self._request, self.response = request, web.StreamResponse(headers={"Content-Type": kind})
        self.has_content, self.written_at = False, time.monotonic()
        # OpenAI's clients say how long they will wait for a byte.
        said = request.headers.get("x-stainless-read-timeout", "")
        timeout_s = float(said) if said.replace(".", "", 1).isdecimal() else 4 * KEEP_ALIVE_S
        self.patience_s = min(max(timeout_s / 4, STREAM_EVERY_S), KEEP_ALIVE_S)

    async def write(self, text: str) -> None:
        await self.response.prepare(self._request)
        await self.response.write(text.encode())
        self.written_at = time.monotonic()


class _Settled:
    """An answer's text so far, without what may yet become a call, a stop string or a letter."""

    def __init__(self, text: TextStream) -> None:
        self._text, self._unsent, self._ended = text, "", False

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


def _before(text: str, marks: Sequence[str]) -> str:
    return text[: min((text.index(each) for each in marks if each in text), default=len(text))]


def _usage(reply: Reply) -> dict[str, int]:
    prompt, answer = reply.prompt_tokens, len(reply.tokens)
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
