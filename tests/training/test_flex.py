"""Flex attention's mask. Its kernel needs a GPU, but which blocks it visits does not."""

import contextlib
import random

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker

from benchmarks.memory.trace import faking
from tailrace.models.packed.attention import Scoring
from tailrace.training.attention import BLOCK, FlexTreeAttention, TreeAttention
from tailrace.training.packing import Sequence, pack
from tests.support.gpu import DEVICE, ON_GPU

CPU = torch.device("cpu")


def tree(seed, length=300):
    rng = random.Random(seed)
    prompts = [[rng.randrange(9) for _ in range(rng.randint(1, length))] for _ in range(2)]
    ends = ([rng.randrange(9) for _ in range(rng.randint(1, length))] for _ in range(5))
    (packed,) = pack([Sequence.ending_in(rng.choice(prompts) + end) for end in ends], 10**9)
    return packed


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [0, 6, 200])
def test_flex_attention_equals_the_blocked_one_and_skips_no_visible_block(window):
    for seed in range(3):
        packed = tree(seed)
        query, key, value = (torch.randn(1, heads, len(packed.tokens), 16) for heads in (4, 2, 2))
        scoring = Scoring(0.3, window, 1.5 * (seed == 1), torch.randn(4) if seed == 2 else None)
        flex = FlexTreeAttention(packed, CPU)
        expected = TreeAttention(packed, CPU)(0, query, key, value, scoring)
        output = flex(0, query, key, value, scoring)
        torch.testing.assert_close(output, expected)
        assert output.is_contiguous()

        mask = flex.block_mask(window)
        at = torch.arange(mask.shape[-1])
        blocks = (
            mask.mask_mod(0, 0, at[:, None], at).unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        )
        visited = mask.to_dense()[0, 0].bool()
        assert visited[blocks.any(3).any(1)].all()
        assert not visited.triu(1).any()
        for row, count in enumerate(mask.full_kv_num_blocks[0, 0]):
            assert blocks[row, :, mask.full_kv_indices[0, 0, row, :count]].all()


@pytest.mark.gpu
def test_a_long_pack_takes_far_less_memory_than_its_square():
    (packed,) = pack([Sequence.ending_in([1] * 32_769)], 10**9)
    # Without a GPU the kernel is a stand-in, which leaves the mask and the padding to be measured.
    with contextlib.nullcontext() if ON_GPU else faking(None, 1):
        inputs = [
            torch.randn(1, 2, 32_768, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
            for _ in range(3)
        ]
        with peak_memory() as peak:
            attention = FlexTreeAttention(packed, torch.device(DEVICE))
            attention(0, *inputs, Scoring(0.125)).sum().backward()
    assert 0 < peak() < 32_768**2 / 2


@contextlib.contextmanager
def peak_memory():
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield lambda: torch.cuda.max_memory_allocated() - before
    else:
        with MemTracker() as tracker:
            yield lambda: tracker.get_tracker_snapshot("peak")[CPU]["Total"]
