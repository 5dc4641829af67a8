"""Weights as a folder of safetensors, for engines that cannot take a broadcast."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from tailrace.core.errors import FatalError, RunError, describe
from tailrace.core.records import WeightLayout
from tailrace.core.rundir import unpublished
from tailrace.dataflow.weights.flat import FlatWeights
from tailrace.dataflow.weights.naming import announced_buckets, as_in_checkpoint


def weights_file(folder: str | Path, layout: WeightLayout) -> Path:
    is_adapter = all(".lora_" in each.name for each in layout.tensors)
    return Path(folder, "adapter_model.safetensors" if is_adapter else "model.safetensors")


def write_weights(weights: FlatWeights, folder: Path, config: Any = None) -> None:
    """`config`, the model's or the adapter's, is saved beside the weights."""
    partial = unpublished(folder)
    try:
        shutil.rmtree(folder, ignore_errors=True)
        partial.mkdir(parents=True, exist_ok=True)
        tensors = as_in_checkpoint(weights.tensors)
        save_file(tensors, weights_file(partial, weights.layout), {"format": "pt"})
        if config is not None:
            config.save_pretrained(str(partial))
        partial.rename(folder)
    except (OSError, SafetensorError) as error:
        raise FatalError(f"cannot write {folder}: {describe(error)}") from error


def read_weights(folder: str, into: FlatWeights) -> None:
    try:
        with safe_open(weights_file(folder, into.layout), framework="pt") as file:
            for name, view in as_in_checkpoint(into.tensors).items():
                view.copy_(file.get_tensor(name))
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot read {folder}: {describe(error)}") from error


def check_weights(folder: str, layout: WeightLayout) -> None:
    """Raises unless the folder has every tensor. Servers pass over a missing one, or die of it."""
    try:
        with safe_open(weights_file(folder, layout), framework="pt") as file:
            found = set(file.keys())
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot read {folder}: {describe(error)}") from error
    wanted = {name for names, _ in announced_buckets(layout) for name in names}
    if odd := sorted(found ^ wanted):
        raise RunError(f"{folder} {'lacks' if odd[0] in wanted else 'has a stray'} tensor {odd[0]}")


def write_noise_adapter(original: str, folder: Path) -> None:
    """An adapter of the same shape that wrecks the model."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    path, generator = folder / "adapter_model.safetensors", torch.Generator().manual_seed(0)
    noise = {
        name: torch.randn(each.shape, generator=generator).to(each.dtype) / 4
        for name, each in load_file(Path(original, path.name)).items()
    }
    save_file(noise, path, {"format": "pt"})
