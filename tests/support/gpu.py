"""The device of the tests that are marked `gpu`, and stand-ins for what only a GPU can do."""

import contextlib
import importlib
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention.flex_attention import AuxOutput, create_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

ON_GPU = torch.cuda.is_available()
KIND = "cuda" if ON_GPU else "cpu"
DEVICE = "cuda:0" if ON_GPU else "cpu"


class RecordedGraph(TorchDispatchMode):
    """Stands for a CUDA graph: a replay repeats the operations on the same memory, without Python.

    So a value or an address that was fixed at the capture shows, as it would on a GPU.
    """

    replays = 0

    def __init__(self):
        super().__init__()
        self._calls = []

    def capture_begin(self, pool):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        result = operator(*args, **kwargs or {})
        # Aliases, since a parameter may be pointed at other memory later.
        call = tree_map_only(torch.Tensor, torch.ops.aten.alias, (args, kwargs or {}, result))
        self._calls.append((operator, *call))
        return result

    def replay(self):
        RecordedGraph.replays += 1
        for operator, args, kwargs, recorded in self._calls:
            results = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def graph_calls():
    """What `torch.cuda` would offer for graphs."""
    return Mock(
        is_available=lambda: True,
        CUDAGraph=RecordedGraph,
        stream=lambda _: contextlib.nullcontext(),
    )


def load_kernels(monkeypatch):
    """The module of the Triton kernels, which without a GPU are interpreted."""
    triton = pytest.importorskip("triton")
    if not ON_GPU and triton.__version__.startswith("3.6"):
        # Its interpreter takes a loop's bounds in a way that a recent NumPy refuses.
        from triton.runtime import interpreter

        patch_tensor = interpreter._patch_lang_tensor

        def mended(tensor, scope):
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda each: each.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended)
    return importlib.import_module("tailrace.engines.builtin.kernels.gpu")


def dense_flex(query, key, value, block_mask, scale, enable_gqa, score_mod, return_aux=None):
    """Flex attention with a backward pass, which on a CPU it lacks."""
    mask = create_mask(block_mask.mask_mod, 1, 1, *block_mask.seq_lengths, device=query.device)
    key, value = (
        each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    scores = (query @ key.mT).float() * scale
    scores = (score_mod(scores, 0, 0, 0, 0) if score_mod else scores).masked_fill(~mask, -torch.inf)
    output = scores.softmax(-1).to(value.dtype) @ value
    return (output, AuxOutput(lse=scores.logsumexp(-1))) if return_aux else output
