"""Merging a LoRA adapter that `model.name` names with its base, so that a run can start from it."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from tailrace.core.errors import InputError, describe
from tailrace.core.plan import ModelPlan
from tailrace.dataflow.weights.folders import SHARD_BYTES, write_tensors
from tailrace.models.config import auto_class, load_config
from tailrace.models.hub import ADAPTER_ORIGIN, adapter_base, find_weights
from tailrace.models.published import Published, stored_tensors


def merge_adapter(model: ModelPlan, index: int = 0) -> bool:
    """Writes the merged weights into the folder that `find_model` made for the adapter.

    They are in fp32, since in bf16 much of a small change would be rounded away.
    """
    adapter, trusted = Path(Path(model.folder, ADAPTER_ORIGIN).read_text()), model.trust_remote_code
    base = find_weights(adapter_base(adapter, trusted))
    config = load_config(str(base), {}, trust_remote_code=trusted)
    try:
        merged = _merged(auto := auto_class(config), base, adapter, trusted)
    except InputError:
        # It may have been trained over the language model alone.
        if (
            MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) is None
            or auto is AutoModelForCausalLM
        ):
            raise
        merged = _merged(AutoModelForCausalLM, base, adapter, trusted)
    live = dict(merged.named_parameters())
    published = Published(live, stored_tensors(base), merged)
    with tempfile.TemporaryDirectory(dir=model.folder) as partial:
        write_tensors(Path(partial), published, live.items(), shard_bytes=SHARD_BYTES)
        # The index goes last, since it marks the weights as complete.
        for path in sorted(Path(partial).iterdir(), key=lambda each: each.suffix == ".json"):
            path.replace(Path(model.folder, path.name))
    return True


def _merged(auto: Any, base: Path, adapter: Path, trusted: bool) -> Any:
    import peft  # Imported here because it takes a second, which other runs need not pay.

    try:
        model = auto.from_pretrained(base, dtype=torch.float32, trust_remote_code=trusted)
        adapted = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(str(adapter)))
        report = adapted.load_adapter(str(adapter), "default", torch_device="cpu")
        merged = adapted.merge_and_unload()
    except Exception as error:  # Each kind of adapter raises errors of its own.
        raise InputError(f"model.name: cannot merge {adapter}: {describe(error)}") from error
    if misfits := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(f"model.name: the adapter {adapter} does not fit its base at {misfits[0]}")
    return merged
