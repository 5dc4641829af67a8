"""`train` and `check`, for the command line and for Python."""

import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tailrace.cluster.local import LocalLauncher, exit_error
from tailrace.cluster.preflight import check_data
from tailrace.cluster.progress import Progress
from tailrace.cluster.prometheus import MetricsServer
from tailrace.cluster.supervisor import Interrupted, Supervisor
from tailrace.cluster.terminal import View, say
from tailrace.cluster.wording import memory_lines, plan_lines, summary_lines
from tailrace.core.config import Recipe
from tailrace.core.errors import RunError
from tailrace.core.metrics import Status
from tailrace.core.plan import Launch, Plan, PlanRequest
from tailrace.core.recipe import Overrides, RecipeSource, load_recipe
from tailrace.core.rundir import FORMAT, RunDir, new_run_dir, write_json
from tailrace.models.hub import find_model, find_weights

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
    with LocalLauncher() as launcher:
        plan = _plan(launcher, loaded, thorough=True)
    if not quiet:
        say(
            [
                *plan_lines(plan),
                *memory_lines(plan),
                "The recipe, the data and the reward are in order.",
            ]
        )


def train(recipe: RecipeSource, overrides: Overrides = (), *, quiet: bool = False) -> Result:
    """Runs a recipe to its end.

    `recipe` is a file or a mapping of the same shape; `overrides` are "key=value" strings or a
    mapping of dotted keys. Raises InputError for bad input, RunError for a run that failed, and
    KeyboardInterrupt once a run that was stopped has saved its weights.
    """
    started_at = time.time()
    loaded = load_recipe(recipe, overrides)
    if loaded.run.dir:
        RunDir(loaded.run.dir).check_unused()
    progress = Progress()
    with LocalLauncher() as launcher, MetricsServer(loaded.metrics.port, progress) as server:
        plan = _plan(launcher, loaded, thorough=False)
        plan = replace(plan, model=replace(plan.model, folder=str(find_weights(loaded.model.name))))
        name = "run" if isinstance(recipe, Mapping) else Path(recipe).stem
        run_dir = RunDir(loaded.run.dir) if loaded.run.dir else new_run_dir(name)
        with run_dir.claim():
            description = {"format": FORMAT, "tailrace": version("tailrace"), "plan": plan}
            write_json(run_dir.description, description | {"metrics_url": server.url})
            if not quiet:
                say([*plan_lines(plan), f"output   {run_dir.path}", f"metrics  {server.url}", ""])
            launch = Launch(
                plan, launcher.address, str(launcher.scratch), str(run_dir.path), started_at
            )
            status = _supervise(launcher, launch, progress, quiet)
    evals = {name: result.reward_mean for name, result in progress.last_evals.items()}
    return Result(run_dir.path, run_dir.final, status.version, evals)


def _plan(launcher: LocalLauncher, recipe: Recipe, thorough: bool) -> Plan:
    # These run while the launcher imports torch.
    check_data(recipe)
    folder = find_model(recipe.model.name)
    launcher.start("planner", 0, PlanRequest(recipe, str(folder), thorough), log=None)
    for exited in launcher.exits(PLAN_TIMEOUT_S):
        if exited.status != 0:
            raise exit_error(exited)
        return msgspec.json.decode(exited.output, type=Plan)
    raise RunError(f"checking the model and the prompts took over {PLAN_TIMEOUT_S:g} s")


def _supervise(launcher: LocalLauncher, launch: Launch, progress: Progress, quiet: bool) -> Status:
    run_dir, supervisor = RunDir(launch.run_dir), Supervisor(launcher, launch)
    with ExitStack() as cleanup:
        cleanup.callback(write_json, run_dir.processes, [])
        cleanup.callback(shutil.rmtree, run_dir.weights, ignore_errors=True)
        cleanup.callback(launcher.close)
        view = None if quiet else cleanup.enter_context(View(launch, progress))

        def on_status(status: Status, stopping: bool) -> None:
            progress.update(status, stopping)
            if view:
                view.show(status)

        status = supervisor.run(on_status)
    if not quiet:
        say(summary_lines(progress, run_dir, time.time() - launch.started_at))
    if status.phase == "stopped":
        raise Interrupted(supervisor.signals[0])
    return status
