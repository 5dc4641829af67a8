"""Taking images into a worker's episodes: each is decoded, stored and measured once, in a thread.

From then on an image is a mark in its message's text, which has the name of its file.
"""

import asyncio
import base64
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from tailrace.core.errors import RunError
from tailrace.core.records import IMAGE_MARK, as_parts, image_mark, image_size
from tailrace.dataflow import messages as m
from tailrace.dataflow.images import SWEEP_EVERY_S, name_of, write_image
from tailrace.models.processor import Processor
from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.images import (
    ImageError,
    RowOrigin,
    digest_of,
    normalized,
    read_image,
    upright_size,
)
from tailrace.rollout.data.messages import IMAGE_TAG, text_of, with_names, with_texts

T = TypeVar("T")
THREADS = 4
REMEMBERED_S = 2 * SWEEP_EVERY_S
"""For so long a stored image is only recognised. Storing it again keeps it from being swept."""


class Images:
    """A worker's access to the folder of images. Use it only on the worker's event loop."""

    def __init__(
        self, folder: str, send: Callable[[m.Message], Awaitable[None]] | None = None
    ) -> None:
        """A remote worker gives `send`, by which its files reach the run's own folder."""
        self._folder, self._send = Path(folder), send
        self._threads = ThreadPoolExecutor(THREADS, "images")
        self._names: dict[bytes, asyncio.Future[str]] = {}
        """By a hash of the image as it was given."""
        self._shared: set[str] = set()
        """Those that a remote worker knows to be in the run's own folder."""
        self._cleared_at = time.monotonic()
        self._wanted: dict[str, asyncio.Future[bytes]] = {}

    async def add(
        self, given: Sequence[Any], processor: Processor | None, origin: RowOrigin | None = None
    ) -> list[str]:
        """Stores images, has the `processor` measure them, and returns their names.

        `origin` is that of their row, if they are a row's. Raises ImageError.
        """
        if time.monotonic() - self._cleared_at > REMEMBERED_S:
            self._names, self._shared, self._cleared_at = {}, set(), time.monotonic()
        names = []
        for number, each in enumerate(given):
            try:
                digest, image = await self._in_thread(_read, each, origin)
                if digest not in self._names:
                    self._names[digest] = asyncio.ensure_future(self._store(image))
                names.append(await asyncio.shield(self._names[digest]))
                if processor:
                    await self._in_thread(processor.expansion, image_size(names[-1]))
            except ValueError as error:
                raise ImageError(f"image {number}: {error}") from None
        return names

    async def _file(self, name: str) -> bytes:
        """A stored image. A remote worker may have to ask the coordinator for it."""
        path = self._folder / name
        if self._send and not path.exists():
            if not (arrival := self._wanted.get(name)):
                arrival = self._wanted[name] = asyncio.Future()
                await self._send(m.ReadImage(name))
            data = await asyncio.shield(arrival)
        else:
            data = await self._in_thread(path.read_bytes) if path.exists() else b""
        if not data:
            raise RunError(f"the run's folder images/ has lost {name}; restore it")
        return data

    async def for_agent(self, text: str) -> str | list[Any]:
        """Text with marks as an agent gets it: as parts in OpenAI's form, if it has images."""
        urls = {}
        for name in IMAGE_MARK.findall(text):
            data = await self._in_thread(base64.b64encode, await self._file(name))
            urls[name] = f"data:image/{name.rpartition('.')[2]};base64,{data.decode()}"
        return as_parts(text, lambda name: {"type": "image_url", "image_url": {"url": urls[name]}})

    @m.handles(m.ImageFile)
    async def _arrived(self, message: m.ImageFile) -> None:
        if message.data:
            self._shared.add(message.name)
            await self._in_thread(write_image, self._folder, message.name, message.data)
        self._wanted.pop(message.name).set_result(message.data)

    async def _store(self, image: bytes | Image.Image) -> str:
        data, size, kind = await self._in_thread(normalized, image)
        name = name_of(data, size, kind)
        await self._in_thread(write_image, self._folder, name, data)
        if self._send and name not in self._shared:
            self._shared.add(name)
            await self._send(m.ImageFile(name, data))
        return name

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(function, *args))


def _read(given: Any, origin: RowOrigin | None) -> tuple[bytes, bytes | Image.Image]:
    return digest_of(image := read_image(given, origin)), image


def measured(item: Item, tokenizer: Tokenizer, roughly: bool = False) -> Item:
    """The item as `with_stored_images` gives it, but for counting tokens: nothing is stored."""
    names = []
    for number, each in enumerate(item.images):
        # Only its own size has the expansion that the prompt may hold already.
        roughly = roughly and not tokenizer.has_special(text_of(item.prompt))
        processor = tokenizer.processor
        try:
            size = upright_size(read_image(each, item.origin))
        except ImageError as error:
            raise ImageError(f"image {number}: {error}") from None
        width, height = processor.like(size) if roughly else size
        names.append(f"{number}-{width}x{height}")
    return with_stored_images(item, names, tokenizer)


def with_stored_images(item: Item, names: Sequence[str], tokenizer: Tokenizer) -> Item:
    """The item with its images' names in their marks. Raises ValueError if it has other places.

    If a row does not place its images, the model's own placeholders in its text do, expanded or
    not.
    """
    text = text_of(item.prompt)
    if not names and not (tokenizer.has_special(text) and tokenizer.can_process_images):
        return item
    processor, prompt = (
        tokenizer.processor,
        with_texts(item.prompt, partial(with_names, names=names)),
    )
    own = {processor.mark, processor.placeholder}
    if not item.places_images and any(each in text for each in own):
        prompt, left = with_texts(prompt, partial(IMAGE_MARK.sub, "")), list(names)
        prompt = with_texts(prompt, partial(_at_own_marks, left, processor))
        if left:
            raise ValueError(f"the prompt has too few {processor.mark} for the row's images")
    elif not item.places_images and tokenizer.is_formatted(IMAGE_MARK.sub("", text)):
        raise ValueError(f"the prompt is formatted already, so it needs {IMAGE_TAG} for each image")
    if stray := next((each for each in own if each in text_of(prompt)), None):
        raise ValueError(
            f"the prompt's text has {stray}, the model's placeholder, where no image of the row "
            "goes; write it once for each image, or not at all"
        )
    before, after = tokenizer.image_frame
    framed = re.compile(f"(?:{re.escape(before)})?({IMAGE_MARK.pattern})(?:{re.escape(after)})?")
    # The template writes the frame, and without the template the text must have it.
    if tokenizer.wraps(prompt):
        before = after = ""
    prompt = with_texts(prompt, partial(framed.sub, lambda found: before + found[1] + after))
    return replace(item, prompt=prompt)


def _at_own_marks(names: list[str], processor: Processor, text: str) -> str:
    """Takes names off the list, and puts their marks where the text has the model's own."""
    done = ""
    while names:
        forms = processor.expansion(image_size(names[0])), processor.mark
        if not (found := re.search("|".join(map(re.escape, forms)), text)):
            break
        done, text = done + text[: found.start()] + image_mark(names.pop(0)), text[found.end() :]
    return done + text
