"""What the trainer writes: models that `transformers` loads as they are, and samples."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from tailrace.core.plan import ModelPlan
from tailrace.core.records import Group
from tailrace.models.decoder import Decoder
from tailrace.models.tokenizer import Tokenizer


class Exporter:
    def __init__(self, decoder: Decoder, plan: ModelPlan) -> None:
        self._model, self._plan = decoder.model, plan
        self._tokenizer = Tokenizer(plan.folder)
        # transformers loads generation configs that it refuses to save, so ours is written below.
        self._model.generation_config = GenerationConfig()

    def write(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self._model.save_pretrained(folder)
        self._tokenizer.inner.save_pretrained(folder)
        original = Path(self._plan.folder, "generation_config.json")
        settings = json.loads(original.read_bytes()) if original.is_file() else {}
        settings.pop("_from_model_config", None)
        if stops := list(self._plan.stop_ids):
            settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        (folder / original.name).write_text(json.dumps(settings, indent=2) + "\n")


def sample_lines(step: int, groups: Iterable[Group]) -> Iterator[dict[str, Any]]:
    """The lines of `samples.jsonl`: one for each trained trajectory."""
    for group in groups:
        for episode in group.episodes:
            if episode.outcome is None or episode.reward is None:
                continue
            for trajectory in episode.trajectories:
                yield {
                    "step": step,
                    "group": group.id,
                    "row": group.row,
                    "prompt_ids": trajectory.prompt.ids(),
                    "tokens": trajectory.tokens(),
                    "logprobs": trajectory.logprobs(),
                    "versions": trajectory.versions(),
                    "reward": episode.reward,
                    "finished": episode.outcome.finished,
                }
