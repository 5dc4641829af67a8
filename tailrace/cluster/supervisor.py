"""Watching a run from its start to its end, or to its first failure."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from tailrace.cluster.forkserver import Exited
from tailrace.cluster.local import LocalLauncher, exit_error
from tailrace.core.errors import RunError, TailraceError
from tailrace.core.metrics import RoleProcess, Status
from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir, write_json
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer

POLL_S = 0.1
_CONSEQUENCES_S = 0.5
_ECHO_S = 0.3


class Interrupted(KeyboardInterrupt):
    """A signal ended the run."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_status = 128 + number


class Supervisor:
    def __init__(self, launcher: LocalLauncher, launch: Launch) -> None:
        self._launcher, self._launch = launcher, launch
        self._run_dir = RunDir(launch.run_dir)
        self._roles: list[RoleProcess] = []
        self._listed: list[RoleProcess] = []
        self._stop_sent = False
        self._failure: TailraceError | None = None
        self._signalled_at = 0.0
        self.signals: list[int] = []

    def run(self, on_status: Callable[[Status, bool], None]) -> Status:
        """Returns the last status. `on_status` is also told whether a signal is stopping the run.

        After a signal or a failure, the trainer saves its weights if it can; then a failure is
        raised. A second signal raises Interrupted at once.
        """
        plan = self._launch.plan
        counts = {
            "coordinator": 1,
            "trainer": plan.recipe.train.ranks,
            "reference": int(plan.recipe.algorithm.kl_coef > 0),
            "sender": 1,
            "rollout": len(plan.engines),
        }
        with self._catching_signals(), closing(Link(self._launch.address, Peer("command"))) as link:
            for role, index in ((role, n) for role, count in counts.items() for n in range(count)):
                log = self._run_dir.log(role, index)
                self._roles.append(self._launcher.start(role, index, self._launch, log))
            while True:
                status = self._next_status(link)
                self._list_processes(self._roles + status.engines)
                on_status(status, bool(self.signals))
                if status.failure:
                    self._failure = self._failure or RunError(status.failure)
                if status.phase in ("done", "stopped"):
                    return self._conclude(status)
                self._check(link, POLL_S)

    def _conclude(self, status: Status) -> Status:
        if self._failure is None or status.phase == "done":
            return status
        saved = self._run_dir.weights_of(status.version)
        if status.version > 0 and saved.exists():
            # Whatever the cause, it was no longer the start that failed.
            raise RunError(f"{self._failure}; the weights so far are in {saved}")
        raise self._failure

    def _next_status(self, link: Link) -> Status:
        link.send(m.Watch())
        limit = self._launch.plan.recipe.run.stall_timeout_s
        # Polls are counted, not timed, so that a command that was suspended blames nobody.
        for _ in range(int((limit + 5) / POLL_S)):
            if link.ready(POLL_S):
                report = link.receive()
                assert isinstance(report, m.Report)
                return report.status
            self._check(link, 0)
        raise RunError(f"no answer for {limit:g} s (run.stall_timeout_s), stalled in coordinator")

    def _check(self, link: Link, wait_s: float) -> None:
        if exits := self._launcher.exits(wait_s):
            time.sleep(_CONSEQUENCES_S)
            exits += self._launcher.exits()
            first = min(exits, key=_consequence)
            self._failure = self._failure or exit_error(
                first, self._run_dir.log(first.role, first.index)
            )
            if any(each.role in ("trainer", "coordinator") for each in exits):
                raise self._failure
        if (self.signals or self._failure) and not self._stop_sent:
            self._stop_sent = True
            link.send(m.Stop())
        if len(self.signals) > 1:
            raise Interrupted(self.signals[0])

    def _list_processes(self, processes: list[RoleProcess]) -> None:
        if processes != self._listed:
            write_json(self._run_dir.processes, processes)
            self._listed = processes

    def _note_signal(self, number: int, _: object) -> None:
        # `timeout` and a closing shell deliver one request twice; a person takes longer.
        if not self.signals or time.monotonic() - self._signalled_at > _ECHO_S:
            self.signals.append(number)
            self._signalled_at = time.monotonic()

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            numbers.append(signal.SIGHUP)
        previous = {
            number: signal.signal(number, self._note_signal)
            for number in numbers
            if threading.current_thread() is threading.main_thread()
        }
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _consequence(exited: Exited) -> int:
    """Low for a likely cause, high for what follows from another role's end."""
    if not exited.output:
        return 0
    return 2 if exited.role == "sender" else 1
