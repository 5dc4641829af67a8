"""The model runner, which holds the engine's tensors: the model, its weights and its KV cache."""

import os

import psutil
import torch
from torch import Tensor

from tailrace.core.errors import InputError, RunError
from tailrace.core.records import Sampling, WeightUpdate
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.dataflow.weights.transport import Receiver
from tailrace.engines.builtin import paged_cache
from tailrace.engines.builtin.messages import Draw
from tailrace.engines.builtin.paged_cache import (
    GatherAttention,
    Graphs,
    PagedAttention,
    PagedCache,
    TokenAttention,
)
from tailrace.engines.builtin.sampling import draw
from tailrace.engines.builtin.scheduler import Scheduler, Step
from tailrace.engines.builtin.slot_cache import Shapes, SlotAttention, SlotCache
from tailrace.engines.protocol import EngineSpec, Request
from tailrace.models.adapter import Attention, PackedInputs
from tailrace.models.decoder import Decoder
from tailrace.models.devices import fuse_norms, speed_up_linear_layers, to_device

CACHE_SHARE_OF_MEMORY = 0.4
"""The cache's default share of the memory that the weights and a colocated trainer leave."""
REHEARSAL = "TAILRACE_REHEARSE_GPU"
"""With this variable set, an engine on a CPU takes the path of a GPU, for tests."""
_PROBE_SEQUENCES = 2


def token_attention(device: torch.device, graphs: bool) -> TokenAttention:
    """Chooses how decoding tokens attend to a paged cache: by a kernel, or in plain torch."""
    if graphs and device.type == "cuda":
        # Triton comes only with a torch that is built for GPUs.
        from tailrace.engines.builtin.kernels import KernelAttention

        return KernelAttention
    return GatherAttention


class Runner:
    """Computes the scheduler's steps with one weight buffer while the other receives an update."""

    def __init__(self, spec: EngineSpec) -> None:
        self.version, self._spec = 0, spec
        self._device = torch.device(spec.devices[0])
        self._decoder = Decoder(spec.model, self._device, spec.model.dtype, spec.lora)
        self._paged = self._device.type == "cuda" or REHEARSAL in os.environ
        self._wants_graphs = spec.engine.cuda_graphs and self._paged
        if self._wants_graphs:
            fuse_norms(self._decoder.model)
        self._parameters = self._decoder.parameters()
        layout = layout_of(self._parameters, spec.model.dtype, self._decoder.model_type)
        # Straight from the host into the buffer, so that a GPU never holds a third copy.
        self._serving = FlatWeights.allocate(layout, self._device)
        self._serving.fill(self._parameters)
        self._point_model_at(self._serving)
        self._decoder.model.to(self._device)
        if self._device.type == "cpu" and spec.model.dtype == "float32":
            speed_up_linear_layers(self._decoder.model, training=False)
        self._spare = FlatWeights.allocate(layout, self._device)
        self._spare_version: int | None = None
        self._receiver = Receiver(spec.weights.timeout_s)
        self._graphs: Graphs | None = None
        self._decoder.verify(self._probe)

    def scheduler(self) -> Scheduler:
        """Makes a scheduler whose steps fit this runner's cache."""
        engine, page = self._spec.engine, paged_cache.PAGE if self._paged else 1
        stop_ids = self._spec.model.stop_ids
        return Scheduler(
            engine.max_sequences, engine.prefill_tokens, stop_ids, self.cache_tokens, page
        )

    def run(self, step: Step) -> list[Draw]:
        """Runs the forward pass, and draws a token for each member of each sampled row."""
        logits = self._forward(step)
        uniforms = [[member.draws.random() for member in row.members] for row in step.sampled]
        return draw(logits, [row.sampling for row in step.sampled], uniforms, self._spec.columns)

    def fetch(self, update: WeightUpdate) -> None:
        """Fills the spare buffer. Runs beside `run`, in a thread of its own."""
        self._spare_version = None
        if self._device.type == "cuda":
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

    def _point_model_at(self, weights: FlatWeights) -> None:
        for name, parameter in self._parameters.items():
            parameter.data = weights.tensors[name]

    @torch.inference_mode()
    def _forward(self, step: Step) -> Tensor:
        self.cache.prepare(step)
        if self._graphs and self._graphs.serves(step):
            hidden = self._graphs.hidden(step, self._serving.data.data_ptr())
        else:
            inputs = PackedInputs(*to_device([step.tokens, step.positions], self._device))
            hidden = self._decoder.hidden(inputs, self._attention(step, inputs.positions))
        return self._decoder.logits(hidden[to_device(step.sampled_at, self._device, torch.long)])

    def _attention(self, step: Step, positions: Tensor) -> Attention:
        if isinstance(self.cache, SlotCache):
            return SlotAttention(self.cache, step, positions)
        decode = token_attention(self._device, self._wants_graphs)
        return PagedAttention(self.cache, step, positions, decode)

    @torch.inference_mode()
    def _probe(self, sequences: list[list[int]]) -> Tensor:
        """Makes the cache, prefills all but each sequence's last token, then decodes that one."""
        self._make_cache()
        scheduler = Scheduler(len(sequences), prefill_tokens=64, stop_ids=(), page=paged_cache.PAGE)
        for number, ids in enumerate(sequences):
            scheduler.submit(number, Request(ids[:-1], 2, Sampling(), seed=0))
        step = scheduler.schedule()
        self._forward(step)
        scheduler.advance(step, [(ids[-1], 0.0, {}) for ids in sequences])
        return self._forward(scheduler.schedule())

    def _make_cache(self) -> None:
        engine, model, decoder = self._spec.engine, self._spec.model, self._decoder
        kinds = decoder.adapter.layer_kinds(decoder.model, self._device)
        shapes = {layer: (kind.key, kind.value) for layer, kind in kinds.items()}
        self.cache_tokens = engine.cache_tokens or self._tokens_that_fit(shapes)
        slots = max(engine.max_sequences, _PROBE_SEQUENCES)
        self.cache: SlotCache | PagedCache
        if not self._paged:
            self.cache = SlotCache(shapes, slots, model.longest, self.cache_tokens)
            return
        length = min(model.context, self.cache_tokens)
        self.cache = PagedCache(shapes, slots, length, self.cache_tokens)
        if self._wants_graphs:
            self._graphs = Graphs(decoder, self.cache, token_attention(self._device, True))
            for weights in (self._spare, self._serving):
                self._point_model_at(weights)
                self._graphs.record(weights.data.data_ptr())

    def _tokens_that_fit(self, shapes: Shapes) -> int:
        spec, model = self._spec, self._spec.model
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
        else:
            memory = psutil.virtual_memory().total
        weights = sum(each.nbytes for each in self._decoder.model.parameters())
        memory -= weights + self._spare.data.nbytes + spec.reserved_bytes
        per_token = sum(each.nbytes for pair in shapes.values() for each in pair)
        if (tokens := int(memory * CACHE_SHARE_OF_MEMORY) // per_token) < model.longest:
            raise InputError(
                f"one sequence of {model.longest} tokens needs "
                f"{per_token * model.longest / 2**30:.1f} GiB of KV cache, and weights leave "
                f"{max(memory, 0) / 2**30:.1f} GiB on {self._device}; "
                "lower rollout.max_new_tokens, or take a smaller model"
            )
        # Pages take their memory at once, so no more are made than can be used.
        return min(tokens, model.cache_for(spec.engine.max_sequences)) if self._paged else tokens
