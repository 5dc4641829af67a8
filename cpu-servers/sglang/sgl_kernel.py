"""Placeholder for SGLang's compiled kernels: any name imports, any call raises."""

import functools
import types

import torch


def _noise(seeds, positions, columns):
    # Seeded sampling (1.0.1) needs repeatable 32-bit noise. Not the real hash, so
    # a seed repeats itself here but does not give the tokens a GPU would.
    rows = [
        torch.randint(
            2**32, columns.shape, generator=torch.Generator().manual_seed(hash(key) % 2**63)
        )
        for key in zip(seeds.tolist(), positions.tolist(), strict=False)
    ]
    return torch.stack(rows)


torch.ops.sgl_kernel.murmur_hash32_cpu = types.SimpleNamespace(default=_noise)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} has no CPU stand-in")

    return missing


# Qwen's processor for images imports Qwen3.5, which looks these up.
for _name in (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
):
    setattr(torch.ops.sgl_kernel, _name, __getattr__(_name))


def _unpinned(make):
    return functools.wraps(make)(lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs))


# SGLang's LoRA layers ask for pinned memory, which needs an accelerator.
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda tensor: tensor
