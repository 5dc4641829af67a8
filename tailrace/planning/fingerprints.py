"""Checksums of the files that a run depends on, by which a resume notices a change."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tailrace.core.plan import RunPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.locations import locations, plain_key
from tailrace.core.sources import Sources, find_sources
from tailrace.models.hub import find_weights, fingerprint

MODEL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json"),
)


def sources_of(recipe: Recipe) -> Sources:
    """All of the user's code that the recipe names."""
    found = (find_sources(each.value) for each in locations(recipe, "code"))
    return {path: text for each in found for path, text in each.items()}


def with_fingerprints(run: RunPlan, reward_models: bool) -> RunPlan:
    """Adds those of each model's files, of the code and, if they run here, of the reward models.

    A resume compares the lead's `run.json`, so the lead gets all of them.
    """
    recipe, shared = run.recipe, dict[str, int]()
    for each in locations(recipe, "code"):
        if sources := find_sources(each.value):
            shared[each.key] = _checksum(sorted(sources.values()), shared.get(each.key, 0))
    for name, part in recipe.reward.models().items() if reward_models else ():
        key = f"{recipe.reward.key_of(name)}.model"
        shared[key] = _checksum(_of_model(find_weights(str(part.model), key)).values())
    scoring = _checksum(sorted(each for each in shared.items() if _decides_scores(each[0])))
    models = {name: _of_model(Path(each.model.folder)) for name, each in run.policies.items()}
    for name in recipe.policies:
        shared |= {f"policies.{name}.{key}": value for key, value in models[name].items()}
    models[run.lead.policy] |= shared
    return run.map(
        lambda plan: replace(
            plan, scoring=scoring, fingerprints=plan.fingerprints | models[plan.policy]
        )
    )


def is_fixed(key: str) -> bool:
    """Whether stored tokens and weights mean nothing once this fingerprint has changed."""
    return plain_key(key).startswith(("model.name", "data.train"))


def _decides_scores(key: str) -> bool:
    return key.startswith(("reward.", "agent.", "algorithm.filter"))


def _of_model(folder: Path) -> dict[str, int]:
    files = {name: folder / name for name in MODEL_FILES}
    return {"model.name": fingerprint(folder)} | {
        f"model.name's {name}": zlib.crc32(path.read_bytes()) if path.is_file() else 0
        for name, path in files.items()
    }


def _checksum(values: Iterable[object], start: int = 0) -> int:
    return zlib.crc32(msgspec.json.encode(list(values), order="sorted"), start)
