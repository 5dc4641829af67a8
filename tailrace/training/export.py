"""The trainer's exports: models that `transformers` or peft loads, and the trained samples."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig

from tailrace.core.plan import PolicyPlan
from tailrace.core.records import Group
from tailrace.models.description import generation_settings
from tailrace.models.hub import ADAPTER_ORIGIN
from tailrace.models.lora import adapter_config, is_transposed
from tailrace.models.tokenizer import Tokenizer
from tailrace.training.network import Network


class Exporter:
    """Writes the current weights as a model or a LoRA adapter, with the tokenizer."""

    def __init__(self, network: Network, plan: PolicyPlan) -> None:
        self._network, self._model, self._plan = network, network.decoder.model, plan.model
        self._dtype = plan.recipe.run.export_dtype
        self._base = plan.recipe.model.name
        # An adapter names its base model, which must load as it is: no overrides, and no adapter.
        is_plain = not plan.model.overrides and not Path(plan.model.folder, ADAPTER_ORIGIN).exists()
        self._merged = not plan.lora or plan.recipe.lora.merge_exports or not is_plain
        self._tokenizer = Tokenizer(plan.model.folder)
        # transformers loads generation configs that it refuses to save, so ours is written below.
        self._model.generation_config = GenerationConfig()

    def write(self, folder: Path | None) -> None:
        """Writes an export. Every rank must call it, and only one may give a folder."""
        whole = self._network.weights(self._merged, torch.float32)
        tensors = {
            name: each.to("cpu", getattr(torch, self._dtype)) for name, each in whole if folder
        }
        if folder is None:
            return
        shutil.rmtree(folder, ignore_errors=True)
        if self._merged:
            buffers = self._network.decoder.adapter.stored_buffers(self._model)
            saved = {name: each.cpu() for name, each in buffers.items()}
            self._model.save_pretrained(folder, state_dict=tensors | saved)
            # That wrote the precision of the live model, not of the export.
            config = json.loads((folder / "config.json").read_bytes()) | {"dtype": self._dtype}
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        else:
            assert self._network.lora
            config = adapter_config(self._network.lora, self._base, is_transposed(self._model))
            config.save_pretrained(str(folder))
            save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        self._tokenizer.inner.save_pretrained(folder)
        settings = generation_settings(self._plan.folder)
        settings.pop("_from_model_config", None)
        if stops := list(self._plan.stop_ids):
            settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def sample_lines(step: int, groups: Iterable[Group]) -> Iterator[dict[str, Any]]:
    """The lines of `samples.jsonl`: one for each trained trajectory."""
    for group in groups:
        for number, episode in enumerate(group.episodes):
            if episode.outcome is None or episode.reward is None:
                continue
            for trajectory in (each for each in episode.trajectories if each.segments):
                yield {
                    "step": step,
                    "group": group.id,
                    "episode": number,
                    "row": group.row,
                    "prompt_ids": trajectory.prompt.ids(),
                    "tokens": trajectory.tokens(),
                    "logprobs": trajectory.logprobs(),
                    "versions": trajectory.versions(),
                    "reward": episode.reward,
                    "finished": episode.outcome.finished,
                }
