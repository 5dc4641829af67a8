"""Each rank's shards, against `from_pretrained`. Torch's fake process group stands for the rest."""

import functools
import json

import psutil
import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaModel, conversion_mapping
from transformers import core_model_loading as rules

from tailrace.core.errors import InputError
from tailrace.engines.conformance.bench import perturbed
from tailrace.models.decoder import Decoder, load_model
from tailrace.models.published import stored_tensors
from tailrace.training.network import Network
from tailrace.training.parallel import loading
from tailrace.training.parallel.mesh import Mesh
from tailrace.training.parallel.sharding import local
from tests.models.test_hub import CODE
from tests.models.test_published import EXPERTS, load, rewrite, source
from tests.support import vision
from tests.support.models import ARCHITECTURES, make_model
from tests.support.plans import plan_for

SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)
CPU, RANKS = torch.device("cpu"), 3


@pytest.fixture
def on_rank(monkeypatch):
    """Gives a function that starts one of three ranks' `Network`, without running it."""
    monkeypatch.setattr(loading, "_BLOCK_VALUES", 300)
    monkeypatch.setattr(Network, "_infer", lambda *_: None)

    def never_whole(*arguments, device_map, **options):
        return load_model(*arguments, device_map=device_map, **options)

    monkeypatch.setattr(loading, "load_model", never_whole)

    def start(plan, rank, **options):
        torch.distributed.init_process_group("fake", store=FakeStore(), world_size=RANKS, rank=rank)
        try:
            mesh = Mesh(CPU, rank, RANKS)
            mesh.shards = torch.distributed.init_device_mesh("cpu", (RANKS,))
            return Network(plan, mesh, **options)
        finally:
            torch.distributed.destroy_process_group()

    return start


def tensors_of(model):
    return dict(model.named_parameters()), dict(model.named_buffers())


def assert_shards_of(whole, networks):
    """The same names, and so the same ties; and each value and precision."""
    parameters, buffers = tensors_of(whole)
    ranks = [tensors_of(each.decoder.model) for each in networks]
    joined = {n: torch.cat([local(own[n].detach()) for own, _ in ranks]) for n in ranks[0][0]}
    torch.testing.assert_close(joined, parameters, atol=0, rtol=0)
    for _, own in ranks:
        torch.testing.assert_close(own, buffers, atol=0, rtol=0)


def write(kind, folder):
    """A model whose tensors all differ, also those that start as ones or zeros."""
    if kind in ARCHITECTURES:
        make_model(folder, kind)
    elif kind == "tied, stored apart":
        weights = load(make_model(folder)).state_dict()
        rewrite(folder, weights | {"lm_head.weight": torch.randn_like(weights["lm_head.weight"])})
    elif kind == "several files":
        model = perturbed(load(source("mixtral", folder)), 1)
        (folder / "model.safetensors").unlink()
        model.bfloat16().save_pretrained(folder, max_shard_size=20_000)
    else:
        source(kind, folder)
    if (folder / "model.safetensors").exists() and "tied" not in kind:
        stored = stored_tensors(folder).items()
        rewrite(
            folder,
            {n: e + torch.rand_like(e) / 50 if e.is_floating_point() else e for n, e in stored},
        )
    return folder


QUICK = ["qwen3_moe", "tied, both stored", "tied, stored apart", "glm4_moe"]
ODD = ["fused experts", "no prefix, pickled", "unloaded", "new gemma3", "several files"]
OTHERS = {*ARCHITECTURES, *EXPERTS, *vision.FAMILIES, *ODD} - {*QUICK, "bert"}


@pytest.mark.parametrize("kind", [*QUICK, *map(SLOW, sorted(OTHERS))])
@pytest.mark.parametrize("dtype", ["float32", SLOW("bfloat16")])
def test_the_shards_are_those_of_plain_transformers(on_rank, tmp_path, kind, dtype):
    folder = write(kind, tmp_path)
    plan = plan_for(folder, model__dtype=dtype, model__path="general")
    networks = [on_rank(plan, rank, frozen=dtype != "float32") for rank in range(RANKS)]
    assert_shards_of(load(folder, dtype=dtype), networks)


