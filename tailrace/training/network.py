"""A policy's model as the trainer and the reference stage run it: whole, or in shards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tailrace.core.plan import PolicyPlan
from tailrace.core.records import ImageRef
from tailrace.core.updates import Probe
from tailrace.engines.probe import image_prompts
from tailrace.models.decoder import Decoder, Trial
from tailrace.models.devices import (
    release_freed_memory,
    speed_up_embeddings,
    speed_up_linear_layers,
)
from tailrace.models.lora import is_transposed, merge, published_name, without_lora
from tailrace.training.attention import FlexTreeAttention, TreeAttention
from tailrace.training.critic.head import ValueHead
from tailrace.training.forward import Scores, packed_logits, scores
from tailrace.training.packing import Pack, Sequence, pack
from tailrace.training.parallel.loading import ShardLoader
from tailrace.training.parallel.mesh import Mesh
from tailrace.training.parallel.sharding import Root, gather, local, shard

T = TypeVar("T")


class Network:
    """Computes the log-probabilities of packed tokens, and hands out the model's weights."""

    def __init__(
        self,
        plan: PolicyPlan,
        mesh: Mesh,
        images: str = "",
        *,
        frozen: bool = False,
        only_values: bool = False,
    ) -> None:
        """Trainable weights are kept in fp32, and the rest in the precision of computation.

        A critic's own network gives `only_values`. Without one, the policy's has the value head.
        """
        train, self._plan, self._mesh = plan.recipe.train, plan, mesh
        self._compute, self._images = getattr(torch, plan.model.dtype), images
        self._attention = FlexTreeAttention if plan.attention == "flex" else TreeAttention
        self.lora = None if frozen else plan.lora
        offload = train.offload_reference if frozen else train.offload_optimizer
        sharded = self._is_sharded = mesh.shards is not None and (mesh.size > 1 or offload)
        dtype = plan.model.dtype if frozen or self.lora else "float32"
        loader = ShardLoader()
        load = loader.build if sharded else None
        torch.manual_seed(plan.recipe.run.seed)  # Every rank must make the same LoRA adapter.
        self.decoder = Decoder(plan.model, mesh.device, dtype, self.lora, images, load=load)
        self._last_logits = partial(
            packed_logits, self.decoder, self._attention, context=mesh.context
        )
        self.value_head = None
        if plan.critic and not frozen and only_values == bool(plan.recipe.critic.name):
            share = 1.0 if only_values else plan.recipe.critic.policy_share
            self.value_head = ValueHead.on(self.decoder, share, only_values)
        self._scores = partial(
            scores,
            self.decoder,
            self._attention,
            mesh,
            plan.recipe,
            value_head=self.value_head,
            with_logprobs=not only_values,
        )
        self.max_tokens = plan.micro_batch_tokens if self.decoder.is_packed else 0
        """The limit for `pack`. On the general path each sequence is a micro-batch of its own."""
        if mesh.device.type == "cpu" and self._compute == torch.float32:
            speed_up_linear_layers(self.decoder.model)
            if not (sharded or frozen):
                speed_up_embeddings(self.decoder.model.get_input_embeddings())
        self._root = Root(self.decoder.model, self.value_head)
        layers = self.decoder.adapter.layers(self.decoder.model)
        if frozen:
            self._root.requires_grad_(False)
        else:
            # A tower has many patches for each token, so its activations are never kept.
            towers = self.decoder.adapter.tower_blocks(self.decoder.model)
            for layer in chain(layers if train.activation_checkpointing else (), *towers):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if sharded:
            for each in self._root.parameters() if dtype != plan.model.dtype else ():
                if not each.requires_grad:
                    each.data = each.data.to(self._compute)  # A frozen tower needs no more.
            shard([*layers, self._root], mesh, self._compute, offload)
            loader.fill(self._root, torch.device("cpu") if offload else mesh.device)
            if plan.model.trains_vision or not self.decoder.is_packed:
                # One rank's micro-batch may have no image, or leave an expert unused.
                root: Any = self._root
                root.set_reduce_scatter_unused_params(True)
        else:
            for parameter in self.decoder.parameters().values():
                parameter.data = parameter.data.float()
            self._root.to(mesh.device)
        with ExitStack() as hooks:
            # In a first pass glibc does not reuse the memory of a layer that was gathered, so it
            # would come to keep twice the whole model.
            for layer in layers if sharded and mesh.device.type == "cpu" else ():
                hooks.enter_context(layer.register_forward_hook(lambda *_: release_freed_memory()))
            self._infer(lambda: self.decoder.verify(self._last_logits))
        if self.value_head and not self.decoder.is_packed:
            # A model that no head can read is refused now, and not in the first step.
            self.infer(next(pack([Sequence.ending_in([0, 0])], 1)))
        self.parameters = self.decoder.parameters()

    def score(self, packed: Pack, with_entropy: bool = False) -> Scores:
        return self._run(lambda: self._scores(packed, with_entropy))

    def infer(self, packed: Pack) -> Scores:
        """The scores without a gradient."""
        return self._infer(lambda: self._scores(packed))

    def logprobs(self, packed: Pack) -> Tensor:
        """The log-probabilities of the trained tokens, without a gradient."""
        return self.infer(packed).logprobs

    def starting_logprobs(self, packed: Pack) -> Tensor:
        """`logprobs` of the starting model. The network must be frozen, or have an adapter."""
        with without_lora(self.decoder.model) if self.lora else nullcontext():
            return self.logprobs(packed)

    def held_tensors(self) -> list[Tensor]:
        """What it keeps between steps: this rank's part of each parameter, and the buffers."""
        return [local(each.detach()) for each in (*self._root.parameters(), *self._root.buffers())]

    def probe(self) -> Probe:
        """Test prompts and their likeliest tokens, to check that an engine has these weights."""
        size = self.decoder.adapter.vocabulary
        ids = [(5 + 37 * index) % size for index in range(min(24, self._plan.model.context - 1))]
        probe = self._probe([ids[:length] for length in range(len(ids), 0, -3)])
        if self._plan.model.processor is None:
            return probe
        prompts, image = self._image_prompts
        return replace(probe, with_image=self._probe(prompts, (image,)))

    @cached_property
    def _image_prompts(self) -> tuple[list[list[int]], ImageRef]:
        return image_prompts(self._plan.model, self._images)

    def _probe(self, prompts: list[list[int]], images: tuple[ImageRef, ...] = ()) -> Probe:
        trials = [Trial(each, images) for each in prompts]
        logprobs = self._infer(lambda: self._last_logits(trials)).log_softmax(-1)
        top = logprobs.topk(min(20, self.decoder.adapter.vocabulary))
        rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        return Probe(prompts, [dict(zip(*row, strict=True)) for row in rows], images)

    def tensors(self, merged: bool) -> dict[str, Tensor]:
        """The trainable parameters, or if `merged` those that they change. May be shards."""
        if not (merged and self.lora):
            return dict(self.parameters)
        named = ((published_name(n), each) for n, each in self.decoder.model.named_parameters())
        return {name: each for name, each in named if name in self.decoder.changing}

    def weights(self, merged: bool, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Gathers `tensors`, in at least this precision. Every rank must read to the end."""
        whole = gather(self.tensors(merged), self._mesh, dtype)
        if not (merged and self.lora):
            return whole
        lora, transposed = self.lora, is_transposed(self.decoder.model)
        adapter = dict(self.weights(False, torch.float32))
        return ((name, merge(name, each, adapter, lora, transposed)) for name, each in whole)

    def _run(self, work: Callable[[], T]) -> T:
        mixed = self._compute != torch.float32
        with torch.autocast(self._mesh.device.type, torch.bfloat16, enabled=mixed):
            result: T = self._root(work)
        return result

    @torch.no_grad()
    def _infer(self, work: Callable[[], T]) -> T:
        result = self._run(work)
        if self._is_sharded:
            # Only a backward pass would free the gathered weights and FSDP's notes of this pass.
            root: Any = self._root
            root.reset_iter_state()
        return result
