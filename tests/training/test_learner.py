import math

import peft
import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from tailrace.core.errors import RunError
from tailrace.core.records import Group
from tailrace.engines.conformance.bench import END, load_plain, perturbed
from tailrace.training import attention
from tailrace.training.network import Network
from tailrace.training.output.export import Exporter
from tailrace.training.parallel.mesh import Mesh
from tailrace.training.reference import group_logprobs
from tests.support.gpu import KIND, ON_GPU, dense_flex
from tests.support.learning import accumulate, awkward_groups, episode, lone_learner, naive_loss
from tests.support.models import make_model
from tests.support.plans import plan_for


def assert_same_gradient(learner, plain, tokens):
    for name, expected in plain.named_parameters():
        got = learner.network.parameters[name].grad / tokens
        torch.testing.assert_close(got, expected.grad, atol=2e-6, rtol=1e-3, msg=name)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "mistral", "granite", "qwen3_moe"])
@pytest.mark.parametrize(("budget", "chunk", "block"), [(4096, 512, 256), (32, 7, 4)])
def test_the_packed_gradient_is_that_of_a_padded_batch(
    tiny, monkeypatch, name, budget, chunk, block
):
    monkeypatch.setattr(attention, "MIN_BLOCK_TOKENS", {"cpu": block, "cuda": block})
    plain = load_plain(tiny(name))
    groups = awkward_groups(plain)
    loss, tokens = naive_loss(plain, groups)
    loss.backward()
    learner = lone_learner(
        plan_for(
            tiny(name),
            train__micro_batch_tokens=budget,
            train__logit_chunk_tokens=chunk,
            train__activation_checkpointing=budget == 32,
        )
    )
    accumulate(learner, groups)
    assert_same_gradient(learner, plain, tokens)
    metrics = learner.step()
    assert metrics.loss == pytest.approx(loss.item(), abs=1e-5)
    assert (metrics.micro_batches == 1) == (budget == 4096)
    assert metrics.clip_fraction == 0 < metrics.masked_fraction < 1


@pytest.mark.parametrize(("entropy", "skip"), [(0.0, False), (0.05, True)])
def test_every_loss_term_is_the_same_when_groups_stream_in(tiny, entropy, skip):
    plain = load_plain(tiny())
    groups = awkward_groups(plain, temperature=0.7)
    loss, tokens = naive_loss(plain, groups, 0.7, entropy, clips=(0.1, 0.4, 1.5))
    loss.backward()
    plan = plan_for(
        tiny(),
        rollout__temperature=0.7,
        algorithm={"clip_low": 0.1, "clip_high": 0.4, "dual_clip": 1.5, "entropy_coef": entropy},
        train={"skip_zero_advantage": skip, "logit_chunk_tokens": 16},
    )
    learner = lone_learner(plan)
    for group in reversed(groups):
        accumulate(learner, [group])
    assert_same_gradient(learner, plain, tokens)


def test_steps_equal_those_of_plain_adamw_with_clipping_decay_and_warm_up(tmp_path):
    plain = load_plain(make_model(tmp_path, pad="</s>"))
    groups = awkward_groups(plain)
    settings = {"lr": 1e-2, "betas": [0.8, 0.9], "weight_decay": 0.1, "max_grad_norm": 0.05}
    learner = lone_learner(
        plan_for(tmp_path, train=settings | {"warmup_steps": 2}, staleness__bound=9)
    )
    adam = torch.optim.AdamW(
        [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in plain.parameters()],
        betas=(0.8, 0.9),
    )
    for lr, batch in [(5e-3, groups), (1e-2, groups[2:3]), (1e-2, groups[:2])]:
        naive_loss(plain, batch)[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        for group in adam.param_groups:
            group["lr"] = lr
        adam.step()
        adam.zero_grad()
        accumulate(learner, batch)
        metrics = learner.step()
        assert metrics.grad_norm == pytest.approx(norm.item(), rel=1e-3, abs=1e-7)
        assert (metrics.computed_tokens == 0) == (len(batch) == 1)
    for name, expected in plain.named_parameters():
        torch.testing.assert_close(learner.network.parameters[name], expected, atol=2e-4, rtol=0)


def test_a_shared_prefix_is_computed_once(tiny):
    prompt = list(range(4, 24))
    answers = [[30, 31, END], [30, 31, END], [30, 32, 33, END]]
    episodes = [episode(prompt, [(a, [-3.0] * len(a))], n * n) for n, a in enumerate(answers)]
    learner = lone_learner(plan_for(tiny()))
    accumulate(learner, [Group(0, 0, episodes)])
    assert learner.step().computed_tokens == 20 + len([30, 31, 32, 33])


def test_small_updates_add_up_under_bfloat16_as_they_do_in_float32(tiny):
    groups = awkward_groups(load_plain(tiny()), noise=0)[1:2]
    moved = {}
    for dtype in ("float32", "bfloat16"):
        learner = lone_learner(
            plan_for(tiny(), model__dtype=dtype, train__lr=1e-6, staleness__bound=100)
        )
        start = torch.nn.utils.parameters_to_vector(
            learner.network.decoder.model.parameters()
        ).detach()
        for _ in range(100):
            accumulate(learner, groups)
            learner.step()
        moved[dtype] = (
            torch.nn.utils.parameters_to_vector(learner.network.decoder.model.parameters()) - start
        )
    assert moved["bfloat16"].abs().median().item() == pytest.approx(1e-4, rel=0.1)
    assert torch.cosine_similarity(*moved.values(), dim=0) > 0.95


def test_a_huge_ratio_is_harmless_and_a_nan_gradient_changes_nothing(tiny):
    def group(logprob):
        return Group(0, 0, [episode([1], [([6 + n], [logprob])], n) for n in range(2)])

    learner, other = (lone_learner(plan_for(tiny(), staleness__bound=99)) for _ in range(2))
    accumulate(learner, [group(-1e30)])
    accumulate(other, [group(-15.0)])
    assert learner.step().grad_norm == other.step().grad_norm
    before = {name: each.clone() for name, each in learner.network.parameters.items()}
    accumulate(learner, [group(-3.0)])
    next(iter(learner.network.parameters.values())).grad[0, 0] = math.nan
    metrics = learner.step()
    assert (metrics.nonfinite, metrics.grad_norm, learner.version) == (True, None, 2)
    assert all(torch.equal(before[n], p) for n, p in learner.network.parameters.items())
    accumulate(learner, [group(-3.0)])
    assert learner.step().grad_norm > 0
    assert all(each.isfinite().all() for each in learner.network.parameters.values())


def test_the_trainer_refuses_a_token_beyond_the_bound(tiny):
    groups = awkward_groups(load_plain(tiny()))[2:3]
    learner = lone_learner(plan_for(tiny(), staleness__bound=1))
    for _ in range(2):
        accumulate(learner, groups)
        learner.step()
    with pytest.raises(RunError, match="bound of 1 is broken"):
        accumulate(learner, groups)


@pytest.mark.parametrize("estimator", ["k2", "k3"])
def test_the_kl_term_is_taken_against_the_reference_stages_logprobs(tiny, tmp_path, estimator):
    plain = load_plain(tiny())
    start = perturbed(plain, 1)
    start.save_pretrained(make_model(tmp_path))
    groups = awkward_groups(plain, temperature=0.7)
    settings = {
        "algorithm": {"kl_coef": 0.3, "kl_estimator": estimator},
        "rollout__temperature": 0.7,
    }
    reference = Network(plan_for(tmp_path, **settings), Mesh(torch.device("cpu")), frozen=True)
    for group in groups:
        for each, values in zip(group.episodes, group_logprobs(reference, group, 16), strict=True):
            each.trajectories[0].set_column("reference", values)
    loss, tokens = naive_loss(plain, groups, 0.7, kl=(start, 0.3, estimator))
    loss.backward()
    learner = lone_learner(plan_for(tiny(), train__micro_batch_tokens=32, **settings))
    accumulate(learner, groups)
    assert_same_gradient(learner, plain, tokens)
    without = naive_loss(plain, groups, 0.7)[0]
    assert learner.step().kl == pytest.approx((loss - without).item() / 0.3, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "qwen3_moe"])
