"""Placement: which GPUs and how many threads each role gets, and how far a run can scale."""

from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from tailrace.core.errors import InputError
from tailrace.core.plan import EnginePlan, PolicyPlan
from tailrace.core.recipe.config import Recipe

Devices = tuple[str, ...]
MAX_ENGINES = 1024


def count_gpus(recipe: Recipe, visible: int, checking: bool) -> int:
    """The number of GPUs to plan for. `check` may plan for more than this machine has."""
    wanted, device = recipe.cluster.gpus, recipe.model.device
    if device == "cpu":
        return 0
    if recipe.cluster.gpu_memory_gb and not (wanted or visible):
        if not checking:
            raise InputError(
                'cluster.gpu_memory_gb is set, but torch sees no GPU; set model.device="cpu" to '
                "run without"
            )
        needed = gpus_needed(recipe)
        # A trainer and one engine can share a GPU.
        return 1 if needed == 2 and not recipe.cluster.colocate else needed
    if wanted and wanted > visible and not checking:
        remedy = "lower it" if visible else 'set model.device="cpu" to run without'
        raise InputError(f"cluster.gpus={wanted}, but torch sees {visible}; {remedy}")
    if device == "cuda" and not (wanted or visible):
        raise InputError('model.device is "cuda", but torch sees no GPU; set it to "cpu"')
    return wanted or visible


def assign_devices(
    ranks: int, engines: Sequence[EnginePlan], gpus: int, colocate: bool = False
) -> tuple[Devices, tuple[Devices, ...]]:
    """Gives the trainer the first GPUs, and the engines the next or, to `colocate`, the same.

    A single GPU is always shared.
    """
    if colocate and ranks and (unable := [e.kind for e in engines if not e.abilities.sleeps]):
        raise InputError(
            f"cluster.colocate needs engines that can free their memory, and {unable[0]} cannot; "
            "unset it, or choose another engine.kind"
        )
    needs = [0 if each.url else each.tensor_parallel for each in engines]
    if gpus == 0:
        if max(needs) > 1:
            raise InputError("engine.tensor_parallel must be 1 without GPUs")
        return ("cpu",) * ranks, tuple(("cpu",) * need for need in needs)
    first = 0 if colocate or gpus == ranks == sum(needs) == 1 else ranks
    if (needed := max(ranks, first + sum(needs))) > gpus:
        turns = ", or set cluster.colocate=true" if max(ranks, sum(needs)) <= gpus else ""
        raise InputError(
            f"the run needs {needed} GPUs and has {gpus}: {ranks} for train.ranks and "
            f"{sum(needs)} for engine.count times engine.tensor_parallel; lower one of them{turns}"
        )
    names = [f"cuda:{index}" for index in range(needed)]
    free = iter(names[first:])
    return tuple(names[:ranks]), tuple(tuple(islice(free, need)) for need in needs)


def on_gpus(plan: PolicyPlan) -> int:
    """The number of GPUs that a policy uses."""
    return len(set(plan.placement.trainers).union(*plan.placement.engines) - {"cpu"})


def side_by_side(plans: list[PolicyPlan], gpus: int) -> list[PolicyPlan]:
    """Renumbers the policies' GPUs, each placed from GPU 0, so that they do not overlap."""
    if len(plans) == 1 or not (needed := sum(map(on_gpus, plans))):
        return plans
    if needed > gpus:
        shares = ", ".join(f"{on_gpus(each)} for {each.policy}" for each in plans)
        raise InputError(f"the policies need {needed} GPUs ({shares}), and the run has {gpus}")
    placed: list[PolicyPlan] = []
    for plan in plans:
        placement, offset = plan.placement, sum(map(on_gpus, placed))
        trainers = _shifted(offset, placement.trainers)
        engines = tuple(_shifted(offset, each) for each in placement.engines)
        placement = replace(
            placement, trainers=trainers, engines=engines, spare=(), max_engines=len(engines)
        )
        placed.append(replace(plan, placement=placement))
    return placed


def _shifted(offset: int, devices: Devices) -> Devices:
    return tuple(e if e == "cpu" else f"cuda:{int(e.split(':')[1]) + offset}" for e in devices)


def gpus_needed(recipe: Recipe, frozen: bool = False) -> int:
    """The GPUs for all trainers and engines, including those that the autoscaler may add."""
    sets, planned = recipe.engine_sets().values(), recipe.engine_count()
    engines = sum((each.count or 1) * each.tensor_parallel for each in sets if not each.urls)
    added = (recipe.autoscale.max_engines or planned) - planned
    others = sum(
        gpus_needed(recipe.of(name), policy.frozen)
        for name, policy in recipe.policies.items()
        if policy.model.device != "cpu"
    )
    ranks = 0 if frozen else recipe.train.ranks
    own = max(ranks, engines) if recipe.cluster.colocate else ranks + engines
    return own + added * recipe.engine.tensor_parallel + others


def engine_limit(recipe: Recipe, gpus: int, spare: int, cores: int) -> int:
    """The most engines that the run can be scaled to."""
    planned, wanted = recipe.engine_count(), recipe.autoscale.max_engines or 0
    elastic = recipe.cluster.launcher == "ray" and not recipe.cluster.gpus and gpus != 1
    if recipe.engine.urls or (recipe.cluster.colocate and gpus):
        return planned
    if elastic or not gpus:
        return MAX_ENGINES if elastic else max(planned, wanted, 4 * cores)
    if wanted > (limit := planned + spare // recipe.engine.tensor_parallel):
        raise InputError(
            f"autoscale.max_engines={wanted} needs {gpus_needed(recipe)} GPUs, and the run has "
            f"{gpus}; lower it to {limit}"
        )
    return limit


def added_devices(plan: PolicyPlan, number: int) -> Devices:
    """The devices of an engine added after `number` others. Under Ray only their count matters."""
    first, placement = plan.placement.engines[0], plan.placement
    start = (number - len(placement.engines)) * len(first)
    spare = placement.spare[start : start + len(first)]
    return spare if len(spare) == len(first) else first


def threads_each(cores: int, roles: int) -> int:
    """The threads for each role: twice a fair share, since roles often wait for each other."""
    return min(cores, max(1, 2 * cores // roles))


def idle_turn_warnings(plan: PolicyPlan, gpus: int) -> list[str]:
    """Says if one side of a colocated run leaves GPUs unused, as a recipe for a split would."""
    ranks, engines = len(plan.placement.trainers), sum(map(len, plan.placement.engines))
    if not plan.is_colocated or min(ranks, engines) >= gpus:
        return []
    count = gpus // plan.engines[0].tensor_parallel
    return [
        f"with cluster.colocate, the trainer uses {ranks} of the {gpus} GPUs and the engines "
        f"{engines}; train.ranks={gpus} engine.count={count} would use all in both turns"
    ]
