"""The engine's process: take commands, run one decode step, report it."""

import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

from tailrace.core.errors import Failure, RunError
from tailrace.core.pipes import Pipe
from tailrace.core.processes import die_with_parent, name_process
from tailrace.core.roles import explained
from tailrace.engines.builtin import messages as m
from tailrace.engines.builtin.runner import Runner
from tailrace.engines.protocol import EngineSpec, Health
from tailrace.models.devices import Threads


def run_engine(spec: EngineSpec, connection: socket.socket, parent: int) -> None:
    die_with_parent(parent)
    name_process("engine")
    pipe: Pipe[m.Command] = Pipe(connection, m.Command)
    try:
        _Loop(spec, pipe).run()
    except EOFError:
        return
    except Exception as error:  # `BuiltinEngine` passes it on as the run's first cause.
        traceback.print_exc()
        pipe.send(m.Died(Failure.of(explained(error, "engine"))))
        sys.exit(1)


class _Loop:
    """The engine's main loop, which handles waiting commands between decode steps."""

    def __init__(self, spec: EngineSpec, pipe: Pipe[m.Command]) -> None:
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
            version, scheduler.running, scheduler.queued, self._steps, self._paused_s, slots
        )
        self._pipe.send(m.Progress(events, health))
