"""`eval` and `rescore`: trying a model or a reward without training."""

import os
import time
from pathlib import Path
from statistics import fmean
from types import NoneType
from typing import Any

import msgspec
from msgspec.structs import replace

from tailrace.cluster.launch.launcher import ForkServer
from tailrace.cluster.plans import engine_plan
from tailrace.cluster.results import EvalResult
from tailrace.core import rundir
from tailrace.core.errors import InputError, RunError, counted, shorten
from tailrace.core.metrics import EvalMetrics, SampleLine
from tailrace.core.objects.given import Objects
from tailrace.core.plan import Launch, Rescoring
from tailrace.core.recipe import config
from tailrace.core.recipe.loading import (
    Overrides,
    RecipeSource,
    load_recipe,
    override_pairs,
    recipe_file,
    recipe_name,
)
from tailrace.core.recipe.schema import is_generated
from tailrace.core.records import Example
from tailrace.core.rundir import RunDir
from tailrace.core.secrets import restore_secrets, without_secrets
from tailrace.core.usercode import refuse_while_importing
from tailrace.models.hub import find_model
from tailrace.monitoring.formatting import answer_line, eval_line, set_lines
from tailrace.monitoring.terminal import print_lines

TIMEOUT_S = 14 * 86_400.0
TRAINING_ROWS = 64
"""How many training rows are evaluated if the recipe has no evaluation set."""
_RECIPE = "recipe.json"


