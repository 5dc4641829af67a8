"""Model adapters: all that the trainer, the built-in engine and the planner know of architectures.

`ModelAdapter` serves any decoder. To bring a family onto the fast path, subclass it, override what
differs, and add the class to `ADAPTERS`. `Decoder.difference` checks it against `transformers`.
"""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from tailrace.core.errors import InputError, describe
from tailrace.models.config import auto_class, context_length
from tailrace.models.packed.attention import ATTENTION_NAME, Attention, Scoring
from tailrace.models.packed.delta_net import Recurrence, replace_delta_nets
from tailrace.models.packed.delta_rule import DeltaInputs


class PackedInputs(NamedTuple):
    """The tokens of many sequences in one row, without padding."""

    ids: Tensor
    positions: Tensor
    """`[tokens]`, or `[axes, tokens]` where a model lays out images on a grid."""
    embeddings: Tensor | None = None
    """If given, these replace the embeddings of the ids."""
    keywords: Mapping[str, Any] | None = None

    def take(self, rows: Tensor) -> "PackedInputs":
        """The inputs of these tokens alone."""
        embeddings, keywords = None if self.embeddings is None else self.embeddings[rows], None
        if self.keywords:  # Qwen3-VL's further embeddings have a row for each token of an image.
            shown = self.keywords["visual_pos_masks"][0]
            own = (shown.cumsum(0) - 1)[rows][shown[rows]]
            deeper = [each[own] for each in self.keywords["deepstack_visual_embeds"]]
            keywords = {"visual_pos_masks": shown[None, rows], "deepstack_visual_embeds": deeper}
        return PackedInputs(self.ids[rows], self.positions[..., rows], embeddings, keywords)


class Mixers(NamedTuple):
    """The replacements for the layers through which one token sees others."""

    attention: Attention
    recurrence: Recurrence


class LayerKinds:
    """What each layer caches, by the id that the `Mixers` are given. As both, it takes notes."""

    def __init__(self) -> None:
        self.attending: dict[int, tuple[Tensor, Tensor]] = {}
        """One token's key and value, `[heads, size]` each."""
        self.windows: dict[int, int] = {}
        self.query_heads: set[int] = set()
        self.recurrent: dict[int, list[Tensor]] = {}
        """One sequence's two states."""

    def sliding(self, longest: int) -> dict[int, int]:
        """The windows that are shorter than a run's sequences. Their layers cache only so much."""
        return {layer: window for layer, window in self.windows.items() if 0 < window < longest}

    def cache_bytes(self, longest: int, size: int) -> tuple[int, int]:
        """What a cache of `size` bytes a value takes for each token, and for each sequence."""
        counts = {layer: k.numel() + v.numel() for layer, (k, v) in self.attending.items()}
        fixed = sum(counts.pop(layer) * window for layer, window in self.sliding(longest).items())
        states = sum(
            size * last.numel() + matrix.nbytes for last, matrix in self.recurrent.values()
        )
        return size * sum(counts.values()), size * fixed + states

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        if layer in self.attending:
            raise NotImplementedError("one of its layers attends twice")
        self.attending[layer], self.windows[layer] = (key[0, :, 0], value[0, :, 0]), scoring.window
        self.query_heads.add(query.shape[1])
        return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        self.recurrent[layer] = [inputs.expand(len(weight) - 1, -1)]
        return inputs

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        shape = *inputs.key.shape[1:], inputs.value.shape[-1]
        self.recurrent[layer].append(inputs.decay.new_zeros(()).expand(shape))
        return inputs.value


