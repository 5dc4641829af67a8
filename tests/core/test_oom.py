import pytest
import torch

from tailrace.core.errors import explained
from tailrace.core.roles import ROLES
from tailrace.engines.protocol import IF_OUT_OF_MEMORY

# As torch's CUDA allocator words it.
ON_GPU = "CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of 79.18 GiB"


@pytest.mark.parametrize(
    ("role", "key"),
    [
        ("trainer", "train.micro_batch_tokens"),
        ("reference", "train.offload_reference"),
        ("engine", "engine.cache_tokens"),
        ("classifier", "cluster.gpu_memory_gb"),
    ],
)
def test_a_full_gpu_is_reported_with_the_role_the_size_and_the_key(role, key):
    remedy = IF_OUT_OF_MEMORY if role == "engine" else ROLES[role].if_out_of_memory
    said = str(explained(torch.OutOfMemoryError(ON_GPU), role, remedy))
    assert said.startswith(f"the {role} ran out of GPU memory asking for 2.50 GiB; ")
    assert key in said


def test_other_errors_and_those_already_explained_stay():
    once = explained(torch.OutOfMemoryError(ON_GPU), "engine", IF_OUT_OF_MEMORY)
    for error in (ValueError("no memory of it"), once):
        assert explained(error, "rollout", "") is error
