"""`eval` and `rescore`: trying a model or a reward without training."""

import time
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec.structs import replace

from tailrace.cluster.api import plan_as_remote
from tailrace.cluster.launch.local import ForkServer
from tailrace.core.errors import InputError, RunError, counted, shorten
from tailrace.core.metrics import EvalMetrics, SampleLine
from tailrace.core.plan import Launch, Rescoring
from tailrace.core.recipe.config import (
    AutoscaleConfig,
    ClusterConfig,
    EngineConfig,
    LoraConfig,
    Recipe,
    RowSettings,
    Source,
    WeightsConfig,
)
from tailrace.core.recipe.loading import load_recipe, recipe_file, recipe_name
from tailrace.core.recipe.locations import TASKS
from tailrace.core.records import Example
from tailrace.core.rundir import (
    RunDir,
    read_description,
    read_lines,
    unpublished,
    unused,
    write_json,
)
from tailrace.core.secrets import restore_secrets, without_secrets
from tailrace.models.hub import find_model
from tailrace.monitoring.formatting import answer_line, eval_line, set_lines
from tailrace.monitoring.terminal import print_lines
from tailrace.planning.fingerprints import sources_of

TIMEOUT_S = 14 * 86_400.0
TRAINING_ROWS = 64
"""Evaluated if the recipe has no evaluation set."""
_RECIPE = "recipe.json"


def evaluate(source: str, overrides: list[str], out: Path | None) -> None:
    started_at, recipe = time.time(), _without_training(_with_sets(source, overrides))
    folder = RunDir((out or unused(Path("runs", f"{recipe_name(source)}-eval"))).absolute())
    if folder.path.exists() and (folder.path.is_file() or any(folder.path.iterdir())):
        raise InputError(f"--out {folder.path} is not an empty folder; choose another")
    with ForkServer() as forks:
        run = plan_as_remote(forks, recipe, scores=True).map(lambda e: replace(e, frozen=True))
        plan = run.lead
        for policy in run.policies:
            folder.of(policy).logs.mkdir(parents=True)
        write_json(folder.path / _RECIPE, without_secrets(recipe) | {"file": recipe_file(source)})
        warnings = (f"warning: {each}" for each in plan.warnings)
        print_lines([f"model    {recipe.model.name}", *set_lines(plan), *warnings, ""])
        launch = Launch(
            run, "", str(forks.scratch), str(folder.path), started_at, sources=sources_of(recipe)
        )
        log = folder.log("rollout", 0)
        results = forks.run("evaluator", launch, list[EvalMetrics], TIMEOUT_S, log)
    if results is None:
        raise RunError(f"the evaluation took over {TIMEOUT_S:g} s")
    for result in results:
        path = folder.evaluation(result.name, 0)
        print_lines([eval_line(result), *_extras(result.reward_extras), *_failures(_read(path))])
        for example in result.examples:
            print_lines(["", f"  {example.prompt}", answer_line("answer", example)])
        print_lines(["", f"Samples: {path}"])
    if any(result.reward_mean is None for result in results):
        raise RunError("no sample of an evaluation set could be scored")


def _with_sets(source: str, overrides: list[str]) -> Recipe:
    """If the recipe has no evaluation set, each part of its training data is one."""
    own = [each for each in overrides if each.startswith(("eval.", "eval="))]
    recipe = load_recipe(source, [each for each in overrides if each not in own])
    if recipe.eval_sets() or any("sets" in each.partition("=")[0] for each in own):
        return load_recipe(source, overrides)
    sets = {
        each.name or "eval": {key: getattr(each, key) for key in RowSettings.__struct_fields__}
        | {"data": each.files, "split": each.split or _training_split(each)}
        for each in recipe.train_sources()
    }
    tree = msgspec.to_builtins(recipe) | {"eval": {"limit": TRAINING_ROWS, "sets": sets}}
    return load_recipe(tree, own)


def _training_split(source: Source) -> str | None:
    name = source.files[0]
    return "train" if Path(name).is_dir() or not (name.startswith("/") or name in TASKS) else None


def _without_training(recipe: Recipe) -> Recipe:
    """One engine on this machine, which serves the model as it is."""
    if recipe.checkpoint.start_from:
        raise InputError("eval takes no checkpoint.start_from; set model.name to an export")
    return replace(
        recipe,
        lora=LoraConfig(),
        train=replace(recipe.train, ranks=1, shard_size=None),
        engine=_one(recipe.engine),
        policies={
            n: replace(e, frozen=True, engine=_one(e.engine)) for n, e in recipe.policies.items()
        },
        weights=WeightsConfig("file"),
        cluster=ClusterConfig(threads=recipe.cluster.threads),
        autoscale=AutoscaleConfig(),
        run=replace(recipe.run, record_samples=True),
    )


