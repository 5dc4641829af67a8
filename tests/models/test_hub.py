"""`model.revision`, `model.chat_template` and `model.trust_remote_code`."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from tailrace.cluster.plans import with_fingerprints
from tailrace.core.errors import InputError
from tailrace.core.plan import PlanRequest
from tailrace.core.recipe.config import ModelConfig
from tailrace.core.recipe.loading import load_recipe
from tailrace.models.hub import adapter_base, find_model, find_weights
from tailrace.planning.planner import make_plan
from tailrace.training.output.export import Exporter
from tests.support.learning import lone_learner
from tests.support.models import make_model
from tests.support.plans import plan_for, run_plan_for

RECIPE = {"model.name": "some/model", "data.train": "arithmetic", "reward.fn": "exact"}
TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}c"
CODE = """\
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def cached(tiny, tmp_path, monkeypatch):
    """Puts some/model in a hub cache, and returns the folder of each of its branches."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repo = tmp_path / "models--some--model"
    (repo / "refs").mkdir(parents=True)
    folders = {"main": repo / "snapshots" / ("a" * 40), "v2": repo / "snapshots" / ("b" * 40)}
    for (branch, folder), kind in zip(folders.items(), ("llama", "qwen3"), strict=True):
        shutil.copytree(tiny(kind), folder)
        (repo / "refs" / branch).write_text(folder.name)
    return folders


def test_a_revision_picks_its_own_files_or_is_refused(cached, tiny):
    assert find_weights("some/model") == cached["main"]
    for revision in ("v2", "b" * 40):
        assert find_weights(ModelConfig("some/model", revision)) == cached["v2"]
    with pytest.raises(InputError, match=r"did not give it at model\.revision v3"):
        find_model(ModelConfig("some/model", "v3"))
    with pytest.raises(InputError, match=r"model\.revision is for a hub id"):
        load_recipe(RECIPE, {"model.name": tiny(), "model.revision": "v2"})


def test_an_exported_adapter_names_the_commit_of_its_base(cached, tmp_path):
    recipe = load_recipe(RECIPE, ["model.revision=v2", "lora.rank=2", "rollout.max_new_tokens=8"])
    plan = make_plan(PlanRequest(recipe, str(find_model(recipe.model)), thorough=False)).lead
    Exporter(lone_learner(plan).network, plan).write(tmp_path / "adapter")
    base = adapter_base(tmp_path / "adapter", trust_remote_code=False)
    assert (base.name, base.revision) == ("some/model", "b" * 40)


@pytest.mark.parametrize("trusted", [False, True])
def test_code_is_downloaded_only_if_it_is_trusted(cached, monkeypatch, trusted):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **k: asked.append(k) or "/")
    own = {"auto_map": {"AutoConfig": "own.OwnConfig"}}
    (cached["v2"] / "config.json").write_text(json.dumps(own))
    for revision in ("v3", "v2"):
        find_model(ModelConfig("some/model", revision, trust_remote_code=trusted))
    got = [(each["revision"], "*.py" in each["allow_patterns"]) for each in asked]
    assert got == ([("v3", True), ("b" * 40, True)] if trusted else [("v3", False)])


def test_a_template_is_text_or_a_file(tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (tmp_path / "empty.jinja").touch()
    for given in (TEMPLATE, "t.jinja", "t.json"):
        recipe = load_recipe(RECIPE, [f"model.chat_template={given}"], tmp_path)
        assert recipe.model.chat_template == TEMPLATE
    for given, cause in [("t.jinj", "no such file"), ("empty.jinja", "no Jinja"), (".", "direct")]:
        with pytest.raises(InputError, match=rf"model\.chat_template: .*{cause}"):
            load_recipe(RECIPE, [f"model.chat_template={given}"], tmp_path)
    both = ("model.chat_template", "data.chat_template_args.chat_template")
    with pytest.raises(InputError, match=r"would hide model\.chat_template"):
        load_recipe(RECIPE, dict.fromkeys(both, TEMPLATE))


def test_a_policy_of_another_model_inherits_nothing_that_is_about_the_first():
    first = {"revision": "v2", "chat_template": TEMPLATE, "trust_remote_code": True}
    policies = {"same": {}, "other": {"model": {"name": "other/model"}}}
    recipe = load_recipe(RECIPE, {"model": first, "policies": policies, "agent.fn": "a:b"})
    assert recipe.policies["same"].model == recipe.model
    assert recipe.policies["other"].model == ModelConfig("other/model")


def test_a_models_own_code_runs_only_if_it_is_trusted_and_is_exported(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked"))
    folder, mark = make_model(tmp_path / "source"), tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": classes}

    (folder / "config.json").write_text(json.dumps(config))
    plan = plan_for(folder)
    Exporter(lone_learner(plan).network, plan).write(tmp_path / "plain")
    AutoModelForCausalLM.from_pretrained(tmp_path / "plain", trust_remote_code=True)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(InputError, match=r"set model\.trust_remote_code=true"):
        plan_for(folder)
    assert not mark.exists()

    run = run_plan_for(folder, model__trust_remote_code=True)
    assert with_fingerprints(run, False)[0].lead.fingerprints["model.name's own.py"]
    Exporter(lone_learner(run.lead).network, run.lead).write(tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
