"""Making a run's plan without importing torch here, and adding the fingerprints of its files.

A fingerprint is a checksum, by which a resume notices that a file has changed.
"""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tailrace.cluster.launch.launcher import ForkServer
from tailrace.core.objects import pickles
from tailrace.core.plan import ModelPlan, PlanRequest, PolicyPlan, RunPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.schema import locations, plain_key
from tailrace.core.sources import Sources, find_sources
from tailrace.models.hub import find_weights, fingerprint, is_unmerged
from tailrace.planning.preflight import check_quickly

TIMEOUT_S = 3600.0
MODEL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def run_planner(fork_server: ForkServer, request: PlanRequest) -> RunPlan:
    """Checks the model and the prompts, and returns the plan. It loads no weights."""
    return fork_server.run("planner", request, RunPlan, TIMEOUT_S)


def runnable_plan(fork_server: ForkServer, request: PlanRequest) -> tuple[RunPlan, Sources]:
    """The plan, with its weights fetched and its files fingerprinted; and the user's code."""
    plan = run_planner(fork_server, request).map(lambda each: _with_weights(fork_server, each))
    return with_fingerprints(plan, reward_models=request.scores or not request.remote)


def engine_plan(fork_server: ForkServer, recipe: Recipe, scores: bool) -> tuple[RunPlan, Sources]:
    """A `runnable_plan` for an engine without a trainer, and with reward models if it `scores`."""
    folder = str(check_quickly(recipe))
    request = PlanRequest(recipe, folder, thorough=False, remote=True, scores=scores)
    return runnable_plan(fork_server, request)


def _with_weights(fork_server: ForkServer, plan: PolicyPlan) -> PolicyPlan:
    folder = find_weights(plan.recipe.model)
    model = replace(plan.model, folder=str(folder))
    if is_unmerged(folder):
        fork_server.run("merger", model, bool, TIMEOUT_S)
    given = plan.recipe.second_models()
    seconds = {
        section: replace(each, folder=str(find_weights(given[section], f"{section}.name")))
        for section, each in plan.second_models.items()
    }
    return replace(plan, model=model, second_models=seconds)


def with_fingerprints(run: RunPlan, reward_models: bool) -> tuple[RunPlan, Sources]:
    """Adds checksums of the models' files, the user's code and, if asked, the reward models.

    Also returns the code that was read, so that the run can be pinned to exactly that text. The
    first policy's plan gets all checksums, since a resume compares only its `run.json`.
    """
    recipe, shared, code = run.recipe, dict[str, int](), Sources()
    for each in locations(recipe, "code"):
        if path := pickles.file_of(each.value):
            code |= (sources := pickles.sources_of(path))
            values = [pickles.read_header(path).fingerprint, *sorted(sources.values())]
            shared[each.key] = _checksum(values, shared.get(each.key, 0))
        elif sources := find_sources(each.value):
            shared[each.key] = _checksum(sorted(sources.values()), shared.get(each.key, 0))
            code |= sources
    for name, part in recipe.reward.models().items() if reward_models else ():
        key = f"{recipe.reward.key_of(name)}.model"
        shared[key] = _checksum(_model_checksums(find_weights(str(part.model), key)).values())
    scoring = _checksum(sorted(each for each in shared.items() if _decides_scores(each[0])))
    models = {name: _policy_checksums(each) for name, each in run.policies.items()}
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
    return bool(re.match(r"\w+\.name|data\.train", plain_key(key)))


def _decides_scores(key: str) -> bool:
    return key.startswith(("reward.", "agent.", "algorithm.filter"))


def _policy_checksums(plan: PolicyPlan) -> dict[str, int]:
    return _own_checksums(plan.model) | {
        f"{section}.name": _checksum(_own_checksums(each).values())
        for section, each in plan.second_models.items()
    }


def _own_checksums(model: ModelPlan) -> dict[str, int]:
    code = Path(model.folder).glob("*.py") if model.trust_remote_code else ()
    names = [*MODEL_FILES, *PROCESSOR_FILES, *sorted(each.name for each in code)]
    return _model_checksums(Path(model.folder), names)


def _model_checksums(folder: Path, names: Iterable[str] = MODEL_FILES) -> dict[str, int]:
    files = {name: folder / name for name in names}
    return {"model.name": fingerprint(folder)} | {
        f"model.name's {name}": zlib.crc32(path.read_bytes()) if path.is_file() else 0
        for name, path in files.items()
    }


def _checksum(values: Iterable[object], start: int = 0) -> int:
    return zlib.crc32(msgspec.json.encode(list(values), order="sorted"), start)