def test_an_adapter_learns_and_merges_as_under_plain_peft(tiny, tmp_path, name):
    plan = plan_for(tiny(name), lora={"rank": 4, "alpha": 12}, train__lr=0.02)
    learner = lone_learner(plan)
    groups = awkward_groups(load_plain(tiny(name)))
    accumulate(learner, groups)
    learner.step()
    Exporter(learner.network, plan).write(tmp_path)
    plain = peft.PeftModel.from_pretrained(
        load_plain(tiny(name)), tmp_path, is_trainable=True
    ).eval()
    loss, tokens = naive_loss(plain, groups)
    loss.backward()
    accumulate(learner, groups)
    expected = {
        n.replace(".default", ""): p.grad for n, p in plain.named_parameters() if "lora" in n
    }
    got = {n: p.grad / tokens for n, p in learner.network.parameters.items()}
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-3)
    assert all(each.any() for each in expected.values())
    merged = dict(learner.network.weights(merged=True, dtype=torch.float32))
    torch.testing.assert_close(merged, dict(plain.merge_and_unload().named_parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "mistral", "gemma2", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("kernel", ["flex", "blocks"])
@pytest.mark.parametrize(("dtype", "similarity"), [("float32", 0.9999), ("bfloat16", 0.97)])
def test_the_packed_gradient_on_cuda_is_that_of_the_cpu(
    tmp_path, monkeypatch, name, kernel, dtype, similarity
):
    if not ON_GPU:
        monkeypatch.setattr("tailrace.training.attention._kernel", lambda _: dense_flex)
    plain = load_plain(make_model(tmp_path, name, head_dim=64))
    groups = awkward_groups(plain, noise=0)
    naive_loss(plain, groups)[0].backward()
    plan = plan_for(tmp_path, model={"device": KIND, "dtype": dtype})
    learner = lone_learner(replace(plan, attention=kernel))
    accumulate(learner, groups)
    got, expected = (
        torch.cat([each.grad.flatten().cpu() for each in parameters])
        for parameters in (learner.network.parameters.values(), plain.parameters())
    )
    assert got.dtype == torch.float32
    assert torch.cosine_similarity(got, expected, dim=0) > similarity


def test_logits_follow_the_chunk_in_both_passes(tmp_path):
    vocabulary, chunk, largest, kept = 30_000, 64, [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                largest.append(result.numel())
            return result

    def keep(tensor):
        kept.append(tensor.numel() * (tensor.shape == (chunk, vocabulary)))
        return tensor

    make_model(tmp_path, vocab_size=vocabulary, max_position_embeddings=2048)
    learner = lone_learner(plan_for(tmp_path, train__logit_chunk_tokens=chunk))
    episodes = [episode([1], [([5] * size, [-9.0] * size)], size) for size in (1024, 1)]
    with Watch(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        accumulate(learner, [Group(0, 0, episodes)])
    assert max(largest) == chunk * vocabulary
    assert 0 < sum(kept) <= 2 * chunk * vocabulary
