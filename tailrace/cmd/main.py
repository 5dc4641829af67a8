"""The `tailrace` command: how errors are reported, and the commands that need no daemon."""

import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import tailrace
from tailrace.cmd import jobs, plan
from tailrace.cmd.jobs import OverridesArgument, RecipeArgument
from tailrace.core.errors import TailraceError, describe, printable

RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run directory, or a copy of its join.key.")
]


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
    from tailrace.cluster import offline

    offline.evaluate(recipe, overrides or [], out)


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


app.add_typer(plan.app)
app.add_typer(jobs.app)


def main() -> None:
    app(prog_name="tailrace")
