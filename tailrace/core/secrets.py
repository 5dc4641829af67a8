"""Keeping the keys and passwords in a recipe out of all that a run writes or uploads.

Only the user knows which of the texts in an `args` table are secret. So each is hidden, unless it
is too short for a key and has a harmless name. A few digits of its hash stay, so a change shows.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from tailrace.core.errors import InputError

SHORTEST_KEY = 12
_SENSITIVE = re.compile(r"key$|token$|secret|passw|pwd|auth|credential|cookie", re.IGNORECASE)
_CREDENTIAL = re.compile(
    r"(api|access|secret)[_-]?key|(^|(api|access|auth|bearer|hf)[_-])token$|passw|authorization",
    re.IGNORECASE,
)
_HIDDEN = re.compile(r"<hidden [0-9a-f]{4}>")
_NAME = r"(?:key|token|secret|passw\w*|pwd|auth|authorization|credentials?|cookie|sig|signature)"
_IN_ADDRESS = re.compile(
    r"://(?P<user>[^/@\s]+)(?=@)"
    rf"|(?:{_NAME}['\"]?[=:] ?|(?<!\S)-[\w-]*{_NAME} +)['\"]?(?:Bearer |Basic )?+"
    r"(?P<named>(?!<hidden )[^\s&'\"]+)"
    r"|(?<![a-z0-9])(?P<random>(?=[a-z]*\d)[a-z0-9]{20,}+)(?![\w-]*\.)",
    re.IGNORECASE,
)
"""Finds a URL's user and password, a value with a telling name, and a long random word."""
_guarded: set[str] = set()


def without_secrets(value: Any) -> Any:
    """A recipe, or anything that holds one, as plain data with its secrets hidden. Idempotent."""
    return _walk(msgspec.to_builtins(value))


def restore_secrets(stored: Any, given: Any, key: str) -> Any:
    """`stored`, with each hidden value taken from `given`. Raises InputError if that lacks one."""
    if isinstance(stored, dict):
        known = given if isinstance(given, dict) else {}
        return {k: restore_secrets(v, known.get(k), f"{key}.{k}") for k, v in stored.items()}
    if not _HIDDEN.search(str(stored)):
        return stored
    is_renewed = given is not None and is_credential(key, given)
    if is_renewed or _texts(stored, is_secret=True) == _texts(given, is_secret=True):
        return given
    raise InputError(f"a run does not store the value of {key}; give it again, as {key}=...")


def is_credential(key: str, value: Any) -> bool:
    """Whether a dotted key is an argument that only gives access, and so may be renewed."""
    names = key.partition(".args.")[2].split(".")
    is_sensitive = any(map(_is_sensitive, names))
    return any(map(_CREDENTIAL.search, names)) or (is_sensitive and _looks_like_key(value))


def guard(arguments: Mapping[str, Any]) -> None:
    """Registers the secrets among these arguments, so that `redact` hides them in this process."""
    for name, value in arguments.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, Mapping):
                guard(each)
            elif isinstance(each, str) and (_is_sensitive(name) or _looks_like_key(each)):
                _guarded.update(word for word in (each, *each.split()[-1:]) if len(word) >= 6)


def without_credentials(address: str) -> str:
    """A URL or a command line with its credentials hidden. `${NAME}` stays, as it tells nothing."""

    def hidden(match: re.Match[str]) -> str:
        secret = match[match.lastgroup or 0]
        is_variable = re.fullmatch(r"([\w.-]*:)?\$\{\w+\}", secret)
        return match[0] if is_variable else match[0].removesuffix(secret) + _hide(secret)

    return _IN_ADDRESS.sub(hidden, address)


def guard_address(address: str) -> None:
    """Registers the credentials in a URL or a command line, as `guard` does for arguments."""
    for match in _IN_ADDRESS.finditer(address):
        guard({"secret": [secret := match[match.lastgroup or 0], secret.rpartition(":")[2]]})


def redact(text: str) -> str:
    """Hides the guarded secrets and those of the environment in a text, also if URL-quoted."""
    exported = (v for k, v in os.environ.items() if _is_sensitive(k) and _looks_like_key(v))
    for key in sorted({*_guarded, *exported}, key=len, reverse=True):
        text = text.replace(key, _hide(key)).replace(quote(key, safe=""), _hide(key))
    return text


def _looks_like_key(value: Any) -> bool:
    is_word = isinstance(value, str) and len(value.split()) == 1
    return is_word and len(value) >= SHORTEST_KEY and not value.startswith("/")


def _is_sensitive(name: str) -> bool:
    return bool(_SENSITIVE.search(name) or _CREDENTIAL.search(name))


def _walk(value: Any) -> Any:
    if isinstance(value, dict):
        hiding = {"args": _arguments, "mcp": _addresses, "urls": _addresses, "url": _addresses}
        return {k: hiding.get(k, _walk)(v) for k, v in value.items()}
    return list(map(_walk, value)) if isinstance(value, list | tuple) else value


def _addresses(value: Any) -> Any:
    """Hides the credentials in the addresses of servers. A table is one that the user has named."""
    if isinstance(value, list | tuple):
        return list(map(_addresses, value))
    return without_credentials(value) if isinstance(value, str) else _walk(value)


def _arguments(value: Any) -> Any:
    """Hides the secrets in `args`, which are a function's keywords or a server's flags."""
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        return [_flag(each, before) for before, each in zip(["", *value], value, strict=False)]
    return _texts(value, is_secret=False)


def _texts(value: Any, is_secret: bool) -> Any:
    if isinstance(value, dict):
        return {k: _texts(v, is_secret or _is_sensitive(k)) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_texts(each, is_secret) for each in value]
    if isinstance(value, str) and (is_secret or len(value) >= SHORTEST_KEY):
        return _hide(value)
    return value


def _flag(word: str, before: str) -> str:
    name, equals, text = word.partition("=")
    if word.startswith("-"):
        return f"{name}={_hide(text)}" if equals and _is_sensitive(name) else word
    return _hide(word) if "=" not in before and _is_sensitive(before) else word


def _hide(text: str) -> str:
    if _HIDDEN.fullmatch(text):
        return text
    return f"<hidden {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:4]}>"
