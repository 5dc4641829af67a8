import json

import pytest

from tailrace.core.errors import InputError
from tailrace.engines.builtin.runner import Runner
from tailrace.engines.conformance.bench import END
from tailrace.models.config import load_config
from tailrace.models.hub import find_model
from tests.support.learning import lone_learner
from tests.support.models import make_model
from tests.support.plans import plan_for, spec_for


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mamba", r"MambaForCausalLM \(mamba\) is not supported"),
        ("bloom", r"BloomForCausalLM \(bloom\) is not supported: .*attention replaceable"),
        ("gemma2", r"Gemma2ForCausalLM \(gemma2\) is not supported: it caps"),
    ],
)
def test_an_architecture_that_cannot_be_served_is_refused_by_name(tiny, name, message):
    with pytest.raises(InputError, match=message):
        plan_for(tiny(name))


def test_position_scaling_that_depends_on_the_batch_is_refused(tiny):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
    with pytest.raises(InputError, match="dynamic position scaling"):
        plan_for(tiny(), model__overrides=rope)


@pytest.mark.parametrize("start", [lone_learner, lambda plan: Runner(spec_for(plan))])
@pytest.mark.parametrize(("name", "reason"), [("bert", "differ"), ("doge", "mask of its own")])
def test_a_model_that_only_looks_servable_is_caught_by_the_probe(tiny, start, name, reason):
    with pytest.raises(InputError, match=rf"\({name}\) is not supported: .*{reason}"):
        start(plan_for(tiny(name)))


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
