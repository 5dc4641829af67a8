"""Using the keys' declarations: looking one up, checking a recipe, and finding its files."""

import glob
import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from tailrace.core.errors import InputError, shorten, suggestion
from tailrace.core.recipe.agent import EMPTY_PROMPTS, VERIFIERS
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.keys import Key, Kind, OnResume, declaration

ROOT = declaration(Recipe)
# What other trainers call our keys.
_ELSEWHERE = {
    "model.path": "model.name",
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "chat_template_path": "model.chat_template",
    "data.path": "data.train",
    "learning_rate": "train.lr",
    "batch_size": "train.groups_per_step",
    "max_steps": "train.steps",
    "num_generations": "rollout.group_size",
    "max_tokens": "rollout.max_new_tokens",
    "max_completion_length": "rollout.max_new_tokens",
    "max_response_length": "rollout.max_new_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    "n_samples": "rollout.group_size",
    "train_files": "data.train",
    "val_files": "data.eval",
    "prompt_key": "data.prompt_column",
    "reward_funcs": "reward.fn",
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "reward.weights": "reward.parts",
    "reward_weights": "reward.parts",
    "train.warmup_steps": "train.warmup_ratio",
    "output_dir": "run.dir",
    "num_train_epochs": "train.epochs",
    "lr_scheduler_type": "train.schedule",
    "max_tool_calling_iterations": "agent.max_turns",
    "chat_template_kwargs": "data.chat_template_args",
    "max_head_offpolicyness": "staleness.bound",
}
TASKS = ("arithmetic", "arithmetic:train", "arithmetic:test")
REASONING_GYM = "reasoning-gym"
"""The prefix of that package's tasks, and the name of the reward that grades them."""
_DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|gz|xlsx?)$", re.IGNORECASE)


def decode_recipe(tree: dict[str, Any]) -> Recipe:
    """The typed recipe. Raises an InputError that names the first wrong key and the remedy."""
    # In YAML, a section whose keys are all commented out is null.
    given: dict[str, Any] = {name: {} if each is None else each for name, each in tree.items()}
    tree = {name: {} for name in ("model", "data", "reward")} | given
    _check_keys(tree, ROOT, "")
    _check_values(tree, ROOT, "")
    return msgspec.convert(tree, Recipe, strict=False)


def recipe_keys(section: Key = ROOT, prefix: str = "") -> Iterator[str]:
    """Every dotted key of a recipe, or of one section."""
    return (name for name, declared in section.walk(prefix) if not declared.children)


def find_key(key: str) -> Key | None:
    """The declaration of a dotted key, if there is such a key."""
    found = _along(path := key.split("."))
    return found[-1] if len(found) > len(path) else None


def on_resume(key: str) -> OnResume:
    """What a resume does about a change of this dotted key."""
    if re.fullmatch(r"agent\.args\..*timeout_s", key):
        return "free"  # Like the agent's other timeouts.
    return _along(re.sub(r"^policies\.[^.]*\.", "", key).split("."))[-1].on_resume


def may_set_on_join(key: str) -> bool:
    """Whether `tailrace join` takes an override of this dotted key."""
    *parents, declared = _along(key.split("."))
    if declared is find_key(key) and (declared.children or declared.item):
        # A table such as `engine={count=2}` must not get past the rules of the keys in it.
        return declared.on_join and parents[-1].on_join
    return declared.on_join and not key.startswith("policies.")


def takes_text(key: str, value: Any) -> bool:
    """Whether `value` is meant as text under a dotted key, so that `run.dir=2024` is no number."""
    declared = find_key(key)
    forms = {type(each) for each in value_types(declared)} if declared else set()
    is_list = isinstance(value, list) and inspect.VarTupleType in forms
    return inspect.StrType in forms and not is_list and not isinstance(value, str)


def is_users_table(path: Sequence[str]) -> bool:
    """Whether this section's keys are the user's to choose, as those of `reward.args` are."""
    return any(each.item and each.item.annotation is Any for each in _along(path))


def value_types(declared: Key) -> list[inspect.Type]:
    """The types that a key takes, other than None."""
    kind = inspect.type_info(declared.annotation)
    kind = kind.type if isinstance(kind, inspect.Metadata) else kind
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return [each for each in kinds if not isinstance(each, inspect.NoneType)]