def evaluate(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> EvalResult:
    """Generates and scores the recipe's evaluation sets, or else its first training rows.

    It takes a recipe as `train` does, and writes the samples to the new or empty folder `out`.
    """
    refuse_while_importing()
    source, started_at, show = recipe, time.time(), (lambda lines: None) if quiet else print_lines
    folder = RunDir(
        Path(out or rundir.unused(Path("runs", f"{recipe_name(source)}-eval"))).absolute()
    )
    objects, is_new = Objects(folder.path), not folder.path.exists()
    loaded = _without_training(_load_with_eval_sets(source, override_pairs(overrides), objects))
    if not is_new and (folder.path.is_file() or any(folder.path.iterdir())):
        raise InputError(f"--out {folder.path} is not an empty folder; choose another")
    # Made at once, so that a second command neither chooses it nor removes it on a failure.
    folder.path.mkdir(parents=True, exist_ok=not is_new)
    with objects.on_trial(is_new), ForkServer() as fork_server:
        run, sources = engine_plan(fork_server, loaded, scores=True)
        run = run.map(lambda each: replace(each, frozen=True))
        for policy in run.policies:
            folder.of(policy).logs.mkdir(parents=True)
        rundir.write_json(
            folder.path / _RECIPE, without_secrets(loaded) | {"file": recipe_file(source)}
        )
        objects.accept()
        warnings = (f"warning: {each}" for each in run.lead.warnings)
        show([f"model    {loaded.model.name}", *set_lines(run.lead), *warnings, ""])
        folders = str(fork_server.scratch), str(folder.path)
        launch = Launch(run, "", *folders, started_at, sources=sources)
        log = folder.log("rollout", 0)
        results = fork_server.run("evaluator", launch, list[EvalMetrics], TIMEOUT_S, log)
    for result in results:
        path = folder.evaluation(result.name, 0)
        extras = (f"  {name} {value:.3f}" for name, value in result.reward_extras.items())
        show([eval_line(result, loaded.has_reward), *extras, *_failure_lines(_read_samples(path))])
        for example in result.examples:
            answer = answer_line("answer", example, loaded.has_reward)
            show(["", f"  {example.prompt}", answer])
        show(["", f"Samples: {path}"])
    if any(result.reward_mean is None for result in results):
        raise RunError("no sample of an evaluation set could be scored")
    return EvalResult(folder.path, {each.name: each.reward_mean for each in results})


def _load_with_eval_sets(
    source: RecipeSource, overrides: list[tuple[str, Any]], objects: Objects
) -> config.Recipe:
    """Loads a recipe. If it has no evaluation set, each source of training data becomes one."""
    recipe = load_recipe(source, overrides, objects=objects, only_evaluates=True)
    if recipe.eval_sets():
        return recipe
    sets = {
        each.name or "eval": {
            key: getattr(each, key) for key in config.RowSettings.__struct_fields__
        }
        | {"data": each.files, "split": each.split or _training_split(each)}
        for each in recipe.train_sources()
    }
    settings = replace(recipe.eval, limit=recipe.eval.limit or TRAINING_ROWS)
    tree = msgspec.to_builtins(recipe) | {"eval": msgspec.to_builtins(settings) | {"sets": sets}}
    # Again, since data.eval=null has cleared them with the recipe's.
    again = [(key, value) for key, value in overrides if key.startswith("eval.")]
    return load_recipe(tree, again, only_evaluates=True)


def _training_split(source: config.Source) -> str | None:
    name = source.files[0]
    is_on_hub = not (name.startswith("/") or is_generated(name))
    return "train" if is_on_hub or Path(name).is_dir() else None


def _without_training(recipe: config.Recipe) -> config.Recipe:
    """The recipe reduced to one engine on this machine, which serves the model as it is."""
    if recipe.checkpoint.start_from:
        raise InputError("eval takes no checkpoint.start_from; set model.name to an export")
    policies = recipe.policies.items()
    frozen = {n: replace(e, frozen=True, engine=_one_engine(e.engine)) for n, e in policies}
    return replace(
        recipe,
        lora=config.LoraConfig(),
        rollout=replace(recipe.rollout, top_p=1.0, top_k=0, sets_memory_gb=None),
        train=replace(recipe.train, ranks=1, shard_size=None, context_parallel=1),
        engine=_one_engine(recipe.engine),
        policies=frozen,
        weights=config.WeightsConfig("file"),
        cluster=config.ClusterConfig(threads=recipe.cluster.threads),
        autoscale=config.AutoscaleConfig(),
        run=replace(recipe.run, record_samples=True),
    )


def _one_engine(engines: config.EngineConfig) -> config.EngineConfig:
    return replace(engines, count=None, urls=engines.urls[:1], sets={})


def rescore(saved: Path, overrides: list[str]) -> None:
    """Scores the samples in a folder or file again, and prints how their rewards changed."""
    saved = saved.absolute()
    if not saved.exists():
        raise InputError(f"{saved}: no such run directory or file")
    folder, stored, file = _origin(saved)
    recipe = _with_secrets(
        load_recipe(msgspec.to_builtins(stored), overrides, only_evaluates=True), file
    )
    if not recipe.has_reward:
        raise InputError(f"the run of {saved} has no reward; give one, as in reward.fn=exact")
    files = [folder.examples, *sorted(folder.eval_samples.glob("*.jsonl"))]
    names = [str(each) for each in (files if saved.is_dir() else [saved]) if each.exists()]
    output = rundir.unused(folder.path / "rescored", ".jsonl")
    partial, model = rundir.unpublished(output), str(find_model(recipe.model))
    try:
        partial.write_bytes(b"")
        with ForkServer() as fork_server:
            request = Rescoring(recipe, model, tuple(names), str(partial))
            fork_server.run("rescorer", request, NoneType, TIMEOUT_S, folder.log("rescore", 0))
        if not (lines := _read_samples(partial)):
            raise InputError(f"{saved} has no samples to score")
        partial.rename(output)
    finally:
        partial.unlink(missing_ok=True)
    print_lines([*_change_lines(lines), *_failure_lines(lines), "", f"Samples: {output}"])
    if all(each.reward is None for each in lines):
        raise RunError("no sample could be scored")


def _with_secrets(recipe: config.Recipe, file: str | None) -> config.Recipe:
    """Restores the reward's hidden arguments from the recipe's file, if it still has them."""
    try:
        given = load_recipe(file).reward if file else None
    except InputError:
        given = None
    tree = msgspec.to_builtins(recipe)
    tree["reward"] = restore_secrets(tree["reward"], msgspec.to_builtins(given), "reward")
    return msgspec.convert(tree, config.Recipe)


def _origin(saved: Path) -> tuple[RunDir, config.Recipe, str | None]:
    """The folder that has these samples, the recipe that made them, and that recipe's file."""
    for folder in map(RunDir, [saved] if saved.is_dir() else saved.parents[:2]):
        if folder.description.exists():
            stored = rundir.read_description(folder)
            return folder, stored.recipe, stored.recipe_file
        if (path := folder.path / _RECIPE).exists():
            file = (tree := rundir.read_json(path, dict)).pop("file", None)
            try:
                return folder, msgspec.convert(tree, config.Recipe), file
            except msgspec.ValidationError as error:
                raise InputError(f"cannot read {path}: {error}") from None
    raise InputError(f"{saved} is not the folder of a run or of `tailrace eval`, nor a file in one")


def _read_samples(path: Path) -> list[SampleLine]:
    """Reads a file of samples, leaving out the large fields."""
    lines = (msgspec.json.decode(each, type=SampleLine) for each in rundir.read_lines(path))
    return [replace(e, text=e.text[:400], tokens=[], messages=[], passages=[]) for e in lines]


def _change_lines(lines: list[SampleLine]) -> list[str]:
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


def _failure_lines(lines: list[SampleLine]) -> list[str]:
    if not (failed := [each for each in lines if each.failure]):
        return []
    first = failed[0]
    return ["", f"{len(failed)} failed; the first: {first.failure}", *first.traceback.splitlines()]
