"""The size of a run's GPUs, and estimates of the bytes that each role's tensors take on one.

`docs/gpus.md` gives the method, and `make bench-memory` checks it against a trace of a real step.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

import torch

from tailrace.core.plan import EnginePlan, GpuSize, LoraPlan, Memory, ModelPlan, PlanRequest
from tailrace.core.recipe.config import TrainConfig
from tailrace.engines.builtin.paged_cache import GATHER_TOKENS, PAGE
from tailrace.engines.builtin.scheduler import MIN_SCORED_TOKENS
from tailrace.models.adapter import LayerKinds, ModelAdapter
from tailrace.models.decoder import quietly
from tailrace.models.footprint import layer_groups
from tailrace.models.packed.stand_in import stand_in

ASSUMED_GB = 80
_LEARNING_BYTES = 16
"""Bytes per trained parameter: the weight, its gradient and Adam's two moments, all in fp32."""
_ALLOWANCE = 1.02
"""A factor for the small tensors that are not counted one by one."""
_SAMPLING_BYTES = 40
"""The bytes that each logit takes while it is sorted for top-p."""
_SERVER_STATES = 5
"""How many copies of its recurrent states SGLang keeps for a sequence. vLLM keeps fewer."""
_SERVER_PREFILL_TOKENS, _SERVER_GRAPHS = 16_384, 2 << 30
"""What SGLang and vLLM prefill at once, at most, and an allowance for their CUDA graphs."""


def gpu_size(request: PlanRequest, gpus: int) -> tuple[GpuSize, list[str]]:
    """The size to plan for, and warnings. A run never plans for more than its GPUs have."""
    warnings, seen = [], None
    if request.cluster_gpus is not None:
        if request.cluster_gpu_bytes:
            seen = GpuSize(request.cluster_gpu_bytes, "Ray's nodes")
    elif gpus > (visible := torch.cuda.device_count()):
        warnings.append(
            f"planned for cluster.gpus={gpus}, and this machine has {visible}; "
            "whether the engines are installed was not checked"
        )
    elif request.recipe.cluster.launcher == "local":
        sizes = (torch.cuda.get_device_properties(n).total_memory for n in range(gpus))
        seen = GpuSize(min(sizes), "this machine")
    if not (given_gb := request.recipe.cluster.gpu_memory_gb):
        return seen or GpuSize(ASSUMED_GB << 30, "assumed; set cluster.gpu_memory_gb"), warnings
    given = GpuSize(int(given_gb * 2**30), "cluster.gpu_memory_gb")
    if seen is None or seen.bytes >= given.bytes:
        return given, warnings
    # A card has a few percent less than its name says.
    if seen.bytes < 0.9 * given.bytes:
        warnings.append(
            f"cluster.gpu_memory_gb={given_gb:g}, but the GPUs of {seen.source} have "
            f"{seen.bytes / 2**30:.1f} GiB, which a run there plans for"
        )
        return given if request.thorough else seen, warnings
    return seen, warnings


def estimate_memory(
    adapter: ModelAdapter,
    model: ModelPlan,
    lora: LoraPlan | None,
    train: TrainConfig,
    tokens: int,
    entropies: bool = False,
    held: Collection[str] = (),
    teacher: "Sizes | None" = None,
    critic: "Sizes | None" = None,
) -> Memory:
    """Estimates each role's peak for a micro-batch of `tokens`, with or without `entropies`.

    The frozen models that are `held` by the trainer are part of its figure. The others' are those
    of their stages. So is a `critic` of its own; a value head takes too little to count.
    """
    frozen, learning = (sizes_of(adapter, model, each) for each in (None, lora))
    # With LoRA, the reference is the policy without its adapter.
    models = {"reference": None if lora else frozen, "teacher": teacher}
    beside = [each for name in held if (each := models[name])]
    trainer = learning.trainer(train, tokens, entropies, beside, critic)
    return Memory(
        trainer=int(_ALLOWANCE * trainer),
        reference=int(_ALLOWANCE * frozen.stage(train, tokens)),
        teacher=int(_ALLOWANCE * teacher.stage(train, tokens)) if teacher else 0,
        critic=critic.parameters * critic.size if critic else 0,
        weights=frozen.parameters * frozen.size,
        sequence=frozen.cached_token * model.longest + frozen.cached_sequence,
    )


def second_sizes(
    section: str,
    adapters: Mapping[str, ModelAdapter],
    models: Mapping[str, ModelPlan],
    lora: LoraPlan | None = None,
) -> "Sizes | None":
    """The `Sizes` of the second model that this section names, if it names one."""
    return sizes_of(adapters[section], models[section], lora) if section in models else None


def sizes_of(adapter: ModelAdapter, model: ModelPlan, lora: LoraPlan | None = None) -> "Sizes":
    """A model's `Sizes`, cached because fitting a job asks for them many times."""
    facts = model.dtype, model.longest, model.reach, model.path == "fast", model.trains_vision
    return _cached_sizes(adapter, lora, *facts)


