"""LoRA through peft: planning it, adding it to a model, and merging it into plain weights."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tailrace.core.errors import InputError, describe, suggestion
from tailrace.core.plan import LoraPlan
from tailrace.core.recipe.config import LoraConfig
from tailrace.models.adapter import ModelAdapter
from tailrace.models.hub import ADAPTER_ORIGIN, adapter_base, find_weights

_PREFIX = "base_model.model."


def plan_lora(config: LoraConfig, adapter: ModelAdapter, vision: bool = False) -> LoraPlan | None:
    """Chooses among the linear layers of the blocks, and with `vision` those of the tower."""
    if not config.rank:
        return None
    model = adapter.skeleton
    parts = [*adapter.layers(model), *(adapter.towers(model).values() if vision else ())]
    modules = {each for part in parts for each in part.modules()}
    # A Mamba layer's kernel reads the weight of its output layer itself, so peft refuses that.
    modules -= {getattr(each, "out_proj", None) for each in modules if hasattr(each, "D")}
    linear = {each for each in modules if isinstance(each, nn.Linear | Conv1D)}
    named = [(name, name.rpartition(".")[2], each) for name, each in model.named_modules()]
    known = sorted({last for _, last, each in named if each in linear and not last.isdigit()})
    for target in config.targets:
        if target not in known:
            hint = suggestion(target, known) or f"; it has {', '.join(known)}"
            raise InputError(f"lora.targets: the model has no linear layer {target}{hint}")
    targets = config.targets or tuple(known)
    excluded = tuple(name for name, last, each in named if last in targets and each not in linear)
    return LoraPlan(config.rank, config.alpha or 2 * config.rank, targets, excluded)


def adapter_config(plan: LoraPlan, base: str | None = None, transposed: bool = False) -> Any:
    import peft  # Imported here because it takes a second, which runs without LoRA need not pay.

    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        r=plan.rank,
        lora_alpha=plan.alpha,
        target_modules=list(plan.targets),
        exclude_modules=list(plan.excluded) or None,
        fan_in_fan_out=transposed,
    )


def is_transposed(model: Any) -> bool:
    """Whether the model stores its matrices as `[in, out]`, as GPT-2 does."""
    return any(isinstance(each, Conv1D) for each in model.modules())


def add_lora(model: Any, plan: LoraPlan) -> None:
    """Freezes the model, and adds a LoRA adapter that changes nothing yet."""
    import peft

    peft.inject_adapter_in_model(adapter_config(plan, transposed=is_transposed(model)), model)
    model.eval()


def published_name(name: str) -> str:
    """A parameter's name in a file: peft's for an adapter, and the plain model's otherwise."""
    if ".lora_" in name:
        return _PREFIX + name.replace(".default.", ".")
    return name.replace(".base_layer.", ".")


def merge(
    name: str, weight: Tensor, adapter: Mapping[str, Tensor], plan: LoraPlan, transposed: bool
) -> Tensor:
    """The plain model's tensor `name`, with its part of the adapter added in fp32."""
    stem = _PREFIX + name.removesuffix(".weight")
    if f"{stem}.lora_A.weight" not in adapter:
        return weight
    down, up = (adapter[f"{stem}.lora_{part}.weight"].to(weight.device) for part in "AB")
    change = up.float() @ down.float() * (plan.alpha / plan.rank)
    return weight.float() + (change.T if transposed else change)


def merge_adapter(folder: str, index: int = 0) -> bool:
    """Merges a LoRA adapter with its base, into the folder that `find_model` made for it.

    The weights are in fp32, since in bf16 much of a small change would be rounded away.
    """
    import peft

    adapter = Path(Path(folder, ADAPTER_ORIGIN).read_text())
    base = find_weights(adapter_base(adapter))
    try:
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        config = peft.PeftConfig.from_pretrained(str(adapter))
        adapted = peft.get_peft_model(model, config)
        report = adapted.load_adapter(str(adapter), "default", torch_device="cpu")
        merged = adapted.merge_and_unload()
    except Exception as error:  # Each kind of adapter raises errors of its own.
        raise InputError(f"model.name: cannot merge {adapter}: {describe(error)}") from error
    if misfits := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(f"model.name: the adapter {adapter} does not fit its base at {misfits[0]}")
    merged.generation_config = type(merged.generation_config)()  # Some are refused when saved.
    with tempfile.TemporaryDirectory(dir=folder) as partial:
        merged.save_pretrained(partial)
        # The index goes last, since it marks the weights as complete.
        for path in sorted(Path(partial).glob("model*"), key=lambda each: each.suffix == ".json"):
            path.replace(Path(folder, path.name))
    return True
