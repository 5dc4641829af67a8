"""The `tailrace` command: how errors are reported, and the commands that need no daemon."""

import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import tailrace
from tailrace.cmd import jobs, results
from tailrace.cmd.jobs import OverridesArgument, RecipeArgument
from tailrace.core.errors import TailraceError, describe, printable
from tailrace.simulator.scenario import Scenario

_DEFAULT = Scenario()
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run directory, or a copy of its join.key.")
]


def _option(panel: str, text: str, default: object) -> Any:
    title = f"{panel} (with RUN_DIR, the defaults are that run's)"
    return typer.Option(help=f"{text} Default: {default}.", rich_help_panel=title)


def _job(text: str, default: object) -> Any:
    return _option("The job", text, default)


def _cost(text: str, default: float) -> Any:
    return _option("Costs", text, f"{default:g}")


class _ReportingGroup(TyperGroup):
    """Runs a command, and turns its error into one line and an exit status."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # As after `| head`. Typer then exits without a message.
        except (TailraceError, OSError) as error:
            print(f"error: {printable(describe(error))}", file=sys.stderr)
            raise typer.Exit(getattr(error, "exit_status", 1)) from None
        except KeyboardInterrupt as interrupt:
            print("interrupted", file=sys.stderr)
            raise typer.Exit(getattr(interrupt, "exit_status", 130)) from None


app = typer.Typer(
    cls=_ReportingGroup,
    help="Asynchronous streaming reinforcement learning for language models.",
    epilog="Exit status: 0 done, 1 failed run, 2 bad input, 130 stopped by Ctrl-C.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tailrace {metadata.version('tailrace')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def train(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Train a model, in the foreground. Ctrl-C checkpoints and stops; the same command resumes."""
    tailrace.train(recipe, overrides or ())


@app.command()
def check(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Validate a recipe, all its data and its reward. Loads no weights."""
    tailrace.check(recipe, overrides or ())


@app.command("eval")
def evaluate(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    out: Annotated[Path | None, typer.Option(help="By default, runs/RECIPE-eval-N.")] = None,
) -> None:
    """Generate and score the recipe's evaluation sets, without training, and keep the samples."""
    tailrace.evaluate(recipe, overrides or (), out=out)


@app.command()
def rescore(
    saved: Annotated[
        Path, typer.Argument(help="The folder of a run or of eval, or a file of samples in it.")
    ],
    overrides: OverridesArgument = None,
) -> None:
    """Score saved samples again, with the reward's current code."""
    from tailrace.cluster import offline

    offline.rescore(saved, overrides or [])


@app.command()
def audit(run: Annotated[str, typer.Argument(metavar="RUN_DIR")]) -> None:
    """Verify the staleness bound and exactly-once from a run's files, and count its tokens."""
    from tailrace.cluster.audit import report

    report(run)


@app.command()
def join(run: RunArgument, overrides: OverridesArgument = None) -> None:
    """Add an engine to a run that is under way. Ctrl-C drains it."""
    from tailrace.cluster import scaling

    scaling.join(run, overrides or [])


@app.command()
def drain(run: RunArgument, engine: Annotated[int, typer.Argument(min=0, max=10**6)]) -> None:
    """Remove an engine from a run. Its rollouts continue on the others."""
    from tailrace.cluster import scaling

    scaling.drain(run, engine)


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
        str | None, _job("For a late group: wait, mask or bootstrap.", _DEFAULT.straggler)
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
    critic_size: Annotated[
        float | None, _cost("A separate critic's size over the policy's.", _DEFAULT.critic_size)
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
    on_update: Annotated[
        str | None, _job("keep the KV cache at an update, or recompute it.", _DEFAULT.on_update)
    ] = None,
    weights_gb: Annotated[
        float | None, _cost("Size of the model's weights, for colocation.", _DEFAULT.weights_gb)
    ] = None,
    host_gb_per_s: Annotated[
        float | None, _cost("Speed between a GPU and the host.", _DEFAULT.host_gb_per_s)
    ] = None,
    handover_s: Annotated[
        float | None, _option("Costs", "A colocated step's time to hand over.", "from those two")
    ] = None,
) -> None:
    """Simulate a job, and recommend a split of the GPUs or colocation, and a staleness bound.

    It needs no GPU and no model. For example:

    tailrace plan --gpus 64                       with example costs
    tailrace plan --gpus 64 --median-tokens 500   with shorter answers
    tailrace plan --gpus 64 runs/gsm8k            with the lengths and costs of that run
    """
    options = dict(locals())
    from tailrace.simulator import planner

    given = {n: options[n] for n in Scenario.__dataclass_fields__ if options.get(n) is not None}
    planner.plan(gpus, run, max_bound, min_ranks, seed, None if no_plot else plot, as_json, given)


app.add_typer(results.app)
app.add_typer(jobs.app)


def main() -> None:
    app(prog_name="tailrace")