class Sizes:
    """The sizes of a model on the meta device, and the peaks of memory that follow from them."""

    def __init__(
        self,
        adapter: ModelAdapter,
        lora: LoraPlan | None,
        dtype: str,
        longest: int,
        reach: int,
        packed: bool,
        vision: bool,
    ) -> None:
        self._lora, self._longest, self._reach = bool(lora), longest, reach
        skeleton, self._layers = adapter.skeleton, layer_groups(adapter, lora, packed)
        self._largest = max(self._layers, key=lambda each: each.parameters)
        self._depth = sum(each.count for each in self._layers)
        self._compute: torch.dtype = getattr(torch, dtype)
        self._width, self._vocabulary = adapter.width, adapter.vocabulary
        ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        self._tied = ends[1] is None or ends[0].weight is ends[1].weight
        in_layers = sum(p.numel() for each in adapter.layers(skeleton) for p in each.parameters())
        self._root: int = sum(each.numel() for each in skeleton.parameters()) - in_layers
        """The parameters outside the layers: embeddings, the last norm and the head."""
        self.size: int = self._compute.itemsize
        self.parameters: int = self._root + sum(e.count * e.parameters for e in self._layers)
        self.learning: int = sum(each.count * each.learning for each in self._layers)
        towers = {p for each in adapter.towers(skeleton).values() for p in each.parameters()}
        self.learning += 0 if lora else self._root - sum(p.numel() for p in towers) * (not vision)
        self._packed, self._tower = packed, _tower_activations(adapter) if vision else 0
        self.cached_token: int = adapter.guess_cached() * self.size
        self.cached_sequence = 0
        """The bytes in the built-in engine's cache of each token, and of each sequence."""
        self._attended_token: int = self.cached_token
        self._recurrent_states = 0
        if packed:
            kinds = layer_kinds(adapter)
            self.cached_token, self.cached_sequence = kinds.cache_bytes(longest, self.size)
            self._attended_token, self._recurrent_states = kinds.cache_bytes(0, self.size)

    def cache_bytes(self, engine: EnginePlan) -> tuple[int, int]:
        """What a token and a sequence take in this engine. A server's windows count as whole."""
        if engine.kind == "builtin":
            return self.cached_token, self.cached_sequence
        return self._attended_token, _SERVER_STATES * self._recurrent_states

    def trainer(
        self,
        train: TrainConfig,
        tokens: int,
        entropies: bool,
        frozen: "Sequence[Sizes]",
        critic: "Sizes | None",
    ) -> int:
        """One rank's share of the state of all its models, and a micro-batch's peak."""
        state, peaks = self._state(train), self._peaks(train, _own(train, tokens), entropies)
        throughout = self._throughout(train, tokens)
        if critic:  # Its backward pass ends before the policy's forward pass begins.
            state += critic._state(train, has_logits=False)
            peak = max(critic._peaks(train, _own(train, tokens), False, has_logits=False))
            peaks.append(peak + critic._throughout(train, tokens) - throughout)
        for each in frozen:
            state += each._resident(train)
            peaks.append(each._scoring(train, tokens) - throughout)  # Before the policy's pass.
        share = state // (train.shard_size or train.ranks)
        return share + throughout + int(max(peaks))

    def _state(self, train: TrainConfig, has_logits: bool = True) -> int:
        """The weights, their gradients and the optimizer's moments, unless they are offloaded."""
        unused = 0 if has_logits or self._tied or self._lora else self._width * self._vocabulary
        learning = self.learning - unused
        state = learning * _LEARNING_BYTES + (self.parameters - learning) * self.size
        return 0 if train.offload_optimizer else state

    def stage(self, train: TrainConfig, tokens: int) -> int:
        """The peak of a stage that holds this model frozen: the reference or the teacher."""
        return self._resident(train) + self._scoring(train, tokens)

    def _resident(self, train: TrainConfig) -> int:
        return 0 if train.offload_reference else self.parameters * self.size

    def _scoring(self, train: TrainConfig, tokens: int) -> int:
        """The peak of a frozen pass, with the weights that it fetches from the host or ranks."""
        fetches = train.offload_reference or train.ranks > 1
        fetched = (2 * self._root + 3 * self._largest.parameters) * fetches
        logits = 8 * min(own := _own(train, tokens), train.logit_chunk_tokens) * self._vocabulary
        return fetched * self.size + self._throughout(train, tokens) + self._inference(own, logits)

    def engine_work(self, engine: EnginePlan) -> int:
        """What a step takes on each of an engine's GPUs, beside the weights and the KV cache."""
        logits = _SAMPLING_BYTES * max(engine.max_sequences, MIN_SCORED_TOKENS) * self._vocabulary
        if engine.kind != "builtin":
            layer = self._inference(_SERVER_PREFILL_TOKENS, 0) // engine.tensor_parallel
            return max(layer, logits) + _SERVER_GRAPHS
        tokens, reach = engine.prefill_tokens + engine.max_sequences, self._reach
        tokens = tokens if self._packed else max(tokens, self._longest)
        gathered = 2 * max(GATHER_TOKENS, reach) * self._attended_token // self._depth
        masks = engine.prefill_tokens * reach * (2 + self.size)
        graphs = self._inference(tokens, 0) if engine.cuda_graphs else 0
        last_pages = 2 * engine.max_sequences * PAGE * self.cached_token  # And copies of them.
        return self._inference(tokens, logits) + gathered + masks + graphs + last_pages

    def _inference(self, tokens: int, logits: int) -> int:
        """The peak of a forward pass without gradients that ends in so many bytes of logits."""
        layer = max(e.footprint(tokens, self._compute, False).inference for e in self._layers)
        stream = tokens * self._width * self.size
        return stream + max(layer, stream + logits)

    def _throughout(self, train: TrainConfig, tokens: int) -> int:
        """The bytes held throughout a micro-batch: positions, rotary tables, and any masks."""
        masks = min(tokens, self._longest) * self.size if train.attention == "blocks" else 0
        # The general path has a sequence's logits whole, and then a copy and two gradients.
        logits: int = 0 if self._packed else 4 * self._longest * self._vocabulary * self.size
        return 1024 * _own(train, tokens) + tokens * (masks + self._tower * self.size) + logits

    def _peaks(
        self, train: TrainConfig, tokens: int, entropies: bool, has_logits: bool = True
    ) -> list[float]:
        """The bytes in use at each moment that can be the fullest, for a rank's own `tokens`."""
        size, sharded = self.size, train.ranks > 1 or train.offload_optimizer
        # One rank computes from its fp32 masters, of which autocast keeps copies for a pass.
        cast = size if size < 4 and not sharded else 0
        stream = tokens * self._width * (size if sharded or self._lora else 4)
        settings = tokens, self._compute, not sharded, train.context_parallel
        footprints = [each.footprint(*settings) for each in self._layers]
        # Blocked attention keeps a copy of its path's keys and values for each block.
        paths = 2 * footprints[0].cached if train.attention == "blocks" else 0
        training = max(each.training for each in footprints)
        inference = max(each.inference for each in footprints)
        if train.activation_checkpointing:
            one, kept = stream, self._depth * stream
            forward = kept + cast * sum(e.count * e.learning_in_matrices for e in self._layers)
        else:
            each_kept = [each.kept + paths for each in footprints]
            kept = sum(e.count * k for e, k in zip(self._layers, each_kept, strict=True))
            one, forward = min(each_kept), kept

        # FSDP2 gathers the root for the whole pass and the layers ahead of their turn, and it
        # reduces each one's gradient in fp32 while the next computes.
        root, layer = (size * sharded * n for n in (self._root, self._largest.parameters))
        reduced = 4 * sharded * self._largest.learning
        shard = sharded / (train.shard_size or train.ranks)
        uploaded = 4 * self._root * shard if train.offload_optimizer else 0

        head = 0 if self._lora else self._width * self._vocabulary
        chunk = has_logits * min(tokens, train.logit_chunk_tokens) * self._vocabulary
        logits, logits_back = (chunk * each for each in ((14, 20) if entropies else (12, 8)))
        ending = root + layer + 4 * tokens * self._width + (2 if self._lora else 3) * stream
        backward = root + has_logits * head * (size if sharded else 4 * self._tied) + kept - one
        in_layer = training + paths + 2 * layer
        embeddings = self._root * (size + 4 + 4 * shard) if sharded else head * (4 + 8 * self._tied)
        head *= has_logits
        return [
            2 * root + 2 * layer + uploaded + stream,  # The first layer is gathered.
            forward - one + root + 2 * layer + stream + max(layer + stream, inference),  # The last.
            forward + ending + cast * head + logits,  # The logits, forward and then backward.
            kept + ending + stream + max(logits_back + head * (size + cast), 3 * head * size),
            backward + in_layer,  # The last layer, backward.
            backward - one + in_layer + reduced,  # The one before, while that is reduced.
            backward + 2 * stream + layer + reduced * (1 + size / 4 + shard),  # The reduction.
            stream + (0 if self._lora else embeddings),  # The embeddings' gradient.
        ]


def _own(train: TrainConfig, tokens: int) -> int:
    """How many of a micro-batch's tokens one rank computes."""
    return -(-tokens // train.context_parallel)


@lru_cache(maxsize=4)
def layer_kinds(adapter: ModelAdapter) -> LayerKinds:
    """How each layer of a model on the fast path mixes tokens."""
    with quietly(), stand_in(adapter, every_layer=True) as model:
        adapter.make_packed(model)
        return adapter.layer_kinds(model, torch.device("cpu"))


def _tower_activations(adapter: ModelAdapter) -> int:
    """The values that a learning tower keeps for each token, if all tokens are of images."""
    config = getattr(adapter.config, "vision_config", None)
    patches = getattr(config, "spatial_merge_size", 4) ** 2
    blocks = sum(map(len, adapter.tower_blocks(adapter.skeleton)))
    # Each block's input, and all that one block computes.
    return int(patches * getattr(config, "hidden_size", 0) * (blocks + 32))


_cached_sizes = lru_cache(maxsize=8)(Sizes)
