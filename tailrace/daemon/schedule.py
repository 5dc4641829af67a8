"""What a job needs of the daemon's machine, and which jobs may start."""

import os
import subprocess
from typing import NamedTuple

from tailrace.core.errors import InputError, counted
from tailrace.core.recipe.config import Recipe
from tailrace.planning.placement import gpus_needed
from tailrace.web.records import Job


class Machine(NamedTuple):
    cpus: int
    gpus: tuple[str, ...]
    """The GPUs' names, as in CUDA_VISIBLE_DEVICES."""


def find_gpus() -> tuple[str, ...]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        try:
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            visible = subprocess.check_output(query, text=True, timeout=60)
        except (OSError, subprocess.SubprocessError):
            return ()
    return tuple(name for name in visible.replace(",", " ").split() if name != "-1")


def demand(recipe: Recipe, machine: Machine) -> tuple[int, int]:
    """Returns the CPUs and GPUs that a job takes. Raises InputError if it could never start."""
    cluster, device, owned = recipe.cluster, recipe.model.device, len(machine.gpus)
    if cluster.launcher == "ray":
        return 0, 0
    gpus = 0
    if device != "cpu" and (owned or cluster.gpus or device):
        needed = gpus_needed(recipe)
        # A trainer and one engine can share a GPU.
        gpus = cluster.gpus or (1 if owned == 1 and needed == 2 else needed)
    if gpus > owned:
        raise InputError(
            f"the job needs {counted(gpus, 'GPU')}, and the daemon has {owned}; "
            'ask for fewer, or set model.device="cpu" or cluster.launcher="ray"'
        )
    cpus = cluster.cpus or max(1, machine.cpus * gpus // owned if gpus else machine.cpus // 2)
    if cpus > machine.cpus:
        raise InputError(f"cluster.cpus={cpus}, and the daemon has {machine.cpus}; lower it")
    return cpus, gpus


def decide(jobs: list[Job], machine: Machine, placing: bool) -> dict[int, list[str] | str]:
    """Maps each queued job's id to its GPUs if it may start, or else to the reason why not.

    `jobs` are those that have not ended, oldest first. A job may only use what no earlier one
    needs, so none starves. `placing` says that a started job is still waiting for room on Ray.
    """
    running = [job for job in jobs if job.state != "queued"]
    cpus = machine.cpus - sum(job.cpus for job in running)
    gpus = [name for name in machine.gpus if not any(name in job.devices for job in running)]
    ports = {job.port for job in running}
    verdicts: dict[int, list[str] | str] = {}
    for job in (each for each in jobs if each.state == "queued"):
        if job.cpus > machine.cpus or job.gpus > len(machine.gpus):
            verdicts[job.id] = "Waiting for a larger machine: this one has too few CPUs or GPUs."
            continue
        lacks = {
            counted(job.gpus, "GPU"): job.gpus > len(gpus),
            counted(job.cpus, "CPU"): job.cpus > max(cpus, 0),
            f"metrics.port {job.port}": job.port and job.port in ports,
            "an earlier job to find room on Ray": job.launcher == "ray" and placing,
        }
        missing = " and ".join(what for what, lacking in lacks.items() if lacking)
        verdicts[job.id] = f"Waiting for {missing}." if missing else gpus[: job.gpus]
        cpus, gpus = cpus - job.cpus, gpus[job.gpus :]
        ports.add(job.port)
        placing |= job.launcher == "ray"
    return verdicts
