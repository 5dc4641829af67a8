"""Model adapters: all that the trainer, the built-in engine and the planner know of architectures.

`ModelAdapter` serves ordinary decoders. For a family that differs, subclass it, override what
differs, and add the class to `ADAPTERS`. `Decoder.verify` checks it against plain `transformers`.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AutoModelForCausalLM,
)

from tailrace.core.errors import InputError, describe
from tailrace.models.config import context_length

ATTENTION_NAME = "tailrace"
_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "sinks", "alibi", "position_bias")


class PackedInputs(NamedTuple):
    """The tokens of many sequences in one row, without padding. Each tensor is `[tokens, ...]`."""

    ids: Tensor
    positions: Tensor
    embeddings: Tensor | None = None
    """If given, the model reads these instead of looking up the ids."""


class Attention(Protocol):
    """Replaces a model's attention. The trainer and the engine each supply their own."""

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        """Takes `[1, heads, tokens, size]` each and returns `[1, tokens, heads, size]`."""


class LayerKind(NamedTuple):
    """What a layer caches for a token (`[heads, size]` each), and how far back it attends."""

    key: Tensor
    value: Tensor
    window: int
    """A token sees itself and at most `window - 1` tokens before it; 0 is no limit."""


class ModelAdapter:
    """Describes, loads and runs a decoder whose layers have full or sliding-window attention."""

    def __init__(self, config: Any) -> None:
        self.config, self.text = config, config.get_text_config()
        self.name = f"{(config.architectures or [type(config).__name__])[0]} ({config.model_type})"
        self._layer_types = set(getattr(self.text, "layer_types", None) or ())
        if reason := self.unsupported():
            raise self.refusal(reason)
        text = self.text
        self.context = context_length(config)
        self.vocabulary: int = text.vocab_size
        self.width: int = text.hidden_size
        self.query_heads: int = text.num_attention_heads
        self.key_heads: int = getattr(text, "num_key_value_heads", None) or self.query_heads
        self.head_size: int = getattr(text, "head_dim", None) or self.width // self.query_heads
        slides = not self._layer_types or "sliding_attention" in self._layer_types
        self.window: int = (getattr(text, "sliding_window", None) or 0) if slides else 0
        self._logit_scale = getattr(text, "logit_scale", None) or 1
        self._logit_scale /= getattr(text, "logits_scaling", None) or 1
        self._logit_cap = getattr(text, "final_logit_softcapping", None)

    def unsupported(self) -> str | None:
        """Why the config alone rules the model out, if it does."""
        config, text = self.config, self.text
        if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return "it is not a decoder-only language model"
        if getattr(config, "quantization_config", None):
            return "its weights are quantized"
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        kinds = self._layer_types - {"full_attention", "sliding_attention"}
        if kinds or getattr(model_class, "_is_stateful", False):
            return f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers"
        if not model_class._supports_attention_backend:
            return "transformers does not declare its attention replaceable"
        if getattr(text, "attn_logit_softcapping", None):
            return "it caps its attention scores"
        rope = getattr(text, "rope_parameters", None) or {}
        for parameters in [rope, *(each for each in rope.values() if isinstance(each, dict))]:
            if (scaling := parameters.get("rope_type")) in ("dynamic", "longrope"):
                return f"its {scaling} position scaling depends on the rest of the batch"
        return None

    def refusal(self, reason: str) -> InputError:
        return InputError(f"model.name: {self.name} is not supported: {reason}")

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device: its modules and shapes, without weights."""
        try:
            with torch.device("meta"):
                return AutoModelForCausalLM.from_config(self.config)
        except Exception as error:
            raise InputError(f"model: its config builds no model: {describe(error)}") from None

    def load(self, folder: str, **options: Any) -> Any:
        """Loads the weights on the host. `options` and the result are as in `from_pretrained`."""
        return AutoModelForCausalLM.from_pretrained(folder, config=self.config, **options)

    def layers(self, model: nn.Module) -> list[nn.Module]:
        """The repeated blocks: the units of sharding, activation checkpointing and LoRA."""
        lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
        return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters())))

    def hidden(self, model: Any, inputs: PackedInputs, attention: Attention) -> Tensor:
        """Runs all of the model but its head, and returns `[tokens, width]`."""
        ids, positions, vectors = inputs
        given = {"input_ids": ids[None]} if vectors is None else {"inputs_embeds": vectors[None]}
        options = {"use_cache": False, "return_dict": True, "tailrace_attention": attention}
        output = model.base_model(**given, position_ids=positions[None], **options)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def head(self, model: Any, hidden: Tensor) -> Tensor:
        """Turns `[tokens, width]` into logits, `[tokens, vocabulary]` in fp32."""
        logits: Tensor = model.get_output_embeddings()(hidden).float()
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        if self._logit_cap:
            logits = torch.tanh(logits / self._logit_cap) * self._logit_cap
        return logits

    def layer_kinds(self, model: Any, device: torch.device) -> dict[int, LayerKind]:
        """Runs one token to find each layer's kind, under the id that `Attention` is given."""
        kinds = {}

        def record(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
        ) -> Tensor:
            kinds[layer] = LayerKind(key[0, :, 0], value[0, :, 0], window)
            return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

        zero = torch.zeros(1, dtype=torch.long, device=device)
        self.hidden(model, PackedInputs(zero, zero), record)
        return kinds

    def guess_activations(self) -> int:
        """A generous count of the values that one layer keeps per token for the backward pass."""
        inner = getattr(self.text, "intermediate_size", None) or 4 * self.width
        experts = getattr(self.text, "num_experts_per_tok", None) or 1
        return 8 * self.width + experts * 3 * (self.width + inner)

    def stored_buffers(self, model: nn.Module) -> dict[str, Tensor]:
        """The tensors of the model's checkpoint that are not parameters."""
        stored = model.state_dict().keys()
        return {name: each for name, each in model.named_buffers() if name in stored}

    @staticmethod
    def checkpoint_tensors(live: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of a live model's tensors, named and split as in its checkpoint files."""
        views = {}
        for name, tensor in live.items():
            stem, _, last = name.rpartition(".")
            # transformers fuses the experts that checkpoints keep apart.
            if stem.endswith(".experts") and last in ("gate_up_proj", "down_proj"):
                parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
                for number, expert in enumerate(tensor):
                    for part, view in zip(parts, expert.chunk(len(parts)), strict=True):
                        views[f"{stem}.{number}.{part}.weight"] = view
            else:
                views[name] = tensor
        return views


ADAPTERS: dict[str, type[ModelAdapter]] = {}
"""The families that need more than `ModelAdapter`, by the `model_type` of their config."""


def adapter_for(config: Any) -> ModelAdapter:
    """The adapter of a model's config. Raises InputError if the model is not supported."""
    return ADAPTERS.get(config.model_type, ModelAdapter)(config)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tailrace_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Passes a layer's attention call on to the `Attention` that `hidden` was given."""
    if attention_mask is not None:
        raise NotImplementedError("it makes an attention mask of its own")
    for name in _UNSUPPORTED_ARGUMENTS:
        if others.get(name) is not None:
            raise NotImplementedError(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tailrace_attention(id(module), query, key, value, scale, sliding_window or 0), None


AttentionInterface.register(ATTENTION_NAME, _attend)
