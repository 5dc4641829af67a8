"""`train` and `check`, for the command line and for Python."""

import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from tailrace.cluster.control import open_control_endpoint
from tailrace.cluster.launch.launcher import Launcher
from tailrace.cluster.launch.local import ForkServer, LocalLauncher
from tailrace.cluster.resume import prepare, with_stored_choices
from tailrace.cluster.signals import Interrupted, catching_signals
from tailrace.cluster.supervisor import supervise
from tailrace.core.errors import RunError
from tailrace.core.plan import Launch, PlanRequest, PolicyPlan, RunPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.loading import (
    Overrides,
    RecipeSource,
    load_recipe,
    recipe_file,
    recipe_name,
)
from tailrace.core.rundir import FORMAT, RunDir, default_run_dir, write_json
from tailrace.core.secrets import without_secrets
from tailrace.models.hub import find_weights, is_unmerged
from tailrace.monitoring.formatting import fit_lines, memory_lines, plan_lines
from tailrace.monitoring.monitor import Monitor
from tailrace.monitoring.progress import Progress
from tailrace.monitoring.terminal import print_lines
from tailrace.planning.fingerprints import sources_of, with_fingerprints
from tailrace.planning.preflight import check_quickly, first_row_lines
from tailrace.web.server import RunServer

PLAN_TIMEOUT_S = 3600.0


@dataclass(frozen=True)
class Result:
    run_dir: Path
    final: Path
    """The trained model, for `from_pretrained`."""
    steps: int
    evals: dict[str, float | None]
    """Each evaluation set's mean reward at the end."""


def check(recipe: RecipeSource, overrides: Overrides = (), *, quiet: bool = False) -> None:
    """Raises InputError unless recipe, data, reward and model fit together. Loads no weights."""
    loaded = load_recipe(recipe, overrides)
    with ForkServer() as forks:
        plan = _plan(forks, PlanRequest(loaded, str(check_quickly(loaded, True)), thorough=True))
    if not quiet:
        verdict = "The recipe, the data and the reward are in order."
        first_row = first_row_lines(loaded, plan.lead.first_prompt)
        print_lines([*plan_lines(plan), *memory_lines(plan), *first_row, verdict])


def train(recipe: RecipeSource, overrides: Overrides = (), *, quiet: bool = False) -> Result:
    """Runs a recipe to its end, going on from the last checkpoint if there is one.

    `recipe` is a file or a mapping of the same shape; `overrides` are "key=value" strings or a
    mapping of dotted keys. Raises InputError for bad input, RunError for a run that failed, and
    KeyboardInterrupt once a run that was stopped has written its checkpoint.
    """
    loaded, file = load_recipe(recipe, overrides), recipe_file(recipe)
    return run(loaded, recipe_name(recipe), quiet, file=file)


def run(
    recipe: Recipe, name: str, quiet: bool = False, job: int | None = None, file: str | None = None
) -> Result:
    """A `job` of the daemon waits for a busy Ray cluster without a limit."""
    started_at, tell = time.time(), (lambda lines: None) if quiet else print_lines
    run_dir = RunDir(recipe.run.dir) if recipe.run.dir else default_run_dir(name)
    run_dir.check_usable()
    with ExitStack() as stack:
        # A folder is not made for a recipe that turns out to be bad.
        if claimed := run_dir.description.exists():
            stack.enter_context(run_dir.claim())
            recipe = with_stored_choices(recipe, run_dir)
        forks = stack.enter_context(ForkServer())
        server = stack.enter_context(RunServer(recipe.metrics.port, run_dir))
        # These run while torch is imported.
        request = PlanRequest(recipe, str(check_quickly(recipe)), thorough=False)
        if recipe.cluster.launcher == "ray":
            from tailrace.cluster.launch.ray import attached, smallest_gpu

            gpus = stack.enter_context(attached(recipe.cluster.address))
            request = replace(request, cluster_gpus=gpus, cluster_gpu_bytes=smallest_gpu())
        plan, sources = _plan_with_weights(forks, request), sources_of(recipe)
        if not claimed:
            stack.enter_context(run_dir.claim())
        endpoint = stack.enter_context(open_control_endpoint(run_dir, recipe.cluster.listen))
        tell([*plan_lines(plan), *fit_lines(plan), f"output   {run_dir.path}", *server.lines(), ""])
        if (start := prepare(run_dir, plan, tell)).finished:
            tell([f"This run is finished. Weights: {run_dir.final}"])
        else:
            _describe(run_dir, plan, server.metrics_url, file)
            folders = str(forks.scratch), str(run_dir.path)
            launch = Launch(plan, "", *folders, started_at, start.checkpoint, endpoints=(endpoint,))
            launch = replace(launch, sources=sources)
            monitor = Monitor(launch, tell, live=not quiet)
            server.show(monitor.lead)
            signals = _see_through(forks, launch, monitor, job)
            tell(monitor.summary())
            if monitor.lead.overview.phase == "stopped":
                tell([f"To go on from here, run {_again(job)}."])
                raise Interrupted(signals[0])
    return _result(run_dir)


