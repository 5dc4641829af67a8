"""Asynchronous streaming reinforcement learning for language models."""

from typing import TYPE_CHECKING, Any

from tailrace.core.errors import InputError, RunError, TailraceError
from tailrace.core.records import Sample

if TYPE_CHECKING:
    from tailrace.cluster.api import Result, check, train

__all__ = ["InputError", "Result", "RunError", "Sample", "TailraceError", "check", "train"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a reward process does not pay for the launcher.
    if name in __all__:
        from tailrace.cluster import api

        return getattr(api, name)
    raise AttributeError(f"module 'tailrace' has no attribute {name!r}")
