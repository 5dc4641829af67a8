"""Converts a dataset's messages and tools to the form that chat templates read.

An image becomes a mark in its message's text. Audio and video are found, and refused.
"""

import ast
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tailrace.core.errors import shorten
from tailrace.core.records import IMAGE_MARK, Prompt, as_parts, image_mark
from tailrace.rollout.data.images import content_of, is_pixels

Message = dict[str, Any]

_SYNONYMS = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "chatbot", "ai"),
    "tool": ("function", "observation", "tool_response", "tool_result", "function_response"),
    "function_call": ("tool_call",),
}
_ROLES = {name: role for role, names in _SYNONYMS.items() for name in (role, *names)}
_SHAREGPT = {"from": "role", "value": "content"}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")

_IMAGE_PARTS = ("image", "image_url", "input_image", "output_image")
IMAGE_TAG = "<image>"
"""Where an image of a row's column goes in its text, in verl's files."""

_MEDIA_NAME = re.compile(
    r"(?:input_|decoded_|question_)?(?:image|img|picture|photo|screenshot|video|audio)s?"
    r"(?:_?(?:\d+|url|path|file|file_?name|bytes|data|base64|b64)s?)?"
    r"|multi_?modal_(?:data|inputs)|pixel_values"
)
_MEDIA_FILE = re.compile(
    r"data:(?:image|audio|video)/|[^\n]{1,2000}\.(?:png|jpe?g|gif|webp|bmp|tiff?|avif|ppm|wav|mp3"
    r"|flac|ogg|m4a|mp4|mov|avi|mkv|webm)(?:\?\S*)?\Z",
    re.IGNORECASE,
)
# A container's name, as in python:3.12 or org/task. Coding datasets call that column "image".
_CONTAINER = re.compile(r"[a-z0-9_.-]+(?:/[a-z0-9_.-]+)*(?:/[a-z0-9_.-]+|[:@][\w.:-]+)")
_PLACEHOLDER = re.compile(r"<\|?(?:image|img|video|audio|vision)[\w ]*\|?>", re.IGNORECASE)


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (
            isinstance(message.get("content"), str | list)
            or bool(message.get("tool_calls") or message.get("function_call"))
        )
    )


def plain_message(message: Message, images: list[Any] | None = None) -> Message:
    """A copy with a standard role, text content, parsed tool calls and no nulls.

    Its images are added to `images`, as by `marked`. Raises ValueError for other media.
    """
    plain = {key: value for key, value in message.items() if value is not None and value != []}
    role, content = _role(plain["role"]), plain.get("content", "")
    if isinstance(content, list):
        content = marked(content, images)
    if key := _media_key(plain):
        raise ValueError(
            f"a message has {key!r}; a model is given only the text and images of its content"
        )
    calls = _as_list(plain.pop("tool_calls", None)) + _as_list(plain.pop("function_call", None))
    if role == "function_call":
        role, content, calls = "assistant", "", calls + _as_list(content)
    if calls:
        plain["tool_calls"] = list(map(_tool_call, calls))
    return plain | {"role": role, "content": content}


def is_image(part: Any) -> bool:
    """Whether a part of a message is an image, or the placeholder of one."""
    if not isinstance(part, dict):
        return is_pixels(part) or isinstance(part, bytes)
    if (kind := part.get("type")) in _TEXT_PARTS:
        return any(content_of(part.get(each)) is not None for each in _IMAGE_PARTS)
    return kind in _IMAGE_PARTS


def marked(parts: Sequence[Any], images: list[Any] | None) -> str:
    """The text of a message's parts, in which each image is a mark with its index in `images`.

    It is added there as it was given, or as None if the part is only a placeholder.
    """
    texts = []
    for part in parts:
        if images is None or not is_image(part):
            texts.append(_text_of(part))
            continue
        beside = part.get("text") if isinstance(part, dict) else None
        texts += [image_mark(str(len(images))), beside if isinstance(beside, str) else ""]
        images.append(content_of(part))
    return "".join(texts)


def with_texts(prompt: Prompt, change: Callable[[str], Any]) -> Prompt:
    """A copy of the prompt in which `change` has been applied to each text, in order."""
    if isinstance(prompt, str):
        return str(change(prompt))
    return [each | {"content": change(each["content"])} for each in prompt]


