"""What a tool or an environment returns, as the text that the model reads."""

import json
import re
from contextlib import suppress
from typing import Any, get_args

_ADDRESS = re.compile(r"<.* at 0x[0-9a-fA-F]+>", re.DOTALL)
_MEDIA_PART = re.compile(r"(input_|output_)?(image|audio|video)(_url)?")
_MEDIA_KEYS = frozenset(["data", "source", "bytes"])
_MEDIA_LIBRARIES = ("PIL", "matplotlib")


class NotTextError(ValueError):
    def __init__(self, giver: str, what: str) -> None:
        super().__init__(f"{giver} gives {what}, which the model cannot read; return text")


def as_text(value: Any, giver: str) -> str:
    """Lists and dicts become JSON. Raises NotTextError for a picture or a bare object."""
    plain = _plain(value, giver)
    if isinstance(value, tuple):
        return str(value)  # With the names of its fields, if it has any.
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, dict | list) else str(plain)


def is_media(kind: Any) -> bool:
    """Whether a type annotation names a picture."""
    library = str(getattr(kind, "__module__", "")).partition(".")[0]
    return library in _MEDIA_LIBRARIES or any(map(is_media, get_args(kind)))


def _plain(value: Any, giver: str) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        kind = value.get("type")
        is_part = isinstance(kind, str) and _MEDIA_PART.fullmatch(kind)
        if is_part and (kind in value or not _MEDIA_KEYS.isdisjoint(value)):
            raise NotTextError(giver, f"a part of the type {kind}")
        return {_key(key): _plain(each, giver) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, giver) for each in value]
    if isinstance(value, bytes | bytearray):
        with suppress(UnicodeDecodeError):
            return value.decode()
        raise NotTextError(giver, "bytes that are no UTF-8")
    if hasattr(value, "dtype") and hasattr(value, "tolist") and not hasattr(value, "index"):
        if len(value.shape) >= 3 and min(value.shape[-3:-1]) > 1 and "uint8" in str(value.dtype):
            raise NotTextError(giver, "an array of pixels")
        return _plain(value.tolist(), giver)  # Its `str` would leave out the middle.
    if is_media(type(value)) or _ADDRESS.fullmatch(text := str(value)):
        raise NotTextError(giver, f"an object of the type {type(value).__name__}")
    return text


def _key(key: Any) -> Any:
    return key if key is None or isinstance(key, str | int | float) else str(key)
