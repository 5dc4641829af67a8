"""The credentials in a server's URL or command, which the environment fills in."""

import os
import re
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from tailrace.core.errors import InputError
from tailrace.core.secrets import guard, guard_address


def with_variables(key: str, text: str) -> str:
    """Fills in each `${NAME}` from the environment, and has the secrets kept out of messages."""

    def value(match: re.Match[str]) -> str:
        if (found := os.environ.get(match[1])) is None:
            raise InputError(f"{key} names ${{{match[1]}}}, which is not set; export it")
        guard({match[1]: found})
        return found

    text = re.sub(r"^([\w-]+=|)\$(\w+)$", r"\1${\2}", text)  # A whole value may lack the braces.
    guard_address(text := re.sub(r"\$\{(\w+)\}", value, text))
    return text


def split_token(url: str) -> tuple[str, dict[str, str]]:
    """The URL and its headers. A password without a user becomes a bearer token."""
    with suppress(ValueError):
        if (parts := urlsplit(url)).password and not parts.username:
            bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
            return bare, {"Authorization": f"Bearer {unquote(parts.password)}"}
    return url, {}
