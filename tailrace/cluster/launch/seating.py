"""Which rank gets which of the GPUs that a cluster has given to a trainer, and what it sees.

Ray scatters a group's bundles in any order, while the ranks that share a copy of the model or a
sequence are consecutive. So ranks are numbered only when every bundle's place is known.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from tailrace.core.plan import Placement, PolicyPlan, RunPlan
from tailrace.planning.placement import Devices, on_gpus


class Place(NamedTuple):
    """Where a bundle lies."""

    host: str
    node: str
    """Ray's id, since several nodes may have one address."""
    gpus: tuple[str, ...]
    """Their names, as in CUDA_VISIBLE_DEVICES."""


class Seat(NamedTuple):
    """Where a rank runs."""

    bundle: int
    node: str
    visible: tuple[str, ...]
    """The GPUs of all the trainer's ranks on its node, so that NCCL can reach each directly."""
    device: str
    """Its own among those."""


def ranks_under(placement: Placement, engine: Devices) -> list[int]:
    """The ranks whose GPUs an engine with these devices shares, if any."""
    trainers = placement.trainers
    return [trainers.index(each) for each in engine if each != "cpu" and each in trainers]


def blocks(placement: Placement) -> list[Devices]:
    """The ranks' devices, a bundle at a time. Ranks that share an engine must have one node."""
    shared = [ranks_under(placement, each) for each in placement.engines]
    size = next(n for n in count(1) if all(len({r // n for r in each}) < 2 for each in shared))
    return [placement.trainers[n : n + size] for n in range(0, len(placement.trainers), size)]


def in_order(gpus: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(gpus, key=_number))


def seat_ranks(places: Sequence[Place]) -> list[Seat]:
    """Each rank's seat: node by node, the fullest first, and GPU by GPU."""
    crowd = Counter(each.node for each in places)

    def order(bundle: int) -> tuple[object, ...]:
        host, node, gpus = places[bundle]
        # A block that is shorter than the others is the last.
        return -len(gpus), -crowd[node], host, node, list(map(_number, gpus))

    seats = []
    for bundle in sorted(range(len(places)), key=order):
        _, node, gpus = places[bundle]
        visible = in_order([gpu for each in places if each.node == node for gpu in each.gpus])
        devices = [f"cuda:{visible.index(gpu)}" for gpu in gpus] or ["cpu"]
        seats += [Seat(bundle, node, visible, device) for device in devices]
    return seats


def split_groups(plan: PolicyPlan, seats: Sequence[Seat], node_gpus: int) -> str | None:
    """A warning if ranks that exchange every layer lie on several nodes, though one holds them."""
    train, nodes = plan.recipe.train, [each.node for each in seats]
    sizes = {"context_parallel": train.context_parallel, "shard_size": train.shard_size or 1}
    for key, size in sizes.items() if on_gpus(plan) else ():
        groups = (nodes[n : n + size] for n in range(0, len(nodes), size))
        if size <= node_gpus and any(len(set(each)) > 1 for each in groups):
            shares = " + ".join(map(str, Counter(nodes).values()))
            return (
                f"Ray has put {shares} ranks on its nodes, so a group of train.{key}={size} spans "
                "two of them, and talks over the network in every layer"
            )
    return None


def seen_from_a_rank(plan: PolicyPlan, seats: Sequence[Seat]) -> PolicyPlan:
    """The plan with the ranks' GPUs, and those of engines on them, as their nodes number them."""
    placement = plan.placement
    names = {name: seat.device for name, seat in zip(placement.trainers, seats, strict=True)}
    trainers = tuple(each.device for each in seats)
    engines = tuple(tuple(names.get(name, name) for name in each) for each in placement.engines)
    return replace(plan, placement=replace(placement, trainers=trainers, engines=engines))


def seen_from_a_worker(run: RunPlan) -> RunPlan:
    """The plan with the engines' GPUs numbered from 0, for a worker with a bundle of its own."""
    seen, taken = [], 0
    for each in run.policies.values():
        placement = each.placement
        if on_gpus(each):
            engines = tuple(
                tuple(f"cuda:{taken + n}" for n in range(len(e))) for e in placement.engines
            )
            placement = replace(placement, trainers=(), engines=engines)
            taken += len(engines[-1])
        seen.append(replace(each, placement=placement))
    return RunPlan.of(*seen)


def _number(gpu: str) -> tuple[int, str]:
    """A sort key that puts "10" after "9", and takes a UUID too."""
    return len(gpu), gpu