def test_tensors_that_are_joined_split_or_transposed_on_loading(on_rank, tmp_path, monkeypatch):
    """One model is given the kinds of conversion that other families have."""
    weights = load(write("qwen3_moe", tmp_path)).state_dict()
    plan = plan_for(tmp_path)
    for layer in ("model.layers.0.", "model.layers.1."):
        keys, values = (weights.pop(f"{layer}self_attn.{each}_proj.weight") for each in "kv")
        queries = weights.pop(layer + "self_attn.q_proj.weight")
        weights[layer + "self_attn.kv.weight"] = torch.cat([keys, values])
        weights[layer + "self_attn.qb.weight"] = queries[:13]
        weights[layer + "self_attn.qa.weight"] = queries[13:]
        weights[layer + "mlp.gate.weight"] = weights[layer + "mlp.gate.weight"].T
    name = "model.layers.1.mlp.experts.down_proj"  # The other layer's is the right way round.
    rewrite(tmp_path, weights | {name: weights[name].transpose(1, 2)})
    conversions = [
        ("kv.weight", ["k_proj.weight", "v_proj.weight"], rules.Chunk(dim=0)),
        (["qb.weight", "qa.weight"], "q_proj.weight", rules.Concatenate(dim=0)),
        ("mlp.gate.weight", "mlp.gate.weight", rules.Transpose(0, 1)),
        ("experts.down_proj", "experts.down_proj", rules.Transpose(1, 2, check_dims=True)),
    ]
    known = {
        "legacy": [],
        "qwen3_moe": [rules.WeightConverter(a, b, [c]) for a, b, c in conversions],
    }
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", known)
    assert_shards_of(load(tmp_path), [on_rank(plan, rank) for rank in range(RANKS)])


def test_a_class_that_makes_up_a_missing_tensor_is_loaded_whole(on_rank, tmp_path, monkeypatch):
    weights = stored_tensors(make_model(tmp_path))
    del weights["model.norm.weight"]
    rewrite(tmp_path, weights)
    plan = plan_for(tmp_path)
    with pytest.raises(InputError, match=r"model\.name: .* model\.norm\.weight is missing"):
        on_rank(plan, 0)
    monkeypatch.setattr(loading, "load_model", load_model)
    monkeypatch.setattr(LlamaModel, "_keys_to_ignore_on_load_missing", ["norm"])
    assert_shards_of(load(tmp_path), [on_rank(plan, rank) for rank in range(RANKS)])


def test_a_rank_reads_only_its_part(on_rank, tmp_path):
    shape = {"num_experts": 12, "moe_intermediate_size": 2048}
    plan = plan_for(make_model(tmp_path, "qwen3_moe", **shape))
    on_rank(plan, 0)  # It imports what is needed.
    before = psutil.Process().io_counters().read_chars
    on_rank(plan, 1)
    read = psutil.Process().io_counters().read_chars - before
    assert 0.3 < read / (tmp_path / "model.safetensors").stat().st_size < 0.4


@pytest.mark.parametrize("name", ["qwen3_moe", SLOW("gpt2"), SLOW("mamba")])
def test_an_adapter_starts_as_on_one_rank(on_rank, tiny, name):
    plan = plan_for(tiny(name), lora__rank=4, model__dtype="bfloat16")
    alone = Network(plan, Mesh(CPU))
    assert any(each.any() for each in alone.parameters.values())
    networks = [on_rank(plan, rank) for rank in range(RANKS)]
    assert_shards_of(alone.decoder.model, networks)
    assert networks[0].parameters.keys() == alone.parameters.keys()
    assert networks[0].decoder.changing == alone.decoder.changing


@pytest.mark.slow
def test_a_frozen_tower_is_held_in_the_precision_of_computation(on_rank, tmp_path):
    plan = plan_for(write("qwen3_vl", tmp_path), model__dtype="bfloat16")
    whole = load(tmp_path, dtype="float32")
    for each in whole.model.visual.parameters():
        each.data = each.data.bfloat16()
    assert_shards_of(whole, [on_rank(plan, rank) for rank in range(RANKS)])


def test_overrides_apply_and_weights_that_do_not_fit_them_are_refused(on_rank, tiny):
    plan = plan_for(tiny("qwen3_moe"), model__overrides={"num_hidden_layers": 1})
    networks = [on_rank(plan, rank) for rank in range(RANKS)]
    assert_shards_of(Decoder(plan.model, CPU, "float32").model, networks)
    for change in ({"num_hidden_layers": 3}, {"num_experts": 3}):
        plan.model.overrides.update({"num_hidden_layers": 2} | change)
        with pytest.raises(InputError, match=r"model\.overrides: the weights .* do not fit"):
            on_rank(plan, 1)


@pytest.mark.slow
def test_a_models_own_code_is_sharded(on_rank, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    folder = make_model(tmp_path / "sharded")
    (folder / "own.py").write_text(CODE.format(mark=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": classes, "model_type": "own"})
    )
    plan = plan_for(folder, model__trust_remote_code=True)
    networks = [on_rank(plan, rank) for rank in range(RANKS)]
    assert type(networks[0].decoder.model).__name__ == "OwnModel"
    assert_shards_of(Decoder(plan.model, CPU, "float32").model, networks)
