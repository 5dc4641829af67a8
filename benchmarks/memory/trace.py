"""The real trainer in its GPU settings (bf16, flex attention, FSDP2) on fake tensors.

Fake tensors have shapes and no values, so any size runs anywhere, and reading a value is an error.
Torch's memory tracker counts them. The other ranks are stood in for by torch's fake process group.
"""

import contextlib
import copy
import warnings
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM

from tailrace.core.plan import CriticPlan, ModelPlan
from tailrace.core.recipe.loading import load_recipe
from tailrace.models.adapter import adapter_for
from tailrace.models.lora import plan_lora
from tailrace.training.learner import Learner
from tailrace.training.microbatch import Preview
from tailrace.training.network import Network
from tailrace.training.packing import Sequence, pack
from tailrace.training.parallel.mesh import Mesh
from tailrace.training.parallel.sharding import local

CPU = torch.device("cpu")


def plan_of(config, tokens, overrides):
    """As much of a plan as the trainer reads."""
    base = {"model": {"name": "fake"}, "data": {"train": "arithmetic"}, "reward": {"fn": "exact"}}
    recipe = load_recipe(base, overrides)
    plan = SimpleNamespace(
        recipe=recipe,
        model=ModelPlan("", "", {}, recipe.model.dtype or "bfloat16", (), tokens, tokens, 0),
        lora=plan_lora(recipe.lora, adapter_for(config)) if recipe.lora.rank else None,
        critic=CriticPlan(0) if recipe.algorithm.advantage == "gae" else None,
        attention=recipe.train.attention or "flex",
        lr=1e-6,
        steps=1,
        max_new_tokens=tokens,
        max_episode_tokens=0,
        micro_batch_tokens=tokens,
    )
    plan.of_model = lambda _: plan  # A second model is of the policy's shape.
    return plan


def full_pack(tokens):
    """One sequence, all of it trained."""
    zeros = np.zeros(tokens, np.float32)
    columns = {"logprobs": zeros, "advantages": zeros + 1, "reference": zeros}
    columns |= {"lam": zeros, "finished": zeros == 0}
    sequence = Sequence(np.arange(tokens + 1), np.arange(tokens) + 1, columns)
    return next(pack([sequence], tokens))


@contextlib.contextmanager
def faking(config, ranks, shard_size=None, context_size=1):
    """Gives rank 0's mesh. Models that are loaded inside have this config and fake weights."""

    def load(adapter, _, dtype):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(adapter.config, dtype=dtype)
        # Not `to_empty`, which would untie the embeddings.
        made = {}
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, each in tensors.items():
                    if each is not None:
                        tensors[name] = made.setdefault(each, _fake_like(each))
        return model.eval()

    def attend(query, key, value, **_):
        """Keeps what the compiled kernel does: its inputs, its output, and a number a row."""
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]

    grouped = torch.nn.functional.grouped_mm

    def grouped_mm(rows, weights, **options):
        """The fake kernel takes only bf16, and the real one fp32 too."""
        fallback = torch.ops.transformers.grouped_mm_fallback
        return (grouped if rows.dtype == torch.bfloat16 else fallback)(rows, weights, **options)

    mesh = Mesh(CPU, 0, ranks)
    mesh.all_reduce = lambda values: values
    with contextlib.ExitStack() as stack:
        if ranks > 1:
            torch.distributed.init_process_group(
                "fake", store=FakeStore(), world_size=ranks, rank=0
            )
            stack.callback(torch.distributed.destroy_process_group)
            mesh.form_groups(shard_size or ranks, context_size, timedelta(minutes=10))
        for each in (
            warnings.catch_warnings(action="ignore"),
            patch("tailrace.models.decoder.load_config", lambda *_, **__: copy.deepcopy(config)),
            patch("tailrace.models.decoder.load_model", load),
            patch("tailrace.training.network.ShardLoader.build", staticmethod(load)),
            patch("tailrace.models.decoder.Decoder.verify"),
            patch("torch.nn.Module.to", _convert),
            patch("tailrace.training.network.speed_up_linear_layers"),
            patch("tailrace.training.network.speed_up_embeddings"),
            patch("tailrace.training.attention._kernel", lambda _: attend),
            patch("torch.nn.functional.grouped_mm", grouped_mm),
            # Or the whole-size tensors by which DTensor works out shapes would be counted.
            patch("torch.distributed.tensor._sharding_prop.detect_fake_mode", lambda: None),
            FakeTensorMode(allow_non_fake_inputs=True),
        ):
            stack.enter_context(each)
        yield mesh


def _fake_like(tensor):
    fake = torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.nn.Parameter(fake) if isinstance(tensor, torch.nn.Parameter) else fake


def _convert(module, *_, dtype=None):
    """`Module.to`, which cannot swap fake parameters."""
    for each in module.parameters() if dtype else ():
        each.data = each.data.to(dtype)
    return module


def trace_trainer(config, plan):
    """The peak bytes of one rank, in a later micro-batch of a later step and in its update."""
    train, packed = plan.recipe.train, full_pack(plan.micro_batch_tokens)
    with faking(config, train.ranks, train.shard_size, train.context_parallel) as mesh:
        learner = Learner(plan, mesh)
        networks, critic = learner.batches.networks, learner.critic and learner.critic.network
        for each in (each for network in networks for each in network.parameters.values()):
            each.grad = torch.zeros_like(each)
        # This also makes Adam's moments.
        others = [
            local(each) for name, each in learner.state().items() if name.startswith("critic/exp")
        ]
        others += [local(each.grad) for each in critic.parameters.values()] if critic else []
        roots, adam = torch.nn.ModuleList(each._root for each in networks), learner._optimizer._adam
        if train.ranks > 1:
            tracker = FSDPMemTracker(roots[0], adam)
            # It follows one model, and its `track_external` does nothing.
            tracker.track_inputs([each.held_tensors() for each in networks[1:]] + others)
        else:
            tracker = _whole_model_tracker(roots, adam, *others)
        with _tracking(tracker):
            reference = learner.batches.frozen.columns(packed)
            if plan.lora:  # The policy may have been its own reference.
                tracker.reset_mod_stats()  # It refuses a second pass otherwise. The peak is kept.
            if critic:
                learner.batches.backward(packed, Preview(), 0)
            else:
                learner.batches.loss(packed, Preview(), reference, 0).backward()
            # The gradient's norm is the one value that an update reads.
            with patch("torch._subclasses.fake_tensor.FakeTensor.item", lambda _: 1.0):
                learner._update()
    return tracker.get_tracker_snapshot("peak")[CPU]["Total"]


def trace_reference(config, plan):
    """The peak bytes of the reference model while it scores a micro-batch."""
    packed = full_pack(plan.micro_batch_tokens)
    with faking(config, 1) as mesh:
        network = Network(plan, mesh, frozen=True)
        with _tracking(_whole_model_tracker(network._root)) as tracker:
            network.logprobs(packed)
    return tracker.get_tracker_snapshot("peak")[CPU]["Total"]


def _whole_model_tracker(root, *others):
    tracker = MemTracker()
    # It would fail to hook the gradients of those that have none.
    frozen = (each for each in root.parameters() if not each.requires_grad)
    tracker._param_to_grad_hook_handles.update({each: (Mock(), Mock()) for each in frozen})
    tracker.track_external(root, *others)
    return tracker


def _tracking(tracker):
    tracker.memory_tracking.values = list  # A peak for each module would take minutes.
    return tracker
