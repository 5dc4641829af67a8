"""New versions of a tiny model, for an engine to load."""

import copy

import torch

from tailrace.core.records import FileSource, WeightUpdate
from tailrace.dataflow.weights.files import write_weights
from tailrace.dataflow.weights.flat import FlatWeights, layout_of


def perturbed(model, seed):
    changed = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in changed.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return changed


def update_of(model, version, path):
    tensors = dict(model.named_parameters())
    weights = FlatWeights.allocate(layout_of(tensors, "float32"), torch.device("cpu"))
    weights.fill(tensors)
    write_weights(weights, path, weights.checksum())
    return WeightUpdate(version, weights.layout, weights.checksum(), FileSource(str(path)))
