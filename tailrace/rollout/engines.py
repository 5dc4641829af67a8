"""A worker's engines: one for each policy."""

import tempfile
from pathlib import Path

import torch
from msgspec.structs import replace

from tailrace.core.plan import Launch, ModelPlan
from tailrace.core.records import FileSource, WeightUpdate
from tailrace.core.rundir import RunDir
from tailrace.core.seeds import derive_seed
from tailrace.dataflow.weights.files import write_weights
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.engines.protocol import Engine, EngineSpec
from tailrace.engines.registry import engine_class
from tailrace.models.decoder import Decoder
from tailrace.models.description import load_config
from tailrace.rollout.tasks import run_together


def make_engines(launch: Launch, index: int) -> dict[str, Engine]:
    """By policy. It must be called before the event loop starts."""
    return {
        plan.policy: engine_class(plan.engines[index].kind)(
            engine_spec(launch.of(plan.policy), index)
        )
        for plan in launch.plan.cast
    }


async def start_engines(launch: Launch, index: int, engines: dict[str, Engine]) -> None:
    """A frozen policy's engine then serves its model, since nobody will send it weights."""
    await run_together(each.start() for each in engines.values())
    for plan in launch.plan.cast:
        if plan.frozen and not plan.engines[index].abilities.starts_loaded:
            folder = Path(tempfile.mkdtemp(dir=launch.scratch), "version-0")
            await engines[plan.policy].fetch(_first_version(plan.model, folder))
            await engines[plan.policy].switch(0)


def engine_spec(launch: Launch, index: int) -> EngineSpec:
    plan, placement = launch.plan, launch.plan.placement
    shared = any(each in placement.engines[index] for each in placement.trainers)
    staging = plan.memory.weights * (placement.transport == "shared" and not plan.sends_adapter)
    others = plan.memory.trainer + plan.memory.beside_trainer + staging
    if plan.memory.gpu:
        others = plan.memory.others_beside(f"{plan.engines[index].kind} engine", "KV cache")
    return EngineSpec(
        index=index,
        engine=plan.engines[index],
        model=plan.model,
        lora=plan.lora if plan.sends_adapter else None,
        devices=placement.engines[index],
        reserved_bytes=others if shared else 0,
        weights=replace(plan.recipe.weights, transport=placement.transport),
        threads=placement.threads,
        seed=derive_seed(plan.recipe.run.seed, "engine", index),
        scratch=tempfile.mkdtemp(prefix="", dir=launch.scratch),
        log=str(RunDir(launch.run_dir).log("engine", index)),
    )


def _first_version(model: ModelPlan, folder: Path) -> WeightUpdate:
    """A running server may hold other weights, so it is sent these as in a run."""
    cpu = torch.device("cpu")
    tensors = Decoder(model, cpu, None).parameters()
    weights = FlatWeights.allocate(layout_of(tensors, model.dtype), cpu)
    weights.fill(tensors)
    config = load_config(model.folder, model.overrides)
    config.dtype = model.dtype
    write_weights(weights, folder, config)
    return WeightUpdate(0, weights.layout, weights.checksum(), FileSource(str(folder)))
