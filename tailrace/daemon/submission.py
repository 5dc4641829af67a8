"""From a submission to a job's folder that has passed its checks."""

import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tailrace.core.errors import InputError, describe, printable
from tailrace.core.rundir import write_private
from tailrace.daemon import runners
from tailrace.daemon.files import within
from tailrace.daemon.home import JobFolder, JobSpec
from tailrace.daemon.schedule import Machine, demand
from tailrace.web.records import Job, Submission

MAX_ENV_BYTES = 256 << 10


def admit(submission: Submission, folder: JobFolder, machine: Machine) -> tuple[Job, JobSpec]:
    """The job has no id yet, and its `run_dir` is empty unless the recipe names one."""
    order = JobSpec(printable(submission.name), submission.recipe, submission.cwd)
    try:
        within(folder.files, order.cwd).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cwd is no folder: {describe(error)[:100]}") from None
    recipe = folder.recipe(order)
    if recipe.run.dir and Path(recipe.run.dir).is_relative_to(folder.files):
        raise InputError("run.dir must be an absolute path on the daemon's machine, or unset")
    cpus, gpus = demand(recipe, machine)
    names = sorted({*recipe.run.env, *submission.env})
    share = {"cluster.cpus": cpus} if cpus else {}
    order = replace(order, overrides={"run.env": names, **share})
    store_variables(folder, submission.env)
    write_private(folder.order, msgspec.json.encode(order))
    runners.check(folder, machine.gpus[:gpus])
    job = Job(
        id=0,
        name=order.name,
        state="queued",
        summary="Queued.",
        run_dir=str(Path(recipe.run.dir).resolve()) if recipe.run.dir else "",
        submitted_at=time.time(),
        launcher=recipe.cluster.launcher,
        cpus=cpus,
        gpus=gpus,
        port=recipe.metrics.port,
        env=names,
    )
    return job, order


def store_variables(folder: JobFolder, env: dict[str, str]) -> None:
    if "CUDA_VISIBLE_DEVICES" in env:
        raise InputError("the daemon sets CUDA_VISIBLE_DEVICES; ask for GPUs with cluster.gpus")
    for name, value in env.items():
        if "\0" in value or len(value.encode()) > 65_536:
            raise InputError(f"the variable {name} holds a NUL character, or over 64 KiB")
    if len(data := msgspec.json.encode(env)) > MAX_ENV_BYTES:
        raise InputError(f"a job's variables are at most {MAX_ENV_BYTES >> 10} KiB in all")
    write_private(folder.env, data)
