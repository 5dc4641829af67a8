"""Runs the recipe `vision`, and then a control in which the images are shuffled among the rows.

The last line of output is one JSON object. Its `ratio` is the held-out reward over chance.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.commands import TAILRACE, measure
from benchmarks.report import parser_of, report
from recipes.vision.draw import COLOURS
from tailrace.core.recipe.loading import find_recipe, load_recipe
from tailrace.core.rundir import RunDir, read_lines
from tailrace.models.hub import find_weights

DATA = find_recipe("vision").with_suffix("")


def read(path):
    return list(map(json.loads, read_lines(path)))


def shuffled(rows):
    """The same rows and images, dealt so that each answer meets each colour equally often.

    A random order would leave some link between the two, which so few rows do not average out.
    """
    count = len(COLOURS)
    assert len(rows) % count**2 == 0
    # The rows go through the colours in turn, and each round's images move on by one more place.
    return [
        row | {"image": rows[n - n % count + (n + n // count) % count]["image"]}
        for n, row in enumerate(rows)
    ]


def run(folder, *overrides):
    command = [*TAILRACE, "train", "vision", f"run.dir={folder}", *overrides]
    cost = measure(command, folder.with_suffix(".log"))
    first, *_, last = (round(each["reward_mean"], 3) for each in read(RunDir(folder).evals))
    result = {"before": first, "after": last} | cost
    print(f"{folder.name}: {result}", flush=True)
    return result


def main():
    parser = parser_of(__doc__)
    parser.add_argument("overrides", nargs="*", help="for both runs, such as run.seed=1")
    args = parser.parse_args()
    find_weights(load_recipe("vision").model.name)
    chance = 1 / len(COLOURS)
    with tempfile.TemporaryDirectory() as scratch:
        control = []
        for key, name in (("data.train", "train.jsonl"), ("data.eval", "test.jsonl")):
            lines = (json.dumps(row) + "\n" for row in shuffled(read(DATA / name)))
            Path(scratch, name).write_text("".join(lines))
            control.append(f"{key}={Path(scratch, name)}")
        runs = {
            "recipe": run(Path(scratch, "recipe"), *args.overrides),
            "shuffled": run(Path(scratch, "shuffled"), *control, *args.overrides),
        }
    bars = {
        "Tailrace": runs["recipe"]["after"],
        "images shuffled": runs["shuffled"]["after"],
        "chance": chance,
    }
    result = {"ratio": round(bars["Tailrace"] / chance, 2), "chance": chance} | runs
    report(result, args.plot, {"Held-out reward after training": bars})


if __name__ == "__main__":
    main()
