"""`tailrace plan`: check the request, settle the scenario, search and report."""

import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tailrace.core.errors import InputError, describe
from tailrace.monitoring.terminal import print_lines
from tailrace.simulator import report
from tailrace.simulator.fitting import Fit, fit
from tailrace.simulator.scenario import Scenario, check_options, check_size
from tailrace.simulator.search import advise, splits

PICTURES = (".png", ".svg", ".pdf")
_SLOW_SEQUENCES = 100_000


@dataclass(frozen=True, slots=True)
class Request:
    gpus: int
    run: Path | None
    max_bound: int
    min_ranks: int
    seed: int
    plot: Path | None
    as_json: bool
    given: dict[str, Any]
    """Fields of `Scenario`, which replace the fitted or default ones."""


def plan(request: Request) -> None:
    search = {"gpus": request.gpus, "max_bound": request.max_bound, "min_ranks": request.min_ranks}
    check_options(search | request.given)
    if (straggler := request.given.get("straggler")) not in (None, "wait", "mask"):
        raise InputError(f"--straggler must be wait or mask, not {straggler}")
    try:
        if request.plot:
            _check_plot(request.plot)
        fitted = fit(request.run) if request.run else None
    except OSError as error:
        raise InputError(describe(error)) from None
    scenario = _settle(fitted, request.given)
    options = splits(request.gpus, scenario.tensor_parallel, request.min_ranks)
    print_lines([] if request.as_json else report.premises(scenario, fitted))
    if scenario.sequences > _SLOW_SEQUENCES:
        print("This may take minutes; fewer --steps take less.", file=sys.stderr)
    advice = advise(scenario, options, request.max_bound, request.seed)
    if request.as_json:
        print(json.dumps(report.as_json(scenario, advice, fitted)))
    else:
        print_lines(report.findings(scenario, advice))
    if request.plot:
        report.draw(advice, request.gpus, request.plot)
        print_lines([] if request.as_json else ["", f"The plot is in {request.plot}."])


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in PICTURES or path.is_dir():
        raise InputError(f"--plot {path} must name a file that ends in {', '.join(PICTURES)}")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise InputError(f"--plot {path} cannot be written; name another, or use --no-plot")


def _settle(fitted: Fit | None, given: dict[str, Any]) -> Scenario:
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
