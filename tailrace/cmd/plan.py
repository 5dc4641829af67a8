"""The options of `tailrace plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tailrace.cmd.common import reporting
from tailrace.core.errors import InputError

app = typer.Typer()


def _load(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="The job (by default, the run's or as shown)")


def _cost(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Costs (by default, fitted or as shown)")


@app.command()
def plan(
    gpus: Annotated[int, typer.Option(help="For the trainer and the engines; 2 to 2,048.")],
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN_DIR]", help="Fit lengths and costs to this run.")
    ] = None,
    max_bound: Annotated[int, typer.Option(help="The highest bound to consider.")] = 4,
    min_ranks: Annotated[int, typer.Option(help="The fewest that the model fits on.")] = 1,
    steps: Annotated[int, typer.Option(help="How many to simulate.")] = 30,
    seed: Annotated[int, typer.Option(help="Of the lengths.")] = 0,
    plot: Annotated[Path, typer.Option(help="A PNG, SVG or PDF file to write.")] = Path("plan.png"),
    no_plot: Annotated[bool, typer.Option("--no-plot", help="Write no file.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    groups_per_step: Annotated[int | None, _load("Prompts a step (128).")] = None,
    group_size: Annotated[int | None, _load("Answers a prompt (8).")] = None,
    straggler: Annotated[str | None, _load("wait or mask (wait).")] = None,
    median_tokens: Annotated[float | None, _load("Of log-normal lengths (2000).")] = None,
    sigma: Annotated[float | None, _load("The deviation of their logarithm (0.9).")] = None,
    max_new_tokens: Annotated[int | None, _load("Where an answer is cut (16384).")] = None,
    max_sequences: Annotated[int | None, _load("That an engine decodes at once (128).")] = None,
    tensor_parallel: Annotated[int | None, _load("GPUs an engine (1).")] = None,
    decode_ms: Annotated[float | None, _cost("Of a decode step (8).")] = None,
    sequence_ms: Annotated[float | None, _cost("And for each of its sequences (0.12).")] = None,
    train_tokens_per_s: Annotated[float | None, _cost("Of one rank (6000).")] = None,
    publish_s: Annotated[float | None, _cost("The trainer's, to hand over weights (0).")] = None,
    update_s: Annotated[float | None, _cost("Until the engines serve them (2).")] = None,
    pause_share: Annotated[float | None, _cost("Of that, with decoding stopped (1).")] = None,
) -> None:
    """Simulate a job, and recommend how to split the GPUs and which staleness bound to set."""
    options = dict(locals())
    from tailrace.cluster.simulator import planner
    from tailrace.cluster.simulator.scenario import Scenario

    given = {n: options[n] for n in Scenario.__dataclass_fields__ if options.get(n) is not None}
    with reporting():
        if straggler not in (None, "wait", "mask"):
            raise InputError(f"--straggler must be wait or mask, not {straggler}")
        picture = None if no_plot else plot.expanduser()
        planner.plan(
            planner.Request(gpus, run, max_bound, min_ranks, seed, picture, as_json, given)
        )
