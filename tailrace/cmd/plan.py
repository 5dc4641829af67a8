"""The options of `tailrace plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tailrace.simulator.scenario import Scenario

app = typer.Typer()
_DEFAULT = Scenario()


def _option(panel: str, text: str, default: object) -> Any:
    title = f"{panel} (with RUN_DIR, the defaults are that run's)"
    return typer.Option(help=f"{text} Default: {default}.", rich_help_panel=title)


def _job(text: str, default: object) -> Any:
    return _option("The job", text, default)


def _cost(text: str, default: float) -> Any:
    return _option("Costs", text, f"{default:g}")


@app.command()
def plan(
    gpus: Annotated[int, typer.Option(help="GPUs for the trainer and the engines: 2 to 2,048.")],
    run: Annotated[
        Path | None,
        typer.Argument(metavar="RUN_DIR", help="Fit lengths and costs to this run (optional)."),
    ] = None,
    max_bound: Annotated[int, typer.Option(help="The highest staleness bound to consider.")] = 4,
    min_ranks: Annotated[int, typer.Option(help="The fewest GPUs that can train the model.")] = 1,
    steps: Annotated[int, typer.Option(help="Training steps to simulate.")] = _DEFAULT.steps,
    seed: Annotated[int, typer.Option(help="Seed for the answers' lengths.")] = 0,
    plot: Annotated[Path, typer.Option(help="The plot's file: PNG, SVG, PDF.")] = Path("plan.png"),
    no_plot: Annotated[bool, typer.Option("--no-plot", help="Write no file.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    groups_per_step: Annotated[
        int | None, _job("Prompts in a step.", _DEFAULT.groups_per_step)
    ] = None,
    group_size: Annotated[int | None, _job("Answers to a prompt.", _DEFAULT.group_size)] = None,
    straggler: Annotated[
        str | None, _job("wait for a late group, or mask its old tokens.", _DEFAULT.straggler)
    ] = None,
    median_tokens: Annotated[
        float | None, _job("Median of the answers' log-normal lengths.", _DEFAULT.median_tokens)
    ] = None,
    sigma: Annotated[
        float | None, _job("Standard deviation of the lengths' logarithm.", _DEFAULT.sigma)
    ] = None,
    max_new_tokens: Annotated[
        int | None, _job("Length at which an answer is cut.", _DEFAULT.max_new_tokens)
    ] = None,
    max_sequences: Annotated[
        int | None, _job("Sequences that an engine decodes at once.", _DEFAULT.max_sequences)
    ] = None,
    tensor_parallel: Annotated[
        int | None, _job("GPUs of one engine.", _DEFAULT.tensor_parallel)
    ] = None,
    decode_ms: Annotated[
        float | None, _cost("Fixed time of a decode step.", _DEFAULT.decode_ms)
    ] = None,
    sequence_ms: Annotated[
        float | None, _cost("Time that each sequence adds to it.", _DEFAULT.sequence_ms)
    ] = None,
    train_tokens_per_s: Annotated[
        float | None, _cost("Generated tokens that one GPU trains.", _DEFAULT.train_tokens_per_s)
    ] = None,
    publish_s: Annotated[
        float | None, _cost("The trainer's time to hand over its weights.", _DEFAULT.publish_s)
    ] = None,
    update_s: Annotated[
        float | None, _cost("Time from then until the engines serve them.", _DEFAULT.update_s)
    ] = None,
    pause_share: Annotated[
        float | None, _cost("Share of that without decoding, 0 to 1.", _DEFAULT.pause_share)
    ] = None,
) -> None:
    """Simulate a job, and recommend how to split the GPUs and which staleness bound to set.

    It needs no GPU and no model. For example:

    tailrace plan --gpus 64                       with example costs
    tailrace plan --gpus 64 --median-tokens 500   with shorter answers
    tailrace plan --gpus 64 runs/gsm8k            with the lengths and costs of that run
    """
    options = dict(locals())
    from tailrace.simulator import planner

    given = {n: options[n] for n in Scenario.__dataclass_fields__ if options.get(n) is not None}
    planner.plan(gpus, run, max_bound, min_ranks, seed, None if no_plot else plot, as_json, given)
