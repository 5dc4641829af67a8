"""A colocated trainer's tensors leave the device, and come back unchanged."""

import pytest
import torch

from tailrace.training.parking import Parking
from tests.support.gpu import KIND


@pytest.mark.gpu
def test_parked_tensors_take_no_memory_and_return_with_their_views():
    whole = torch.arange(12.0, device=KIND)
    view, scalar = whole[4:].view(2, 4), torch.full((), 3, device=KIND, dtype=torch.bfloat16)
    parking = Parking(whole.device)
    for turn in range(2):
        parking.park([view, whole, scalar, torch.empty(0, device=KIND)])
        assert whole.untyped_storage().nbytes() == scalar.untyped_storage().nbytes() == 0
        parking.restore()
        parking.restore()
        assert (whole.tolist(), scalar.item()) == ([turn + each for each in range(12)], 3)
        whole += 1
        assert view[0, 0] == 5 + turn
