"""How much memory the GPUs of a run have, whether or not this machine has them."""

import torch

from tailrace.core.plan import GpuSize, PlanRequest

ASSUMED_GB = 80


def gpu_size(request: PlanRequest, gpus: int) -> tuple[GpuSize, list[str]]:
    """The size to plan for, and warnings. A run never plans for more than its GPUs have."""
    warnings, seen = [], None
    if request.cluster_gpus is not None:
        if request.cluster_gpu_bytes:
            seen = GpuSize(request.cluster_gpu_bytes, "Ray's nodes")
    elif gpus > (visible := torch.cuda.device_count()):
        warnings.append(
            f"planned for cluster.gpus={gpus}, and this machine has {visible}; "
            "whether the engines are installed was not checked"
        )
    elif request.recipe.cluster.launcher == "local":
        sizes = (torch.cuda.get_device_properties(n).total_memory for n in range(gpus))
        seen = GpuSize(min(sizes), "this machine")
    if not (given_gb := request.recipe.cluster.gpu_memory_gb):
        return seen or GpuSize(ASSUMED_GB << 30, "assumed; set cluster.gpu_memory_gb"), warnings
    given = GpuSize(int(given_gb * 2**30), "cluster.gpu_memory_gb")
    if seen is None or seen.bytes >= given.bytes:
        return given, warnings
    # A card has a few percent less than its name says.
    if seen.bytes < 0.9 * given.bytes:
        warnings.append(
            f"cluster.gpu_memory_gb={given_gb:g}, but the GPUs of {seen.source} have "
            f"{seen.bytes / 2**30:.1f} GiB, which a run there plans for"
        )
        return given if request.thorough else seen, warnings
    return seen, warnings
