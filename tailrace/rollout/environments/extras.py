"""Importing an adapter whose package is an extra, and so may be missing."""

from pkgutil import resolve_name
from typing import Any

from tailrace.core.errors import InputError, describe


def load_adapter(key: str, name: str) -> Any:
    """Imports `module:attribute` for the key `agent.KEY`, whose extra has the same name."""
    try:
        return resolve_name(name)
    except ImportError as error:
        raise missing_extra(f"agent.{key}", key, error) from None


def missing_extra(subject: str, extra: str, error: ImportError) -> InputError:
    remedy = f"pip install '/path/to/clone[{extra}]'"
    return InputError(f"{subject} needs its package ({describe(error)}); {remedy}")
