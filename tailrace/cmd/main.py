"""The `tailrace` command."""

from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

import tailrace
from tailrace.cmd import jobs, plan
from tailrace.cmd.common import OverridesArgument, RecipeArgument, reporting

app = typer.Typer(
    help="Asynchronous streaming reinforcement learning for language models.",
    epilog="Exit status: 0 done, 1 failed run, 2 bad input, 130 stopped by Ctrl-C.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run directory, or a copy of its join.key.")
]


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
    with reporting():
        tailrace.train(recipe, overrides or ())


@app.command()
def check(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Validate a recipe, all its data and its reward. Loads no weights."""
    with reporting():
        tailrace.check(recipe, overrides or ())


@app.command("eval")
def evaluate(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    out: Annotated[Path | None, typer.Option(help="By default, runs/RECIPE-eval-N.")] = None,
) -> None:
    """Generate and score the recipe's evaluation sets, without training, and keep the samples."""
    from tailrace.cluster import offline

    with reporting():
        offline.evaluate(recipe, overrides or [], out)


@app.command()
def rescore(
    saved: Annotated[
        Path, typer.Argument(help="The folder of a run or of eval, or a file of samples in it.")
    ],
    overrides: OverridesArgument = None,
) -> None:
    """Run the reward, as it is now, on saved samples again."""
    from tailrace.cluster import offline

    with reporting():
        offline.rescore(saved, overrides or [])


@app.command()
def audit(run: Annotated[str, typer.Argument(metavar="RUN_DIR")]) -> None:
    """Verify the staleness bound and exactly-once from a run's files, and count its tokens."""
    from tailrace.cluster.audit import report

    with reporting():
        report(run)


@app.command()
def join(run: RunArgument, overrides: OverridesArgument = None) -> None:
    """Add an engine to a run that is under way. Ctrl-C drains it."""
    from tailrace.cluster import scaling

    with reporting():
        scaling.join(run, overrides or [])


@app.command()
def drain(run: RunArgument, engine: Annotated[int, typer.Argument(min=0, max=10**6)]) -> None:
    """Have an engine hand on its rollouts and leave."""
    from tailrace.cluster import scaling

    with reporting():
        scaling.drain(run, engine)


app.add_typer(plan.app)
app.add_typer(jobs.app)


def main() -> None:
    app(prog_name="tailrace")