class Unfilled(TorchFunctionMode):
    """Draws no random values for meta tensors. They keep none, yet it is most of a build's time."""

    _FILLS = ("kaiming_uniform_", "normal_", "uniform_")
    """By name, since `transformers` replaces the functions of `nn.init` at times."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fills = getattr(func, "__name__", None) in self._FILLS
        if fills and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return func(*args, **kwargs or {})


class ModelAdapter:
    """Describes and loads a decoder, with any vision tower, and runs it on packed tokens."""

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        self.config, self.text = config, config.get_text_config()
        self.trust_remote_code = trust_remote_code
        self.name = f"{(config.architectures or [type(config).__name__])[0]} ({config.model_type})"
        if reason := self.unsupported():
            raise self.refusal(reason)
        self.context = context_length(config)
        self.vocabulary: int = self.text.vocab_size
        self.width: int = self.setting("hidden_size") or 1
        self.query_heads: int = self.setting("num_attention_heads") or 1
        self.key_heads: int = self.setting("num_key_value_heads") or self.query_heads
        self.head_size: int = self.setting("head_dim") or self.width // self.query_heads
        self._logit_scale = self.setting("logit_scale") or 1
        self._logit_scale /= self.setting("logits_scaling") or 1
        self._has_layer_embeddings = bool(self.setting("hidden_size_per_layer_input"))
        """Gemma 4's small models look up the ids in every layer."""
        self._logit_cap = self.setting("final_logit_softcapping")

    def setting(self, name: str) -> Any:
        """A number from the language model's config, or None. Single layers may have others."""
        value = vars(self.text).get(self.text.attribute_map.get(name, name))
        if isinstance(getattr(type(self.text), name, None), property):
            value = getattr(self.text, name)
        return max(value) if isinstance(value, list | tuple) else value

    def unsupported(self) -> str | None:
        """Why the config alone rules the model out, if it does."""
        config = self.config
        if config.is_encoder_decoder or not auto_class(config) or not self.setting("vocab_size"):
            return "it is not a decoder-only language model"
        if getattr(config, "quantization_config", None):
            return "its weights are quantized; name a copy in bfloat16"
        return None

    def refusal(self, reason: str) -> InputError:
        return InputError(f"model.name: {self.name} is not supported: {reason}")

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device: its modules and shapes, without weights."""
        return self.build()

    def build(self) -> Any:
        """A new skeleton, in fp32."""
        options = {"dtype": torch.float32, "trust_remote_code": self.trust_remote_code}
        try:
            with torch.device("meta"), Unfilled():
                return auto_class(self.config).from_config(copy.deepcopy(self.config), **options)
        except Exception as error:
            raise InputError(f"model: its config builds no model: {describe(error)}") from None

    def load(self, folder: str, **options: Any) -> Any:
        """Loads the weights on the host. `options` and the result are as in `from_pretrained`."""
        options |= {"config": self.config, "trust_remote_code": self.trust_remote_code}
        with Unfilled():
            return auto_class(self.config).from_pretrained(folder, **options)

    def text_model(self, model: Any) -> Any:
        """The language model without its head: the innermost model that has the embeddings."""
        embeddings = model.get_input_embeddings()
        models = (each for each in model.modules() if isinstance(each, PreTrainedModel))
        return [each for each in models if embeddings in each.modules()][-1]

    def towers(self, model: Any) -> dict[str, nn.Module]:
        """By name, the parts of a multimodal model outside its language model and head."""
        if self.text is self.config:
            return {}
        own = {self.text_model(model), model.get_output_embeddings()}
        inside = {each for part in own if part for each in part.modules()}
        named = model.named_modules()
        return {name: each for name, each in named if inside.isdisjoint(each.modules())}

    def tower_blocks(self, model: Any) -> list[nn.ModuleList]:
        towers = self.towers(model).values()
        lists = [each for each in towers if isinstance(each, nn.ModuleList) and len(each)]
        return [max(lists, key=_parameter_count)] if lists else []

    def layers(self, model: Any) -> list[nn.Module]:
        """The repeated blocks: the units of sharding, activation checkpointing and LoRA."""
        text_model = self.text_model(model)
        lists = (each for each in text_model.modules() if isinstance(each, nn.ModuleList))
        largest = max(lists, key=_parameter_count, default=None)
        return list(largest or [text_model])

    def make_packed(self, model: Any) -> None:
        """Replaces the layers that mix tokens, as `hidden` needs."""
        replace_delta_nets(text_model := self.text_model(model))
        self.use_attention(text_model, ATTENTION_NAME)
        vars(model)["tailrace_text_model"] = text_model  # Not as a second submodule.

    def use_attention(self, text_model: Any, name: str) -> None:
        # Not `set_attn_implementation`, which warns if it cannot act: the comparison tells that.
        text_model.config._attn_implementation_internal = name

    def hidden(self, model: Any, inputs: PackedInputs, mixers: Mixers) -> Tensor:
        """Runs the language model without its head, and returns `[tokens, width]`."""
        ids, positions, vectors, keywords = inputs
        given = {"input_ids": ids[None]} if vectors is None else {"inputs_embeds": vectors[None]}
        if vectors is not None and self._has_layer_embeddings:
            given["per_layer_inputs"] = model.tailrace_text_model.get_per_layer_inputs(
                ids[None], None
            )
        output = model.tailrace_text_model(
            **given,
            **keywords or {},
            position_ids=positions.unsqueeze(-2),
            use_cache=False,
            return_dict=True,
            tailrace_attention=mixers.attention,
            tailrace_recurrence=mixers.recurrence,
        )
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

    def layer_kinds(self, model: Any, device: torch.device) -> LayerKinds:
        """Runs one token to find what each layer caches."""
        kinds, zero = LayerKinds(), torch.zeros(1, dtype=torch.long, device=device)
        self.hidden(model, PackedInputs(zero, zero), Mixers(kinds, kinds))
        if not kinds.attending and not kinds.recurrent:
            raise NotImplementedError("none of its layers can be replaced")
        return kinds

    def guess_activations(self) -> int:
        """A generous count of the values that one layer keeps per token for the backward pass."""
        inner = self.setting("intermediate_size") or 4 * self.width
        experts = self.setting("num_experts_per_tok") or 1
        return 8 * self.width + experts * 3 * (self.width + inner)

    def guess_cached(self) -> int:
        """A count of the values that a cache holds for a token, as if every layer attended."""
        return 2 * len(self.layers(self.skeleton)) * self.key_heads * self.head_size

    def stored_buffers(self, model: nn.Module) -> dict[str, Tensor]:
        """The tensors of the model's checkpoint that are not parameters."""
        stored = model.state_dict().keys()
        return {name: each for name, each in model.named_buffers() if name in stored}


ADAPTERS: dict[str, type[ModelAdapter]] = {}
"""The families that need more than `ModelAdapter`, by the `model_type` of their config."""


def adapter_for(config: Any, trust_remote_code: bool = False) -> ModelAdapter:
    """The adapter of a model's config. Raises InputError if the model is not supported."""
    return ADAPTERS.get(config.model_type, ModelAdapter)(config, trust_remote_code)


def _parameter_count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


class _Reached(Exception):
    """Ends a forward pass at a module, with that module's arguments."""


def arguments_of(module: nn.Module, call: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
    """Runs `call` until it calls the module, and returns those arguments and keywords."""

    def stop(_: nn.Module, *arguments: Any) -> None:
        raise _Reached(*arguments)

    with module.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            call()
        except _Reached as reached:
            return reached.args[0], reached.args[1]
    raise NotImplementedError(f"it does not call its {type(module).__name__}")
