"""Making a whole model of a LoRA adapter and its base, so that every engine can load it."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tailrace.core.errors import InputError, describe
from tailrace.models.hub import ADAPTER_ORIGIN, adapter_base, find_weights


def merge_adapter(folder: str, index: int = 0) -> bool:
    """Adds the weights to a folder that `find_model` has made for an adapter.

    They are in fp32, since in bf16 much of a small change would be rounded away.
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
        # The index last, since it marks the weights as whole.
        for path in sorted(Path(partial).glob("model*"), key=lambda each: each.suffix == ".json"):
            path.replace(Path(folder, path.name))
    return True
