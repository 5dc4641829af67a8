"""Which rank and engine gets which GPU of a Ray cluster, and which clusters are refused."""

import random

import pytest
from msgspec.structs import replace

from tailrace.cluster import api
from tailrace.cluster.launch import seating
from tailrace.cluster.launch.seating import Place
from tailrace.core.errors import InputError
from tailrace.core.plan import Placement
from tailrace.core.recipe.loading import load_recipe
from tailrace.planning import preflight
from tests.support.plans import plan_for

RECIPE = {"model": {"name": "m"}, "data": {"train": "arithmetic"}, "reward": {"fn": "exact"}}


def gpus(first, count):
    return tuple(f"cuda:{n}" for n in range(first, first + count))


def scattered(nodes, width=1):
    """Bundles of `width` GPUs, in no order. `nodes` has the GPUs that Ray gave on each."""
    places = [
        Place("10.0.0.1", node, tuple(map(str, numbers[n : n + width])))
        for node, numbers in nodes.items()
        for n in range(0, len(numbers), width)
    ]
    random.Random(0).shuffle(places)
    return places


@pytest.fixture(scope="module")
def plan(tiny):
    return plan_for(tiny())


def placed(plan, ranks, engines=(), **train):
    recipe = replace(plan.recipe, train=replace(plan.recipe.train, ranks=ranks, **train))
    return replace(plan, recipe=recipe, placement=Placement(gpus(0, ranks), engines, "file", 1))


def test_ranks_follow_the_nodes_and_gpus_and_see_their_neighbours(plan):
    places = scattered({"a": range(4, 8), "b": range(8), "c": range(4, 12), "d": range(4)})
    seats = seating.seat_ranks(places)
    assert "".join(each.node for each in seats) == "b" * 8 + "c" * 8 + "a" * 4 + "d" * 4
    own = [int(places[each.bundle].gpus[0]) for each in seats]
    assert own == [*range(8), *range(4, 12), *range(4, 8), *range(4)]
    seen = seating.seen_from_a_rank(placed(plan, 24), seats).placement.trainers
    assert seen == gpus(0, 8) * 2 + gpus(0, 4) * 2
    assert [int(e.visible[int(name[5:])]) for e, name in zip(seats, seen, strict=True)] == own

    def warning(**train):
        return seating.split_groups(placed(plan, 24, **train), seats, node_gpus=8)

    assert warning() is warning(shard_size=4, context_parallel=2) is warning(shard_size=12) is None
    assert "8 + 8 + 4 + 4 ranks on its nodes, so a group of train.shard_size=8" in warning(
        shard_size=8
    )
    assert "train.context_parallel=8 spans" in warning(context_parallel=8)


def test_a_colocated_engine_lies_on_the_gpus_of_its_ranks(plan):
    plan = placed(plan, 14, (gpus(0, 4), gpus(4, 4), gpus(8, 4)))
    assert list(map(len, seating.blocks(plan.placement))) == [4, 4, 4, 2]
    places = scattered({"a": range(2, 8), "b": range(8)}, width=4)
    seats = seating.seat_ranks(places)
    seen = seating.seen_from_a_rank(plan, seats).placement
    for n, engine in enumerate(seen.engines):
        assert engine == seen.trainers[4 * n : 4 * n + 4]
        (bundle,) = {each.bundle for each in seats[4 * n : 4 * n + 4]}
        assert tuple(seats[4 * n].visible[int(each[5:])] for each in engine) == places[bundle].gpus
    assert len(seating.blocks(placed(plan, 8, (gpus(8, 4),)).placement)) == 8


@pytest.mark.parametrize(
    ("overrides", "joined", "lacks"),
    [
        ([], 0, 2),
        (["model.device=cuda"], 0, 2),
        (["train.ranks=32", "engine={kind='sglang', count=8, tensor_parallel=4}"], 56, 64),
        (["model.device=cpu"], 0, None),
        (["cluster.gpus=2"], 0, None),
        (["autoscale.max_engines=8"], 2, None),
        ([], 1, None),
    ],
)
def test_a_run_is_not_planned_for_a_cluster_whose_gpus_have_yet_to_join(overrides, joined, lacks):
    recipe = load_recipe(RECIPE, ["cluster.launcher=ray", *overrides])
    if lacks is None:
        return api._check_gpus_joined(recipe, joined)
    with pytest.raises(InputError, match=rf"has {joined}; set cluster.gpus={lacks} .*model.device"):
        api._check_gpus_joined(recipe, joined)


def test_a_ray_without_token_authentication_is_refused(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setattr(preflight, "version", lambda _: "2.51.2")
    with pytest.raises(InputError, match=r"Ray 2.51.2 has no token authentication.*'ray>=2.52'"):
        preflight.check_quickly(load_recipe(RECIPE, ["cluster.launcher=ray"]))
