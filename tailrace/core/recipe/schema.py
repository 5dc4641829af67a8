"""Checking a recipe's keys and types, with errors that name the key and the remedy."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import inspect

from tailrace.core.errors import InputError, shorten, suggestion
from tailrace.core.recipe.config import Recipe

_ROOT = inspect.type_info(Recipe)
# What other trainers call our keys.
_ELSEWHERE = {
    "model.path": "model.name",
    "model_name_or_path": "model.name",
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
    "reward_funcs": "reward.parts",
    "chat_template_kwargs": "data.chat_template_args",
    "max_head_offpolicyness": "staleness.bound",
}


def decode_recipe(tree: dict[str, Any]) -> Recipe:
    # In YAML, a section whose keys are all commented out is null.
    given: dict[str, Any] = {
        name: {} if section is None else section for name, section in tree.items()
    }
    tree = {name: {} for name in ("model", "data", "reward")} | given
    _check_keys(tree, _ROOT, "")
    _check_values(tree, _ROOT, "")
    return msgspec.convert(tree, Recipe, strict=False)


def recipe_keys(kind: inspect.Type = _ROOT, prefix: str = "") -> Iterator[str]:
    """Every dotted key of a recipe."""
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield from recipe_keys(field.type, f"{prefix}{field.name}.")
    else:
        yield prefix[:-1]


def takes_text(key: str, value: Any) -> bool:
    """Whether `value` is meant as text under a dotted key, so that `run.dir=2024` is no number."""
    kind: inspect.Type | None = _ROOT
    for name in key.split("."):
        kind = kind and _child(kind, name)
    forms = {type(each) for each in _forms(kind)} if kind else set()
    is_list = isinstance(value, list) and inspect.VarTupleType in forms
    return inspect.StrType in forms and not is_list and not isinstance(value, str)


def is_users_table(path: Sequence[str]) -> bool:
    """Whether this section's keys are the user's to choose, as those of `reward.args` are."""
    kind: inspect.Type | None = _ROOT
    for name in path:
        kind = kind and _child(kind, name)
        if isinstance(kind, inspect.DictType) and isinstance(kind.value_type, inspect.AnyType):
            return True
    return False


def _child(kind: inspect.Type, name: str) -> inspect.Type | None:
    if isinstance(kind, inspect.StructType):
        return next((field.type for field in kind.fields if field.name == name), None)
    return kind.value_type if isinstance(kind, inspect.DictType) else None


def _forms(kind: inspect.Type) -> list[inspect.Type]:
    """The types of a union, without its None."""
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return [each for each in kinds if not isinstance(each, inspect.NoneType)]


def _check_keys(value: Any, kind: inspect.Type, prefix: str, own: tuple[str, ...] = ()) -> None:
    """`own` are the keys of the set, part or policy that this section is in."""
    if not isinstance(value, dict) or not isinstance(kind, inspect.StructType | inspect.DictType):
        return
    for name, item in value.items():
        child, inside = _child(kind, name), f"{prefix}{name}."
        if "." in name and isinstance(child, inspect.StructType):
            raise InputError(f"{prefix}{shorten(name, 60)}: write this name without a dot")
        if child is None:
            path = [name]
            while isinstance(item, dict) and item:
                inner, item = next(iter(item.items()))
                path.append(inner)
            key = prefix + ".".join(path)
            hint = _nearest(key, kind, prefix, own) + _split_name(path, kind, prefix, own)
            raise InputError(f"unknown key {shorten(key, 100)}{hint}")
        is_named = isinstance(kind, inspect.DictType)
        _check_keys(item, child, inside, tuple(recipe_keys(child, inside)) if is_named else own)


def _nearest(key: str, section: inspect.Type, prefix: str, own: tuple[str, ...]) -> str:
    first, *_ = key.removeprefix(prefix).split(".")
    fields = section.fields if isinstance(section, inspect.StructType) else ()
    tables = [field.name for field in fields if isinstance(field.type, inspect.DictType)]
    if prefix + first != key and (table := suggestion(first, tables, prefix)):
        return table
    # The right name in the wrong section is a likelier mistake than a typo.
    last = key.split(".")[-1]
    ours = _ELSEWHERE.get(key) or _ELSEWHERE.get(last, last)
    for keys in (own, tuple(recipe_keys())):
        if moved := [each for each in keys if f".{each}".endswith(f".{ours}")]:
            return f"; did you mean {' or '.join(moved)}?"
    # Within the section, whose name would otherwise make every key look alike.
    known = sorted(each.removeprefix(prefix) for each in recipe_keys(section, prefix))
    return suggestion(key.removeprefix(prefix), known, prefix) or "; docs/recipe.md lists the keys"


def _split_name(path: list[str], section: inspect.Type, prefix: str, own: tuple[str, ...]) -> str:
    """A dot divides keys, so an unquoted `v1.5.data` arrives as `v1`, `5`, `data`."""
    known = next((at for at, name in enumerate(path) if _child(section, name)), None)
    if known is None or own != tuple(recipe_keys(section, prefix)):
        return ""
    name = ".".join([prefix.split(".")[-2], *path[:known]])
    return f" (If {shorten(name, 60)} is a name, write it without a dot.)"


def _check_values(value: Any, kind: inspect.Type, key: str) -> None:
    if isinstance(kind, inspect.StructType | inspect.DictType):
        if not isinstance(value, dict):
            example = next(recipe_keys(kind, f"{key}."))
            raise InputError(f"{key} must be a section of keys, such as {example}")
        for field in kind.fields if isinstance(kind, inspect.StructType) else ():
            if field.required and field.name not in value:
                raise InputError(f"{key}.{field.name} is required")
        for name, item in value.items():
            child = _child(kind, name)
            assert child is not None
            _check_values(item, child, f"{key}.{name}".lstrip("."))
    else:
        verdicts = [_fits(value, each) for each in _forms(kind)]
        optional = isinstance(kind, inspect.UnionType) and kind.includes_none
        if not any(fits for fits, _ in verdicts) and not (optional and value is None):
            wanted = ", or ".join(words for _, words in verdicts)
            raise InputError(f"{key} must be {wanted}, not {shorten(repr(value), 60)}")


def _fits(value: Any, kind: inspect.Type) -> tuple[bool, str]:
    """Whether `value` is of this type, and the type in words."""
    if isinstance(kind, inspect.LiteralType):
        fits = any(value == known and type(value) is type(known) for known in kind.values)
        return fits, " or ".join(map(repr, kind.values))
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        return _fits_number(value, kind)
    if isinstance(kind, inspect.TupleType):
        size, item = len(kind.item_types), kind.item_types[0]
        fits = isinstance(value, list | tuple) and len(value) == size
        fits = fits and all(_fits(each, item)[0] for each in value)
        return fits, f"a list of {size} values, each {_fits(None, item)[1]}"
    if isinstance(kind, inspect.VarTupleType):
        fits = isinstance(value, list | tuple) and all(_fits(v, kind.item_type)[0] for v in value)
        return fits, 'a list of quoted texts, such as ["a", "b"]'
    if isinstance(kind, inspect.BoolType):
        return isinstance(value, bool), "true or false"
    if isinstance(kind, inspect.StrType):
        fits = isinstance(value, str) and len(value) >= (kind.min_length or 0)
        return fits, "text that is not empty" if kind.min_length else "text"
    return isinstance(value, bool | int | float | str | list | dict | None), "a JSON value"


def _fits_number(value: Any, kind: inspect.IntType | inspect.FloatType) -> tuple[bool, str]:
    whole = isinstance(kind, inspect.IntType)
    limits = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
    words = " and ".join(f"{word} {limit}" for word, limit in limits.items() if limit is not None)
    wanted = f"{'a whole number' if whole else 'a number'} {words}".strip()
    try:
        number = msgspec.convert(value, int if whole else float, strict=False)
        finite = math.isfinite(number)
    except (msgspec.ValidationError, OverflowError):
        return False, wanted
    outside = (
        (kind.ge is not None and number < kind.ge)
        or (kind.gt is not None and number <= kind.gt)
        or (kind.le is not None and number > kind.le)
        or (kind.lt is not None and number >= kind.lt)
    )
    return finite and not outside, wanted
