"""Using a device well: copies that do not block, memory limits, thread counts and faster layers."""

import contextlib
import ctypes
import math
import mmap
import os
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

WINDOW_S = 0.06
"""The least time between two readings. The kernel counts idle time in hundredths of a second."""
MIN_TRAINING_WEIGHTS = 1 << 16
"""For a smaller layer, oneDNN's planning for each new shape costs more than it saves."""
KEPT_PLANS = 64
"""Enough oneDNN plans for one micro-batch's shapes. The default of 1,024 costs gigabytes."""
MAX_DECODING_TOKENS = 128
REHEARSAL = "TAILRACE_REHEARSE_GPU"
"""With this variable set, a role on a CPU takes the path of a GPU, for tests."""
_VECTOR = 8
_MAP_NORESERVE = 0x4000


class Reading(NamedTuple):
    clock_s: float
    available_s: float
    """The CPU time of this process, and the idle time of the cores that it may use."""


def threads_for(before: Reading, after: Reading, most: int) -> int:
    """One thread per available core, but at least half of `most`: a role's fair share."""
    cores = (after.available_s - before.available_s) / (after.clock_s - before.clock_s)
    return min(most, max(round(cores), math.ceil(most / 2)))


class Threads:
    """Fits torch's CPU threads to the free cores, since threads that share one block each other."""

    def __init__(self, most: int) -> None:
        self._most, self._last = most, _read()
        torch.set_num_threads(most)

    def fit(self) -> None:
        """Adjusts the count. The computing thread calls it often, between pieces of work."""
        if self._most > 1 and time.monotonic() - self._last.clock_s >= WINDOW_S:
            before, self._last = self._last, _read()
            if (count := threads_for(before, self._last, self._most)) != torch.get_num_threads():
                torch.set_num_threads(count)

    def fit_at(self, layers: Iterable[nn.Module]) -> None:
        """Has `fit` called at each of these layers, in the forward pass and in the backward one."""

        def after(_: nn.Module, __: Any, output: Any) -> None:
            self.fit()
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: self.fit())

        for layer in layers if self._most > 1 else ():
            layer.register_forward_hook(after)


def _read() -> Reading:
    own, times = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
    idle = sum(each.idle + each.iowait for core, each in enumerate(times) if core in own)
    return Reading(time.monotonic(), time.process_time() + idle)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Makes a tensor on `device` from a list or an array, without waiting for the device.

    A plain copy to a GPU waits for all the work that is queued there. From pinned memory it is
    queued too, so Python can go on launching kernels.
    """
    host = torch.tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def lazy_zeros(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """On a CPU they take memory only once they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=flags)
    with contextlib.suppress(OSError):
        # A decode step reads all the weights, and large pages spare most of the TLB misses.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def wait_for(device: torch.device) -> None:
    """Returns when the work that this thread has queued on the device is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def limit_memory(device: torch.device, limit: int | None) -> None:
    """Caps this process's GPU memory at `limit` bytes. Call it before making any tensor.

    Torch keeps the memory that it has freed until it runs out itself, which would starve the other
    processes on a GPU. With the cap it runs out, and so releases memory, sooner.
    """
    if device.type != "cuda" or limit is None:
        return
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Tensor sizes vary from batch to batch, so fixed segments would fragment.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)


def release_freed_memory() -> None:
    """Returns the memory that this process has freed, which glibc and torch would keep."""
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)


def speed_up_linear_layers(model: nn.Module, *, few_tokens: bool = False) -> None:
    """Makes a model that computes in fp32 on a CPU multiply by oneDNN, where that is faster.

    torch's own choice, MKL, leaves AVX-512 unused on AMD's processors.
    """
    is_wide = torch.backends.cpu.get_cpu_capability().startswith("AVX" if few_tokens else "AVX512")
    if not (is_wide and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    if not few_tokens:
        # oneDNN's cache and torch's own, each of which reads its variable at the first product.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, str(KEPT_PLANS))
    forward, least = (decoding_linear, 0) if few_tokens else (training_linear, MIN_TRAINING_WEIGHTS)
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= least:
            layer.forward = partial(forward, layer)  # type: ignore[method-assign]


def decoding_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Computes `(W x^T)^T`, without gradients.

    A BLAS copies its right-hand matrix on every call. For a few tokens, copying the weights would
    cost more than the product; this way the tokens are copied instead.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = rows.shape[0]
    if not 0 < count <= MAX_DECODING_TOKENS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    if count > 1 and count % _VECTOR:
        # A whole vector register is faster than a part of one.
        rows = torch.constant_pad_nd(rows, (0, 0, 0, -count % _VECTOR))
    transposed = torch.ops.mkldnn._linear_pointwise(layer.weight, rows, None, "none", [], "")
    outputs: Tensor = transposed.T[:count].contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)


def training_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    product: Any = _Product
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs: Tensor = product.apply(rows, layer.weight).view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


class _Product(torch.autograd.Function):
    """A matrix product whose forward and backward passes both use oneDNN."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        # A frozen layer need not keep its input.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _times(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        return (
            _times(gradient, weight) if ctx.needs_input_grad[0] else None,
            None if rows is None else _times(gradient.T, rows),
        )


def _times(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


def speed_up_embeddings(layer: nn.Module) -> None:
    """Has an unsharded embedding add to the rows of its gradient that a pass has used.

    Autograd would make a whole new table for each pass, and a second one if the head shares it.
    """
    if type(layer) is nn.Embedding and layer.weight.requires_grad and not layer.max_norm:
        layer.forward = partial(_embed, layer)  # type: ignore[method-assign]


def _embed(layer: nn.Embedding, ids: Tensor) -> Tensor:
    weight = layer.weight

    def add(gradient: Tensor) -> None:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        learns = ids != (-1 if layer.padding_idx is None else layer.padding_idx)
        weight.grad.index_add_(0, ids[learns], gradient[learns])

    vectors = nn.functional.embedding(ids, weight.detach())
    if torch.is_grad_enabled():
        vectors.requires_grad_().register_hook(add)
    return vectors.clone()  # A model may change it in place, which a leaf does not allow.


@torch.no_grad()
def fuse_norms(model: nn.Module) -> None:
    """Runs each RMS norm as one kernel instead of eight, unless its formula differs (Gemma's)."""
    agrees: dict[type, bool] = {}
    for norm in model.modules():
        weight, epsilon = getattr(norm, "weight", None), getattr(norm, "variance_epsilon", None)
        if type(norm).__name__.endswith("RMSNorm") and epsilon and weight is not None:
            if type(norm) not in agrees:
                agrees[type(norm)] = _agrees(norm, weight.shape, epsilon)
            if agrees[type(norm)]:
                norm.forward = partial(_norm_forward, norm, epsilon)


def _norm_forward(norm: nn.Module, epsilon: float, inputs: Tensor) -> Tensor:
    weight: Any = norm.weight
    return nn.functional.rms_norm(inputs, weight.shape, weight.to(inputs.dtype), epsilon)


def _agrees(norm: nn.Module, shape: torch.Size, epsilon: float) -> bool:
    inputs, weight = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    try:
        own = torch.func.functional_call(norm, {"weight": weight}, inputs[None])
    except (TypeError, RuntimeError):
        return False
    return torch.allclose(own[0], nn.functional.rms_norm(inputs, shape, weight, epsilon), 1e-4)
