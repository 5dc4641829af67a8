"""LoRA through peft: planning it, adding it to a model, and merging it into plain weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils import swap_tensors
from transformers.pytorch_utils import Conv1D

from tailrace.core.errors import InputError, suggestion
from tailrace.core.plan import LoraPlan
from tailrace.core.recipe.config import LoraConfig
from tailrace.models.adapter import ModelAdapter

_PREFIX = "base_model.model."


def plan_lora(config: LoraConfig, adapter: ModelAdapter, vision: bool = False) -> LoraPlan | None:
    """Chooses among the linear layers of the blocks, and with `vision` those of the tower."""
    if not config.rank:
        return None
    towers = adapter.towers(model := adapter.skeleton)
    parts = [*adapter.layers(model), *(towers.values() if vision else ())]
    modules = {each for part in parts for each in part.modules()}
    # A Mamba layer's kernel reads the weight of its output layer itself, so peft refuses that.
    modules -= {getattr(each, "out_proj", None) for each in modules if hasattr(each, "D")}
    linear = {each for each in modules if isinstance(each, nn.Linear | Conv1D)}
    named = [(name, name.rpartition(".")[2], each) for name, each in model.named_modules()]
    known = sorted({last for _, last, each in named if each in linear and not last.isdigit()})
    for target in config.targets:
        if target not in known:
            hint = suggestion(target, known) or f"; it has {', '.join(known)}"
            if any(name.endswith(f".{target}") for name in towers) and not vision:
                hint = " outside its vision tower; set train.vision=true to adapt that"
            raise InputError(f"lora.targets: the model has no linear layer {target}{hint}")
    targets = config.targets or tuple(known)
    in_tower = {name in towers for name, last, each in named if last in targets and each in linear}
    if vision and len(in_tower) < 2:
        raise InputError(
            "with train.vision, lora.targets must name layers of both the language model and the "
            f"vision tower; they have {', '.join(known)}"
        )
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


def add_lora_on_host(model: Any, plan: LoraPlan) -> None:
    """`add_lora`, with an adapter that has its values even if the model is on the meta device.

    Peft puts an adapter where its layer is. So it is shown stand-ins, of a single value each.
    """
    hollow = [each.requires_grad_(False) for each in model.parameters() if each.is_meta]
    stand_ins = [each.new_empty((), device="cpu").expand(each.shape) for each in hollow]
    pairs = list(zip(hollow, (nn.Parameter(each, False) for each in stand_ins), strict=True))
    for pair in pairs:
        swap_tensors(*pair)
    add_lora(model, plan)
    for pair in pairs:
        swap_tensors(*pair)


@contextmanager
def without_lora(model: Any) -> Iterator[None]:
    """Scales the adapter to nothing. Peft's own switch would also freeze it, behind FSDP's back."""
    from peft.tuners.lora import LoraLayer

    layers = [each for each in model.modules() if isinstance(each, LoraLayer)]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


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
