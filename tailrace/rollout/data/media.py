"""Finding images, audio and video in a row. Prompts are text, so the model would never see them."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

ONLY_TEXT = "and a model is given only text; use data without it"

_NAME = re.compile(
    r"(?:input_|decoded_|question_)?(?:image|img|picture|photo|screenshot|video|audio)s?"
    r"(?:_?(?:\d+|url|path|file|file_?name|bytes|data|base64|b64)s?)?"
    r"|multi_?modal_(?:data|inputs)|pixel_values"
)
_FILE = re.compile(
    r"data:(?:image|audio|video)/|[^\n]{1,2000}\.(?:png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a"
    r"|mp4|mov|avi|mkv|webm)(?:\?\S*)?\Z",
    re.IGNORECASE,
)
# As in python:3.12 or org/task. Datasets of coding tasks call that column "image".
_CONTAINER = re.compile(r"[a-z0-9_.-]+(?:/[a-z0-9_.-]+)*(?:/[a-z0-9_.-]+|[:@][\w.:-]+)")
_PLACEHOLDER = re.compile(r"<\|?(?:image|img|video|audio|vision)[\w ]*\|?>", re.IGNORECASE)


def media_key(entries: Mapping[str, Any]) -> str | None:
    """Of a row, a message or a part: the first key whose name says media, and that has some."""
    return next((k for k, v in entries.items() if _is_named(k) and _is_filled(v)), None)


def media_column(row: Mapping[str, Any], text: str, has_readers: bool) -> str | None:
    """A column of media that seems meant for the model, whose prompt is `text`.

    One of another name is left to the user's own code, if there is such (`has_readers`) and the
    prompt has no placeholder.
    """
    is_asked_for = bool(_PLACEHOLDER.search(text))
    if has_readers and not is_asked_for:
        return media_key({key: value for key, value in row.items() if not _is_container(value)})
    stored = (key for key, value in row.items() if _is_media(value, or_file=is_asked_for))
    return media_key(row) or next(stored, None)


def _is_container(value: Any) -> bool:
    return isinstance(value, str) and bool(_CONTAINER.fullmatch(value)) and not _FILE.match(value)


@lru_cache(maxsize=1024)
def _is_named(key: str) -> bool:
    return bool(_NAME.fullmatch(str(key).strip().lower().replace(" ", "_")))


def _is_filled(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    if isinstance(value, list):
        # Numbers in a list are pixels or samples; one alone is a count or an id.
        return any(isinstance(each, int | float) or _is_filled(each) for each in value)
    if isinstance(value, str):
        text = value.strip()
        is_caption = " " in text and not (_FILE.match(text) or text.startswith(("[", "{")))
        return not (is_caption or text.lower() in ("", "[]", "{}", "none", "null"))
    return isinstance(value, bytes) and bool(value)


def _is_media(value: Any, or_file: bool) -> bool:
    """As `datasets` stores it, or with `or_file` also as the name of a file."""
    if isinstance(value, list):
        return bool(value) and _is_media(value[0], or_file)
    if isinstance(value, dict):
        is_stored = value.keys() >= {"bytes", "path"} or "sampling_rate" in value
        if is_stored or not or_file:
            return is_stored and _is_filled(value)
        return bool(media_key(value)) or any(_is_media(each, or_file) for each in value.values())
    return or_file and isinstance(value, str) and bool(_FILE.match(value))
