"""The gated delta rule, the recurrence of Qwen3.5's linear-attention layers.

Each head has a state matrix `S`, `[key size, value size]`. For each token:

    S = exp(decay) * S        S = S + rate * key (value - S^T key)^T        output = S^T query
"""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tailrace.models.devices import to_device

MAX_CHUNK = 64


class DeltaInputs(NamedTuple):
    """`[tokens, heads, size]` each, but `decay` and `rate`, which are `[tokens, heads]` in fp32."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor
    rate: Tensor

    def take(self, tokens: slice | Tensor) -> "DeltaInputs":
        return DeltaInputs(*(each[tokens] for each in self))


@functools.cache
def _installed_kernels() -> Any:
    found = importlib.util.find_spec("fla")
    return importlib.import_module("fla.ops.gated_delta_rule") if found else None


def kernels_for(values: Tensor) -> Any:
    """The kernels of flash-linear-attention, if they are installed and serve these values."""
    return _installed_kernels() if values.is_cuda and values.dtype != torch.float32 else None


def delta_step(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """Takes one token of each of several sequences, and updates their `states` in place."""
    if kernels := kernels_for(inputs.value):
        query, key, value, decay, rate = (each[:, None] for each in inputs)
        outputs, after = kernels.fused_recurrent_gated_delta_rule(
            query, key, value, g=decay, beta=rate, **_kernel_options(states, True)
        )
        states.copy_(after)
        return torch.squeeze(outputs, 1)
    query, key, value = (each.flatten(0, 1)[:, None].float() for each in inputs[:3])
    kept, rate = inputs.decay.exp().view(-1, 1, 1), inputs.rate.reshape(-1, 1, 1)
    states = states.flatten(0, 1)
    # The states are far larger than all else, so one product reads them for both uses.
    answered, recalled = (torch.cat([query, key], 1) @ states * kept).split(1, 1)
    change = rate * (value - recalled)
    states.mul_(kept).addcmul_(key.mT, change)
    output: Tensor = answered + (query * key).sum(-1, keepdim=True) * change
    return output.view(inputs.value.shape).to(inputs.value.dtype)


class ChunkedDeltaRule:
    """Computes runs of tokens that lie side by side, each from a state of its own.

    The runs are cut into chunks. Within one, the changes to the state solve a triangular system,
    so only the states between chunks are computed in turn (Yang et al., arXiv 2412.06464).
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes = np.array(lengths)
        bounds = np.append(0, sizes.cumsum())
        chunk = min(MAX_CHUNK, 1 << int(sizes.mean()).bit_length())
        # With the longest runs first, those that reach a turn are the first few.
        order = np.argsort(-sizes, kind="stable")
        self._active = [int((sizes > at).sum()) for at in range(0, sizes.max(), chunk)]
        runs = np.concatenate([order[:count] for count in self._active])
        offsets = np.repeat(np.arange(len(self._active)) * chunk, self._active)
        tokens = (bounds[runs] + offsets)[:, None] + np.arange(chunk)
        real = tokens < bounds[runs + 1, None]
        places = np.flatnonzero(real)[np.argsort(tokens[real])]
        self._tokens, self._real = to_device(tokens * real, device), to_device(real, device)
        self._places, self._bounds = to_device(places, device), to_device(bounds, device)
        self._order, self._back = to_device(np.stack([order, np.argsort(order)]), device)

    def __call__(self, inputs: DeltaInputs, states: Tensor, final: bool) -> tuple[Tensor, Tensor]:
        """Returns the outputs, and the states after the runs, which are valid only if `final`."""
        if kernels := kernels_for(inputs.value):
            query, key, value, decay, rate = (each[None] for each in inputs)
            options = _kernel_options(states, final) | {"cu_seqlens": self._bounds}
            outputs, after = kernels.chunk_gated_delta_rule(
                query, key, value, g=decay, beta=rate, **options
            )
            return outputs[0], after
        with torch.autocast(states.device.type, enabled=False):
            return self.in_torch(inputs, states, final)

    def in_torch(self, inputs: DeltaInputs, states: Tensor, final: bool) -> tuple[Tensor, Tensor]:
        # Each is `[chunks, heads, chunk, size]`. Padding neither decays nor changes the state.
        query, key, value = map(self._chunks, inputs[:3])
        decay, rate = (
            self._chunks(e[..., None]) * self._real[:, None, :, None] for e in inputs[3:]
        )
        decayed = decay.cumsum(-2)
        between = (decayed - decayed.mT).tril().exp().tril()
        identity = torch.eye(key.shape[-2], device=key.device)
        mixing = rate.mT * torch.linalg.solve_triangular(
            key @ key.mT * between * rate, identity, upper=False, unitriangular=True
        )
        by_chunk = query, key, value, decayed, mixing, query @ key.mT * between
        turns = zip(*(each.split(self._active) for each in by_chunk), strict=True)
        states, outputs, ended = states.index_select(0, self._order), [], []
        for turn, going_on in zip(turns, [*self._active[1:], 0], strict=True):
            query, key, value, decayed, mixing, scores = turn
            kept, last = decayed.exp(), decayed[:, :, -1:]
            change = mixing @ (value - key @ states * kept)
            outputs.append(query @ states * kept + scores @ change)
            if going_on or final:
                states = torch.addcmul(
                    key.mT @ (change * (last - decayed).exp()), states, last.exp()
                )
            if going_on < len(states):
                states, done = states.split([going_on, len(states) - going_on])
                ended.append(done)
        output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, self._places)
        output = output.to(inputs.value.dtype)
        return output, torch.cat(ended[::-1]).index_select(0, self._back) if final else states

    def _chunks(self, values: Tensor) -> Tensor:
        taken = values.index_select(0, self._tokens.flatten()).unflatten(0, self._tokens.shape)
        chunks: Tensor = taken.transpose(1, 2).float().contiguous()
        return chunks


def _kernel_options(states: Tensor, final: bool) -> dict[str, Any]:
    return {"scale": 1.0, "initial_state": states, "output_final_state": final}


def unit_length(vectors: Tensor) -> Tensor:
    """Divides by `sqrt(sum of squares + 1e-6)`, as the models were trained."""
    size = vectors.shape[-1]
    return nn.functional.rms_norm(vectors, (size,), eps=1e-6 / size) * float(size**-0.5)
