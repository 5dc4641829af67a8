import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tailrace.models.devices import fuse_norms


class ShiftedRMSNorm(LlamaRMSNorm):
    def forward(self, inputs):
        return super().forward(inputs) + 1


@pytest.mark.parametrize(
    ("kind", "fused"), [(LlamaRMSNorm, True), (Gemma3RMSNorm, False), (ShiftedRMSNorm, False)]
)
def test_only_a_plain_norm_is_fused_and_it_follows_new_weights(kind, fused):
    norm, inputs = kind(8, eps=0.1), torch.randn(3, 8)
    fuse_norms(norm)
    norm.weight.data = torch.randn(8)
    assert ("forward" in vars(norm)) == fused
    torch.testing.assert_close(norm(inputs), kind.forward(norm, inputs))
