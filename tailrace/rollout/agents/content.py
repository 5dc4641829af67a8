"""Turning what a tool or an environment returns into text and images for the model."""

import copy
import json
import os
import re
from contextlib import suppress
from typing import Any, get_args

from tailrace.rollout.agents.episode import Content
from tailrace.rollout.data.images import is_image_file, is_pixels

_SCALAR = str | int | float | None
_ADDRESS = re.compile(r"<.* at 0x[0-9a-fA-F]+>", re.DOTALL)
_MEDIA_PART = re.compile(r"(input_|output_)?(image|audio|video)(_url)?")
_MEDIA_KEYS = frozenset(["data", "source", "bytes", "base64", "image_url"])


class NotTextError(ValueError):
    def __init__(self, source: str, what: str) -> None:
        super().__init__(
            f"{source} gives {what}, which the model cannot read; "
            "return text, a PIL image or a list of those"
        )


def as_content(value: Any, source: str) -> Content:
    """A result's text or, if it has images, a list of texts and images. May raise NotTextError."""
    if _is_image(value):
        value = [value]
    elif isinstance(value, dict) and any(map(_has_images, value.values())):
        images = {key: each for key, each in value.items() if _has_images(each)}
        rest = {key: each for key, each in value.items() if key not in images}
        lists = (each if isinstance(each, list | tuple) else [each] for each in images.values())
        value = [image for each in lists for image in each] + [rest] * bool(rest)
    if not _has_images(value):
        is_parts = isinstance(value, list) and value and all(map(_is_text_part, value))
        return "".join(each["text"] for each in value) if is_parts else as_text(value, source)
    # An image is copied, since an environment may go on drawing on it.
    return [
        copy.deepcopy(e) if _is_image(e) else e["text"] if _is_text_part(e) else as_text(e, source)
        for e in value
    ]


def _is_image(value: Any) -> bool:
    return is_pixels(value) or is_image_file(value) or "image" in (_media_type(value) or "")


def _has_images(value: Any) -> bool:
    return any(map(_is_image, value if isinstance(value, list | tuple) else [value]))


def _is_text_part(value: Any) -> bool:
    is_part = isinstance(value, dict) and value.keys() == {"type", "text"}
    return is_part and value["type"] == "text" and isinstance(value["text"], str)


def _media_type(value: Any) -> str | None:
    """The type of a part of a message that holds an image, audio or video."""
    kind = value.get("type") if isinstance(value, dict) else None
    if not (isinstance(kind, str) and _MEDIA_PART.fullmatch(kind)):
        return None
    is_held = kind in value or not _MEDIA_KEYS.isdisjoint(value)
    # A search result or a folder's listing may have that type too, with a URL or a path as text.
    is_given = isinstance(value.get("path"), os.PathLike) or str(value.get("url"))[:5] == "data:"
    return kind if is_held or is_given else None


def as_text(value: Any, source: str) -> str:
    """The text of a result; JSON for lists and dicts. Raises NotTextError if there is none."""
    plain = _plain(value, source)
    if isinstance(value, tuple):
        return str(value)  # With the names of its fields, if it has any.
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, dict | list) else str(plain)


def _plain(value: Any, source: str) -> Any:
    if isinstance(value, _SCALAR):
        return value
    if isinstance(value, dict):
        if kind := _media_type(value):
            raise NotTextError(source, f"a part of the type {kind}")
        keys = (key if isinstance(key, _SCALAR) else str(key) for key in value)
        return {key: _plain(each, source) for key, each in zip(keys, value.values(), strict=True)}
    if isinstance(value, list | tuple):
        return [_plain(each, source) for each in value]
    if isinstance(value, bytes | bytearray):
        with suppress(UnicodeDecodeError):
            return value.decode()
        raise NotTextError(source, "bytes that are not UTF-8")
    if hasattr(value, "dtype") and hasattr(value, "tolist") and not hasattr(value, "index"):
        if len(value.shape) >= 3 and min(value.shape[-3:-1]) > 1 and "uint8" in str(value.dtype):
            raise NotTextError(source, "an array of pixels")
        return _plain(value.tolist(), source)  # Its `str` would leave out the middle.
    is_picture = is_from("PIL", type(value)) or is_from("matplotlib", type(value))
    if is_picture or _ADDRESS.fullmatch(text := str(value)):
        raise NotTextError(source, f"an object of the type {type(value).__name__}")
    return text


def is_from(library: str, kind: Any) -> bool:
    """Whether a type, or one within an annotation, is that library's."""
    package = str(getattr(kind, "__module__", "")).partition(".")[0]
    return package == library or any(is_from(library, each) for each in get_args(kind))


def joined(*parts: Content) -> Content:
    """The parts one after the other: as text, unless one has images."""
    if all(isinstance(each, str) for each in parts):
        return "".join(map(str, parts))
    return [part for each in parts for part in ([each] if isinstance(each, str) else each) if part]
