"""The gated delta rule in chunks and in steps, against its definition."""

from types import SimpleNamespace

import pytest
import torch

from tailrace.models.packed import delta_rule
from tailrace.models.packed.delta_rule import ChunkedDeltaRule, DeltaInputs, delta_step
from tailrace.training.packing import Sequence, pack
from tailrace.training.recurrence import TreeRecurrence

CPU = torch.device("cpu")


def by_definition(inputs, state):
    outputs = []
    for query, key, value, decay, rate in zip(*inputs, strict=True):
        state = state * decay.exp()[:, None, None]
        error = value - torch.einsum("hkv,hk->hv", state, key)
        state = state + torch.einsum("h,hk,hv->hkv", rate, key, error)
        outputs.append(torch.einsum("hkv,hk->hv", state, query))
    return torch.stack(outputs), state


def kernels_by_definition():
    """The two functions of flash-linear-attention, with its shapes and keywords."""

    def kernel(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens=None):
        flat = DeltaInputs(*(each.flatten(0, 1) for each in (q * scale, k, v, g, beta)))
        bounds = range(0, len(flat.key) + 1, q.shape[1]) if cu_seqlens is None else cu_seqlens
        runs = zip(bounds[:-1], bounds[1:], initial_state, strict=True)
        results = [by_definition(flat.take(slice(a, b)), state) for a, b, state in runs]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs).view(v.shape), torch.stack(states)

    return SimpleNamespace(chunk_gated_delta_rule=kernel, fused_recurrent_gated_delta_rule=kernel)


@pytest.mark.parametrize("kernels", [None, kernels_by_definition()])
@pytest.mark.parametrize("steepest", [0.05, 60])
def test_runs_of_any_length_follow_the_definition(monkeypatch, kernels, steepest):
    monkeypatch.setattr(delta_rule, "kernels_for", lambda _: kernels)
    torch.manual_seed(0)
    lengths = [1, 150, 64, 7, 65]
    query, key = torch.nn.functional.normalize(torch.randn(2, sum(lengths), 2, 8), dim=-1)
    decay, rate = torch.rand(2, sum(lengths), 2)
    inputs = DeltaInputs(query, key, torch.randn(sum(lengths), 2, 5), -steepest * decay, rate)
    first = torch.randn(5, 2, 8, 5)
    outputs, after = ChunkedDeltaRule(lengths, CPU)(inputs, first, final=True)
    for run, own in enumerate(torch.arange(sum(lengths)).split(lengths)):
        expected = by_definition(inputs.take(own), first[run])
        torch.testing.assert_close((outputs[own], after[run]), expected, atol=2e-4, rtol=0)
    states = first.clone()
    outputs = delta_step(inputs.take(slice(5)), states)
    expected = by_definition(inputs.take(slice(3, 4)), first[3])
    torch.testing.assert_close((outputs[3:4], states[3]), expected)


def test_neither_state_passes_from_one_packed_sequence_to_the_next():
    (packed,) = pack([Sequence.ending_in([1, 2, 3, 0]), Sequence.ending_in([10, 0])], 16)
    recurrence, ones = TreeRecurrence(packed, CPU), torch.ones(4, 1, 1)
    values = torch.tensor(packed.tokens).float()[:, None]
    assert recurrence.convolve(0, values, torch.ones(4, 1))[:, 0].tolist() == [1, 3, 6, 10]
    half = ones[:, 0] / 2
    outputs = recurrence.delta_rule(0, DeltaInputs(ones, ones, values[:, None], half.log(), half))
    assert outputs.flatten().tolist() == pytest.approx([0.5, 1.125, 1.78125, 5])
