"""Decode steps as CUDA graphs, since launching a thousand kernels from Python idles the GPU.

A graph is recorded for each of a few numbers of tokens, and a step is padded to the next. It holds
addresses, so each of the two weight buffers has graphs of its own, and a switch copies nothing.
"""

import bisect
import sys

import torch
from torch import Tensor

from tailrace.engines.builtin.paged_cache import PagedCache, TokenAttention
from tailrace.engines.builtin.scheduler import Step
from tailrace.models.adapter import PackedInputs
from tailrace.models.decoder import Decoder
from tailrace.models.devices import to_device

PREFILL_TOKENS = 512
"""The largest graph has room for this many prompt tokens, beside one token for every slot."""
MAX_PREFILL_READS = 1 << 20
"""The kernel reads a history once for each token, so beyond this plain attention is faster."""


class Graphs:
    """Runs the steps that have few tokens, each by replaying a graph."""

    def __init__(self, decoder: Decoder, cache: PagedCache, attention: TokenAttention) -> None:
        """Must be made before any weights are fetched, since it runs the model as a test."""
        self._decoder, self._cache, self._attention = decoder, cache, attention
        self._sizes = [8, 32, 64, 128]
        while self._sizes[-1] < cache.slots + PREFILL_TOKENS:
            self._sizes += [self._sizes[-1] * 3 // 2, self._sizes[-1] * 2]
        # The rows are tokens, positions and slots.
        self._inputs = torch.zeros(3, self._sizes[-1], dtype=torch.long, device=decoder.device)
        self._inputs[2] = -1
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._recordable = torch.cuda.is_available() and self._never_waits()
        if self._recordable:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, buffer: int) -> None:
        """Records the graphs of the model's current weight buffer. Call it before any step."""
        for size in reversed(self._sizes) if self._recordable else ():
            graph = torch.cuda.CUDAGraph()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._hidden(size)  # Kernels are compiled and chosen at their first use.
                graph.capture_begin(self._pool)
                self._graphs[buffer, size] = graph, self._hidden(size)
                graph.capture_end()
            torch.cuda.current_stream().wait_stream(self._stream)

    def serves(self, step: Step) -> bool:
        short = sum(step.positions[step.decoding :]) <= MAX_PREFILL_READS
        return len(step.tokens) <= self._sizes[-1] and short

    def hidden(self, step: Step, buffer: int) -> Tensor:
        """Runs a step. The result, `[padded tokens, width]`, is valid until the next call."""
        size = self._sizes[bisect.bisect_left(self._sizes, len(step.tokens))]
        zeros = [0] * (size - len(step.tokens))
        rows = [step.tokens + zeros, step.positions + zeros, step.slots + [-1] * len(zeros)]
        self._inputs[:, :size] = to_device(rows, self._inputs.device)
        if not self._recordable:
            return self._hidden(size)
        graph, hidden = self._graphs[buffer, size]
        graph.replay()
        return hidden

    def _hidden(self, size: int) -> Tensor:
        tokens, positions, slots = self._inputs[:, :size]
        attention = self._attention(self._cache, slots, positions, [self._cache.length] * size)
        return self._decoder.hidden(PackedInputs(tokens, positions), attention)

    def _never_waits(self) -> bool:
        """Whether the model never reads a value back, as some routers and rotary embeddings do."""
        self._hidden(self._sizes[0])
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._hidden(self._sizes[0])
        except RuntimeError as error:
            print(f"decoding without CUDA graphs, since the model {error}", file=sys.stderr)
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return True
