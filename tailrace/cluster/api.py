"""`train` and `check`, for the command line and for Python."""

import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tailrace.cluster.door import open_door
from tailrace.cluster.local import LocalLauncher, exit_error
from tailrace.cluster.preflight import check_data
from tailrace.cluster.progress import Progress
from tailrace.cluster.prometheus import MetricsServer
from tailrace.cluster.resume import prepare
from tailrace.cluster.signals import Interrupted
from tailrace.cluster.supervisor import Supervisor
from tailrace.cluster.terminal import View, say
from tailrace.cluster.wording import memory_lines, plan_lines, restart_line, summary_lines
from tailrace.core.config import Recipe
from tailrace.core.errors import RunError
from tailrace.core.metrics import Restart, Status
from tailrace.core.plan import Launch, Plan, PlanRequest
from tailrace.core.recipe import Overrides, RecipeSource, load_recipe
from tailrace.core.rundir import FORMAT, RunDir, default_run_dir, write_json
from tailrace.models.hub import find_model, find_weights, fingerprint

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
    """Runs a recipe to its end, going on from the last checkpoint if there is one.

    `recipe` is a file or a mapping of the same shape; `overrides` are "key=value" strings or a
    mapping of dotted keys. Raises InputError for bad input, RunError for a run that failed, and
    KeyboardInterrupt once a run that was stopped has written its checkpoint.
    """
    started_at = time.time()
    loaded = load_recipe(recipe, overrides)
    name = "run" if isinstance(recipe, Mapping) else Path(recipe).stem
    run_dir = RunDir(loaded.run.dir) if loaded.run.dir else default_run_dir(name)
    run_dir.check_usable()
    progress, tell = Progress(), (lambda lines: None) if quiet else say
    with ExitStack() as stack:
        # A folder is not made for a recipe that turns out to be bad.
        if claimed := run_dir.description.exists():
            stack.enter_context(run_dir.claim())
        launcher = stack.enter_context(LocalLauncher())
        server = stack.enter_context(MetricsServer(loaded.metrics.port, progress))
        plan = plan_here(launcher, loaded)
        if not claimed:
            stack.enter_context(run_dir.claim())
        door = stack.enter_context(open_door(run_dir, loaded.cluster.listen))
        tell([*plan_lines(plan), f"output   {run_dir.path}", f"metrics  {server.url}", ""])
        if (start := prepare(run_dir, plan, tell)).finished:
            tell([f"This run is finished. Weights: {run_dir.final}"])
        else:
            description = {"format": FORMAT, "tailrace": version("tailrace"), "plan": plan}
            write_json(run_dir.description, description | {"metrics_url": server.url})
            progress.recall(run_dir)
            folders = str(launcher.scratch), str(run_dir.path)
            launch = Launch(plan, "", *folders, started_at, start.checkpoint, door=door)
            _supervise(launcher, launch, progress, quiet)
    progress.recall(run_dir)
    evals = {name: result.reward_mean for name, result in progress.last_evals.items()}
    return Result(run_dir.path, run_dir.final, run_dir.steps(), evals)


def plan_here(launcher: LocalLauncher, recipe: Recipe, guest: bool = False) -> Plan:
    """A plan that can be run on this machine, which then has the model's weights."""
    plan = _plan(launcher, recipe, thorough=False, guest=guest)
    folder = find_weights(recipe.model.name)
    fingerprints = plan.fingerprints | {"model.name": fingerprint(folder)}
    return replace(plan, model=replace(plan.model, folder=str(folder)), fingerprints=fingerprints)


def _plan(launcher: LocalLauncher, recipe: Recipe, thorough: bool, guest: bool = False) -> Plan:
    # These run while the launcher imports torch.
    check_data(recipe)
    folder = find_model(recipe.model.name)
    launcher.start("planner", 0, PlanRequest(recipe, str(folder), thorough, guest), log=None)
    for exited in launcher.exits(PLAN_TIMEOUT_S):
        if exited.status != 0:
            raise exit_error(exited)
        return msgspec.json.decode(exited.output, type=Plan)
    raise RunError(f"checking the model and the prompts took over {PLAN_TIMEOUT_S:g} s")


def _supervise(launcher: LocalLauncher, launch: Launch, progress: Progress, quiet: bool) -> None:
    run_dir, tell = RunDir(launch.run_dir), (lambda lines: None) if quiet else say
    with ExitStack() as cleanup:
        cleanup.callback(_clear_processes, run_dir)
        cleanup.callback(shutil.rmtree, run_dir.weights, ignore_errors=True)
        cleanup.callback(launcher.close)
        view = None if quiet else cleanup.enter_context(View(launch, progress))

        def on_status(status: Status, stopping: bool) -> None:
            progress.update(status, stopping)
            if view:
                view.show(status)

        def on_restart(restart: Restart) -> None:
            progress.restarts[restart.role.split()[0]] += 1
            if restart.role == "all":
                progress.recall(run_dir)
            tell([restart_line(restart)])

        supervisor = Supervisor(
            launcher, launch, on_status, on_restart, lambda t: tell([f"warning: {t}"])
        )
        status = supervisor.run()
    tell(summary_lines(progress, run_dir, time.time() - launch.started_at))
    if status.phase == "stopped":
        tell(["The same command goes on from here."])
        raise Interrupted(supervisor.signals[0])


def _clear_processes(run_dir: RunDir) -> None:
    with suppress(OSError):  # A full disk must not hide the first cause.
        write_json(run_dir.processes, [])
