"""Showing a run's images to a server: their pixels, and the hook that places them.

Both servers expand every placeholder that they find, and may tokenize a prompt again. Our ids are
expanded already, and may hold placeholders that the model sampled. So a server processes a
request's images alone, and a hook from `hooks/` then puts the result at their places in our ids.
"""

import asyncio
import base64
import io
import os
import threading
from functools import lru_cache
from pathlib import Path

from tailrace.core.errors import RunError
from tailrace.engines.probe import write_probe_image
from tailrace.engines.protocol import EngineSpec, Request
from tailrace.models.processor import Processor, open_image

HOOKS = Path(__file__).with_name("hooks")
NO_HOST = "none.invalid"
"""The only host from which a server may fetch media. No host has this name."""


class ServerImages:
    """What a server must be told and sent to see each image as the trainer does."""

    def __init__(self, spec: EngineSpec) -> None:
        model = spec.model
        self.options = dict(model.processor or {})
        processor = Processor(model.folder, self.options, model.trust_remote_code)
        self.options |= self.options.pop("images_kwargs", {})
        self.mark: int = processor.inner.tokenizer.convert_tokens_to_ids(processor.mark)
        self.uses_pil = getattr(processor.inner.image_processor, "backend", None) == "pil"
        """Whether PIL resizes images here. torchvision would give slightly different pixels."""
        self._folder, self._probe = spec.images, write_probe_image(spec.scratch)
        self._encoding = threading.Lock()

    async def urls(self, request: Request) -> list[str]:
        """The images as `data:` URLs, so that a server opens no file and fetches nothing."""
        return [await asyncio.to_thread(self._url, each.name) for each in request.images]

    def _url(self, name: str) -> str:
        if Path(name).name != name:
            raise RunError(f"{name} is not the name of a stored image")
        with self._encoding:  # A group's requests come at once, and the first does the work.
            return _data_url(self._probe if name == self._probe.name else Path(self._folder, name))


def hook_settings(*more: Path) -> dict[str, str]:
    """The variables by which a server finds its hooks, and what is in `more` folders."""
    folders = (HOOKS, *more, os.getenv("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(str(each) for each in folders if each)}


@lru_cache(maxsize=64)
def _data_url(path: Path) -> str:
    # As bare RGB pixels, since each server has its own way with JPEG, rotation and transparency.
    image, data = open_image(path), io.BytesIO()
    image.info.clear()
    image.save(data, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
