"""A `transformers` model whose attention is supplied by the caller.

The engine attends over its KV cache and the trainer over a tree of packed tokens. Everything
else is the model's own code. Tokens of many sequences go in as one row without padding.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from tailrace.core.errors import InputError, describe
from tailrace.core.plan import LoraPlan, ModelPlan
from tailrace.models.description import load_config, refusal
from tailrace.models.lora import add_adapter, published_name

ATTENTION_NAME = "tailrace"
_UNSERVED_ARGUMENTS = ("softcap", "s_aux", "sinks", "alibi", "position_bias")


class Attention(Protocol):
    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        """Takes `[1, heads, tokens, size]` each and returns `[1, tokens, heads, size]`.

        A token sees itself and at most `window - 1` before it; 0 is no limit.
        """


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """One sequence of `[heads, tokens, size]`, with a mask to add, to `[tokens, heads, size]`."""
    # The fused CUDA kernel takes a mask only with equal numbers of heads. So the key heads stand
    # as a batch, each expanded, without a copy, over the query heads that share it.
    grouped = query.unflatten(0, (key.shape[0], -1))
    key, value = (each[:, None].expand(-1, grouped.shape[1], -1, -1) for each in (key, value))
    output = nn.functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)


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
    if attention_mask is not None:
        raise NotImplementedError("it makes an attention mask of its own")
    for name in _UNSERVED_ARGUMENTS:
        if others.get(name) is not None:
            raise NotImplementedError(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tailrace_attention(id(module), query, key, value, scale, sliding_window or 0), None


AttentionInterface.register(ATTENTION_NAME, _attend)


class Decoder:
    def __init__(
        self, plan: ModelPlan, device: torch.device, dtype: str | None, lora: LoraPlan | None = None
    ) -> None:
        """Loads `model` on the host, for the caller to move to `device` whole or in shards.

        Without a `dtype`, the weights stay as the files have them, and share their memory.
        """
        self.device = device
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # It makes a new plan for every shape, and here no two passes have the same.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.model: Any = _load(plan, dtype)
        if lora:
            add_adapter(self.model, lora)
        self._config = self.model.config.get_text_config()
        self._longest = plan.longest
        self._body, self._head = self.model.base_model, self.model.get_output_embeddings()
        self._logit_scale = (getattr(self._config, "logit_scale", None) or 1) / (
            getattr(self._config, "logits_scaling", None) or 1
        )
        self._logit_cap = getattr(self._config, "final_logit_softcapping", None)
        self._plain_attention = self.model.config._attn_implementation
        self.model.set_attn_implementation(ATTENTION_NAME)

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that learn, under the names by which they are sent."""
        named = self.model.named_parameters()
        return {published_name(name): each for name, each in named if each.requires_grad}

    def hidden(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """`[tokens]` ids and positions to `[tokens, width]`."""
        output = self._body(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            return_dict=True,
            tailrace_attention=attention,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to `[tokens, vocabulary]` in fp32."""
        logits: Tensor = self._head(hidden).float()
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        if self._logit_cap:
            logits = torch.tanh(logits / self._logit_cap) * self._logit_cap
        return logits

    @torch.no_grad()
    def verify(self, last_logits: Callable[[list[list[int]]], Tensor]) -> None:
        """Refuses the model unless the caller's way to run it agrees with plain `transformers`.

        `last_logits` gives `[sequences, vocabulary]`: the logits after each sequence.
        """
        size = self._config.vocab_size
        ids = [(3 + 37 * index) % size for index in range(9)]
        sequences = [ids[:5], ids[:2] + ids[5:8]]
        try:
            self._check_window()
            got = last_logits(sequences).log_softmax(-1)
        except NotImplementedError as error:
            raise refusal(self.model.config, str(error)) from error
        except (TypeError, AttributeError, ValueError) as error:
            raise refusal(self.model.config, describe(error)) from error
        self.model.set_attn_implementation(self._plain_attention)
        output = self.model(torch.tensor(sequences, device=self.device), return_dict=True)
        self.model.set_attn_implementation(ATTENTION_NAME)
        expected = output.logits[:, -1].float().log_softmax(-1)
        if not expected.isfinite().all():
            raise InputError("model.name: the model's own output is not finite")
        gap = (got - expected).square().mean().sqrt()
        tolerance = 3e-4 if output.logits.dtype == torch.float32 else 0.2
        if not gap <= tolerance * expected.std() + 1e-6:
            reason = f"packed, its log-probabilities differ from those of transformers by {gap:.2g}"
            raise refusal(self.model.config, reason)

    def _check_window(self) -> None:
        # A window that lives only in the model's own mask is too wide for the probe to notice.
        window = getattr(self._config, "sliding_window", None)
        kinds = getattr(self._config, "layer_types", None) or ["sliding_attention"]
        if not window or window >= self._longest or "sliding_attention" not in kinds:
            return
        seen = set()

        def record(_: int, query: Tensor, k: Tensor, v: Tensor, s: float, window: int) -> Tensor:
            seen.add(window)
            return v.new_zeros(1, 1, query.shape[1], v.shape[-1])

        zero = torch.zeros(1, dtype=torch.long, device=self.device)
        self.hidden(zero, zero, record)  # type: ignore[arg-type]
        if seen == {0}:
            raise NotImplementedError("it does not tell its attention about its sliding window")


def _load(plan: ModelPlan, dtype: str | None) -> Any:
    config = load_config(plan.folder, plan.overrides)
    config.dtype = None  # "auto" then asks the files, which a config may misdescribe.
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            plan.folder,
            config=config,
            dtype=getattr(torch, dtype) if dtype else "auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # Each weight format raises errors of its own.
        raise InputError(f"model.name: cannot load {plan.folder}: {describe(error)}") from error
    # transformers would fill these at random, differently in the trainer and in each engine.
    unloaded = sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])])
    if unloaded:
        cause = "model.overrides" if plan.overrides else "model.name"
        raise InputError(
            f"{cause}: the weights in {plan.folder} do not fit the config: "
            f"{unloaded[0]} is missing or of another shape ({len(unloaded)} tensors in all)"
        )
    # Dropout would make the trainer's policy another than the one that sampled.
    return model.eval()
