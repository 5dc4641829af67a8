"""Importing an adapter whose package is an extra, and so may be missing."""

from pkgutil import resolve_name
from typing import Any

from tailrace.core.errors import InputError, describe


def load_adapter(key: str, name: str) -> Any:
    """Imports `module:attribute` for the key `agent.KEY`, whose extra has the same name."""
    try:
        return resolve_name(name)
    except ImportError as error:
        raise InputError(
            f"agent.{key} needs its package ({describe(error)}): pip install 'tailrace[{key}]'"
        ) from None
