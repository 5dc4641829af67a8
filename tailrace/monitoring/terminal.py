"""Showing a run: a live panel on a terminal or in a notebook, and plain lines anywhere."""

import contextlib
import sys
import time
from collections.abc import Iterable
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tailrace.core.errors import printable
from tailrace.core.metrics import PolicyStatus, RunStatus
from tailrace.core.plan import Launch
from tailrace.monitoring.formatting import (
    NO_SIGNAL,
    duration,
    eval_line,
    problem_counts,
    signals,
    step_line,
)
from tailrace.monitoring.progress import Overview, Progress

REDRAW_S = 0.5
QUIET_S = 30.0
# Under 80, so that the terminal's echo of Ctrl-C does not wrap a line and strand the frame.
PANEL_WIDTH = 76
_BARS = "▁▂▃▄▅▆▇█"


def print_lines(lines: Iterable[str]) -> None:
    # A closed pipe or a lost terminal is no reason to end a run.
    with contextlib.suppress(OSError):
        for line in lines:
            encoding = sys.stdout.encoding or "utf-8"
            print(printable(line).encode(encoding, "replace").decode(encoding), flush=True)


class _CellOutput:
    """One output of a notebook's cell, which is replaced in place. It stays after the run."""

    def __init__(self) -> None:
        self._handle: Any = None

    def __enter__(self) -> None:
        from IPython.display import display

        self._handle = display(Text("Starting."), display_id=True)

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, panel: RenderableType, refresh: bool) -> None:
        self._handle.update(panel)


class View:
    """Prints each step, evaluation and warning, and on a terminal keeps a panel below them.

    In a notebook the panel takes the place of the steps' lines.
    """

    def __init__(self, launch: Launch, progress: Progress) -> None:
        self._launch, self._progress = launch, progress
        console = Console()
        is_live = sys.stdout.isatty() and not console.is_dumb_terminal
        self._in_notebook = console.is_jupyter
        self.live: Live | _CellOutput | None = None
        if self._in_notebook:
            self.live = _CellOutput()
        elif is_live:
            self.live = Live(console=console, auto_refresh=False, transient=True)
        self._drawn_at, self._printed_at = 0.0, time.monotonic()
        self._remarks: set[str] = set()

    def show(self, run: RunStatus, overview: Overview) -> None:
        now, status, lines = time.monotonic(), run.lead, []
        for name, each in run.policies.items():
            steps, label = self._launch.run.policies[name].steps, f"{name}: " * (each is not status)
            new_steps = [] if self._in_notebook and each is status else each.new_steps
            news = [step_line(e, steps, overview.has_reward) for e in new_steps]
            news += [eval_line(e, overview.has_reward) for e in each.new_evals]
            lines += [line.replace("] ", f"] {label}", 1) for line in news]
        lines += self._new_remarks(run)
        if not lines and not self.live and now - self._printed_at > QUIET_S:
            stages = "; ".join(f"{name}: {text}" for name, text in status.stages.items())
            lines = [f"[{duration(self._elapsed())}] {stages}"]
        if lines:
            print_lines(lines)
            self._printed_at = now
        if self.live and (
            lines or status.new_steps or overview.has_ended or now - self._drawn_at > REDRAW_S
        ):
            with contextlib.suppress(OSError):
                self.live.update(self._panel(status, overview), refresh=True)
            self._drawn_at = now

    def _new_remarks(self, run: RunStatus) -> list[str]:
        failure = max(each.first_reward_failure for each in run.policies.values())
        remarks = {
            f"warning: {failure}": bool(failure),
            f"warning: {NO_SIGNAL}": len(self._progress.recent) >= 3
            and not self._progress.steps_with_signal,
            "Stopping with a checkpoint; a second stop ends at once.": (
                self._progress.stopping and run.lead.version > 0
            ),
        }
        new = [text for text, due in remarks.items() if due and text not in self._remarks]
        self._remarks.update(new)
        return new

    def _elapsed(self) -> float:
        return time.time() - self._launch.origin

    def _panel(self, status: PolicyStatus, overview: Overview) -> RenderableType:
        plan, progress = self._launch.plan, self._progress
        first, last = progress.first_step, progress.last_step
        generated, trained = overview.generated_per_s, overview.trained_per_s
        left = ""
        if first and last and last.step > first.step:
            pace = (last.elapsed_s - first.elapsed_s) / (last.step - first.step)
            left = f", about {duration(pace * (plan.steps - last.step))} left"
        rows = {"step": f"{status.version}/{plan.steps} in {duration(self._elapsed())}{left}"}
        if last:
            recent = [signals(each, overview.has_reward) for each in progress.recent or [last]]
            for name, value in recent[-1].items():
                rows[name] = f"{value:.3f}  {_sparkline([e[name] for e in recent if name in e])}"
            rows["token age"] = (
                f"mean {last.staleness_mean:.1f}, max {last.staleness_max}, "
                f"bound {plan.recipe.staleness.bound}"
            )
        rows["tokens/s"] = f"{generated:,.0f} generated, {trained:,.0f} trained"
        rows["groups"] = ", ".join(f"{n} {state}" for state, n in status.groups.items() if n)
        rows |= {"scoring" if name == "reward" else name: t for name, t in status.stages.items()}
        if trouble := problem_counts(status.totals):
            rows["trouble"] = "; ".join(trouble)
        if overview.bottleneck:
            rows["limit"] = overview.summary
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        table.add_row("", ProgressBar(plan.steps, status.version, width=40))
        for name, text in rows.items():
            table.add_row(name, Text(printable(text)))
        return Panel(table, title="tailrace", title_align="left", width=PANEL_WIDTH)


def _sparkline(values: list[float]) -> str:
    low, span = min(values), (max(values) - min(values)) or 1.0
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)
