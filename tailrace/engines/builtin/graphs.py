"""Decode steps as CUDA graphs.

A graph is recorded for each of a few numbers of tokens, and a step is padded to the next. It holds
addresses, so each of the two weight buffers has graphs of its own, and a switch copies nothing.
"""

import bisect
import sys

import torch
from torch import Tensor

from tailrace.engines.builtin.paged_cache import PagedCache, TokenAttention
from tailrace.engines.builtin.slot_state import SlotStates, StateMixer
from tailrace.engines.builtin.step import Step
from tailrace.models.adapter import Mixers, PackedInputs
from tailrace.models.decoder import Decoder
from tailrace.models.devices import to_device

PREFILL_TOKENS = 512
"""The largest graph has room for this many prompt tokens, beside one token for every slot."""


class Graphs:
    """Runs the steps that have few tokens, each by replaying a graph."""

    def __init__(
        self, decoder: Decoder, cache: PagedCache, states: SlotStates, attention: TokenAttention
    ) -> None:
        """Must be made before any weights are fetched, since it runs the model as a test."""
        self._decoder, self._cache, self._attention = decoder, cache, attention
        self._states, self._sizes = states, [8, 32, 64, 128]
        self.buffer = 0
        """Identifies the weight buffer that the model points at."""
        while self._sizes[-1] < cache.slots + (0 if states else PREFILL_TOKENS):
            self._sizes += [self._sizes[-1] * 3 // 2, self._sizes[-1] * 2]
        # The rows are tokens, positions, slots and rotary positions.
        self._inputs = torch.zeros(4, self._sizes[-1], dtype=torch.long, device=decoder.device)
        self._inputs[2] = -1
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._recordable = torch.cuda.is_available() and self._never_waits()
        if self._recordable:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self) -> None:
        """Records the graphs of the model's current weight buffer. Call it before any step."""
        for size in reversed(self._sizes) if self._recordable else ():
            graph = torch.cuda.CUDAGraph()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._hidden(size)  # Kernels are compiled and chosen at their first use.
                graph.capture_begin(self._pool)
                self._graphs[self.buffer, size] = graph, self._hidden(size)
                graph.capture_end()
            torch.cuda.current_stream().wait_stream(self._stream)

    def serves(self, step: Step) -> bool:
        """A graph takes each token by itself, which slot states allow only while decoding."""
        if self._states and step.prefills:
            return False
        if any(each.start < each.images[-1].stop for each in step.stretches):
            return False
        return len(step.tokens) <= self._sizes[-1] and step.has_short_prefills

    def hidden(self, step: Step) -> Tensor:
        """Runs a step. The result, `[padded tokens, width]`, is valid until the next call."""
        size = self._sizes[bisect.bisect_left(self._sizes, len(step.tokens))]
        zeros = [0] * (size - len(step.tokens))
        rows = [step.tokens + zeros, step.positions + zeros, step.slots + [-1] * len(zeros)]
        vision, rotary = self._decoder.vision, step.positions
        if vision and step.stretches:
            rotary = vision.positions(rotary, step.stretches).tolist()
        self._inputs[:, :size] = to_device([*rows, rotary + zeros], self._inputs.device)
        if not self._recordable:
            return self._hidden(size)
        graph, hidden = self._graphs[self.buffer, size]
        graph.replay()
        return hidden

    def _hidden(self, size: int) -> Tensor:
        (tokens, positions, slots, rotary), length = self._inputs[:, :size], self._cache.length
        attention = self._attention(self._cache, slots, positions, [length] * size)
        # Padding changes the states of free slots, which their next rows overwrite.
        mixer = StateMixer(
            self._states, attention, positions, min(size, self._states.slots), length
        )
        return self._decoder.hidden(PackedInputs(tokens, rotary), Mixers(mixer, mixer))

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
