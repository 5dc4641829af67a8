"""Planning each engine from the recipe's sets of engines, and choosing the weight transport."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from tailrace.core.columns import engine_columns
from tailrace.core.errors import InputError, shorten
from tailrace.core.plan import Abilities, EnginePlan
from tailrace.core.recipe.config import EngineSetConfig, OnUpdate, Recipe, TransportName
from tailrace.dataflow.weights.transport import TRANSPORTS
from tailrace.engines.protocol import engine_class

_LAUNCH_SETTINGS = ("python", "tensor_parallel", "args", "cache_tokens")
_COPIED_SETTINGS = (*_LAUNCH_SETTINGS, "prefill_tokens", "cuda_graphs", "start_timeout_s")


def plan_engines(recipe: Recipe, on_cpu: bool) -> tuple[EnginePlan, ...]:
    engines = []
    for key, config in recipe.engine_sets().items():
        abilities = engine_class(config.kind, f"{key}.kind").abilities
        _check_set(key, config, abilities)
        _check_temperatures(recipe, config.kind, *abilities.temperatures)
        for column in engine_columns(recipe):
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
                on_update=config.on_update or _default_on_update(recipe, config, abilities),
                must_keep=config.on_update == "keep",
                max_sequences=config.max_sequences or (64 if on_cpu else 256),
                url=url,
                **{name: getattr(config, name) for name in _COPIED_SETTINGS},
            )
            for url in urls or [None] * (config.count or 1)
        ]
    urls = [each.url for each in engines if each.url]
    if twice := [url for url in urls if urls.count(url) > 1]:
        raise InputError(f"engine.urls names {twice[0]} twice")
    return tuple(engines)


def _default_on_update(recipe: Recipe, config: EngineSetConfig, abilities: Abilities) -> OnUpdate:
    """The engine's own, unless that would have it sent merged weights in place of an adapter."""
    offered = recipe.lora.rank > 0 and not config.urls and not recipe.train.vision
    taken = offered and recipe.weights.transport in (None, *abilities.adapters)
    return "recompute" if taken and not abilities.keeps_with_adapter else abilities.on_update[0]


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
        if not _is_http_address(url) or url.rstrip("/").endswith("/v1"):
            raise InputError(f"{key}.urls: write http://HOST:PORT, not {shorten(repr(url), 80)}")


def _check_temperatures(recipe: Recipe, kind: str, lowest: float, highest: float) -> None:
    wanted = {"rollout": recipe.rollout.temperature, "eval": recipe.eval.temperature}
    wanted |= {f"eval.sets.{name}": each.temperature for name, each in recipe.eval.sets.items()}
    for key, temperature in wanted.items():
        if temperature and not lowest <= temperature <= highest:
            raise InputError(
                f"{key}.temperature must be from {lowest:g} to {highest:g} with {kind}"
            )


def _is_http_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = parts.scheme in ("http", "https") and parts.port != 0 and not parts.username
    except ValueError:
        return False
    return plain and bool(parts.hostname)


def choose_transport(
    recipe: Recipe, engines: Sequence[EnginePlan], gpus: int
) -> tuple[TransportName, bool]:
    """The recipe's transport or the best that works, and whether it sends only a LoRA adapter."""

    def takes_adapter(transport: TransportName) -> bool:
        # A server that is already running may not have been started for adapters.
        able = (transport in each.abilities.adapters and not each.url for each in engines)
        # Servers adapt only the language model.
        fits = not recipe.train.vision or all(each.kind == "builtin" for each in engines)
        keeping = (
            each.abilities.keeps_with_adapter for each in engines if each.on_update == "keep"
        )
        return recipe.lora.rank > 0 and fits and all(able) and all(keeping)

    transport, built_in = recipe.weights.transport, all(e.kind == "builtin" for e in engines)
    obstacles = {name: each.obstacle(recipe, engines, gpus) for name, each in TRANSPORTS.items()}
    if transport and (obstacle := obstacles[transport]):
        raise InputError(f'weights.transport="{transport}" {obstacle}; unset it')
    shares_gpus = gpus == 1 or recipe.cluster.colocate
    if transport is None and shares_gpus and not obstacles["shared"] and built_in:
        transport = "shared"
    elif transport is None:
        # A running server is probably on the one GPU, although it may be on another that is hidden.
        smaller = takes_adapter("file") and not takes_adapter("collective")
        transport = "file" if obstacles["collective"] or smaller or gpus == 1 else "collective"
    return transport, takes_adapter(transport)
