import json

import pytest
import torch
from transformers import AutoConfig

from tailrace.core.errors import InputError
from tailrace.core.plan import ModelPlan
from tailrace.engines.conformance.bench import END
from tailrace.models.adapter import adapter_for
from tailrace.models.config import load_config
from tailrace.models.decoder import Decoder
from tailrace.models.hub import find_model
from tailrace.planning.paths import choose_path
from tests.support.learning import lone_learner
from tests.support.models import make_model
from tests.support.plans import plan_for


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mamba", "none of its layers can be replaced"),
        ("lfm2", "differ from those of transformers"),
        ("doge", "mask of its own"),
    ],
)
def test_a_model_that_cannot_be_packed_takes_the_general_path(tiny, name, reason):
    model = plan_for(tiny(name)).model
    assert model.path == "general"
    assert reason in model.path_reason
    with pytest.raises(InputError, match=f'model.path="fast" does not serve .*{reason}'):
        plan_for(tiny(name), model__path="fast")


@pytest.mark.parametrize(("switch", "path", "context"), [(64, "fast", 64), (12, "general", 128)])
def test_a_model_that_changes_at_some_length_is_packed_only_below_it(tiny, switch, path, context):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": switch} | factors
    model = plan_for(tiny(), model__overrides={"rope_parameters": rope}).model
    assert (model.path, model.context) == (path, context)


def test_the_path_of_a_model_of_billions_is_chosen_without_its_weights():
    config = AutoConfig.for_model("qwen3_5_moe_text", num_hidden_layers=4)
    adapter = adapter_for(config)
    assert adapter.skeleton.num_parameters() > 4e9
    model = ModelPlan("", "", {}, "bfloat16", (), adapter.context, 4096, adapter.vocabulary)
    assert choose_path(adapter, model, None, has_images=False).path == "fast"


@pytest.mark.parametrize(
    ("dtype", "wrong", "passes"),
    [("bfloat16", 1, True), ("bfloat16", 2, False), ("float32", 1, False)],
)
def test_only_in_bfloat16_is_one_differing_sequence_excused(tiny, dtype, wrong, passes):
    decoder = Decoder(plan_for(tiny(), model__dtype=dtype).model, torch.device("cpu"), dtype)
    expected = decoder.expected(trials := decoder.trials())
    got = torch.cat([expected[:wrong].flip(-1), expected[wrong:]])
    assert (decoder.difference(lambda _: got, trials, expected) is None) == passes


def test_a_broken_chat_template_is_not_blamed_on_a_row(tiny):
    with pytest.raises(InputError, match=r"^line 2 of the chat template .*model\.chat_template"):
        plan_for(tiny(), model__chat_template="{{ messages }}\n{% if %}")


def test_a_model_that_looks_ahead_is_refused(tiny):
    with pytest.raises(InputError, match=r"\(bert\) is not supported: .*differ"):
        lone_learner(plan_for(tiny("bert")))


def test_overrides_reach_nested_and_renamed_keys(tiny):
    assert load_config(str(tiny()), {"rope_theta": 77.0}).rope_parameters["rope_theta"] == 77
    assert load_config(str(tiny("gpt2")), {"num_hidden_layers": 1}).n_layer == 1
    with pytest.raises(InputError, match="did you mean rms_norm_eps"):
        load_config(str(tiny()), {"rms_norm_esp": 1.0})


def test_weights_that_do_not_fit_the_config_are_not_filled_at_random(tiny):
    with pytest.raises(InputError, match=r"model.overrides: .*layers\.2.* is missing"):
        lone_learner(plan_for(tiny(), model__overrides={"num_hidden_layers": 3}))


def test_every_end_id_of_the_model_stops_generation(tmp_path):
    make_model(tmp_path, eos_token_id=[8, 9])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 11]}))
    assert plan_for(tmp_path).model.stop_ids == (END, 8, 9, 11)


def test_a_folder_that_is_no_model_says_what_it_lacks(tmp_path):
    with pytest.raises(InputError, match=r"no config\.json"):
        find_model(str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        find_model(str(tmp_path))
