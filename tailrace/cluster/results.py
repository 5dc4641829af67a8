"""What `train` and `evaluate` return."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailrace.core.errors import InputError
from tailrace.core.rundir import RunDir, read_lines, run_names
from tailrace.monitoring.history import History
from tailrace.monitoring.plots import plot_runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Result:
    """What `train` returns for a finished run."""

    run_dir: Path
    final: Path
    """The trained model, for `from_pretrained`."""
    steps: int
    evals: dict[str, float | None]
    """Each evaluation set's mean reward at the end."""

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, one for each step."""
        return _records(RunDir(self.run_dir).metrics)

    def plot(self, *others: "Result | str | Path") -> "Figure":
        """Draws this run's curves, with those of other results or run directories."""
        folders = (each.run_dir if isinstance(each, Result) else each for each in (self, *others))
        runs = list(map(RunDir, folders))
        figure = plot_runs(list(map(History.of_run, runs)), run_names(runs))

        def as_png() -> bytes:
            figure.savefig(file := io.BytesIO(), format="png")
            return file.getvalue()

        # Without this, a notebook shows a figure only after pyplot has drawn one.
        vars(figure)["_repr_png_"] = as_png
        return figure


@dataclass(frozen=True)
class EvalResult:
    """What `evaluate` returns."""

    folder: Path
    evals: dict[str, float | None]
    """Each evaluation set's mean reward."""

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `evals.jsonl`, one for each set."""
        return _records(RunDir(self.folder).evals)

    def samples(self, name: str | None = None) -> list[dict[str, Any]]:
        """The answers and scores of one set, or of all."""
        if name not in (None, *self.evals):
            raise InputError(
                f"no evaluation set is named {name!r}; there are {', '.join(self.evals)}"
            )
        paths = (RunDir(self.folder).evaluation(e, 0) for e in self.evals if name in (None, e))
        return [line for path in paths for line in _records(path)]


def _records(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, read_lines(path)))
