"""Attention over pages: in plain torch, in C, and by the Triton kernels, which a CPU interprets."""

import os
import subprocess
import sys

import pytest
import torch

from tailrace.engines.builtin import paged_cache
from tailrace.engines.builtin.kernels import cpu
from tailrace.engines.builtin.paged_cache import PAGE, PagedCache
from tailrace.models.packed.attention import Scoring
from tests.support.gpu import DEVICE, ON_GPU, load_kernels

pytestmark = pytest.mark.gpu
# The interpreter's bf16 is wrong.
HALF = torch.bfloat16 if ON_GPU else torch.float16


@pytest.mark.parametrize(("window", "cap", "has_sinks"), [(0, 0, False), (100, 1.5, True)])
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [
        *((kind, torch.float32, 1e-5) for kind in ("kernels", "torch", *["c"] * (not ON_GPU))),
        *((kind, HALF, 3e-2) for kind in ("kernels", "torch")),
    ],
)
def test_each_token_attends_to_its_own_history(
    monkeypatch, kind, window, cap, has_sinks, dtype, tolerance
):
    make = cpu.KernelAttention if kind == "c" else paged_cache.GatherAttention
    monkeypatch.setattr(paged_cache, "GATHER_TOKENS", 200)
    if kind == "kernels":
        make = load_kernels(monkeypatch).KernelAttention
    torch.manual_seed(0)
    places = [
        (2, 1999),
        (0, 0),
        (1, 64),
        (1, 65),
        (3 if kind == "c" else -1, 0),
    ]  # A CPU never pads.
    shapes = ((6, 27), (2, 27), (2, 213)) if kind == "c" else ((6, 24), (2, 24), (2, 40))
    query, key, value = (torch.randn(1, h, 5, size).to(DEVICE, dtype) for h, size in shapes)
    cache = PagedCache(
        {0: (key[0, :, 0], value[0, :, 0])}, slots=3, length=2000, tokens=6000, device=key.device
    )
    cache.table[:3] = 1 + torch.randperm(6000 // PAGE).view(3, -1)
    stored = [each.normal_().clone() for each in cache.layers[0]]
    slots, positions = torch.tensor(places, device=DEVICE).T.contiguous()
    attention = make(cache, slots, positions, [position + 1 for _, position in places])
    sinks = torch.randn(6, device=DEVICE) + 3 if has_sinks else None
    output = attention(0, query, key, value, Scoring(0.3, window, cap, sinks))[0]

    for n, (slot, position) in enumerate(places[:-1]):
        for old, new in zip(stored, (key, value), strict=True):
            old[cache.table[slot, position // PAGE], :, position % PAGE] = new[0, :, n]
        seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
        k, v = (
            each[cache.table[slot]]
            .transpose(1, 2)
            .flatten(0, 1)[seen]
            .float()
            .repeat_interleave(3, 1)
            for each in stored
        )
        scores = 0.3 * (k * query[0, :, n]).sum(-1, keepdim=True)
        scores = cap * (scores / cap).tanh() if cap else scores
        odds = torch.cat([scores, sinks[None, :, None]] if has_sinks else [scores]).softmax(0)[
            : len(v)
        ]
        torch.testing.assert_close(output[n].float(), (odds * v).sum(0), atol=tolerance, rtol=0)
    assert output[-1].isfinite().all()
    for old, new in zip(stored, cache.layers[0], strict=True):
        assert torch.equal(old[1:], new[1:])


_COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type
from tailrace.engines.builtin.kernels import gpu as kernels
from tailrace.engines.builtin.paged_cache import PagedCache
from tailrace.models.packed.attention import Scoring

class Compiling:
    "Compiles a kernel for the arguments of its launch, in place of running it."
    def __init__(self, kernel):
        self.kernel = kernel
    def __getitem__(self, grid):
        return self
    def __call__(self, *arguments):
        given = list(zip(self.kernel.params, arguments, strict=True))
        fixed = {p.name: value for p, value in given if p.is_constexpr}
        types = {p.name: "constexpr" if p.is_constexpr else mangle_type(v) for p, v in given}
        source = triton.compiler.ASTSource(self.kernel, types, fixed)
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        print(len(built.asm["cubin"]), built.metadata.shared)

for name in ("_store", "_attend", "_join"):
    setattr(kernels, name, Compiling(getattr(kernels, name)))
half = torch.bfloat16
for dtype, heads, size in ((half, 16, 128), (half, 8, 256), (torch.float32, 4, 24)):
    query, key = (torch.zeros(1, each, 3, size, dtype=dtype) for each in (heads, 2))
    cache = PagedCache({0: (key[0, :, 0],) * 2}, slots=3, length=64, tokens=64, device=key.device)
    scoring = Scoring(0.1, 0, 50.0, query[0, :, 0, 0]) if size == 256 else Scoring(0.1)
    attention = kernels.KernelAttention(cache, *torch.zeros(2, 3, dtype=torch.long))
    attention(0, query, key, key, scoring)
"""


def test_the_kernels_compile_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", _COMPILE], env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    built = [tuple(map(int, line.split())) for line in done.stdout.splitlines()]
    assert len(built) == 9
    # Cards smaller than an H100 have 99 KiB of shared memory.
    assert all(code > 0 and shared <= 99 << 10 for code, shared in built)