def _along(path: Sequence[str]) -> list[Key]:
    """The declarations from the root down a path, as far as it exists."""
    found = [ROOT]
    for name in path:
        if not (child := found[-1].children.get(name, found[-1].item)):
            break
        found.append(child)
    return found


def _check_keys(value: Any, section: Key, prefix: str, nearby: tuple[str, ...] = ()) -> None:
    """Refuses unknown keys. `nearby` are those of the set, part or policy around this section."""
    if not isinstance(value, dict) or not (section.children or section.item):
        return
    for name, item in value.items():
        child, inside = section.children.get(name, section.item), f"{prefix}{name}."
        if child is None:
            path = [name]
            while isinstance(item, dict) and item:
                inner, item = next(iter(item.items()))
                path.append(inner)
            key = prefix + ".".join(path)
            hint = _nearest(key, section, prefix, nearby) + _dot_hint(path, section, prefix, nearby)
            raise InputError(f"unknown key {shorten(key, 100)}{hint}")
        if "." in name and child.children:
            raise InputError(f"{prefix}{shorten(name, 60)}: write this name without a dot")
        around = tuple(recipe_keys(child, inside)) if section.item else nearby
        _check_keys(item, child, inside, around)


def _nearest(key: str, section: Key, prefix: str, nearby: tuple[str, ...]) -> str:
    """A clause that suggests the key which the user probably meant."""
    first, *_ = key.removeprefix(prefix).split(".")
    tables = [name for name, child in section.children.items() if child.item]
    if prefix + first != key and (table := suggestion(first, tables, prefix)):
        return table
    # The right name in the wrong section is a likelier mistake than a typo.
    last = key.split(".")[-1]
    ours = _ELSEWHERE.get(key) or _ELSEWHERE.get(last, last)
    for keys in (nearby, tuple(recipe_keys())):
        if moved := [each for each in keys if f".{each}".endswith(f".{ours}")]:
            return f"; did you mean {' or '.join(moved)}?"
    # Compared without the section's name, which would make every key look alike.
    known = sorted(recipe_keys(section))
    return suggestion(key.removeprefix(prefix), known, prefix) or "; docs/recipe.md lists the keys"


def _dot_hint(path: list[str], section: Key, prefix: str, nearby: tuple[str, ...]) -> str:
    """A hint for a name with a dot: an unquoted `v1.5.data` arrives as `v1`, `5`, `data`."""
    known = next((at for at, name in enumerate(path) if name in section.children), None)
    if known is None or nearby != tuple(recipe_keys(section, prefix)):
        return ""
    name = ".".join([prefix.split(".")[-2], *path[:known]])
    return f" (If {shorten(name, 60)} is a name, write it without a dot.)"


def _check_values(value: Any, declared: Key, key: str) -> None:
    if not (declared.children or declared.item):
        if not _fits(value, declared.annotation):
            wanted = ", or ".join(map(_in_words, value_types(declared)))
            hint = f"; did you mean {_ELSEWHERE[key]}?" if key in _ELSEWHERE else ""
            raise InputError(f"{key} must be {wanted}, not {shorten(repr(value), 60)}{hint}")
        return
    if not isinstance(value, dict):
        example = next(recipe_keys(declared, f"{key}."), f"{key}.NAME")
        raise InputError(f"{key} must be a section of keys, such as {example}")
    for name, child in declared.children.items():
        if child.default_value is msgspec.NODEFAULT and name not in value:
            raise InputError(f"{key}.{name} is required")
    for name, item in value.items():
        _check_values(item, declared.item or declared.children[name], f"{key}.{name}".lstrip("."))


def _fits(value: Any, annotation: Any) -> bool:
    if annotation is Any:
        return isinstance(value, bool | int | float | str | list | dict | None)
    try:
        result = msgspec.convert(value, annotation, strict=False)
    except (msgspec.ValidationError, OverflowError):
        return False
    # Lax conversion is for numbers in quotes. It would also take 1 for true, or a set for a list.
    if isinstance(value, set | frozenset) or isinstance(result, bool | None):
        return result is value
    items = result if isinstance(result, tuple) else (result,)
    return all(math.isfinite(each) for each in items if isinstance(each, float))


