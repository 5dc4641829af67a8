"""How a benchmark reports: a plot if one is asked for, and one JSON object as its last line."""

import argparse
import json
from pathlib import Path

OURS, THEIRS = "#1f77b4", "#9aa0a6"


def parser_of(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--plot", type=Path, help="write a picture of the result to this file")
    return parser


def figure_of(panels, height=2.4):
    """A figure, and its axes side by side."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8 * panels, height), dpi=90, layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def draw_bars(axes, title, values, ours=lambda name: name.startswith("Tailrace")):
    colours = [OURS if ours(name) else THEIRS for name in values]
    bars = axes.barh(list(values), list(values.values()), color=colours)
    labels = [f"{each:,.0f}" if each >= 100 else f"{each:.3g}" for each in values.values()]
    axes.bar_label(bars, labels, padding=3)
    axes.set_title(title, fontsize=10)
    axes.margins(x=0.25)
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def report(result, plot=None, panels=None):
    """`panels` maps a title to its bars, which map a name to a value."""
    if plot and panels:
        figure, all_axes = figure_of(len(panels))
        for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
            draw_bars(axes, title, values)
        figure.savefig(plot)
    print(json.dumps(result))
