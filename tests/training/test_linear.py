import pytest
import torch
from torch import nn

from tailrace.models.devices import training_linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="it needs oneDNN")
@pytest.mark.parametrize("tokens", [1, 7, 130])
@pytest.mark.parametrize(("bias", "frozen"), [(True, False), (False, False), (True, True)])
def test_outputs_and_gradients_are_those_of_torch(tokens, bias, frozen):
    torch.manual_seed(0)
    layer = nn.Linear(24, 40, bias=bias).requires_grad_(not frozen)
    inputs, weights = torch.randn(1, 24, tokens, requires_grad=True), torch.randn(40, tokens)
    leaves = [each for each in (inputs, *layer.parameters()) if each.requires_grad]
    results = []
    for function in (training_linear, nn.Linear.forward):
        # Neither the input nor the gradient is contiguous, and the output is changed in place.
        outputs = function(layer, inputs.mT).mul_(2)
        results.append([outputs, *torch.autograd.grad((outputs[0].T * weights).sum(), leaves)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
