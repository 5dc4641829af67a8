"""Checksums of the files that a run depends on, by which a resume notices a change."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tailrace.core.plan import RunPlan
from tailrace.core.recipe.locations import locations, plain_key
from tailrace.core.sources import Sources, find_sources
from tailrace.models.hub import find_weights, fingerprint

MODEL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json"),
)


def with_fingerprints(run: RunPlan, reward_models: bool) -> tuple[RunPlan, Sources]:
    """Adds checksums of the models' files, the user's code and, if asked, the reward models.

    Also returns the code that was read, so that the run can be pinned to exactly that text. The
    first policy's plan gets all checksums, since a resume compares only its `run.json`.
    """
    recipe, shared, code = run.recipe, dict[str, int](), Sources()
    for each in locations(recipe, "code"):
        if sources := find_sources(each.value):
            shared[each.key] = _checksum(sorted(sources.values()), shared.get(each.key, 0))
            code |= sources
    for name, part in recipe.reward.models().items() if reward_models else ():
        key = f"{recipe.reward.key_of(name)}.model"
        shared[key] = _checksum(_model_checksums(find_weights(str(part.model), key)).values())
    scoring = _checksum(sorted(each for each in shared.items() if _decides_scores(each[0])))
    models = {
        name: _model_checksums(Path(each.model.folder)) for name, each in run.policies.items()
    }
    for name in recipe.policies:
        shared |= {f"policies.{name}.{key}": value for key, value in models[name].items()}
    models[run.lead.policy] |= shared
    plans = (
        replace(plan, scoring=scoring, fingerprints=plan.fingerprints | models[name])
        for name, plan in run.policies.items()
    )
    return RunPlan.of(*plans), code


def is_fixed(key: str) -> bool:
    """Whether a change of this fingerprint invalidates the stored tokens and weights."""
    return plain_key(key).startswith(("model.name", "data.train"))


def _decides_scores(key: str) -> bool:
    return key.startswith(("reward.", "agent.", "algorithm.filter"))


def _model_checksums(folder: Path) -> dict[str, int]:
    files = {name: folder / name for name in MODEL_FILES}
    return {"model.name": fingerprint(folder)} | {
        f"model.name's {name}": zlib.crc32(path.read_bytes()) if path.is_file() else 0
        for name, path in files.items()
    }


def _checksum(values: Iterable[object], start: int = 0) -> int:
    return zlib.crc32(msgspec.json.encode(list(values), order="sorted"), start)
