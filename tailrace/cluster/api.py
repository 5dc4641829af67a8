"""The entry points `train` and `check`, for the command line and for Python."""

import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from tailrace.cluster.control import open_control_endpoint
from tailrace.cluster.launch.launcher import ForkServer
from tailrace.cluster.plans import run_planner, runnable_plan
from tailrace.cluster.results import Result
from tailrace.cluster.resume import prepare, with_stored_choices
from tailrace.cluster.supervisor import open_launcher, supervise
from tailrace.core.errors import InputError, counted
from tailrace.core.objects.given import Objects
from tailrace.core.plan import Launch, PlanRequest, RunPlan
from tailrace.core.processes import Interrupted, catching_signals
from tailrace.core.recipe import loading
from tailrace.core.recipe.config import AutoscaleConfig, Recipe
from tailrace.core.rundir import FORMAT, RunDir, default_run_dir, read_description, write_json
from tailrace.core.secrets import without_secrets
from tailrace.core.usercode import refuse_while_importing
from tailrace.monitoring import history
from tailrace.monitoring.formatting import fit_lines, memory_lines, plan_lines
from tailrace.monitoring.monitor import Monitor
from tailrace.monitoring.progress import Progress, elapsed_before
from tailrace.monitoring.terminal import print_lines
from tailrace.planning.placement import gpus_needed
from tailrace.planning.preflight import check_quickly, first_row_lines
from tailrace.web.runs import RunServer


def check(
    recipe: loading.RecipeSource, overrides: loading.Overrides = (), *, quiet: bool = False
) -> None:
    """Raises InputError unless recipe, data, reward and model fit together. Loads no weights."""
    refuse_while_importing()
    with ForkServer() as fork_server:
        objects = Objects(fork_server.scratch)
        loaded = loading.load_recipe(recipe, overrides, objects=objects)
        objects.write()
        request = PlanRequest(loaded, str(check_quickly(loaded, thorough=True)), thorough=True)
        cluster = loaded.cluster
        if cluster.launcher == "ray" and not cluster.gpus and _gpus_wanted(loaded):
            # The run will have the cluster's GPUs, whatever this machine has.
            cluster = replace(cluster, gpus=gpus_needed(loaded))
            request = replace(request, recipe=replace(loaded, cluster=cluster))
        plan = run_planner(fork_server, request)
        first_row = first_row_lines(loaded, plan.lead.first_prompt)
    if not quiet:
        signal = "reward" if loaded.has_reward else "teacher"
        verdict = f"The recipe, the data and the {signal} are in order."
        print_lines([*plan_lines(plan, checking=True), *memory_lines(plan), *first_row, verdict])


def check_fit(recipe: Recipe, model_folder: Path) -> None:
    """Raises InputError unless the job fits this machine's GPUs. It takes a few seconds."""
    with ForkServer() as fork_server:
        run_planner(fork_server, PlanRequest(recipe, str(model_folder), thorough=False))


def train(
    recipe: loading.RecipeSource, overrides: loading.Overrides = (), *, quiet: bool = False
) -> Result:
    """Runs a recipe to its end, resuming from the last checkpoint if there is one.

    `recipe` is a file or a mapping of the same shape; `overrides` are "key=value" strings or a
    mapping of dotted keys. In a mapping, code and data may be Python objects. Raises InputError for
    bad input, RunError for a run that failed, and KeyboardInterrupt once a run that was stopped has
    written its checkpoint.
    """
    refuse_while_importing()
    overrides, objects = loading.override_pairs(overrides), Objects()
    loaded, name = (
        loading.load_recipe(recipe, overrides, objects=objects),
        loading.recipe_name(recipe),
    )
    run_dir = _run_dir(loaded, name)
    if (resuming := run_dir.description.exists()) or objects:
        resumes = read_description(run_dir).recipe if resuming else None
        objects = Objects(run_dir.path)
        loaded = loading.load_recipe(recipe, overrides, resumes=resumes, objects=objects)
    return run(loaded, name, quiet, file=loading.recipe_file(recipe), objects=objects)


def _run_dir(recipe: Recipe, name: str) -> RunDir:
    run_dir = RunDir(recipe.run.dir) if recipe.run.dir else default_run_dir(name)
    run_dir.check_usable()
    return run_dir