def _describe(run_dir: RunDir, plan: RunPlan, metrics_url: str, file: str | None) -> None:
    head = {"format": FORMAT, "tailrace": version("tailrace"), "metrics_url": metrics_url}
    for each in plan.policies.values():
        folder = run_dir.of(each.policy)
        folder.logs.mkdir(parents=True, exist_ok=True)
        if not each.frozen:
            write_json(
                folder.description, head | {"recipe_file": file, "plan": without_secrets(each)}
            )


def check_fit(recipe: Recipe, folder: Path) -> None:
    """Raises InputError unless the job fits this machine's GPUs. It takes a few seconds."""
    with ForkServer() as forks:
        _plan(forks, PlanRequest(recipe, str(folder), thorough=False))


def plan_as_remote(forks: ForkServer, recipe: Recipe, scores: bool = False) -> RunPlan:
    """For an engine on this machine, without a trainer; with the reward models if it `scores`."""
    folder = str(check_quickly(recipe))
    request = PlanRequest(recipe, folder, thorough=False, remote=True, scores=scores)
    return _plan_with_weights(forks, request)


def _plan_with_weights(forks: ForkServer, request: PlanRequest) -> RunPlan:
    """A plan that can be run: this machine then has the model's weights."""
    plan = _plan(forks, request).map(lambda each: _with_weights(forks, each))
    reward_models = request.scores or not request.remote
    return with_fingerprints(plan, reward_models)


def _with_weights(forks: ForkServer, plan: PolicyPlan) -> PolicyPlan:
    folder = find_weights(plan.recipe.model.name)
    if is_unmerged(folder) and not forks.run("merger", str(folder), bool, PLAN_TIMEOUT_S):
        raise RunError(f"merging {plan.recipe.model.name} took over {PLAN_TIMEOUT_S:g} s")
    return replace(plan, model=replace(plan.model, folder=str(folder)))


def _plan(forks: ForkServer, request: PlanRequest) -> RunPlan:
    if (plan := forks.run("planner", request, RunPlan, PLAN_TIMEOUT_S)) is not None:
        return plan
    raise RunError(f"checking the model and the prompts took over {PLAN_TIMEOUT_S:g} s")


def _see_through(forks: ForkServer, launch: Launch, monitor: Monitor, job: int | None) -> list[int]:
    """Returns the signals that came."""
    run_dir = RunDir(launch.run_dir)
    launcher: Launcher = LocalLauncher(forks)
    with monitor, ExitStack() as cleanup:
        cleanup.callback(_clear_processes, run_dir)
        cleanup.callback(shutil.rmtree, run_dir.weights, ignore_errors=True)
        cleanup.callback(launcher.close)
        if launch.plan.recipe.cluster.launcher == "ray":
            from tailrace.cluster.launch.ray import RayLauncher

            launcher = RayLauncher(launcher, launch.run, monitor.warn)
            cleanup.callback(launcher.close)
            launcher.reserve(monitor.placing, job is not None)
        with catching_signals() as signals:
            supervise(launcher, launch, signals, monitor, _again(job))
    return signals


def _again(job: int | None) -> str:
    return "the same command" if job is None else f"`tailrace resume {job}`"


def _clear_processes(run_dir: RunDir) -> None:
    with suppress(OSError):  # A full disk must not hide the first cause.
        write_json(run_dir.processes, [])


def _result(run_dir: RunDir) -> Result:
    progress = Progress()
    progress.recall(run_dir)
    evals = {name: result.reward_mean for name, result in progress.last_evals.items()}
    return Result(run_dir.path, run_dir.final, run_dir.steps(), evals)
