"""Asynchronous streaming reinforcement learning for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tailrace.core.errors import InputError, RunError, TailraceError
from tailrace.core.records import Sample

if TYPE_CHECKING:
    from tailrace.cluster.api import check, train
    from tailrace.cluster.offline import evaluate
    from tailrace.cluster.results import EvalResult, Result
    from tailrace.daemon.client import Client
    from tailrace.rollout.agents.episode import Episode, EpisodeOver, Reply
    from tailrace.training.losses import Tokens
    from tailrace.web.records import Job

__all__ = [
    "Client",
    "Episode",
    "EpisodeOver",
    "EvalResult",
    "InputError",
    "Job",
    "Reply",
    "Result",
    "RunError",
    "Sample",
    "TailraceError",
    "Tokens",
    "check",
    "evaluate",
    "train",
]
_HOMES = {
    "Client": "daemon.client",
    "Job": "web.records",
    "evaluate": "cluster.offline",
    **dict.fromkeys(["Result", "EvalResult"], "cluster.results"),
    "Tokens": "training.losses",
    **dict.fromkeys(["Episode", "EpisodeOver", "Reply"], "rollout.agents.episode"),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a reward process does not pay for the launcher.
    if name in __all__:
        return getattr(import_module(f"tailrace.{_HOMES.get(name, 'cluster.api')}"), name)
    raise AttributeError(f"module 'tailrace' has no attribute {name!r}")