def with_names(text: str, names: Sequence[str]) -> str:
    """The text with a name in place of the index in each image's mark."""
    return IMAGE_MARK.sub(lambda found: image_mark(names[int(found[1])]), text)


def text_of(prompt: Prompt) -> str:
    return "\n".join(each["content"] for each in as_messages(prompt))


def for_rewards(prompt: Prompt) -> Prompt:
    """The prompt without marks. A message with images has parts, and plain text only its text."""
    if isinstance(prompt, str):
        return IMAGE_MARK.sub("", prompt)
    return with_texts(
        prompt, lambda text: as_parts(text, lambda name: {"type": "image", "name": name})
    )


def ends_with_answer(stored: Any) -> bool:
    """Whether a column's value is a conversation that ends with an assistant's message."""
    messages = parsed(stored)
    if not (isinstance(messages, list) and messages and isinstance(last := messages[-1], dict)):
        return False
    return _role(str(last.get("role") or last.get("from"))) in ("assistant", "function_call")


def read_prompt(
    stored: Any, is_padded: bool, ignored: Collection[str], images: list[Any]
) -> Prompt:
    """A column's value as a prompt, without the `ignored` keys. `is_padded` drops its nulls.

    The images among its parts are added to `images`.
    """
    prompt = stored
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError("the prompt is empty")
        listed = parsed(prompt) if prompt.lstrip().startswith("[") else None
        if isinstance(listed, list) and any(map(_looks_like_message, listed)):
            prompt = listed
        elif _MESSAGES_AS_TEXT.match(prompt):
            raise ValueError("the prompt is messages that were saved as text; save them as a list")
        else:
            return prompt
    elif is_padded:
        prompt = _without_nulls(prompt)
    if isinstance(prompt, list):
        prompt = [_renamed(each, ignored) if isinstance(each, dict) else each for each in prompt]
    if not (isinstance(prompt, list) and prompt and all(map(is_message, prompt))):
        raise ValueError(
            'the prompt must be text or a list of messages with "role" and "content", '
            f"not {'empty' if stored is None else shorten(repr(stored), 60)}"
        )
    return [plain_message(each, images) for each in prompt]


def read_tools(stored: Any, is_padded: bool) -> list[dict[str, Any]] | None:
    """A column's value as tool schemas in OpenAI's form, or None if it is something else."""
    # JSON that was exported from Arrow is padded too, but there a null may be a default.
    kept = () if is_padded and not isinstance(stored, str) else ("default", "const")
    schemas = []
    for tool in map(parsed, _as_list(_without_nulls(stored, kept))):
        tool = _without_nulls(tool, kept)
        function = parsed(tool.get("function", tool)) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return None
        if "function" not in tool:
            tool = {"type": "function"}
            function = {key: value for key, value in function.items() if key != "type"}
        function = {
            ("parameters" if key in _SCHEMA_KEYS else key): parsed(v) if key in _SCHEMA_KEYS else v
            for key, v in function.items()
        }
        schemas.append(tool | {"function": function})
    return schemas


def parsed(value: Any) -> Any:
    """Parses text in JSON's or Python's notation. Any other value is returned unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            return parsed(json.loads(value))
        # pandas writes an array without commas.
        for text in (value, re.sub(r"\}\n \{'", "}, {'", value)):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return value


def _without_nulls(value: Any, kept: Collection[str] = ()) -> Any:
    """Removes the nulls that Arrow fills in for a struct's missing keys, except under `kept`."""
    if isinstance(value, list):
        return [_without_nulls(each, kept) for each in value]
    if isinstance(value, dict):
        filled = (key for key in value if value[key] is not None or key in kept)
        return {key: _without_nulls(value[key], kept) for key in filled}
    return value


