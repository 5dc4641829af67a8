"""A run's images as the dashboard shows them."""

import io
from pathlib import Path

from PIL import Image, ImageOps

from tailrace.core.errors import shorten
from tailrace.web.records import NotFoundError

MAX_SIDE = 768


def thumbnail(folder: Path, name: str) -> bytes:
    """One image of the folder as a new PNG, so that only its pixels reach the browser."""
    try:
        path = folder.parent.resolve() / folder.name / name
        if path.name != name or path.resolve() != path or not path.is_file():
            raise FileNotFoundError(name)  # Links are not followed, as they may lead anywhere.
        with Image.open(path) as stored:
            stored.thumbnail((MAX_SIDE, MAX_SIDE))
            image = ImageOps.exif_transpose(stored).convert("RGB")
    except (OSError, ValueError, RuntimeError, Image.DecompressionBombError):
        raise NotFoundError(f"the run has no image {shorten(repr(name), 100)}") from None
    image.info.clear()
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
