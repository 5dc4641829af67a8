"""The model runner, which holds the engine's tensors: the model, its weights and its KV cache."""

import gc
import os
import sys
from functools import partial

import torch

from tailrace.core.errors import InputError, RunError
from tailrace.core.processes import available_memory
from tailrace.core.updates import WeightUpdate
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.dataflow.weights.transport import Receiver
from tailrace.engines.builtin.forward import (
    BRANCHING,
    Forward,
    GeneralForward,
    Kernels,
    PackedForward,
    decoded_logits,
    scheduler_for,
)
from tailrace.engines.builtin.kernels import cpu
from tailrace.engines.builtin.kernels.cpu_layers import FusedLayer, fuse_layers
from tailrace.engines.builtin.messages import Draw
from tailrace.engines.builtin.sampling import draw
from tailrace.engines.builtin.scheduler import Scheduler
from tailrace.engines.builtin.speculation import Speculator
from tailrace.engines.builtin.step import Step
from tailrace.engines.protocol import EngineSpec
from tailrace.models.decoder import Decoder
from tailrace.models.devices import (
    REHEARSAL,
    fuse_norms,
    release_freed_memory,
    speed_up_linear_layers,
)

CACHE_SHARE_OF_MEMORY = 0.4
"""The cache's default share of the memory that the weights and a trainer beside them leave."""
SHELF_SHARE_OF_MEMORY = 0.05
"""The share of the host's memory that the windows and states of ended turns may take."""


