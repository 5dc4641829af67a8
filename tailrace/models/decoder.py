"""A loaded model, run through its adapter and checked against plain `transformers`.

The caller supplies the attention: the engine attends over its KV cache, and the trainer over a
tree of packed tokens. Everything else is the model's own code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tailrace.core.errors import InputError, describe
from tailrace.core.plan import LoraPlan, ModelPlan
from tailrace.models.adapter import ATTENTION_NAME, ModelAdapter, adapter_for
from tailrace.models.config import load_config
from tailrace.models.lora import add_lora, published_name


class Decoder:
    """A policy's model with its weights, as the trainer and the built-in engine both run it."""

    def __init__(
        self, plan: ModelPlan, device: torch.device, dtype: str | None, lora: LoraPlan | None = None
    ) -> None:
        """Loads `model` on the host, for the caller to move to `device` whole or in shards.

        Without a `dtype`, the weights keep the files' precision and share the files' memory.
        """
        self.device, self._longest = device, plan.longest
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # cuDNN plans again for every new shape, and no two passes here have the same shape.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.adapter = adapter_for(load_config(plan.folder, plan.overrides))
        self.model_type: str = self.adapter.config.model_type
        self.model: Any = _load(self.adapter, plan, dtype)
        if lora:
            add_lora(self.model, lora)
        self.hidden = partial(self.adapter.hidden, self.model)
        self.logits = partial(self.adapter.head, self.model)
        self._plain_attention = self.model.config._attn_implementation
        self.model.set_attn_implementation(ATTENTION_NAME)

    def parameters(self) -> dict[str, nn.Parameter]:
        """The trainable parameters, under the names by which they are sent to engines."""
        named = self.model.named_parameters()
        return {published_name(name): each for name, each in named if each.requires_grad}

    @torch.no_grad()
    def verify(self, last_logits: Callable[[list[list[int]]], Tensor]) -> None:
        """Refuses the model unless the caller's way to run it agrees with plain `transformers`.

        `last_logits` gives `[sequences, vocabulary]`: the logits after each sequence.
        """
        ids = [(3 + 37 * index) % self.adapter.vocabulary for index in range(9)]
        sequences = [ids[:5], ids[:2] + ids[5:8]]
        try:
            self._check_window()
            got = last_logits(sequences).log_softmax(-1)
        except NotImplementedError as error:
            raise self.adapter.refusal(str(error)) from error
        except (TypeError, AttributeError, ValueError) as error:
            raise self.adapter.refusal(describe(error)) from error
        self.model.set_attn_implementation(self._plain_attention)
        output = self.model(torch.tensor(sequences, device=self.device), return_dict=True)
        self.model.set_attn_implementation(ATTENTION_NAME)
        expected = output.logits[:, -1].float().log_softmax(-1)
        if not expected.isfinite().all():
            raise InputError("model.name: the model's own output is not finite")
        gap = (got - expected).square().mean().sqrt()
        tolerance = 3e-4 if output.logits.dtype == torch.float32 else 0.2
        if not gap <= tolerance * expected.std() + 1e-6:
            reason = f"its packed log-probabilities differ from those of transformers by {gap:.2g}"
            raise self.adapter.refusal(reason)

    def _check_window(self) -> None:
        """The sequences of `verify` are too short to show that a sliding window is ignored."""
        if 0 < self.adapter.window < self._longest:
            kinds = self.adapter.layer_kinds(self.model, self.device).values()
            if {each.window for each in kinds} == {0}:
                raise NotImplementedError("it does not tell its attention about its sliding window")


def _load(adapter: ModelAdapter, plan: ModelPlan, dtype: str | None) -> Any:
    adapter.config.dtype = None  # "auto" then asks the files, which a config may misdescribe.
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, report = adapter.load(plan.folder, dtype=dtype or "auto", **options)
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
    # With dropout, the trainer's policy would differ from the one that sampled.
    return model.eval()


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Attends with an additive mask: `[heads, tokens, size]` in, `[tokens, heads, size]` out."""
    # The fused CUDA kernel takes a mask only with equal numbers of heads. So the key heads form
    # the batch, each expanded, without a copy, over the query heads that share it.
    grouped = query.unflatten(0, (key.shape[0], -1))
    key, value = (each[:, None].expand(-1, grouped.shape[1], -1, -1) for each in (key, value))
    output = nn.functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)
