"""An OpenAI-compatible chat endpoint for each episode, on loopback under a secret path."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import msgspec
from aiohttp import web

from tailrace.core.errors import describe
from tailrace.core.plan import LOOPBACK
from tailrace.core.records import POLICY
from tailrace.models.tokenizer import TextStream
from tailrace.rollout.agents.chat import OPENING
from tailrace.rollout.agents.conversation import Conversation
from tailrace.rollout.agents.episode import Ask, EpisodeOver, Message, Reply
from tailrace.rollout.generation import Answer

Generate = Callable[[Ask, Callable[[Answer], None] | None], Awaitable[Reply]]

MAX_REQUEST_BYTES = 16 << 20
STREAM_EVERY_S = 0.05
# The trainer must know the distribution that each token was drawn from.
_IGNORED = (
    *("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "logprobs", "response_format", "chat_template_kwargs"),
)


class _Request(msgspec.Struct):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    model: str = POLICY
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    def ask(self, policy: str) -> Ask:
        if self.n not in (None, 1):
            raise ValueError("n must be 1: the samples of a prompt are episodes of their own")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        tools = [] if self.tool_choice == "none" else self.tools or []
        return Ask(list(map(_from_wire, self.messages)), tools, limit, stop, policy)


class Endpoint:
    def __init__(self) -> None:
        self._episodes: dict[str, tuple[Generate, dict[str, Conversation]]] = {}
        self._runner: web.AppRunner | None = None
        self._port = 0

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post("/{secret}/v1/chat/completions", self._complete)
        app.router.add_get("/{secret}/v1/models", self._models)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0, backlog=4096).start()
        self._port = self._runner.addresses[0][1]
        # Clients would send even this address to a proxy.
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if others != "*":
            exempt = f"{others},{LOOPBACK}" if others else LOOPBACK
            os.environ.update(no_proxy=exempt, NO_PROXY=exempt)

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    @contextmanager
    def serving(self, generate: Generate, conversations: dict[str, Conversation]) -> Iterator[str]:
        """The episode's base URL."""
        secret = secrets.token_hex(16)
        self._episodes[secret] = generate, conversations
        try:
            yield f"http://{LOOPBACK}:{self._port}/{secret}/v1"
        finally:
            del self._episodes[secret]

    async def _models(self, request: web.Request) -> web.Response:
        if (found := self._episodes.get(request.match_info["secret"])) is None:
            return _refusal(EpisodeOver(), 404)
        model = {"object": "model", "created": 0, "owned_by": "tailrace"}
        return web.json_response(
            {"object": "list", "data": [model | {"id": name} for name in found[1]]}
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        if (found := self._episodes.get(request.match_info["secret"])) is None:
            return _refusal(EpisodeOver(), 404)
        generate, conversations = found
        try:
            fields = msgspec.json.decode(await request.read(), type=dict)
            body = msgspec.convert(fields, _Request)
            # With one policy any name will do, so that an agent need not change.
            policy = body.model if len(conversations) > 1 else POLICY
            if policy not in conversations:
                raise ValueError(f"model must be one of the policies: {', '.join(conversations)}")
            conversation = conversations[policy]
            forced = body.tool_choice not in (None, "auto", "none")
            if forced or any(fields.get(name) is not None for name in _IGNORED):
                conversation.events["ignored_setting"] += 1
            completion = _Completion(body, body.ask(policy), generate, conversation)
            return await (completion.stream(request) if body.stream else completion.whole())
        except (EpisodeOver, ValueError, msgspec.DecodeError, RecursionError) as error:
            return _refusal(error, 400)


class _Completion:
    def __init__(
        self, body: _Request, ask: Ask, generate: Generate, conversation: Conversation
    ) -> None:
        self._body, self._ask, self._generate = body, ask, generate
        self._chat, self._answer = conversation.chat, list[Answer]()
        id = f"chatcmpl-{secrets.token_hex(12)}"
        self._text = TextStream(self._chat.tokenizer)
        self._unsent, self._ended = "", False
        self._head = {"id": id, "created": int(time.time()), "model": body.model}

    async def whole(self) -> web.Response:
        reply = await self._generate(self._ask, self._answer.append)
        message, reason = self._to_wire(reply)
        choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
        fields = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        return web.json_response(self._head | fields)

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """The headers wait for the first token, so that a refusal is still a status."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        task, sent = asyncio.ensure_future(self._generate(self._ask, self._answer.append)), 0

        async def send(delta: Message | None, reason: str | None = None, **more: Any) -> None:
            choices = (
                [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": reason}]
            )
            chunk = self._head | {"object": "chat.completion.chunk", "choices": choices} | more
            if not response.prepared:
                await response.prepare(request)
                await send({"role": "assistant", "content": ""})
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        try:
            with suppress(ConnectionError):
                while not (await asyncio.wait([task], timeout=STREAM_EVERY_S))[0]:
                    if text := self._settled():
                        await send({"content": text})
                        sent += len(text)
                if response.prepared and task.exception():
                    return response  # The episode is over.
                message, reason = self._to_wire(task.result())
                if rest := (message["content"] or "")[sent:]:
                    await send({"content": rest})
                for index, call in enumerate(message.get("tool_calls", ())):
                    await send({"tool_calls": [call | {"index": index}]})
                await send({}, reason)
                if (self._body.stream_options or {}).get("include_usage"):
                    await send(None, usage=_usage(task.result()))
                await response.write(b"data: [DONE]\n\n")
        finally:
            task.cancel()
        return response

    def _settled(self) -> str:
        """The new text, without what may yet become a tool call, a stop string or a letter."""
        if self._ended or not self._answer or (self._ask.tools and not self._chat.is_tagged):
            return ""
        self._unsent += self._text.more(self._answer[0].tokens)
        marks = [*self._answer[0].stop, *([OPENING] if self._ask.tools else [])]
        text = _before(self._unsent, marks)
        self._ended = len(text) < len(self._unsent)
        held = (n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
        text = text[: len(text) - max(held, default=0)].rstrip()
        self._unsent = self._unsent[len(text) :]
        return text

    def _to_wire(self, reply: Reply) -> tuple[Message, str]:
        if not reply.tool_calls:
            content = _before(reply.text, self._ask.stop)
            return {"role": "assistant", "content": content}, "stop" if reply.finished else "length"
        for each in reply.tool_calls:
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        return reply.message | {"content": reply.message["content"] or None}, "tool_calls"


def _before(text: str, marks: Any) -> str:
    return text[: min((text.index(each) for each in marks if each in text), default=len(text))]


def _from_wire(message: Message) -> Message:
    """Chat templates know no developer, and take arguments as a dict."""
    message = message | {"role": "system"} if message.get("role") == "developer" else message
    if message.get("role") == "assistant" and message.get("content") is None:
        message["content"] = ""
    for call in message.get("tool_calls") or ():
        try:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
        except (TypeError, KeyError):
            raise ValueError("a tool call needs a function with name and arguments") from None
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        call["function"] = {"name": name, "arguments": parsed}
    return message


def _usage(reply: Reply) -> dict[str, int]:
    prompt, answer = reply.prompt_tokens, len(reply.tokens)
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}


def _refusal(error: Exception, status: int) -> web.Response:
    over = isinstance(error, EpisodeOver)
    message = f"the episode is over: {error}".rstrip(": ") if over else describe(error)
    code = "episode_over" if over else "invalid_request"
    problem = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": problem}, status=status)
