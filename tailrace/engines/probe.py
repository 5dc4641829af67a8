"""The prompts with an image by which a server's vision tower is compared with the trainer's."""

import random
import uuid
from pathlib import Path

from PIL import Image

from tailrace.core.plan import ModelPlan
from tailrace.core.records import ImageRef
from tailrace.models.config import load_config
from tailrace.models.processor import Processor, open_image

_NAME = "probe.png"


def write_probe_image(folder: str) -> Path:
    """Writes patches of colour, which are the same in every process."""
    colours = Image.frombytes("RGB", (6, 4), random.Random(0).randbytes(6 * 4 * 3))
    partial = Path(folder, f".{uuid.uuid4().hex}")  # Several ranks write it at once.
    partial.parent.mkdir(parents=True, exist_ok=True)
    colours.resize((150, 100), Image.Resampling.NEAREST).save(partial, "PNG")
    return partial.replace(Path(folder, _NAME))


def image_prompts(model: ModelPlan, folder: str) -> tuple[list[list[int]], ImageRef]:
    """Prompts that start with one image, which is written into `folder`, and its place in them."""
    trusted = model.trust_remote_code
    processor = Processor(model.folder, model.processor or {}, trusted)
    ids = processor.inputs([open_image(write_probe_image(folder))])["input_ids"][0].tolist()
    config = load_config(model.folder, model.overrides, trust_remote_code=trusted)
    places = [place for place, id in enumerate(ids) if id == config.image_token_id]
    prompts = [[*ids, *range(20, 20 + count)] for count in range(1, 5)]
    return prompts, ImageRef(_NAME, places[0], places[-1] + 1)