def _in_words(kind: inspect.Type) -> str:
    match kind:
        case inspect.LiteralType():
            return " or ".join(map(repr, kind.values))
        case inspect.IntType() | inspect.FloatType():
            limits = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
            words = " and ".join(f"{word} {n}" for word, n in limits.items() if n is not None)
            return f"a {'whole ' * isinstance(kind, inspect.IntType)}number {words}".strip()
        case inspect.TupleType(item_types=items):
            return f"a list of {len(items)} values, each {_in_words(items[0])}"
        case inspect.VarTupleType():
            return 'a list of quoted texts, such as ["a", "b"]'
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "text that is not empty" if kind.min_length else "text"
    return "a JSON value"


class Location(NamedTuple):
    key: str
    kind: Kind
    value: str


def plain_key(key: str) -> str:
    """The key without a leading `policies.NAME.`."""
    return re.sub(r"^policies\.[^.]*\.", "", key)


def kind_of(key: str) -> Kind | None:
    """What the value of a dotted key names, if it may be a path."""
    return declared.names if (declared := find_key(key)) else None


def anchor(key: str, value: str, base: Path) -> str:
    """The value of a key, made absolute from `base` if it is a path."""
    if "\0" in value:
        raise InputError(f"{key} holds a NUL character")
    if not value or not (kind := kind_of(key)):
        return value
    if kind == "data" and value.startswith("reasoning_gym:"):  # As the module is spelled.
        return value.replace("_", "-", 1)
    if kind == "command":
        return _anchored_command(value, base)
    path = base / os.path.expanduser(value)  # noqa: PTH111 - Path.expanduser raises on "~nobody"
    local = os.path.exists(path) or value.startswith((".", "~"))  # noqa: PTH110 - Path.exists raises on long names
    on_hub = not local and re.fullmatch(r"[\w.-]+/[\w.-]+", value)
    is_path = {
        "data": not is_generated(value) and not (on_hub and _is_dataset_id(value, base)),
        "code": value.rsplit(":", 1)[0].endswith((".py", ".pkl")),
        "model": local,
        "template": not is_template(value),
        "program": "/" in value,
        "folder": True,
    }[kind]
    return str(path) if is_path else value


def _anchored_command(line: str, base: Path) -> str:
    """A command line in which each word that names a file in `base` is that file's path."""
    try:
        words = shlex.split(line)
    except ValueError:
        return line  # Reported when it is run.
    is_file = os.path.isfile  # Path.is_file raises on long names.
    paths = [str(base / e) if {"/", "."} & {*e} and is_file(base / e) else e for e in words]
    return line if paths == words else shlex.join(paths)


def is_taskset(name: str) -> bool:
    """Whether this name of data stands for the tasks of `agent.verifiers`."""
    return name.partition(":")[0] == VERIFIERS


def is_gym_task(name: str) -> bool:
    """Whether this name of data is that of a task of reasoning-gym."""
    return name.startswith(f"{REASONING_GYM}:")


def is_generated(name: str) -> bool:
    """Whether this name of data is that of a task, whose rows are in no file."""
    return name in (*TASKS, EMPTY_PROMPTS) or is_taskset(name) or is_gym_task(name)


def is_template(text: str) -> bool:
    """Whether this is Jinja, and so not the name of a file."""
    return "{{" in text or "{%" in text


def _is_dataset_id(value: str, base: Path) -> bool:
    """Whether `a/b` is a hub id. A mistyped file name must not be sent to the hub."""
    return not _DATA_SUFFIX.search(value) and not os.path.isdir(base / value.partition("/")[0])  # noqa: PTH112


def leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def locations(recipe: Recipe, *kinds: Kind) -> Iterator[Location]:
    """The recipe's values that name things of these kinds."""
    for key, value in leaves(msgspec.to_builtins(recipe)):
        if value and (kind := kind_of(key)) and kind in kinds:
            values = [value] if isinstance(value, str) else value
            yield from (Location(key, kind, each) for each in values)


def files_of(location: Location) -> list[Path]:
    """The files on disk that a location names: none for a built-in name, a module or a hub id."""
    if not location.value.startswith("/"):
        return []
    if location.kind == "code":
        return [Path(location.value.rpartition(":")[0] or location.value)]
    return expand(location.value) or [Path(location.value)]


def expand(pattern: str) -> list[Path]:
    """What an absolute path or glob matches, sorted. What exists is taken literally."""
    path = Path(pattern)
    root = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110
    if root == path:
        return [path]
    # Unlike Path.glob, this passes over hidden files, as a shell does.
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / name for name in names if (root / name).is_file())
