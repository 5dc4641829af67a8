"""`tailrace plan`: checks the options, builds the scenario, searches and prints the advice."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tailrace.core.errors import InputError, describe
from tailrace.monitoring.terminal import print_lines
from tailrace.simulator import report
from tailrace.simulator.fitting import Fit, fit
from tailrace.simulator.scenario import Scenario, check_options, check_size
from tailrace.simulator.search import advise, splits

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_SLOW_SEQUENCES = 100_000


def plan(
    gpus: int,
    run: Path | None,
    max_bound: int,
    min_ranks: int,
    seed: int,
    plot: Path | None,
    as_json: bool,
    given: dict[str, Any],
) -> None:
    """Runs the command. `given` has fields of `Scenario`, which replace fitted or default ones."""
    check_options({"gpus": gpus, "max_bound": max_bound, "min_ranks": min_ranks} | given)
    if (straggler := given.get("straggler")) not in (None, "wait", "mask"):
        raise InputError(f"--straggler must be wait or mask, not {straggler}")
    try:
        if plot:
            _check_plot(plot)
        fitted = fit(run) if run else None
    except OSError as error:
        raise InputError(describe(error)) from None
    scenario = _scenario(fitted, given)
    options = splits(gpus, scenario.tensor_parallel, min_ranks)
    print_lines([] if as_json else report.assumption_lines(scenario, fitted))
    if scenario.sequences > _SLOW_SEQUENCES:
        print("This may take minutes; fewer --steps take less.", file=sys.stderr)
    advice = advise(scenario, options, max_bound, seed)
    if as_json:
        print(json.dumps(report.as_json(scenario, advice, fitted)))
    else:
        print_lines(report.advice_lines(scenario, advice))
    if plot:
        report.draw(advice, gpus, plot)
        print_lines([] if as_json else ["", f"The plot is in {plot}."])


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES or path.is_dir():
        raise InputError(f"--plot {path} must name a file that ends in {', '.join(PLOT_SUFFIXES)}")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise InputError(f"--plot {path} cannot be written; name another, or use --no-plot")


def _scenario(fitted: Fit | None, given: dict[str, Any]) -> Scenario:
    base = fitted.scenario if fitted else Scenario()
    scenario = replace(base, **given)
    if given.keys() & {"median_tokens", "sigma"}:
        scenario = replace(scenario, recorded=())
    longer = scenario.max_new_tokens > base.max_new_tokens
    if base.recorded and longer and not given.keys() >= {"median_tokens", "sigma"}:
        raise InputError(
            f"the run says nothing of answers over {base.max_new_tokens:,} tokens; with a higher "
            "--max-new-tokens, give --median-tokens and --sigma"
        )
    if "max_new_tokens" not in given and given.get("median_tokens", 0) > scenario.max_new_tokens:
        raise InputError(
            f"--median-tokens is above the cut at {scenario.max_new_tokens:,} tokens; "
            "give --max-new-tokens too"
        )
    check_size(scenario)
    return scenario
