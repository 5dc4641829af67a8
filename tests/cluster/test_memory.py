"""The memory estimate, against a trace of the real trainer on fake tensors."""

import pytest
from transformers import AutoConfig

from benchmarks.memory.compare import Case, compare
from benchmarks.memory.shapes import config_of
from benchmarks.memory.trace import plan_of
from tailrace.models.adapter import adapter_for
from tailrace.planning.memory import estimate_memory

LAYERS = 3
"""Few, for speed. That gives the embeddings and the logits more weight than in a real model."""


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        (Case("Qwen2.5-1.5B", 8192, "trainer"), {}),
        (Case("Qwen3-0.6B", 32768, "trainer", checkpointing=True), {}),
        (Case("Qwen3-0.6B", 2048, "trainer"), {"algorithm.entropy_coef": 0.1}),
        (Case("Qwen3-1.7B", 8192, "trainer"), {"model.dtype": "float32"}),
        (Case("Qwen3-1.7B", 4096, "trainer"), {"train.attention": "blocks"}),
        (Case("Qwen3-8B", 8192, "trainer", lora=16, checkpointing=True), {}),
        (Case("Qwen3-32B", 1024, "both", ranks=64, lora=16), {}),
        (Case("Qwen3-32B", 1024, "trainer", ranks=8, checkpointing=True), {"train.shard_size": 2}),
        (Case("Qwen3-30B-A3B", 65536, "both", ranks=8, context=8), {}),
        (Case("Qwen3-8B", 32768, "reference"), {}),
    ],
    ids=str,
)
def test_the_estimate_is_at_most_a_tenth_above_the_trace(case, overrides):
    traced, estimated = compare(case, config_of(case.model, num_hidden_layers=LAYERS), **overrides)
    assert 1 <= estimated / traced <= 1.1


@pytest.mark.parametrize("architecture", ["gpt2", "gemma3_text"])
def test_it_holds_for_layers_that_compute_otherwise(architecture):
    config = AutoConfig.for_model(architecture, num_hidden_layers=LAYERS)
    traced, estimated = compare(Case(architecture, 8192, "trainer"), config)
    assert 1 <= estimated / traced <= 1.1


@pytest.mark.parametrize("architecture", ["phimoe", "jetmoe"])
def test_a_layer_that_needs_values_to_run_is_still_estimated(architecture):
    config = AutoConfig.for_model(architecture, num_hidden_layers=LAYERS)
    plan = plan_of(config, 8192, {})
    memory = estimate_memory(adapter_for(config), plan.model, None, plan.recipe.train, 8192)
    assert memory.trainer > 8 * memory.weights + LAYERS * 8192 * config.hidden_size * 40
    assert memory.sequence > 0


def test_weights_and_cache_are_those_of_a_known_model():
    # Qwen2.5-7B has 7.616e9 parameters, and 56 KiB of keys and values a token.
    config = config_of("Qwen2.5-7B")
    plan = plan_of(config, 1000, {"train.offload_optimizer": True})
    memory = estimate_memory(adapter_for(config), plan.model, None, plan.recipe.train, 1000)
    assert memory.weights == pytest.approx(2 * 7.616e9, rel=1e-3)
    assert memory.sequence == 1000 * 56 * 1024
    assert memory.trainer < memory.weights