def _looks_like_message(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set[str]()
    return keys >= {"role", "content"} or keys >= _SHAREGPT.keys()


def _role(name: str) -> str:
    return _ROLES.get(name) or _ROLES.get(name.strip(" .:").lower().replace("-", "_"), name)


def _as_list(value: Any) -> list[Any]:
    value = parsed(value)
    if isinstance(value, str) and value.strip() in ("", "null", "None"):
        return []
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _renamed(message: Message, ignored: Collection[str]) -> Message:
    """The message with ShareGPT's keys renamed, and without nulls and `ignored` keys."""
    renamed = {}
    for key, value in message.items():
        if value is not None and (key.lower() not in ignored or key in ("role", "content")):
            name = _SHAREGPT.get(key, key)
            renamed[name if message.get(name) is None else key] = value
    return renamed


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = (_media_key(part) or part.get("type")) if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS or not isinstance(text := part.get("text"), str):
        raise ValueError(
            f"a message has a part that is not text or an image ({shorten(str(kind), 40)}), "
            "and a model is given only those"
        )
    return text


def _tool_call(stored: Any) -> dict[str, Any]:
    """A tool call in OpenAI's form, with its arguments as a mapping where possible."""
    call = parsed(stored)
    function = parsed(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(
            f'a tool call needs a "name" and "arguments", not {shorten(repr(stored), 60)}'
        )
    given = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    arguments: Any = next((each for each in given if each not in (None, "", "null")), {})
    # Other text stays text: some tools take code, and a model's call may be broken.
    arguments = found if isinstance(found := parsed(arguments), dict) else arguments
    if call.get("function"):
        return {**call} | {"type": "function", "function": function | {"arguments": arguments}}
    named = {"name": function["name"], "arguments": arguments}
    call_id = {"id": call["id"]} if "id" in call else {}
    return call_id | {"type": "function", "function": named}


def _media_key(entries: Mapping[str, Any]) -> str | None:
    """The first key of a row, a message or a part that is named for media and holds some."""
    return next((k for k, v in entries.items() if _is_media_name(k) and _is_filled(v)), None)


def image_column(
    row: Mapping[str, Any], text: str, has_custom_code: bool, folder: Path
) -> str | None:
    """The usual column of images, if it has any. See `media_column` for the arguments."""
    usual = {name: row[name] for name in ("images", "image") if name in row}
    return media_column(usual, text, has_custom_code, folder)


def media_column(
    row: Mapping[str, Any], text: str, has_custom_code: bool, folder: Path
) -> str | None:
    """A column of media that seems meant for the model, whose prompt is `text`.

    Custom code may read any column. So with it only a column named for media counts, unless the
    prompt has a placeholder such as <image>. Paths start at `folder`.
    """
    is_asked_for = bool(_PLACEHOLDER.search(text))
    if has_custom_code and not is_asked_for:
        named = {key: value for key, value in row.items() if _is_media_name(key)}
        return _media_key({k: v for k, v in named.items() if not _is_container(v, folder)})
    stored = (key for key, value in row.items() if _is_media(value, or_file=is_asked_for))
    return _media_key(row) or next(stored, None)


def _is_container(value: Any, folder: Path) -> bool:
    return (
        isinstance(value, str)
        and bool(_CONTAINER.fullmatch(value))
        and not _MEDIA_FILE.match(value)
        and not os.path.isfile(folder / value)  # noqa: PTH113  (It allows a name of any length.)
    )


@lru_cache(maxsize=1024)
def _is_media_name(key: str) -> bool:
    return bool(_MEDIA_NAME.fullmatch(str(key).strip().lower().replace(" ", "_")))


def _is_filled(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    if isinstance(value, list):
        # Numbers in a list are pixels or samples; one alone is a count or an id.
        return any(isinstance(each, int | float) or _is_filled(each) for each in value)
    if isinstance(value, str):
        text = value.strip()
        is_caption = " " in text and not (_MEDIA_FILE.match(text) or text.startswith(("[", "{")))
        return not (is_caption or text.lower() in ("", "[]", "{}", "none", "null"))
    return isinstance(value, bytes) and bool(value)


def _is_media(value: Any, or_file: bool) -> bool:
    """Whether the value is media as `datasets` stores it, or with `or_file` a media file's name."""
    if isinstance(value, list):
        return bool(value) and _is_media(value[0], or_file)
    if isinstance(value, dict):
        is_stored = value.keys() >= {"bytes", "path"} or "sampling_rate" in value
        if is_stored or not or_file:
            return is_stored and _is_filled(value)
        return bool(_media_key(value)) or any(_is_media(each, or_file) for each in value.values())
    return or_file and isinstance(value, str) and bool(_MEDIA_FILE.match(value))
