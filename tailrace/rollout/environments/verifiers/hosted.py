"""Keeping verifiers away from the hosted services that it uses by default.

Settings are checked before the run. An environment's code may also make a judge or a runtime of
its own, so the two functions through which verifiers makes those are guarded too.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import verifiers.v1 as vf
from verifiers.v1 import runtimes
from verifiers.v1.clients import base as clients
from verifiers.v1.clients import eval as relay

from tailrace.core.errors import FatalError, InputError

LOCAL_RUNTIMES = "docker, podman, apptainer or subprocess"
_HOSTED_RUNTIMES = (runtimes.PrimeConfig, runtimes.ModalConfig, runtimes.E2BConfig)
_HOSTED_DOMAINS = (".pinference.ai", ".primeintellect.ai")
refusals: list[str] = []
"""What was refused while episodes ran. verifiers would take the error for one episode's own."""


def refuse(problem: str) -> FatalError:
    refusals.append(problem := f"agent.verifiers: {problem}")
    return FatalError(problem)


def is_hosted(client: Any) -> bool:
    """Whether the client has the default address, which Prime's own settings may have changed."""
    host = f".{urlsplit(client.base_url).hostname}"
    return host.endswith(_HOSTED_DOMAINS) or client.base_url == vf.BaseClientConfig().base_url


def check_settings(config: Any) -> None:
    """Raises InputError if a setting, given or not, leads to a hosted service."""
    for key, value in _walk(config, "agent.args"):
        if isinstance(value, _HOSTED_RUNTIMES):
            raise InputError(
                f"{key} is {value.type}, a hosted service; set its type to {LOCAL_RUNTIMES}"
            )
        if isinstance(value, vf.BaseClientConfig) and is_hosted(value):
            raise InputError(
                f"{key} would call Prime Intellect's hosted models; set its base_url to a server "
                "of yours, and its api_key_var"
            )


def _walk(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    yield key, value
    inner: Any = ()
    if isinstance(value, vf.BaseConfig):
        inner = value
    elif isinstance(value, Mapping | list | tuple):
        inner = value.items() if isinstance(value, Mapping) else enumerate(value)
    for name, each in inner:
        yield from _walk(each, f"{key}.{name}")


@functools.cache
def install_guards() -> None:
    build_client, runtime_class = clients.build_async_httpx, runtimes._runtime_cls

    def local_client(config: Any) -> Any:
        if is_hosted(config):
            kind = type(config).__name__
            raise refuse(f"its code calls Prime Intellect's hosted models; give {kind} a base_url")
        return build_client(config)

    def local_runtime(config: Any) -> Any:
        if not (kind := runtime_class(config)).is_local:
            raise refuse(f"its code starts a hosted {config.type} runtime; use {LOCAL_RUNTIMES}")
        return kind

    clients.build_async_httpx = relay.build_async_httpx = local_client
    runtimes._runtime_cls = local_runtime
