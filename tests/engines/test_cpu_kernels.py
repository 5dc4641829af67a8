"""The C kernels against torch. `test_kernels.py` has their attention."""

import copy
import os

import pytest
import torch
from torch import nn

from tailrace.core.records import Sampling
from tailrace.engines.builtin.kernels import cpu
from tailrace.engines.conformance.bench import load_plain, perturbed, plain_logprobs
from tailrace.engines.protocol import Request
from tailrace.planning.engines import kernel_warnings
from tests.support.engine_loop import Loop
from tests.support.plans import plan_for


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cpu._load.cache_clear()
    yield
    cpu._load.cache_clear()


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 7), (64, 48), (2500, 70)])
@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_a_product_is_torchs_and_the_same_in_any_batch(inputs, outputs, bias):
    torch.manual_seed(0)
    ours = copy.deepcopy(plain := nn.Linear(inputs, outputs, bias))
    cpu.replace_linear_layers(ours)
    tokens = torch.randn(inputs, cpu.MAX_TOKENS + 1).T
    for count in (0, 1, 2, 3, 4, 5, 6, 7, 101, len(tokens)):
        torch.testing.assert_close(ours(tokens[:count]), plain(tokens[:count]))
    assert torch.equal(ours(tokens[:101])[100], ours(tokens[100]))


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_a_whole_layer_runs_as_one_kernel(tiny, tmp_path, monkeypatch, name):
    loop, called, call = Loop(tiny(name), stop_ids=()), set(), cpu.call
    new = perturbed(load_plain(tiny(name)), 1)  # So that no bias is 0, and no norm's weight 1.
    loop.switch(new, tmp_path / "w", recompute=False)
    monkeypatch.setattr(cpu, "call", lambda name, *given: (called.add(name), call(name, *given)))
    prompts = [[1, 5, 6 + n] * (1 + 4 * n) for n in range(5)]
    for number, prompt in enumerate(prompts):
        loop.scheduler.submit(number, Request(prompt, 6, Sampling(), number))
    loop.run()
    assert called == {"llama_layer", "linear"}
    for number, prompt in enumerate(prompts):
        expected = plain_logprobs(new, prompt, loop.tokens[number])
        assert loop.logprobs[number] == pytest.approx(expected, abs=2e-4)


@pytest.mark.usefixtures("rebuilt")
def test_they_are_built_once_and_again_if_damaged_and_a_plan_warns_without_gcc(
    tiny, monkeypatch, tmp_path
):
    def warnings(has_gcc):
        with monkeypatch.context() as patched:
            patched.setenv("PATH", os.environ["PATH"] * has_gcc)
            cpu._load.cache_clear()
            return kernel_warnings(plan)

    plan = plan_for(tiny())
    assert warnings(has_gcc=False) == list(plan.warnings) == []
    (stored,) = (tmp_path / "tailrace").iterdir()
    stored.write_bytes(stored.read_bytes()[:9000])
    assert warnings(has_gcc=False)[0].endswith("gcc is not installed")
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))  # No folder can be made there.
    assert warnings(has_gcc=True) == []
