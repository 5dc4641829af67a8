"""Steps as CUDA graphs. Launched from Python, a step's thousand kernels leave the GPU mostly idle.

A graph is recorded for each of a few numbers of tokens, and a step is padded to the next. It holds
addresses, so each of the two weight buffers has graphs of its own, and a switch copies nothing.
"""

import bisect
import sys

import torch
from torch import Tensor

from tailrace.engines.builtin.cache import KVCache
from tailrace.engines.builtin.scheduler import Copy, Step
from tailrace.models.decoder import Decoder

PREFILL_TOKENS = 512
"""The largest graph has room for so many beside a token of every slot."""
MAX_PREFILL_READS = 1 << 20
"""The kernel reads a history once for each token, so beyond this plain attention is faster."""


def donors_are_ready(step: Step) -> bool:
    """What a donor computes in this very step can only be copied layer by layer."""
    held = dict(enumerate(step.positions[: step.decoding]))
    held |= {each.slot: each.start for each in step.prefills}
    lent = ((each.donor, each.start) for each in step.prefills if each.donor is not None)
    return all(length <= held.get(donor, length) for donor, length in lent)


class Graphs:
    def __init__(self, decoder: Decoder, cache: KVCache) -> None:
        """Made before any fetch, which its trial of the model would disturb."""
        self._decoder, self._cache = decoder, cache
        self._sizes = [8, 32, 64, 128]
        while self._sizes[-1] < cache.slots + PREFILL_TOKENS:
            self._sizes += [self._sizes[-1] * 3 // 2, self._sizes[-1] * 2]
        # The rows are tokens, positions and slots.
        self._inputs = torch.zeros(3, self._sizes[-1], dtype=torch.long, device=decoder.device)
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._recordable = self._never_waits()

    def record(self, buffer: int) -> None:
        """For the present cache, and the weights that the model points at, named `buffer`."""
        self._inputs[2] = -1
        for size in reversed(self._sizes) if self._recordable else ():
            graph = torch.cuda.CUDAGraph()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._hidden(size)  # Kernels are compiled and chosen at their first use.
                # Another thread may be fetching weights.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                self._graphs[buffer, size] = graph, self._hidden(size)
                graph.capture_end()
            torch.cuda.current_stream().wait_stream(self._stream)

    def serves(self, step: Step) -> bool:
        short = sum(step.positions[step.decoding :]) <= MAX_PREFILL_READS
        return len(step.tokens) <= self._sizes[-1] and short and donors_are_ready(step)

    def hidden(self, step: Step, buffer: int) -> Tensor:
        """`[at least the step's tokens, width]`, valid until the next call."""
        slots = list(range(step.decoding))
        for each in step.prefills:
            if each.donor is not None:
                self._cache.copy([Copy(each.donor, each.slot, each.start)])
            slots += [each.slot] * (each.stop - each.start)
        size = self._sizes[bisect.bisect_left(self._sizes, len(slots))]
        zeros = [0] * (size - len(slots))
        rows = [step.tokens + zeros, step.positions + zeros, slots + [-1] * len(zeros)]
        self._inputs[:, :size] = torch.tensor(rows)
        if not self._recordable:
            return self._hidden(len(slots))
        graph, hidden = self._graphs[buffer, size]
        graph.replay()
        return hidden

    def _hidden(self, size: int) -> Tensor:
        # Triton comes only with a torch that is built for GPUs.
        from tailrace.engines.builtin.kernels import KernelAttention

        tokens, positions, slots = self._inputs[:, :size]
        attention = KernelAttention(self._cache, slots, positions)
        return self._decoder.hidden(tokens, positions, attention)

    def _never_waits(self) -> bool:
        """A model that reads a value back, as some routers and rotary embeddings do, has none."""
        self._inputs[2] = -1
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
