"""The commands that look at runs: `tailrace compare` and `tailrace view`."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tailrace.cmd.jobs import JsonOption
from tailrace.core.rundir import RunDir

app = typer.Typer()
DEFAULT_PLOT = "compare.png"


class _PlotMayBeBare(TyperCommand):
    """Lets `--plot` stand without a file, which Typer's options cannot."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def is_bare(word: str, following: str) -> bool:
            is_run = following.isdigit() or Path(following).is_dir()
            return word == "--plot" and (is_run or following.startswith("-"))

        pairs = itertools.pairwise([*args, "-"])
        words = [f"--plot={DEFAULT_PLOT}" if is_bare(*each) else each[0] for each in pairs]
        return super().parse_args(ctx, words)


@app.command(cls=_PlotMayBeBare)
def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN RUN...", help="Run directories, or jobs' ids.")
    ],
    plot: Annotated[
        Path | None,
        typer.Option(metavar="[FILE]", help=f"Draw the curves; by default in {DEFAULT_PLOT}."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the settings in which runs differ, and their results side by side."""
    from tailrace.cmd.compare import report

    report(runs, plot, as_json)


@app.command()
def view(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...")],
    port: Annotated[int, typer.Option(min=0, max=65_535, help="By default, any free one.")] = 0,
) -> None:
    """Open the dashboard on runs, finished or not. It changes nothing."""
    from tailrace.web.runs import view

    view([RunDir(each.expanduser().resolve()) for each in runs], port)
