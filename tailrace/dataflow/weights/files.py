"""Weights as safetensors files, for engines that cannot take a broadcast."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tailrace.core.errors import RunError, describe
from tailrace.core.rundir import unpublished
from tailrace.dataflow.weights.flat import FlatWeights


def write_weights(weights: FlatWeights, path: Path, checksum: int) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        save_file(weights.tensors, unpublished(path), {"format": "pt", "checksum": str(checksum)})
        unpublished(path).replace(path)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {path}: {describe(error)}") from error


def read_weights(path: str, into: FlatWeights) -> None:
    try:
        with safe_open(path, framework="pt") as file:
            for name, view in into.tensors.items():
                view.copy_(file.get_tensor(name))
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot read {path}: {describe(error)}") from error