def _one(engines: EngineConfig) -> EngineConfig:
    return replace(engines, count=None, urls=engines.urls[:1], sets={})


def rescore(saved: Path, overrides: list[str]) -> None:
    saved = saved.absolute()
    if not saved.exists():
        raise InputError(f"{saved}: no such run directory or file")
    folder, stored, file = _origin(saved)
    recipe = _with_secrets(load_recipe(msgspec.to_builtins(stored), overrides), file)
    files = [folder.examples, *sorted(folder.eval_samples.glob("*.jsonl"))]
    names = [str(each) for each in (files if saved.is_dir() else [saved]) if each.exists()]
    output = unused(folder.path / "rescored", ".jsonl")
    partial, model = unpublished(output), str(find_model(recipe.model.name))
    try:
        partial.write_bytes(b"")
        with ForkServer() as forks:
            request = Rescoring(recipe, model, tuple(names), str(partial))
            if not forks.run("rescorer", request, bool, TIMEOUT_S, folder.log("rescore", 0)):
                raise RunError(f"scoring took over {TIMEOUT_S:g} s")
        if not (lines := _read(partial)):
            raise InputError(f"{saved} has no samples to score")
        partial.rename(output)
    finally:
        partial.unlink(missing_ok=True)
    print_lines([*_changes(lines), *_failures(lines), "", f"Samples: {output}"])
    if all(each.reward is None for each in lines):
        raise RunError("no sample could be scored")


def _with_secrets(recipe: Recipe, file: str | None) -> Recipe:
    """The reward's hidden arguments are read from the recipe's file again, if it still has them."""
    try:
        given = load_recipe(file).reward if file else None
    except InputError:
        given = None
    tree = msgspec.to_builtins(recipe)
    tree["reward"] = restore_secrets(tree["reward"], msgspec.to_builtins(given), "reward")
    return msgspec.convert(tree, Recipe)


def _origin(saved: Path) -> tuple[RunDir, Recipe, str | None]:
    """The folder that has these samples, the recipe that made them, and that recipe's file."""
    for folder in map(RunDir, [saved] if saved.is_dir() else saved.parents[:2]):
        if folder.description.exists():
            earlier = read_description(folder)
            return folder, earlier.recipe, earlier.recipe_file
        if (path := folder.path / _RECIPE).exists():
            try:
                tree = msgspec.json.decode(path.read_bytes(), type=dict)
                file = tree.pop("file", None)
                return folder, msgspec.convert(tree, Recipe), file
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise InputError(f"cannot read {path}: {error}") from None
    raise InputError(f"{saved} is not the folder of a run or of `tailrace eval`, nor a file in one")


def _read(path: Path) -> list[SampleLine]:
    """Without what takes the most memory."""
    lines = (msgspec.json.decode(each, type=SampleLine) for each in read_lines(path))
    return [replace(e, text=e.text[:400], tokens=[], messages=[], passages=[]) for e in lines]


def _changes(lines: list[SampleLine]) -> list[str]:
    def mean(values: list[float | None]) -> str:
        known = [each for each in values if each is not None]
        return f"{fmean(known):.3f}" if known else "none"

    changed = [each for each in lines if each.reward != each.reward_before]
    before, after = mean([e.reward_before for e in lines]), mean([e.reward for e in lines])
    shown = [
        f"{counted(len(lines), 'sample')}, {len(changed):,} changed; reward {before} -> {after}"
    ]
    for each in changed[:3]:
        old, new = (Example("", each.text, value) for value in (each.reward_before, each.reward))
        prompt = shorten(each.prompt, 200)
        shown += ["", f"  {prompt}", answer_line("before", old), answer_line("after", new)]
    return shown


def _extras(extras: dict[str, float]) -> list[str]:
    return [f"  {name} {value:.3f}" for name, value in extras.items()]


def _failures(lines: list[SampleLine]) -> list[str]:
    if not (failed := [each for each in lines if each.failure]):
        return []
    first = failed[0]
    return ["", f"{len(failed)} failed; the first: {first.failure}", *first.traceback.splitlines()]
