"""From the recipe's sets of engines to single engines, and how weights reach them."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from tailrace.core.columns import columns_of
from tailrace.core.errors import InputError, shorten
from tailrace.core.plan import Abilities, EnginePlan
from tailrace.core.recipe.config import (
    EngineSetConfig,
    EvalSettings,
    Recipe,
    RolloutConfig,
    Transport,
)
from tailrace.engines.protocol import engine_class
from tailrace.engines.servers.process import installed_version

_LAUNCH_SETTINGS = ("python", "tensor_parallel", "args", "cache_tokens")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def plan_engines(recipe: Recipe, on_cpu: bool) -> tuple[EnginePlan, ...]:
    engines = []
    for key, config in recipe.engine_sets().items():
        abilities = engine_class(config.kind, f"{key}.kind").abilities
        _check_set(key, config, abilities)
        _check_temperatures(recipe, config.kind, *abilities.temperatures)
        for column in columns_of(recipe, "engine"):
            if column.name not in abilities.columns:
                raise InputError(
                    f"this recipe needs each token's {column.name}, which {key}.kind={config.kind} "
                    "cannot report; choose another engine"
                )
        urls: Sequence[str | None] = [url.rstrip("/") for url in config.urls]
        engines += [
            EnginePlan(
                kind=config.kind,
                abilities=abilities,
                on_update=config.on_update or abilities.on_update[0],
                max_sequences=config.max_sequences or (64 if on_cpu else 256),
                prefill_tokens=config.prefill_tokens,
                cuda_graphs=config.cuda_graphs,
                python=config.python,
                url=url,
                tensor_parallel=config.tensor_parallel,
                args=config.args,
                start_timeout_s=config.start_timeout_s,
                cache_tokens=config.cache_tokens,
            )
            for url in urls or [None] * (config.count or 1)
        ]
    urls = [each.url for each in engines if each.url]
    if twice := [url for url in urls if urls.count(url) > 1]:
        raise InputError(f"engine.urls names {twice[0]} twice")
    return tuple(engines)


def _check_set(key: str, config: EngineSetConfig, abilities: Abilities) -> None:
    defaults = EngineSetConfig()
    for name in (*_LAUNCH_SETTINGS, "urls"):
        if getattr(config, name) == getattr(defaults, name):
            continue
        if name not in abilities.settings:
            raise InputError(f"{key}.{name} has no effect on {key}.kind={config.kind}; unset it")
        if config.urls and name != "urls":
            raise InputError(f"{key}.{name} has no effect on the running servers of {key}.urls")
    if config.cuda_graphs and config.kind in ("sglang", "vllm"):
        raise InputError(f"{key}.cuda_graphs is for the built-in engine; a server uses its own")
    if config.prefill_tokens != defaults.prefill_tokens and config.kind == "sglang":
        raise InputError(f"{key}.prefill_tokens has no effect on SGLang; use {key}.args")
    if config.urls and config.count not in (None, len(config.urls)):
        raise InputError(f"{key}.count={config.count}, but {key}.urls has {len(config.urls)}")
    if config.on_update not in (None, *abilities.on_update):
        raise InputError(
            f'{key}.on_update="{config.on_update}" is not safe with {config.kind}; '
            f'set it to "{abilities.on_update[0]}"'
        )
    for url in config.urls:
        if not _host(url) or url.rstrip("/").endswith("/v1"):
            raise InputError(f"{key}.urls: write http://HOST:PORT, not {shorten(repr(url), 80)}")


def _check_temperatures(recipe: Recipe, kind: str, lowest: float, highest: float) -> None:
    sections: dict[str, RolloutConfig | EvalSettings] = {
        "rollout": recipe.rollout,
        "eval": recipe.eval,
    }
    for key, section in (
        sections | {f"eval.sets.{n}": s for n, s in recipe.eval.sets.items()}
    ).items():
        if section.temperature and not lowest <= section.temperature <= highest:
            raise InputError(
                f"{key}.temperature must be from {lowest:g} to {highest:g} with {kind}"
            )


def _host(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        plain = parts.scheme in ("http", "https") and parts.port != 0 and not parts.username
    except ValueError:
        return None
    return parts.hostname if plain else None


def choose_transport(
    recipe: Recipe, engines: Sequence[EnginePlan], gpus: int
) -> tuple[Transport, bool]:
    """The transport, and whether it carries only a LoRA adapter."""

    def takes_adapter(transport: Transport) -> bool:
        # A server that is already running may not have been started for adapters.
        able = (transport in each.abilities.adapters and not each.url for each in engines)
        return recipe.lora.rank > 0 and all(able)

    transport, built_in = recipe.weights.transport, all(e.kind == "builtin" for e in engines)
    obstacles: dict[Transport | None, str | None] = {
        "collective": _broadcast_obstacle(engines, gpus),
        "shared": _sharing_obstacle(recipe, engines, gpus),
    }
    if obstacle := obstacles.get(transport):
        raise InputError(f'weights.transport="{transport}" {obstacle}; unset it')
    if transport is None and gpus == 1 and not obstacles["shared"] and built_in:
        transport = "shared"
    elif transport is None:
        # A running server is probably on the one GPU, although it may be on another that is hidden.
        smaller = takes_adapter("file") and not takes_adapter("collective")
        transport = "file" if obstacles["collective"] or smaller or gpus == 1 else "collective"
    return transport, takes_adapter(transport)


def _sharing_obstacle(recipe: Recipe, engines: Sequence[EnginePlan], gpus: int) -> str | None:
    if gpus > 1 or recipe.cluster.launcher != "local":
        return "needs the trainer and the engines on one device, under the local launcher"
    unable = (each.kind for each in engines if each.abilities.broadcast != "flat")
    return next((f"is not offered by engine.kind={kind}" for kind in unable), None)


def _broadcast_obstacle(engines: Sequence[EnginePlan], gpus: int) -> str | None:
    if gpus == 1 and not all(each.url for each in engines):
        return "needs two GPUs, since NCCL refuses two ranks on one"
    for engine in engines:
        if engine.abilities.broadcast is None:
            return f"is not offered by engine.kind={engine.kind}"
        if engine.url and _host(engine.url) not in _LOOPBACK:
            return f"stays on this machine, and cannot reach {engine.url}"
    for python in {each.python for each in engines if each.python and gpus}:
        if (ours := _nccl(None)) and (theirs := _nccl(python)) and ours != theirs:
            return f"needs one version of NCCL, and {python} has {theirs}, not {ours}"
    return None


def _nccl(python: str | None) -> str | None:
    versions = (installed_version(python, f"nvidia-nccl-cu{cuda}") for cuda in (13, 12))
    return next(filter(None, versions), None)
