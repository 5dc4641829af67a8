"""Passing what the supervisor sees on to the terminal, the run's files and the loggers."""

import contextlib
import time
from collections.abc import Callable
from typing import Literal, Self

from msgspec.structs import replace

from tailrace.core.errors import counted, describe
from tailrace.core.metrics import Restart, Span, Status
from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir, write_json
from tailrace.monitoring.bottleneck import limit_of
from tailrace.monitoring.formatting import restart_line, summary_lines
from tailrace.monitoring.loggers import Loggers, Point, eval_point, step_point
from tailrace.monitoring.progress import Overview, Progress, read_overview, since_1970
from tailrace.monitoring.terminal import View
from tailrace.monitoring.trace import Trace

WRITE_EVERY_S = 0.5


class Monitor:
    """A context manager, at whose end `status.json` says how the run ended."""

    def __init__(self, launch: Launch, tell: Callable[[list[str]], None], live: bool) -> None:
        self._launch, self._run_dir, self._tell = launch, RunDir(launch.run_dir), tell
        earlier = read_overview(self._run_dir)
        self.progress = Progress(earlier)
        self.progress.recall(self._run_dir)
        self.overview = Overview(
            phase="starting",
            started_at=launch.started_at,
            updated_at=time.time(),
            summary="Starting.",
            version=self._run_dir.steps(),
            steps=launch.plan.steps,
            counters=self.progress.counters,
            restarts=dict(self.progress.restarts),
        )
        self._view = View(launch, self.progress) if live else None
        self._trace = Trace(self._run_dir.trace)
        self._spans: list[Span] = []
        self._written_at, self._told_of_crowding = 0.0, False
        self._others = {
            each.policy: Monitor(launch.of(each.policy), tell, live=False)
            for each in launch.plan.trained[1:]
        }

    def __enter__(self) -> Self:
        self._loggers = Loggers(self._run_dir, self._launch.plan.recipe, self.warn)
        self._loggers.write(Point(self.overview.version, None))
        if self._view:
            self._view.open()
        for each in self._others.values():
            each.__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._view:
            self._view.close()
        self._spans += [each for each in self.overview.doing if each.activity != "idle"]
        self.overview = self._last_overview(error)
        self._write()
        self._loggers.close()
        for each in self._others.values():
            each.__exit__(None, error, None)

    def summary(self) -> list[str]:
        lines = summary_lines(self.progress, self.overview, self._run_dir)
        for name, each in self._others.items():
            lines += [
                "",
                f"The policy {name}:",
                *summary_lines(each.progress, each.overview, each._run_dir, samples=False)[1:],
            ]
        return lines

    def placing(self, summary: str) -> None:
        """The run waits for room on a cluster."""
        if summary != self.overview.summary:
            self._tell([summary])
        self.overview = replace(
            self.overview, phase="placing", summary=summary, updated_at=time.time()
        )
        self._write()

    def update(self, status: Status, stopping: bool) -> None:
        self.progress.update(status, stopping)
        self.overview = self.progress.overview(self._launch)
        if status.crowding and not self._told_of_crowding:
            self._told_of_crowding = True
            self.warn(status.crowding)
        self._spans += [since_1970(each, self._launch) for each in status.new_spans]
        for point in [*map(step_point, status.new_steps), *map(eval_point, status.new_evals)]:
            self._loggers.write(point)
        for name, each in self._others.items():
            each.update(status.others[name], stopping)
        if self._view:
            self._view.show(status, self.overview)
        if time.monotonic() - self._written_at > WRITE_EVERY_S:
            self._write()

    def restarted(self, restart: Restart) -> None:
        self.progress.restarts[restart.role.split()[0]] += 1
        if restart.role == "all":
            for each in (self, *self._others.values()):
                each.progress.recall(each._run_dir)
                each._loggers.write(Point(each._run_dir.steps(), None))
        self._tell([restart_line(restart)])

    def scaled(self, engines: int, why: str) -> None:
        self._tell([f"Going to {counted(engines, 'engine')}, {why}."])

    def warn(self, text: str) -> None:
        self._tell([f"warning: {text}"])

    def _last_overview(self, error: BaseException | None) -> Overview:
        overview = self.overview
        if isinstance(error, Exception):
            return overview.at_rest("failed", describe(error))
        phase: Literal["done", "stopped"] = "done" if overview.phase == "done" else "stopped"
        if not (shares := self.progress.shares_of_training()).by_role.get("trainer"):
            return overview.at_rest(phase, f"{phase.capitalize()}.")
        stage, sentence = limit_of(shares)
        return replace(overview.at_rest(phase, sentence), bottleneck=stage, shares=shares.by_role)

    def _write(self) -> None:
        spans, self._spans, self._written_at = self._spans, [], time.monotonic()
        with contextlib.suppress(OSError):  # A full disk is reported by the role that meets it.
            self._trace.add(spans)
            write_json(self._run_dir.status, self.overview)
