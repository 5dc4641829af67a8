"""What `tailrace compare` does: finding the runs, printing the tables and saving the plot."""

import itertools
import json
import shutil
import textwrap
from pathlib import Path
from typing import Any

import tailrace
from tailrace.cmd.jobs import parse_target, show
from tailrace.core.errors import InputError, describe, printable
from tailrace.core.rundir import RunDir, run_names
from tailrace.monitoring import comparison
from tailrace.monitoring.history import History
from tailrace.monitoring.plots import plot_runs
from tailrace.monitoring.progress import stored_overview
from tailrace.monitoring.settings import run_settings
from tailrace.web.records import job_of

_NARROWEST = 24


def report(runs: list[str], plot: Path | None, as_json: bool) -> None:
    """`runs` are run directories or the ids of the daemon's jobs."""
    if len(runs) < 2:
        raise InputError("compare needs two runs or more; `tailrace view RUN_DIR` shows one")
    targets = list(map(parse_target, runs))
    names = iter(run_names([each for each in targets if isinstance(each, RunDir)]))
    compared = [_job(e) if isinstance(e, int) else _folder(e, next(names)) for e in targets]
    found = comparison.compare(compared)
    if plot:
        _save_plot(compared, plot)
    show(found, as_json, comparison_lines(found) + ["", f"Curves: {plot}"] * bool(plot))


def _folder(run_dir: RunDir, name: str) -> comparison.Compared:
    settings = run_settings(history := History.of_run(run_dir))
    run = stored_overview(run_dir)
    state = run.phase if run.has_ended else job_of(run_dir, run).state
    return comparison.Compared(name, "no word" if run.is_silent else state, settings, history, run)


def _job(id: int) -> comparison.Compared:
    job = (client := tailrace.Client()).status(id)
    if (history := job.history()) and not history.own.description.exists():
        raise InputError(
            f"job {id} has no files on this machine; run `tailrace download {id}`, and compare "
            "that folder"
        )
    settings = {each.key: each for each in client.settings(id)}
    return comparison.Compared(f"{job.name} (job {id})", job.state, settings, history, job.run)


def _save_plot(runs: list[comparison.Compared], path: Path) -> None:
    started = [(each.history, each.name) for each in runs if each.history]
    figure = plot_runs([history for history, _ in started], [name for _, name in started])
    try:
        figure.savefig(path, format=path.suffix.lstrip(".") or "png")
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"--plot {path}: {describe(error)}") from None


def comparison_lines(found: comparison.Comparison) -> list[str]:
    """Two tables with the same columns. A long value goes on in the lines below."""
    settings = [[e.name, *map(setting_text, e.values)] for e in found.settings]
    results = [[e.name, *map(result_text, e.values)] for e in found.results]
    rows = [["Settings that differ", *found.names], *settings] if settings else []
    rows += [[""] * (len(found.names) + 1)] * bool(rows) + [["Results", *found.names], *results]
    cells = [list(map(printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    room = (shutil.get_terminal_size((200, 0)).columns - first) // len(widths) - 2
    widths = [first, *(min(each, max(room, _NARROWEST)) for each in widths)]
    lines = [] if settings else ["The settings are the same.", ""]
    for row in cells:
        wrapped = (textwrap.wrap(cell, n) or [""] for cell, n in zip(row, widths, strict=True))
        for parts in itertools.zip_longest(*wrapped, fillvalue=""):
            lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
    return lines


def setting_text(value: Any) -> str:
    """A setting's value as one would write it in an override."""
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def result_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
