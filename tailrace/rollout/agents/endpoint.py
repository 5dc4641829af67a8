"""An OpenAI-compatible chat endpoint for each episode, on loopback under a secret path."""

import asyncio
import hashlib
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from tailrace.core.errors import describe
from tailrace.core.plan import LOOPBACK
from tailrace.rollout.agents.completion import ChatRequest, Completion, Generate, overridden
from tailrace.rollout.agents.conversation import Conversation
from tailrace.rollout.agents.episode import EpisodeOver
from tailrace.rollout.agents.threads import EpisodeClock

MAX_REQUEST_BYTES = 1 << 30
"""Large, since the tool results in a request have not been cut yet."""
BACKLOG = 65_535
CLIENT_CONNECTIONS = 1000
"""The most that one OpenAI client opens. Further requests wait inside the client."""
TICK_S, BEHIND_S = 0.1, 0.15


@dataclass(frozen=True, slots=True)
class _ServedEpisode:
    generate: Generate
    conversations: dict[str, Conversation]
    clock: EpisodeClock
    completions: dict[bytes, list[Completion]] = field(default_factory=dict)
    """The turns so far, by the hash of their request."""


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
        if (served := self._episodes.get(request.match_info["secret"])) is None:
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
