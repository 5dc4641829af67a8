"""What a model's files say about it, and whether Tailrace can serve it exactly."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from tailrace.core.errors import InputError, describe, suggestion

_NO_CONTEXT_LIMIT = 1 << 20


def load_config(folder: str, overrides: Mapping[str, Any], key: str = "model.name") -> Any:
    """The model's config with `model.overrides` applied, as if the file had said so."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers has no common base for a config it cannot read.
        raise InputError(f"{key}: cannot read {folder}: {describe(error)[:300]}") from None
    if not overrides:
        return config
    values = config.to_dict()
    _override(values, overrides, config.attribute_map, "model.overrides")
    try:
        return type(config).from_dict(values)
    except Exception as error:
        raise InputError(f"model.overrides: {describe(error)}") from None


def _override(
    values: dict[str, Any], overrides: Mapping[str, Any], aliases: Mapping[str, str], where: str
) -> None:
    rope = values.get("rope_parameters") or {}
    for given, value in overrides.items():
        key = aliases.get(given, given)
        if key in ("dtype", "torch_dtype"):
            raise InputError(f"{where}.{given} would be ignored; set model.dtype")
        if key in ("rope_parameters", "rope_scaling") and rope and isinstance(value, dict):
            rope.update(value)
        elif key not in values and key in rope:
            rope[key] = value
        elif key not in values:
            hint = suggestion(key, [*values, *rope])
            raise InputError(f"{where}.{given} is not in the model's config{hint}")
        elif isinstance(value, dict) and isinstance(values[key], dict):
            _override(values[key], value, {}, f"{where}.{given}")
        else:
            values[key] = value


def changed_settings(folder: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the config that `overrides` change, whole and under the config's own names."""
    before, after = (load_config(folder, each).to_dict() for each in ({}, overrides))
    return {k: v for k, v in after.items() if before.get(k) != v and not k.startswith("_")}


def architecture(config: Any) -> str:
    return f"{(config.architectures or [type(config).__name__])[0]} ({config.model_type})"


def refusal(config: Any, reason: str) -> InputError:
    return InputError(f"model.name: {architecture(config)} is not supported: {reason}")


def skeleton(config: Any) -> Any:
    """The model without weights.

    Refuses what the config alone shows to be unservable. `Decoder.verify` catches the rest.
    """
    if reason := _obstacle(config):
        raise refusal(config, reason)
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config)
    except Exception as error:
        raise InputError(f"model: its config builds no model: {describe(error)}") from None


def _obstacle(config: Any) -> str | None:
    text = config.get_text_config()
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "it is not a decoder-only language model"
    if getattr(config, "quantization_config", None):
        return "its weights are quantized"
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or getattr(model_class, "_is_stateful", False):
        return f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers"
    if not model_class._supports_attention_backend:
        return "transformers does not declare its attention replaceable"
    if getattr(text, "attn_logit_softcapping", None):
        return "it caps its attention scores"
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in [rope, *(each for each in rope.values() if isinstance(each, dict))]:
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return (
                f"its {parameters['rope_type']} position scaling depends on the rest of the batch"
            )
    return None


def layers_of(model: Any) -> list[torch.nn.Module]:
    """The repeated blocks: the units of sharding and of activation checkpointing."""
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters())))


def head_size(config: Any) -> int:
    text = config.get_text_config()
    size: int = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return size


def key_heads(config: Any) -> int:
    text = config.get_text_config()
    count: int = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    return count


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", 0) or _NO_CONTEXT_LIMIT


def stop_ids(folder: str, config: Any, tokenizer_end: int | None) -> tuple[int, ...]:
    """Every id that the config, the generation config or the tokenizer calls an end."""
    sources = [tokenizer_end, getattr(config.get_text_config(), "eos_token_id", None)]
    path = Path(folder, "generation_config.json")
    if path.is_file():
        try:
            sources.append(json.loads(path.read_bytes()).get("eos_token_id"))
        except ValueError as error:
            raise InputError(f"model.name: {path} is damaged: {error}") from None
    ids = {id for each in sources for id in (each if isinstance(each, list) else [each])}
    return tuple(sorted(id for id in ids if id is not None))
