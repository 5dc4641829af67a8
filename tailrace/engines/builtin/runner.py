"""The engine's tensors: the model, its two weight buffers and its cache."""

import psutil
import torch
from torch import Tensor

from tailrace.core.errors import InputError, RunError
from tailrace.core.records import Sampling, WeightUpdate
from tailrace.dataflow.weights.flat import FlatWeights, layout_of
from tailrace.dataflow.weights.receiver import Receiver
from tailrace.engines.builtin.attention import CachedAttention
from tailrace.engines.builtin.cache import KVCache, Shapes
from tailrace.engines.builtin.graphs import Graphs
from tailrace.engines.builtin.linear import speed_up_linear_layers
from tailrace.engines.builtin.norms import fuse_norms
from tailrace.engines.builtin.sampling import Draw, draw
from tailrace.engines.builtin.scheduler import Scheduler, Step
from tailrace.engines.protocol import EngineSpec, Request
from tailrace.models.decoder import Decoder

CACHE_SHARE_OF_MEMORY = 0.5
"""Of what the weights, and a trainer on the same device, leave."""


class Runner:
    def __init__(self, spec: EngineSpec) -> None:
        self.version = 0
        self._device = torch.device(spec.devices[0])
        self._decoder = Decoder(spec.model, self._device, spec.model.dtype, spec.lora)
        self._wants_graphs = spec.engine.cuda_graphs and self._device.type == "cuda"
        if self._wants_graphs:
            fuse_norms(self._decoder.model)
        speed_up_linear_layers(self._decoder.model.to(self._device))
        self._parameters = self._decoder.parameters()
        layout = layout_of(self._parameters, spec.model.dtype)
        self._serving = FlatWeights.allocate(layout, self._device)
        self._serving.fill(self._parameters)
        self._point_model_at(self._serving)
        self._spare = FlatWeights.allocate(layout, self._device)
        self._spare_version: int | None = None
        self._receiver = Receiver(spec.weights.timeout_s)
        self._graphs: Graphs | None = None
        self._decoder.verify(lambda sequences: self._probe(spec, sequences))

    def run(self, step: Step) -> list[Draw]:
        """A token for each member of each sampled row."""
        logits = self._forward(step)
        uniforms = [[member.draws.random() for member in row.members] for row in step.sampled]
        return draw(logits, [row.sampling for row in step.sampled], uniforms)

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
        if self.cache.reserve(max(step.positions) + 1):
            self._record_graphs()
        self.cache.copy(step.copies)
        sampled_at = torch.tensor(step.sampled_at, dtype=torch.long, device=self._device)
        if self._graphs and self._graphs.serves(step):
            hidden = self._graphs.hidden(step, self._serving.data.data_ptr())
        else:
            tokens, positions = torch.tensor([step.tokens, step.positions], device=self._device)
            attention = CachedAttention(self.cache, step, self._device)
            hidden = self._decoder.hidden(tokens, positions, attention)
        return self._decoder.logits(hidden[sampled_at])

    def _record_graphs(self) -> None:
        if self._wants_graphs:
            self._graphs = self._graphs or Graphs(self._decoder, self.cache)
            for weights in (self._spare, self._serving):
                self._point_model_at(weights)
                self._graphs.record(weights.data.data_ptr())

    def _shapes(self) -> Shapes:
        shapes = {}

        def note(layer: int, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
            shapes[layer] = key[0, :, 0], value[0, :, 0]
            return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

        zero = torch.zeros(1, dtype=torch.long, device=self._device)
        self._decoder.hidden(zero, zero, note)  # type: ignore[arg-type]
        return shapes

    @torch.inference_mode()
    def _probe(self, spec: EngineSpec, sequences: list[list[int]]) -> Tensor:
        """Makes the cache, prefills all but each sequence's last token, then decodes that one."""
        shapes = self._shapes()
        self.slots = self._slots_that_fit(spec, shapes)
        self.cache = KVCache(shapes, max(self.slots, len(sequences)), spec.model.longest)
        self._record_graphs()
        scheduler = Scheduler(len(sequences), prefill_tokens=64, stop_ids=())
        for number, ids in enumerate(sequences):
            scheduler.submit(number, Request(ids[:-1], 2, Sampling(), seed=0))
        step = scheduler.schedule()
        self._forward(step)
        scheduler.advance(step, [(ids[-1], 0.0) for ids in sequences])
        return self._forward(scheduler.schedule())

    def _slots_that_fit(self, spec: EngineSpec, shapes: Shapes) -> int:
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
        else:
            memory = psutil.virtual_memory().total
        weights = sum(each.nbytes for each in self._decoder.model.parameters())
        memory -= weights + self._spare.data.nbytes + spec.reserved_bytes
        per_slot = (
            sum(each.nbytes for pair in shapes.values() for each in pair) * spec.model.longest
        )
        slots = int(memory * CACHE_SHARE_OF_MEMORY) // per_slot
        if slots <= 0:
            raise InputError(
                f"one sequence of {spec.model.longest} tokens needs {per_slot / 2**30:.1f} GiB of "
                f"KV cache, and weights leave {max(memory, 0) / 2**30:.1f} GiB on {self._device}; "
                "lower rollout.max_new_tokens, or take a smaller model"
            )
        return min(spec.engine.max_sequences, slots)
