"""Reading a recipe: TOML or YAML, then overrides, then paths, then types."""

import copy
import functools
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.objects.given import Given, Objects, is_object, name_of, unused_name
from tailrace.core.recipe.config import (
    POLICY_SECTIONS,
    EvalConfig,
    MixPart,
    ModelConfig,
    Recipe,
    RowSettings,
)
from tailrace.core.recipe.conflicts import conflict
from tailrace.core.recipe.methods import with_presets
from tailrace.core.recipe.schema import (
    REASONING_GYM,
    anchor,
    decode_recipe,
    is_gym_task,
    is_template,
    is_users_table,
    kind_of,
    takes_text,
)

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Iterable[str | tuple[str, Any]] | Mapping[str, Any]

MAX_RECIPE_BYTES = 1 << 20
_OF_ONE_MODEL = ("revision", "chat_template", "trust_remote_code")


def load_recipe(
    source: RecipeSource,
    overrides: Overrides = (),
    cwd: Path | None = None,
    resumes: Recipe | None = None,
    objects: Objects | None = None,
    only_evaluates: bool = False,
) -> Recipe:
    """The recipe in a file or a mapping, with every path made absolute and templates read.

    Paths in a file are relative to it; those in a mapping or an override, to the working
    directory, or to `cwd`. `resumes` is the stored recipe of the run that it goes on with.
    `objects` takes the recipe's Python objects, and must write them before the recipe is used.
    A recipe that `only_evaluates` may lack either the training data or the evaluation sets.
    """
    cwd = cwd or Path.cwd()
    tree: dict[str, Any] = {}
    if isinstance(source, Mapping):
        _merge(tree, source, cwd)
    else:
        path = find_recipe(source)
        _merge(tree, _read(path), path.absolute().parent)
    for key, value in override_pairs(overrides):
        _merge(tree, {key: value}, cwd)
    tree = (Objects() if objects is None else objects).take(_with_listed_rewards(tree))
    stored: dict[str, Any] = {"": resumes, **resumes.policies} if resumes else {}
    began_with = {name: each.algorithm.correction for name, each in stored.items()}
    tree = _with_inheritance(tree, began_with)
    recipe = decode_recipe(with_presets(tree, began_with.get("", "")))
    if not recipe.eval_sets() and "eval" in (tree.get("data") or {}):
        # data.eval=null turns evaluation off, settings and all.
        recipe = replace(recipe, eval=EvalConfig())
    recipe = _with_graders(_as_if_trained(recipe) if only_evaluates else recipe)
    lacks_sets = only_evaluates and not recipe.eval_sets()
    if reason := conflict(replace(recipe, eval=EvalConfig()) if lacks_sets else recipe):
        raise InputError(reason)
    for prefix, each in [
        ("", recipe),
        *((f"policies.{n}.", recipe.of(n)) for n in recipe.policies),
    ]:
        for section, model in each.second_models().items():
            _settled(model, prefix + section)
    policies = {
        name: replace(each, model=_settled(each.model, f"policies.{name}.model"))
        for name, each in recipe.policies.items()
    }
    return replace(recipe, model=_settled(recipe.model, "model"), policies=policies)


def override_pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    """The dotted keys and their values, in order."""
    if isinstance(overrides, Mapping):
        return list(overrides.items())
    given = [overrides] if isinstance(overrides, str) else overrides
    return [each if isinstance(each, tuple) else _parse(each) for each in given]


def _with_listed_rewards(tree: dict[str, Any]) -> dict[str, Any]:
    """Turns a list or a dict of functions in `reward.fn` into `reward.parts`."""
    given = reward.get("fn") if isinstance(reward := tree.get("reward"), dict) else None
    if isinstance(given, Given) and isinstance(given.value, Mapping):
        named = [(str(n), _anchored("reward.fn", e, Path.cwd())) for n, e in given.value.items()]
    elif isinstance(given, list):
        named = [(name_of(each), each) for each in given]
    else:
        return tree
    rest = {key: value for key, value in tree["reward"].items() if key != "fn"}
    if rest.get("args") or not isinstance(parts := rest.setdefault("parts", {}), dict):
        raise InputError("reward.fn is a list; give a function with args its own reward.parts.NAME")
    for name, each in named:
        parts[unused_name(name, parts)] = {"fn": each}
    return tree | {"reward": rest}


def _as_if_trained(recipe: Recipe) -> Recipe:
    """Fills in what only training needs. The first evaluation set stands in for the data."""
    data, sets = recipe.data, recipe.eval_sets()
    if data.train or data.mix:
        return recipe
    if not sets:
        return replace(recipe, train=replace(recipe.train, steps=recipe.train.steps or 1))
    first = recipe.eval_source(next(iter(sets)))
    settings = {name: getattr(first, name) for name in RowSettings.__struct_fields__}
    return replace(recipe, data=replace(data, mix={"evaluated": MixPart(first.files, **settings)}))


def _with_graders(recipe: Recipe) -> Recipe:
    """Makes the graders of reasoning-gym's tasks the reward, unless the recipe names another."""
    has_tasks = any(map(is_gym_task, recipe.data_names()))
    if not has_tasks or recipe.reward.all_parts():
        return recipe
    return replace(recipe, reward=replace(recipe.reward, fn=REASONING_GYM))


def _settled(model: ModelConfig, key: str) -> ModelConfig:
    """Puts a chat template's text in place of its file, so that it travels with the recipe."""
    if model.revision and Path(model.name).is_absolute():
        raise InputError(f"{key}.revision is for a hub id, but {model.name} is a folder; unset it")
    if not (path := model.chat_template) or is_template(path):
        return model
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_RECIPE_BYTES + 1)
        if len(text) > MAX_RECIPE_BYTES:
            raise ValueError("larger than 1 MiB")
        if path.endswith(".json"):
            text = msgspec.json.decode(text, type=_TemplateFile).chat_template
        if not is_template(text):
            raise ValueError("it holds no Jinja")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else describe(error)[:200]
        raise InputError(f"{key}.chat_template: {shorten(path, 200)}: {cause}") from None
    return replace(model, chat_template=text)


