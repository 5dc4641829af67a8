"""The built-in engine: its adapter in the worker, and the decode loop in a process of its own."""

import asyncio
import itertools
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import AsyncGenerator, Callable

from tailrace.core import processes
from tailrace.core.columns import KEPT
from tailrace.core.errors import Failure, RunError, TailraceError, explained
from tailrace.core.plan import Abilities
from tailrace.core.updates import WeightUpdate
from tailrace.engines.builtin import messages as m
from tailrace.engines.builtin.runner import Runner
from tailrace.engines.builtin.sampling import COLUMN_MAKERS
from tailrace.engines.protocol import (
    IF_OUT_OF_MEMORY,
    Chunk,
    Engine,
    EngineSpec,
    Health,
    Request,
    RequestError,
)
from tailrace.models.devices import Threads


class _Stream:
    """Queues a request's chunks. New tokens join an unread chunk, so a slow reader catches up."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Chunk | TailraceError] = asyncio.Queue()
        self._newest: Chunk | None = None
        self.put, self.get = self._queue.put_nowait, self._queue.get

    def add(self, event: m.Event, version: int) -> None:
        chunk = self._newest
        if chunk is None or self._queue.empty() or event.end or chunk.version != version:
            chunk = self._newest = Chunk([], [], version, event.end)
            self.put(chunk)
        if event.token is not None:
            chunk.tokens.append(event.token)
            chunk.logprobs.append(event.logprob)
            for name, values in event.columns.items():
                chunk.columns.setdefault(name, []).extend(values)


class BuiltinEngine(Engine):
    """Starts the engine's process, sends it requests and weights, and streams back its tokens."""

    abilities = Abilities(
        on_update=("keep", "recompute"),
        broadcast="flat",
        adapters=("collective", "shared", "file"),
        settings=("cache_tokens", "speculate"),
        columns=(*COLUMN_MAKERS, KEPT.name),
        images=True,
        sleeps=True,
    )

    def __init__(self, spec: EngineSpec) -> None:
        """Starts the process at once, since a fork must come before any thread or socket."""
        self._spec = spec
        self._connection, theirs = socket.socketpair()
        self._process = processes.child_context().Process(
            target=run_engine, args=(spec, theirs, os.getpid()), daemon=True
        )
        self._process.start()
        theirs.close()
        self._numbers = itertools.count()
        self._unsent: dict[int, Request] = {}
        self._streams: dict[int, _Stream] = {}
        self._answers: dict[str, asyncio.Future[TailraceError | None]] = {}
        self._health, self._cache_tokens = Health(), 0
        self._failure: TailraceError | None = None

    async def start(self) -> None:
        self._pipe: processes.AsyncPipe[m.Reply] = await processes.AsyncPipe.open(
            self._connection, m.Reply
        )
        self._reader = asyncio.create_task(self._read())
        await self._ask("start", m.Wake() if self._spec.colocated else None)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        if self._failure:
            raise self._failure
        request.check(self._spec.model.context)
        if (tokens := len(request.ids) + request.max_new_tokens) > self._cache_tokens:
            raise RequestError(
                f"a sequence of up to {tokens:,} tokens does not fit the KV cache of "
                f"{self._cache_tokens:,}; raise engine.cache_tokens, or set data.max_prompt_tokens"
            )
        number = next(self._numbers)
        stream = self._streams[number] = _Stream()
        if not self._unsent:
            # A group's requests go as one message, so that they start in one step and share a row.
            asyncio.get_running_loop().call_soon(self._submit)
        self._unsent[number] = request
        over = False
        try:
            while not over:
                chunk = await stream.get()
                if isinstance(chunk, TailraceError):
                    raise chunk
                over = chunk.end is not None
                yield chunk
        finally:
            del self._streams[number]
            if not over and self._unsent.pop(number, None) is None:
                self._pipe.send(m.Cancel(number))

    async def interrupt(self) -> None:
        self._submit()
        self._pipe.send(m.Interrupt())

    async def fetch(self, update: WeightUpdate) -> None:
        await self._ask("fetch", m.Fetch(update))

    async def switch(self, version: int) -> None:
        await self._ask("switch", m.Switch(version))

    async def sleep(self) -> None:
        await self._ask("sleep", m.Sleep())

    async def wake(self) -> None:
        await self._ask("wake", m.Wake())

    def health(self) -> Health:
        return self._health

    def pids(self) -> list[int]:
        return [self._process.pid] if self._process.pid else []

    async def watch(self) -> None:
        raise await asyncio.shield(self._reader)

    async def close(self) -> None:
        self._process.kill()
        await self._reader
        self._process.join()
        self._pipe.close()

    def _submit(self) -> None:
        if self._unsent:
            self._pipe.send(m.Submit(self._unsent))
            self._unsent = {}

    async def _ask(self, action: str, command: m.Command | None) -> None:
        if self._failure:
            raise self._failure
        answer = self._answers[action] = asyncio.get_running_loop().create_future()
        if command is not None:
            self._pipe.send(command)
        if error := await asyncio.shield(answer):
            raise error

    async def _read(self) -> TailraceError:
        """Delivers replies until the process ends, then gives its failure to all who wait."""
        try:
            while not isinstance(reply := await self._pipe.receive(), m.Died):
                self._deliver(reply)
            failure = reply.failure.error()
        except EOFError:
            self._process.join(5)
            status = self._process.exitcode or 0
            failure = processes.ended(status, f"its engine {processes.describe_exit(status)}")
        self._failure = failure
        for stream in self._streams.values():
            stream.put(failure)
        for answer in self._answers.values():
            answer.set_result(failure)
        return failure

    def _deliver(self, reply: m.Started | m.Progress | m.Done) -> None:
        if isinstance(reply, m.Started):
            self._cache_tokens = reply.cache_tokens
            return
        if isinstance(reply, m.Done):
            error = reply.failure.error() if reply.failure else None
            self._answers.pop(reply.action).set_result(error)
            return
        self._health = reply.health
        assert reply.health.version is not None
        for event in reply.events:
            if stream := self._streams.get(event.request):
                stream.add(event, reply.health.version)


