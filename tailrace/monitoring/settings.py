"""A run's settings as people read them, and those in which several runs differ."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from tailrace.core.objects.pickles import shown
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.schema import find_key, kind_of, leaves
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.rundir import read_description, read_json
from tailrace.core.secrets import without_credentials, without_secrets
from tailrace.monitoring.history import History

_DERIVED = {"train.lr": "lr", "train.steps": "steps", "rollout.max_new_tokens": "max_new_tokens"}
"""Keys that a recipe may leave open, with the field of the plan that has the value in use."""
_UPLOAD = re.compile(r"^/.*?/jobs/\d+/files(?=/)")


class Setting(Struct, frozen=True):
    """One key of a run's recipe, without secrets."""

    key: str
    value: Any
    origin: str
    """One of "default", "derived" if the run has worked the value out, and else "recipe"."""
    checksum: int | None = None
    """Of the files that the value names."""


class Row(Struct, frozen=True):
    name: str
    values: list[Any]
    """One for each run; None where a run has none."""


class _Description(Struct):
    plan: dict[str, Any]


def recipe_settings(recipe: Recipe) -> dict[str, Setting]:
    """Every key of a recipe. A path in a job's upload is shown as its sender knows it."""
    settings = {}
    for key, value in leaves(msgspec.json.decode(msgspec.json.encode(without_secrets(recipe)))):
        default = declared.default_value if (declared := find_key(key)) else msgspec.NODEFAULT
        is_default = value == (list(default) if isinstance(default, tuple) else default)
        settings[key] = Setting(key, _shown(key, value), "default" if is_default else "recipe")
    return settings


def run_settings(history: History) -> dict[str, Setting]:
    """The settings that a run was last started with. Raises InputError if it is no run."""
    stored = read_description(history.own)
    settings = recipe_settings(stored.recipe)
    for name, policy in history.policies().items():
        plan = read_json(policy.own.description, _Description).plan
        for plain, field in _DERIVED.items():
            key = plain if name == DEFAULT_POLICY else f"policies.{name}.{plain}"
            if key in settings and settings[key].value is None:
                settings[key] = Setting(key, plan.get(field), "derived")
    for key in settings.keys() & stored.fingerprints:
        settings[key] = msgspec.structs.replace(settings[key], checksum=stored.fingerprints[key])
    return settings


def _shown(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_shown(key, each) for each in value]
    if not isinstance(value, str):
        return value
    if kind_of(key) not in (None, "template") and value.startswith("/"):
        value = shown(posixpath.normpath(_UPLOAD.sub("", value)))
    return without_credentials(value) if "://" in value else value


def differing(runs: Sequence[dict[str, Setting]]) -> list[Row]:
    """The settings that differ, other than `run.dir`.

    Files differ by their names and contents, and not by the folder that they were in. Of a part,
    set or policy that some runs lack, only the keys that a recipe has set are listed.
    """
    rows = []
    for key in dict.fromkeys(key for run in runs for key in run if key != "run.dir"):
        found = [run.get(key) for run in runs]
        if all(each is None or each.origin == "default" for each in found):
            continue
        values = [each.value if each else None for each in found]
        checksums = [each.checksum for each in found if each and each.checksum is not None]
        if len(checksums) < len(runs):
            differs = any(each != values[0] for each in values)
        else:
            names = list(map(_file_names, values))
            differs = len(set(zip(names, checksums, strict=True))) > 1
            if len(set(zip(names, checksums, strict=True))) > len(set(names)):
                values = [f"{v} (contents {c:08x})" for v, c in zip(values, checksums, strict=True)]
        if differs:
            rows.append(Row(key, values))
    return rows


def _file_names(value: Any) -> tuple[str, ...]:
    values = map(str, value if isinstance(value, list) else [value])
    return tuple(PurePosixPath(each).name if each.startswith("/") else each for each in values)