class _TemplateFile(msgspec.Struct):
    """A model's `chat_template.json` or `tokenizer_config.json`."""

    chat_template: str


def _with_inheritance(tree: dict[str, Any], began_with: dict[str, str]) -> dict[str, Any]:
    """Fills in each policy's sections from the recipe's.

    The policies go last, so that a mistake in an inherited value is reported under its own key.
    """

    def filled(given: Any, shared: Any) -> Any:
        return shared | given if isinstance(given, dict) and isinstance(shared, dict) else given

    policies = tree.pop("policies", {})
    for name, policy in policies.items() if isinstance(policies, dict) else ():
        if isinstance(policy, dict):
            sections = {key: filled(policy.get(key, {}), tree.get(key)) for key in POLICY_SECTIONS}
            sections["model"] = filled(policy.get("model", {}), _inherited_model(policy, tree))
            algorithm = sections["algorithm"]
            if not isinstance(algorithm, dict) or algorithm.get("advantage") != "gae":
                sections["critic"] = policy.get("critic", {})
            policies[name] = with_presets(policy | sections, began_with.get(name, ""))
    return tree | {"policies": policies}


def _inherited_model(policy: dict[str, Any], tree: dict[str, Any]) -> Any:
    """`[model]`, without the keys that are about that model if the policy names another."""
    own, main = policy.get("model"), tree.get("model")
    if not (isinstance(own, dict) and isinstance(main, dict)):
        return main
    is_same = own.get("name") in (None, main.get("name"))
    return {key: value for key, value in main.items() if is_same or key not in _OF_ONE_MODEL}


def recipe_name(source: RecipeSource) -> str:
    return "run" if isinstance(source, Mapping) else Path(source).stem


def recipe_file(source: RecipeSource) -> str | None:
    return None if isinstance(source, Mapping) else str(find_recipe(source).absolute())


def find_recipe(source: str | os.PathLike[str]) -> Path:
    """The path of a recipe: the given file, or else the package's recipe of that name."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises on "~nobody"
    package = Path(__file__).parents[2]
    # The second folder is where a checkout keeps them.
    folders = [folder / "recipes" for folder in (package, package.parent)]
    shipped = [place / f"{path}.toml" for each in folders for place in (each, each / path)]
    for candidate in [path, *(shipped if path.name == str(path) else [])]:
        if os.path.exists(candidate) and not candidate.is_dir():  # noqa: PTH110 - Path.exists raises on long names
            return candidate
    raise InputError(f"recipe {path}: no such file")


def _read(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
        if len(data) > MAX_RECIPE_BYTES:
            raise InputError(f"recipe {path}: larger than 1 MiB; is this the data?")
        text = data.decode("utf-8-sig")
        is_yaml = path.suffix.lower() in (".yaml", ".yml", ".json")
        tree = yaml.load(text, _YamlLoader) if is_yaml else tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError(f"recipe {path}: not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"recipe {path}: {describe(error)}") from None
    if not isinstance(tree, dict):
        raise InputError(f"recipe {path}: expected sections such as model, data and reward")
    return tree


class _YamlLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, instead of silently keeping the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, key in enumerate(keys):
            if key in keys[:index]:
                raise ValueError(f"the key {key} is given twice")
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-6 as text, because it has no point.
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{override!r} is not an override; write key=value, as in train.steps=20")
    if text == "null":
        return key, None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return key, text
    return key, text if takes_text(key, value) else value


def _merge(
    tree: dict[str, Any], new: Mapping[Any, Any], base: Path, section: tuple[str, ...] = ()
) -> None:
    """Writes `new` over `tree`. Its keys may be dotted, except within a table like `args`."""
    if len(section) > 16:
        raise InputError(f"{'.'.join(section)[:60]}: nested too deeply")
    for name, value in new.items():
        *parents, last = [str(name)] if is_users_table(section) else _split(str(name))
        table, key = functools.reduce(_table, parents, tree), (*section, *parents, last)
        if (kind := kind_of(".".join(key))) and is_object(kind, value):
            given = Given(kind, value)
            table[last] = [given] if key == ("agent", "tools") else given
        elif key == ("agent", "mcp") and isinstance(value, str):
            table[last] = [_anchored("agent.mcp", value, base)]
        elif key == ("agent", "openenv") and isinstance(value, list | tuple):
            table[last] = ",".join(map(str, value))
        elif isinstance(value, Mapping):
            _merge(_table(table, last), value, base, key)
        elif isinstance(value, list | tuple):
            table[last] = [_anchored(".".join(key), each, base) for each in value]
        else:
            table[last] = _anchored(".".join(key), value, base)


def _split(key: str) -> list[str]:
    """The parts of a dotted key. As in TOML, a part in quotes may have dots of its own."""
    parts = re.findall(r"""(?:^|\.)(?:"([^"]*)"|'([^']*)'|([^.]*))(?=\.|$)""", key)
    return ["".join(each) for each in parts]


def _table(tree: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(tree.get(name), dict):
        tree[name] = {}
    table: dict[str, Any] = tree[name]
    return table


def _anchored(key: str, value: Any, base: Path) -> Any:
    if isinstance(value, str | os.PathLike):
        return anchor(key, os.fspath(value), base)
    if kind_of(key) == "code" and callable(value):
        return Given("code", value)
    if isinstance(value, list | tuple | Mapping):
        return copy.deepcopy(value)
    return value