class Runner:
    """Computes the scheduler's steps with one weight buffer while the other receives an update."""

    _spare: FlatWeights

    def __init__(self, spec: EngineSpec) -> None:
        self.version, self._spec = 0, spec
        self._device = torch.device(spec.devices[0])
        self._decoder = Decoder(spec.model, self._device, spec.model.dtype, spec.lora, spec.images)
        self._as_gpu = self._device.type == "cuda" or REHEARSAL in os.environ
        self._kernels: Kernels = None
        self._fused: list[FusedLayer] = []
        self._parameters = self._decoder.parameters()
        self._spare_version: int | None = None
        self._receiver = Receiver(spec.weights.timeout_s)
        self._place_weights()
        decoder, trials = self._decoder, self._decoder.trials()
        with torch.inference_mode():
            expected = decoder.expected(trials, together=decoder.is_packed)  # Without our kernels.
        if spec.engine.cuda_graphs and self._as_gpu and decoder.is_packed:
            self._kernels = "graphs"
            fuse_norms(decoder.model)
        elif not self._as_gpu and spec.model.dtype == "float32":
            self._speed_up_cpu()
        with torch.inference_mode():
            self.forward: Forward = self._packed() if decoder.is_packed else self._general(expected)
            if decoder.is_packed:
                decoder.verify(partial(decoded_logits, self.forward), expected)
        release_freed_memory()  # That of the weights as they were loaded.

    def scheduler(self) -> Scheduler:
        """Makes a scheduler whose steps fit this runner's cache."""
        engine, stop_ids = self._spec.engine, self._spec.model.stop_ids
        limits = engine.max_sequences, engine.prefill_tokens
        # A rejected draft must leave no trace, and only pages can be cut back.
        can_draft = isinstance(self.forward, PackedForward) and not self.forward.states
        speculator = None
        if engine.speculate and can_draft:
            speculator = Speculator(always=engine.speculate is True)
        return scheduler_for(self.forward, *limits, stop_ids, self.cache_tokens, speculator)

    def run(self, step: Step) -> list[Draw]:
        """Runs the forward pass, and draws a token for each of the step's `uniforms`."""
        with torch.inference_mode():
            logits = self.forward.logits(step)
        places = step.uniforms()
        settings, uniforms = [row.sampling for row, _ in places], [each for _, each in places]
        with_sets = {row.sampling for row in step.sampled for each in row.members if each.with_sets}
        return draw(logits, settings, uniforms, self._spec.columns, with_sets)

    def fetch(self, update: WeightUpdate) -> None:
        """Fills the spare buffer. Runs beside `run`, in a thread of its own."""
        self._spare_version = None
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Or a new thread would open the first GPU too.
            # On the default stream, decoding would queue behind the transfer.
            stream = torch.cuda.Stream(self._device)
            stream.wait_stream(torch.cuda.default_stream(self._device))
            with torch.cuda.stream(stream):
                self._receiver.fetch(update, self._spare)
        else:
            self._receiver.fetch(update, self._spare)
        self._spare_version = update.version

    def switch(self, version: int) -> None:
        if self._spare_version != version:
            raise RunError(f"version {version} cannot be served: it has not wholly arrived")
        self._serving, self._spare = self._spare, self._serving
        self._point_model_at(self._serving)
        self.version, self._spare_version = version, None
        if self.forward.graphs:
            self.forward.graphs.buffer = self._serving.data.data_ptr()
        if self._decoder.vision:
            self._decoder.vision.weights_changed()

    def sleep(self) -> None:
        """Moves the weights to the host, and frees the spare buffer, the cache and the graphs."""
        self._decoder.model.cpu()
        self._spare_version = None
        del self._serving, self._spare
        if self._decoder.is_packed:
            del self.forward
        gc.collect()
        release_freed_memory()

    def wake(self) -> None:
        self._place_weights()
        if self._decoder.is_packed:
            with torch.inference_mode():
                self.forward = self._packed()

    def _speed_up_cpu(self) -> None:
        model, adapter = self._decoder.model, self._decoder.adapter
        speed_up_linear_layers(model, few_tokens=not cpu.library())
        if cpu.library():
            cpu.replace_linear_layers(model)
            self._kernels, self._fused = "cpu", fuse_layers(adapter.layers(model))
        for blocks in adapter.tower_blocks(model):
            speed_up_linear_layers(blocks)  # An image is a large batch.

    def _place_weights(self) -> None:
        layout = layout_of(self._parameters, self._spec.model.dtype)
        # Straight from the host into the buffer, so that a GPU never holds a third copy.
        self._serving = FlatWeights.allocate(layout, self._device)
        self._serving.fill(self._parameters)
        self._point_model_at(self._serving)
        self._decoder.model.to(self._device)
        self._spare = FlatWeights.allocate(layout, self._device)

    def _point_model_at(self, weights: FlatWeights) -> None:
        for name, parameter in self._parameters.items():
            parameter.data = weights.tensors[name]
        for layer in self._fused:
            layer.forget_addresses()

    def _packed(self) -> PackedForward:
        decoder, engine = self._decoder, self._spec.engine
        kinds = decoder.adapter.layer_kinds(decoder.model, self._device)
        sizes = kinds.cache_bytes(decoder.plan.longest, getattr(torch, decoder.plan.dtype).itemsize)
        self.cache_tokens = engine.cache_tokens or self._tokens_that_fit(*sizes)
        # A worker plays twice as many episodes as run, and all may be between two turns.
        fitting = SHELF_SHARE_OF_MEMORY * available_memory() // max(1, sizes[1])
        shelved = min(2 * engine.max_sequences, int(fitting)) * self._spec.has_turns
        room = engine.max_sequences, self.cache_tokens, shelved
        forward = PackedForward(decoder, kinds, *room, self._kernels)
        if forward.graphs:
            for weights in (self._spare, self._serving):
                self._point_model_at(weights)
                forward.graphs.buffer = weights.data.data_ptr()
                forward.graphs.record()
        return forward

    def _general(self, expected: torch.Tensor) -> GeneralForward:
        """With the model's own cache, unless that cannot be branched or gives other results."""
        decoder, spec = self._decoder, self._spec
        per_token = decoder.adapter.guess_cached() * getattr(torch, spec.model.dtype).itemsize
        self.cache_tokens = spec.engine.cache_tokens or self._tokens_that_fit(per_token, 0)
        for forward in (GeneralForward(decoder, each) for each in BRANCHING):
            run = partial(decoded_logits, forward)
            if not (reason := decoder.difference(run, decoder.trials(), expected)):
                return forward
        print(f"decoding without a cache, since with one {reason}", file=sys.stderr)
        return GeneralForward(decoder, None)

    def _tokens_that_fit(self, per_token: int, per_sequence: int) -> int:
        spec, model = self._spec, self._spec.model
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
        else:
            memory = available_memory()
        weights = sum(each.nbytes for each in self._decoder.model.parameters())
        memory -= weights + self._spare.data.nbytes + spec.reserved_bytes
        memory -= per_sequence * spec.engine.max_sequences
        if (tokens := int(memory * CACHE_SHARE_OF_MEMORY) // max(per_token, 1)) < model.longest:
            raise InputError(
                f"one sequence of {model.longest} tokens needs "
                f"{per_token * model.longest / 2**30:.1f} GiB of KV cache, and weights leave "
                f"{max(memory, 0) / 2**30:.1f} GiB on {self._device}; "
                "lower rollout.max_new_tokens or engine.max_sequences, or take a smaller model"
            )
        # On a GPU pages take their memory at once, so no more are made than can be used.
        return min(tokens, model.cache_for(spec.engine.max_sequences)) if self._as_gpu else tokens
