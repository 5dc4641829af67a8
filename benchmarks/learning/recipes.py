"""Runs the recipes that come with an agent or a reward model, and draws their curves."""

import argparse
import json
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.commands import TAILRACE, measure
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.rundir import read_lines
from tailrace.models.hub import find_weights

NAMES = ("calculator", "openai-agent", "reviews")


def run(name, folder):
    recipe = load_recipe(name)
    for model in (recipe.model.name, *(each.model for each in recipe.reward.models().values())):
        find_weights(model)
    command = [*TAILRACE, "train", name, f"run.dir={folder}"]
    return measure(command, folder.with_suffix(".log"))


def draw(axes, name, folder):
    steps, evals = (
        list(map(json.loads, read_lines(folder / f"{each}.jsonl"))) for each in ("metrics", "evals")
    )
    axes.plot([e["step"] for e in steps], [e["reward_mean"] for e in steps], label="training")
    axes.plot(
        [e["version"] for e in evals], [e["reward_mean"] for e in evals], "o", label="held out"
    )
    axes.set(title=name, xlabel="step", ylim=(-0.03, 1.03))
    return {
        "before": evals[0]["reward_mean"],
        "after": evals[-1]["reward_mean"],
        "kl": steps[-1]["kl"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("runs/recipes.png"))
    plot, results = parser.parse_args().plot, {}
    figure = Figure((10, 2.8), layout="constrained")
    panels = figure.subplots(1, len(NAMES), sharey=True)
    for name, axes in zip(NAMES, panels, strict=True):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, name)
            results[name] = run(name, folder) | draw(axes, name, folder)
        print(name, results[name], flush=True)
    panels[0].set_ylabel("mean reward")
    panels[-1].legend(loc="lower right")
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot)
    gains = ((each["after"] - each["before"]) / (1 - each["before"]) for each in results.values())
    print(json.dumps({"ratio": round(min(gains), 3), **results}))


if __name__ == "__main__":
    main()
