"""The curves of one or more runs, as a matplotlib figure."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from tailrace.core.metrics import EvalMetrics, StepMetrics
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.rundir import decoded, read_description, read_lines
from tailrace.monitoring.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Points = list[tuple[int, float]]
_COLUMNS = 3
_SMOOTHED_FROM = 100
"""A curve with this many points is drawn faintly, under its moving average."""
_REWARD, _EVALUATION = "Reward", "Evaluation: "
_STEP_PANELS: dict[str, Callable[[StepMetrics], float | None]] = {
    "Teacher KL": lambda step: step.teacher_kl,
    "Answer length": lambda step: step.length_trained,
    "Entropy": lambda step: step.entropy,
    "KL from the reference": lambda step: step.kl,
    "Gradient norm": lambda step: step.grad_norm,
    "Value loss": lambda step: step.value_loss,
    "Token age": lambda step: step.staleness_mean,
    "Trained tokens a second": lambda step: step.trained_tokens / max(step.step_s, 1e-3),
}


def plot_runs(runs: Sequence[History], labels: Sequence[str]) -> "Figure":
    """Draws a panel for each figure that the runs report, with a line for each run and policy.

    The reward and the evaluations come first. `labels` name the runs.
    """
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    panels: dict[str, list[tuple[str, Points]]] = defaultdict(list)
    legend: list[Line2D] = []
    for label, history in _policies(runs, labels):
        color = f"C{len(legend)}"
        legend.append(Line2D([], [], color=color, label=label))
        for title, points in _curves(history).items():
            panels[title].append((color, points))
    titles = sorted(panels, key=_rank) or [_REWARD]
    columns, rows = min(_COLUMNS, len(titles)), math.ceil(len(titles) / _COLUMNS)
    figure = Figure(figsize=(4 * columns, 2.6 * rows + 0.5), layout="constrained")
    for number, title in enumerate(titles, 1):
        shared = figure.axes[0] if figure.axes else None
        _draw(figure.add_subplot(rows, columns, number, sharex=shared), title, panels[title])
    if len(legend) > 1:
        box = figure.legend(handles=legend, loc="outside upper center", ncols=3, frameon=False)
        for text in box.get_texts():
            text.set_parse_math(False)
    return figure


def _policies(runs: Sequence[History], labels: Sequence[str]) -> Iterator[tuple[str, History]]:
    for label, run in zip(labels, runs, strict=True):
        for policy, history in run.policies().items():
            yield label if policy == DEFAULT_POLICY else f"{label}: {policy}", history


def _curves(history: History) -> dict[str, Points]:
    """One policy's curves by title, without those that have no point."""
    has_reward = read_description(folder := history.own).recipe.has_reward
    curves: dict[str, Points] = defaultdict(list)
    for step in decoded(read_lines(folder.metrics), StepMetrics):
        values = {title: value_of(step) for title, value_of in _STEP_PANELS.items()}
        if has_reward:
            values[_REWARD] = step.reward_mean
            values |= {f"{_REWARD}: {name}": value for name, value in step.reward_extras.items()}
        for title, value in values.items():
            if value is not None and history.includes(step.step):
                curves[title].append((step.step, value))
    for result in decoded(read_lines(folder.evals), EvalMetrics) if has_reward else ():
        if result.reward_mean is not None and history.includes(result.version):
            curves[_EVALUATION + result.name].append((result.version, result.reward_mean))
    return curves


def _rank(title: str) -> int:
    """The place of a panel: the reward, the evaluations, the reward's parts, and then the rest."""
    if title in _STEP_PANELS:
        return 3 + list(_STEP_PANELS).index(title)
    return 0 if title == _REWARD else 1 if title.startswith(_EVALUATION) else 2


def _draw(axes: "Axes", title: str, lines: list[tuple[str, Points]]) -> None:
    axes.set_title(title, fontsize=10, loc="left", parse_math=False)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if not lines:
        axes.text(0.5, 0.5, "no steps yet", ha="center", transform=axes.transAxes)
    for color, points in lines:
        steps, values = zip(*sorted(points), strict=True)
        if len(points) < _SMOOTHED_FROM:
            has_dots = title.startswith(_EVALUATION) or len(points) == 1
            axes.plot(steps, values, color=color, marker="o" if has_dots else "", markersize=4)
            continue
        reach = min(len(points) // 50, 50)
        means = [fmean(values[max(0, n - reach) : n + reach + 1]) for n in range(len(values))]
        axes.plot(steps, values, color=color, alpha=0.25, linewidth=0.8)
        axes.plot(steps, means, color=color)
