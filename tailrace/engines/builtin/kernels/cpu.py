"""Compiling and calling the kernels of `cpu.c`: products of few tokens, and paged attention."""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tailrace.core.errors import describe, shorten
from tailrace.engines.builtin.paged_cache import PAGE, PagedCache
from tailrace.models.packed.attention import Scoring

MAX_TOKENS = 256
"""For more, a BLAS is faster."""
_SOURCE = Path(__file__).with_name("cpu.c")
_FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fopenmp",
    "-shared",
    "-fPIC",
    "-lm",
    f"-DPAGE={PAGE}",
)
_INSTRUCTIONS = {"AVX2": ("-mavx2", "-mfma"), "AVX512": ("-mavx512f", "-mavx512vl", "-mfma")}


def structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Address, _Count, _Number = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double
Linear = structure(weight=_Address, bias=_Address, outputs=_Count, inputs=_Count)
Norm = structure(weight=_Address, epsilon=_Number)
Places = structure(
    table=_Address, slots=_Address, positions=_Address, table_width=_Count, tokens=_Count
)
Heads = structure(
    **dict.fromkeys(("keys", "values", "sinks"), _Address),
    **dict.fromkeys(("heads", "query_heads", "key_size", "value_size", "window"), _Count),
    **dict.fromkeys(("scale", "cap"), _Number),
)


def library() -> ctypes.CDLL | None:
    return None if isinstance(loaded := _load(), str) else loaded


def obstacle() -> str | None:
    """Why there are no kernels, if there are none."""
    return loaded if isinstance(loaded := _load(), str) else None


@functools.cache
def _load() -> ctypes.CDLL | str:
    try:
        # From memory, since a folder may forbid running what is in it.
        with open(os.memfd_create("tailrace-kernels"), "wb", closefd=False) as file:
            file.write(_binary())
        return ctypes.CDLL(f"/proc/self/fd/{file.name}")
    except subprocess.CalledProcessError as error:
        return f"gcc cannot compile them: {shorten(error.stderr.strip(), 200)}"
    except OSError as error:
        return "gcc is not installed" if error.filename == "gcc" else describe(error)


def _binary() -> bytes:
    """Compiles the kernels, unless the cache has them whole. There their digest follows them."""
    flags = *_FLAGS, *_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())
    built_from = _SOURCE.read_text(), flags, platform.machine(), platform.libc_ver()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    path = Path(caches, "tailrace", f"kernels-{sha256(repr(built_from).encode()).hexdigest()[:32]}")
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(binary := stored[:-32]).digest() == stored[-32:]:
            return binary
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", str(_SOURCE), *flags, "-o", f"{folder}/kernels"]
        subprocess.run(command, check=True, capture_output=True, text=True)
        binary = Path(command[-1]).read_bytes()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(binary + sha256(binary).digest())
    return binary


def call(name: str, *arguments: Any) -> None:
    """Calls a kernel on torch's threads. Each tensor must be contiguous, in fp32 and on the CPU."""
    values = (
        _Address(each.data_ptr())
        if isinstance(each, Tensor)
        else (_Count(each) if isinstance(each, int) else ctypes.byref(each))
        for each in arguments
    )
    getattr(library(), name)(torch.get_num_threads(), *values)


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
    return tensor.data_ptr()


def linear_of(layer: nn.Linear) -> Any:
    return Linear(address(layer.weight), address(layer.bias), *layer.weight.shape)


def replace_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = functools.partial(_linear, layer, layer.forward)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, for_many: Any, inputs: Tensor) -> Any:
    (outputs, width), weight = layer.weight.shape, layer.weight
    fits = inputs.dtype == weight.dtype == torch.float32 and inputs.shape[-1] == width
    if not (fits and 0 < inputs.numel() <= MAX_TOKENS * width and weight.is_contiguous()):
        return for_many(inputs)
    result = inputs.new_empty(*inputs.shape[:-1], outputs)
    call("linear", linear_of(layer), inputs.contiguous(), inputs.numel() // width, result)
    return result


class KernelAttention:
    """Attends each token over its slot's history, reading the pages where they lie."""

    def __init__(self, cache: PagedCache, slots: Tensor, positions: Tensor, *_: object) -> None:
        self._cache, self._held = cache, (slots, positions)
        tensors = cache.table, slots, positions
        self.places = Places(*map(Tensor.data_ptr, tensors), cache.table.shape[1], len(slots))

    def heads(self, layer: int, query_heads: int, scoring: Scoring) -> Any:
        keys, values = self._cache.layers[layer]
        sizes = keys.shape[1], query_heads, keys.shape[3], values.shape[3], scoring.window
        tensors = keys, values, scoring.sinks
        return Heads(*map(address, tensors), *sizes, scoring.scale, scoring.cap)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        heads = self.heads(layer, query.shape[1], scoring)
        inputs = [each[0].transpose(0, 1).float().contiguous() for each in (query, key, value)]
        output = inputs[0].new_empty(1, *inputs[0].shape[:2], value.shape[-1])
        call("attend", heads, self.places, *inputs, output)
        return output
