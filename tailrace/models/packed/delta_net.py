"""Gated delta nets, the linear-attention layers of Qwen3.5 and Qwen3-Next, on packed tokens.

Such a layer has two states: a short convolution's last inputs, and the delta rule's matrices. The
model's own code would carry both from one packed sequence into the next. So its forward pass is
replaced by one that leaves those two steps to a `Recurrence`.
"""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tailrace.models.packed.delta_rule import DeltaInputs, unit_length


class Recurrence(Protocol):
    """Keeps the states of sequences apart. The trainer and the engine each supply their own."""

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolves `[tokens, channels]` with `[taps, channels]`; the last tap is the token's."""

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Returns `[tokens, heads, value size]`."""


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """A convolution along `[..., tokens, channels]`. The first `taps - 1` tokens get no output."""
    count = inputs.shape[-2] - len(weight) + 1
    first, *others = weight.to(inputs.dtype).contiguous()
    output: Tensor = inputs.narrow(-2, 0, count) * first
    for at, tap in enumerate(others, 1):
        output = torch.addcmul(output, inputs.narrow(-2, at, count), tap)
    return output


def replace_delta_nets(model: nn.Module) -> None:
    """Makes each gated delta net use the `Recurrence` that the model is called with, if any."""
    for module in model.modules():
        if hasattr(module, "A_log") and (
            hasattr(module, "in_proj_qkv") or hasattr(module, "in_proj_qkvz")
        ):
            module.forward = partial(_forward, module)


def _forward(net: Any, hidden_states: Tensor, *others: Any, **options: Any) -> Any:
    recurrence: Recurrence | None = options.get("tailrace_recurrence")
    if recurrence is None:
        return type(net).forward(net, hidden_states, *others, **options)
    mixed, gate, rate, decay = (each[0] for each in _project(net, hidden_states))
    mixed = nn.functional.silu(recurrence.convolve(id(net), mixed, net.conv1d.weight[:, 0].T))
    keys, value = mixed.split([2 * net.key_dim, net.value_dim], -1)
    keys = unit_length(keys.unflatten(-1, (2, -1, net.head_k_dim)).float()).to(value.dtype)
    if (shared_by := net.num_v_heads // net.num_k_heads) > 1:
        keys = keys[:, :, :, None].expand(-1, -1, -1, shared_by, -1).flatten(2, 3)
    query, key = keys.unbind(1)
    inputs = DeltaInputs(
        query=query * net.head_k_dim**-0.5,
        key=key,
        value=value.unflatten(-1, (-1, net.head_v_dim)),
        decay=-net.A_log.float().exp() * nn.functional.softplus(decay.float() + net.dt_bias),
        rate=rate.float().sigmoid(),
    )
    output = recurrence.delta_rule(id(net), inputs).reshape(-1, net.head_v_dim)
    return net.out_proj(net.norm(output, gate.reshape(output.shape)).view(1, len(mixed), -1))


def _project(net: Any, hidden: Tensor) -> list[Tensor]:
    """The joined queries, keys and values; the output's gate; and the inputs of rate and decay."""
    if hasattr(net, "in_proj_qkv"):
        parts = net.in_proj_qkv, net.in_proj_z, net.in_proj_b, net.in_proj_a
        return [each(hidden) for each in parts]
    both = net.in_proj_qkvz(hidden), net.in_proj_ba(hidden)
    query, key, value, *others = net.fix_query_key_value_ordering(*both)
    return [torch.cat([each.flatten(2) for each in (query, key, value)], -1), *others]
