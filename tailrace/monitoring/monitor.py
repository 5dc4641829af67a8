"""Passing what the supervisor sees on to the terminal, the run's files and the loggers."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, Literal, Self

from msgspec.structs import replace

from tailrace.core.errors import counted, describe
from tailrace.core.metrics import PolicyStatus, Restart, RunStatus, Span
from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir, write_json
from tailrace.monitoring.bottleneck import limit_of
from tailrace.monitoring.exporters import Loggers, Point, Trace, point_of
from tailrace.monitoring.formatting import restart_line, summary_lines
from tailrace.monitoring.progress import Overview, Progress, read_overview, since_1970
from tailrace.monitoring.terminal import View

WRITE_EVERY_S = 0.5


class Monitor:
    """Shows a run as the supervisor reports it. It is a context manager around the run."""

    def __init__(self, launch: Launch, tell: Callable[[list[str]], None], live: bool) -> None:
        """`tell` prints lines. With `live`, the terminal follows the first policy."""
        self._tell, self._open = tell, contextlib.ExitStack()
        self._policies = {
            each.policy: PolicyMonitor(launch.of(each.policy), self.warn)
            for each in launch.run.trained
        }
        self.lead = next(iter(self._policies.values()))
        self._warned: set[str] = set()
        self._view = View(launch, self.lead.progress) if live else None

    def __enter__(self) -> Self:
        for each in self._policies.values():
            self._open.enter_context(each)
        if self._view and self._view.live:
            self._open.enter_context(self._view.live)
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.__exit__(*error)

    def summary(self) -> list[str]:
        (_, lead), *rest = self._policies.items()
        lines = summary_lines(lead.progress, lead.overview, lead.run_dir)
        for name, each in rest:
            more = summary_lines(each.progress, each.overview, each.run_dir, samples=False)
            lines += ["", f"The policy {name}:", *more[1:]]
        return lines

    def placing(self, summary: str) -> None:
        """Reports that the run waits for room on a cluster."""
        if summary != self.lead.overview.summary:
            self._tell([summary])
        self.lead.placing(summary)

    def update(self, status: RunStatus, stopping: bool) -> None:
        for name, each in self._policies.items():
            each.update(status.policies[name], stopping)
        for text in status.warnings:
            if text not in self._warned:
                self._warned.add(text)
                self.warn(text)
        if self._view:
            self._view.show(status, self.lead.overview)

    def restarted(self, restart: Restart) -> None:
        self.lead.progress.restarts[restart.role.split()[0]] += 1
        for each in self._policies.values() if restart.role == "all" else ():
            each.rolled_back()
        self._tell([restart_line(restart)])

    def scaled(self, engines: int, why: str) -> None:
        self._tell([f"Going to {counted(engines, 'engine')}, {why}."])

    def warn(self, text: str) -> None:
        self._tell([f"warning: {text}"])


class PolicyMonitor:
    """Writes one policy's `status.json`, trace and loggers; on exit, also how the run ended."""

    def __init__(self, launch: Launch, warn: Callable[[str], None]) -> None:
        self._launch, self.run_dir, self._warn = launch, RunDir(launch.run_dir), warn
        self.progress = Progress(read_overview(self.run_dir))
        self.progress.recall(self.run_dir)
        self.overview = Overview(
            phase="starting",
            started_at=launch.started_at,
            earlier_s=launch.earlier_s,
            updated_at=time.time(),
            summary="Starting.",
            version=self.run_dir.steps(),
            steps=launch.plan.steps,
            counters=self.progress.counters,
            restarts=dict(self.progress.restarts),
        )
        self._trace = Trace(self.run_dir.trace)
        self._spans: list[Span] = []
        self._written_at, self._told_of_crowding = 0.0, False

    def __enter__(self) -> Self:
        self._loggers = Loggers(self.run_dir, self._launch.plan.recipe, self._warn)
        self._loggers.write(Point(self.overview.version, None))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._spans += [each for each in self.overview.doing if each.activity != "idle"]
        self.overview = self._last_overview(error)
        self._write()
        self._loggers.close()

    def placing(self, summary: str) -> None:
        now = time.time()
        self.overview = replace(self.overview, phase="placing", summary=summary, updated_at=now)
        self._write()

    def update(self, status: PolicyStatus, stopping: bool) -> None:
        self.progress.update(status, stopping)
        self.overview = self.progress.overview(self._launch)
        if status.crowding and not self._told_of_crowding:
            self._told_of_crowding = True
            self._warn(status.crowding)
        self._spans += [since_1970(each, self._launch) for each in status.new_spans]
        for point in [*map(point_of, status.new_steps), *map(point_of, status.new_evals)]:
            self._loggers.write(point)
        if time.monotonic() - self._written_at > WRITE_EVERY_S:
            self._write()

    def rolled_back(self) -> None:
        self.progress.recall(self.run_dir)
        self._loggers.write(Point(self.run_dir.steps(), None))

    def _last_overview(self, error: BaseException | None) -> Overview:
        overview = self.overview
        if isinstance(error, Exception):
            return overview.as_ended("failed", describe(error))
        phase: Literal["done", "stopped"] = "done" if overview.phase == "done" else "stopped"
        if not (shares := self.progress.shares_of_training()).by_role.get("trainer"):
            return overview.as_ended(phase, f"{phase.capitalize()}.")
        stage, sentence = limit_of(shares)
        return replace(overview.as_ended(phase, sentence), bottleneck=stage, shares=shares.by_role)

    def _write(self) -> None:
        spans, self._spans, self._written_at = self._spans, [], time.monotonic()
        with contextlib.suppress(OSError):  # A full disk is reported by the role that meets it.
            self._trace.add(spans)
            write_json(self.run_dir.status, self.overview)