def run_engine(spec: EngineSpec, connection: socket.socket, parent: int) -> None:
    processes.die_with_parent(parent)
    processes.name_process("engine")
    pipe: processes.Pipe[m.Command] = processes.Pipe(connection, m.Command)
    try:
        if spec.colocated:
            pipe.receive()  # The trainer may hold the GPU until `start`.
        _Loop(spec, pipe).run()
    except EOFError:
        return
    except Exception as error:  # `BuiltinEngine` passes it on as the run's first cause.
        traceback.print_exc()
        pipe.send(m.Died(Failure.of(explained(error, "engine", IF_OUT_OF_MEMORY))))
        sys.exit(1)


class _Loop:
    """The engine's main loop, which handles waiting commands between decode steps."""

    def __init__(self, spec: EngineSpec, pipe: processes.Pipe[m.Command]) -> None:
        self._spec, self._pipe, self._threads = spec, pipe, Threads(spec.threads)
        self._runner = Runner(spec)
        self._scheduler = self._runner.scheduler()
        self._steps, self._paused_s = 0, 0.0

    def run(self) -> None:
        self._pipe.send(m.Started(self._runner.cache_tokens))
        self._report([])
        self._pipe.send(m.Done("start"))
        while True:
            while self._scheduler.idle or self._pipe.ready():
                self._handle(self._pipe.receive())
            step = self._scheduler.schedule()
            events = self._scheduler.advance(step, self._runner.run(step))
            self._steps += 1
            self._report(events)
            self._threads.fit()

    def _handle(self, command: m.Command) -> None:
        match command:
            case m.Submit(requests):
                for number, request in requests.items():
                    self._scheduler.submit(number, request)
                self._report([])
            case m.Cancel(number):
                self._scheduler.cancel(number)
                self._report([])
            case m.Interrupt():
                self._report(self._scheduler.interrupt())
            case m.Fetch(update):
                arguments = ("fetch", lambda: self._runner.fetch(update))
                threading.Thread(target=self._answer, args=arguments, daemon=True).start()
            case m.Switch(version):
                self._answer("switch", lambda: self._switch(version))
            case m.Sleep():
                self._scheduler.forget_ended()
                self._runner.sleep()
                self._pipe.send(m.Done("sleep"))
            case m.Wake():
                self._runner.wake()
                self._pipe.send(m.Done("wake"))

    def _switch(self, version: int) -> None:
        began = time.monotonic()
        self._runner.switch(version)
        self._scheduler.weights_changed(recompute=self._spec.engine.on_update == "recompute")
        self._paused_s += time.monotonic() - began
        self._report([])

    def _answer(self, action: str, work: Callable[[], None]) -> None:
        """Runs a fetch or a switch and reports it. After a failure the old version still serves."""
        try:
            work()
        except (RunError, RuntimeError, OSError) as error:
            traceback.print_exc()
            self._pipe.send(m.Done(action, Failure.of(error)))
        else:
            self._pipe.send(m.Done(action))

    def _report(self, events: list[m.Event]) -> None:
        scheduler = self._scheduler
        version, slots = self._runner.version, scheduler.slots(self._spec.model.longest)
        health = Health(
            version,
            scheduler.running,
            scheduler.queued,
            self._steps,
            self._paused_s,
            slots,
            scheduler.accepted_draft_tokens,
        )
        self._pipe.send(m.Progress(events, health))