def run(
    recipe: Recipe,
    name: str,
    quiet: bool = False,
    job: int | None = None,
    file: str | None = None,
    objects: Objects | None = None,
) -> Result:
    """Runs a loaded recipe. `job` is its number if the daemon started it; `file` is its source."""
    started_at, show = time.time(), (lambda lines: None) if quiet else print_lines
    run_dir = RunDir(objects.folder.parent) if objects else _run_dir(recipe, name)
    with ExitStack() as stack:
        # 1. Lock the folder of an existing run, or that for the recipe's Python objects.
        resuming, is_new = run_dir.description.exists(), not run_dir.path.exists()
        if resuming or objects:
            stack.enter_context(run_dir.claim())
        if resuming:
            recipe = with_stored_choices(recipe, run_dir)
        if objects:
            stack.enter_context(objects.on_trial(is_new))

        # 2. Check the recipe and make the plan. Only then does a new run get its folder.
        fork_server = stack.enter_context(ForkServer())
        server = stack.enter_context(RunServer(recipe.metrics.port, run_dir))
        plan, sources = runnable_plan(fork_server, _plan_request(recipe, stack))
        if not (resuming or objects):
            stack.enter_context(run_dir.claim())
        endpoint = stack.enter_context(open_control_endpoint(run_dir, recipe.cluster.listen))
        show([*plan_lines(plan), *fit_lines(plan), f"output   {run_dir.path}", *server.lines(), ""])

        # 3. Cut the folder back to its last checkpoint, and record the plan in it.
        if resuming and read_description(run_dir).job != job:
            history.keep(run_dir)
        earlier_s = elapsed_before(run_dir)
        start = prepare(run_dir, plan, show)
        if start.finished:
            show([f"This run is finished. Weights: {run_dir.final}"])
            return _result(run_dir)
        _write_descriptions(run_dir, plan, server.metrics_url, file, job)
        if objects:
            objects.accept()

        # 4. Start the roles, and supervise them until the run is done or stopped.
        launch = Launch(
            plan,
            address="",  # The supervisor opens a new bus for each attempt.
            scratch=str(fork_server.scratch),
            run_dir=str(run_dir.path),
            started_at=started_at,
            earlier_s=earlier_s if start.checkpoint else 0.0,
            checkpoint=start.checkpoint,
            endpoints=(endpoint,),
            sources=sources,
        )
        monitor = Monitor(launch, show, live=not quiet)
        server.show(monitor.lead)
        resume_with = "the same command" if job is None else f"`tailrace resume {job}`"
        with (
            monitor,
            open_launcher(fork_server, launch, monitor, queued=job is not None) as launcher,
            catching_signals() as signals,
        ):
            server.stop_by(signals)
            supervise(launcher, launch, signals, monitor, resume_with)

        # 5. Report how it ended.
        show(monitor.summary())
        if monitor.lead.overview.phase == "stopped":
            show([f"To go on from here, run {resume_with}."])
            raise Interrupted(signals[0])
    return _result(run_dir)


def _plan_request(recipe: Recipe, stack: ExitStack) -> PlanRequest:
    """Makes the quick checks while the fork server imports torch, and attaches to Ray if asked."""
    request = PlanRequest(recipe, str(check_quickly(recipe)), thorough=False)
    if recipe.cluster.launcher != "ray":
        return request
    from tailrace.cluster.launch.ray import attached, smallest_gpu

    gpus = stack.enter_context(attached(recipe.cluster.address))
    _check_gpus_joined(recipe, gpus)
    return replace(request, cluster_gpus=gpus, cluster_gpu_bytes=smallest_gpu())


def _gpus_wanted(recipe: Recipe) -> int:
    """The GPUs that a run on Ray starts with. There, only `model.device` asks for CPUs."""
    parts = [(replace(recipe, policies={}), False)]
    parts += [(recipe.of(name), each.frozen) for name, each in recipe.policies.items()]
    return sum(
        gpus_needed(replace(each, autoscale=AutoscaleConfig()), frozen)
        for each, frozen in parts
        if each.model.device != "cpu"
    )


def _check_gpus_joined(recipe: Recipe, gpus: int) -> None:
    """Refuses to plan for a cluster that lacks GPUs, which may only be slow to join it."""
    cluster, wanted = recipe.cluster, _gpus_wanted(recipe)
    is_described = cluster.gpus or (cluster.gpu_memory_gb and not gpus)
    # A trainer and one engine can share a GPU.
    if gpus < wanted and (gpus, wanted) != (1, 2) and not is_described:
        raise InputError(
            f"the run needs {counted(wanted, 'GPU')}, and the Ray cluster has {gpus}; set "
            f'cluster.gpus={wanted} to wait for them to join, or model.device="cpu" to run without'
        )


def _write_descriptions(
    run_dir: RunDir, run: RunPlan, metrics_url: str, file: str | None, job: int | None
) -> None:
    """Makes each policy's folder, with a `run.json` if the policy is trained."""
    head = {"format": FORMAT, "tailrace": version("tailrace"), "metrics_url": metrics_url}
    for plan in run.policies.values():
        folder = run_dir.of(plan.policy)
        folder.logs.mkdir(parents=True, exist_ok=True)
        if not plan.frozen:
            description = head | {"recipe_file": file, "job": job, "plan": without_secrets(plan)}
            write_json(folder.description, description)


def _result(run_dir: RunDir) -> Result:
    progress = Progress()
    progress.recall(run_dir)
    evals = {name: result.reward_mean for name, result in progress.last_evals.items()}
    return Result(run_dir.path, run_dir.final, run_dir.steps(), evals)
