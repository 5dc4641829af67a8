"""The rows of `reasoning-gym:TASK`, which are generated as they are read."""

import ast
import functools
import random
import zlib
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from tailrace.core.errors import InputError, describe, shorten, suggestion
from tailrace.core.recipe.config import Source
from tailrace.core.recipe.schema import REASONING_GYM
from tailrace.rollout.data.tables import Table
from tailrace.rollout.environments.extras import missing_extra

TRAINING_ROWS, HELD_OUT_ROWS, MAX_ROWS = 10_000, 200, 10_000_000
_SEED_STRIDE = 2 * MAX_ROWS
"""Most tasks draw a row from `seed + index`, so seeds must lie further apart than any size."""
_MAX_SEED = 200
"""Some tasks pass that sum to numpy, whose seeds have 32 bits."""


def parse(name: str) -> tuple[str, dict[str, Any]]:
    """The task and the keywords of a name such as `reasoning-gym:chain_sum(max_terms=3)`."""
    task, bracket, rest = name.partition(":")[2].partition("(")
    try:
        call: Any = ast.parse(f"task({rest}" if bracket else "task()", mode="eval").body
        settings = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        if call.args or None in settings:
            raise ValueError
    except (SyntaxError, ValueError, TypeError, AttributeError):
        form = f'"{REASONING_GYM}:chain_sum" or "{REASONING_GYM}:chain_sum(max_terms=3, size=500)"'
        raise InputError(f"{shorten(name, 100)}: write it as {form}") from None
    return task.strip(), settings


@functools.cache
def create(name: str, held_out: bool = False) -> Any:
    """The package's dataset for this name. Raises InputError."""
    task, settings = parse(name)
    try:
        tasks = import_module("reasoning_gym.factory").DATASETS
    except ImportError as error:
        raise missing_extra(name, REASONING_GYM, error) from None
    if task not in tasks:
        raise InputError(
            f"{REASONING_GYM} has no task {shorten(task, 60)!r}{suggestion(task, tasks)}"
        )
    if task == "composite":
        raise InputError(f"{name}: to mix tasks, make each a part of data.mix")
    known = tasks[task][1].__dataclass_fields__
    if unknown := [each for each in settings if each not in known]:
        raise InputError(f"{name}: the task has no {unknown[0]}; it takes {', '.join(known)}")
    size = settings.get("size", HELD_OUT_ROWS if held_out else TRAINING_ROWS)
    seed = settings.get("seed", 0)
    for key, value, least, most in (("size", size, 1, MAX_ROWS), ("seed", seed, 0, _MAX_SEED)):
        if type(value) is not int or not least <= value <= most:
            raise InputError(f"{name}: {key} must be a whole number from {least} to {most:,}")
    # Not 0, which some tasks take for none.
    settings |= {"size": size, "seed": 1 + seed * _SEED_STRIDE + held_out * MAX_ROWS}
    try:
        return import_module("reasoning_gym").create_dataset(task, **settings)
    except Exception as error:  # Each task checks its settings in its own way.
        raise InputError(f"{name}: {describe(error)}") from None


class TaskRows(Table):
    """A task's rows. Those of an evaluation set come from other seeds than any that is trained."""

    is_generated = True

    def __init__(self, name: str, source: Source) -> None:
        if source.subset or source.split:
            raise InputError(f"{source.key}: {name} has no subset or split")
        self.name, self.kind, self._task = name, "built-in", parse(name)[0]
        self._rows = create(name, source.held_out)
        # The graders read what is within <answer>, which no question asks for.
        usual = import_module("reasoning_gym.utils").SYSTEM_PROMPTS["default"].strip()
        self._system = usual if source.system_prompt is None else None
        self._origin = {} if source.name else {"data_source": self._task}

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> Any:
        state = random.getstate()
        random.seed(self._rows.seed + index)  # A few tasks draw from the global generator.
        try:
            entry = self._rows[index]
        except Exception as error:
            raise ValueError(f"the task could not make this row: {describe(error)}") from None
        finally:
            random.setstate(state)
        row = {**entry, **self._origin, "task": self.name}
        if self._system:
            asked = {"role": "user", "content": entry["question"]}
            row["prompt"] = [{"role": "system", "content": self._system}, asked]
        return row

    def sizes(self) -> Sequence[int]:
        return []

    def fingerprint(self) -> int:
        return zlib.crc32(repr((self._task, self._rows.config, version(REASONING_GYM))).encode())
