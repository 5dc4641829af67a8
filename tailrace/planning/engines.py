"""Planning each engine from the recipe's sets of engines, and choosing the weight transport."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from tailrace.core.columns import KEPT, MAX_VOCABULARY, engine_columns
from tailrace.core.errors import InputError, shorten
from tailrace.core.plan import Abilities, EnginePlan, PolicyPlan
from tailrace.core.recipe.config import EngineSetConfig, OnUpdate, Recipe, TransportName
from tailrace.dataflow.weights.transport import TRANSPORTS
from tailrace.engines.builtin.kernels import cpu
from tailrace.engines.protocol import engine_class

_LAUNCH_SETTINGS = ("python", "tensor_parallel", "args", "cache_tokens")
_COPIED_SETTINGS = (
    *_LAUNCH_SETTINGS,
    "prefill_tokens",
    "cuda_graphs",
    "speculate",
    "start_timeout_s",
)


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
    if recipe.cluster.colocate and "recompute" in abilities.on_update:
        return "recompute"  # No cache outlasts a turn, and a server keeps one at a price.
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
    if config.speculate is True and "speculate" not in abilities.settings:
        raise InputError(f"{key}.speculate has no effect on {key}.kind={config.kind}; unset it")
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


def check_kept_sets(recipe: Recipe, vocabulary: int) -> None:
    """Refuses top-p and top-k in training unless every engine can say which ids it kept."""
    if not KEPT.used_if(recipe):
        return
    rollout = recipe.rollout
    given = f"rollout.top_k={rollout.top_k}" if rollout.top_k else f"rollout.top_p={rollout.top_p}"
    need = f"{given} needs the set of ids that each token was drawn from"
    if vocabulary > MAX_VOCABULARY:
        raise InputError(f"{need}, which is stored for vocabularies of up to {MAX_VOCABULARY:,}")
    for key, config in recipe.engine_sets().items():
        abilities, engine = engine_class(config.kind).abilities, f"{key}.kind={config.kind}"
        if KEPT.name not in abilities.columns:
            raise InputError(
                f"{need}, which {engine} cannot give; choose another engine, or unset "
                "rollout.top_p and rollout.top_k"
            )
        if abilities.max_top_k and not 0 < rollout.top_k <= abilities.max_top_k:
            raise InputError(
                f"{need}, which {engine} gives only with a rollout.top_k of 1 to "
                f"{abilities.max_top_k}; set such a one, or choose another engine"
            )


def check_speculation(plan: PolicyPlan) -> None:
    """Refuses `speculate=true` for a model that the built-in engine cannot draft for."""
    is_general = plan.model.path != "fast"
    if not (is_general or any(e.sequence_bytes for e in plan.engines if e.kind == "builtin")):
        return
    cause = "is on the general path" if is_general else "has sliding windows or recurrent layers"
    for key, config in plan.recipe.engine_sets().items():
        if config.kind == "builtin" and config.speculate is True:
            raise InputError(
                f"{key}.speculate=true needs a cache that can drop a wrong draft, but "
                f"{plan.model.architecture} {cause}; unset it"
            )


def kernel_warnings(plan: PolicyPlan) -> list[str]:
    """For a plan on CPUs. Asking builds the kernels, which the engines then find in the cache."""
    built_in = any(each.kind == "builtin" for each in plan.engines)
    if built_in and plan.model.dtype == "float32" and (cause := cpu.obstacle()):
        return [f"the built-in engine decodes several times slower without its kernels: {cause}"]
    return []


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

    transport = recipe.weights.transport
    if transport and (obstacle := TRANSPORTS[transport].obstacle(recipe, engines, gpus)):
        raise InputError(f'weights.transport="{transport}" {obstacle[0]}; unset it')
    if transport is None:
        best, obstacle = _best_transport(recipe, engines, gpus)
        smaller = takes_adapter("file") and not takes_adapter(best)
        transport = "file" if obstacle or smaller else best
    return transport, takes_adapter(transport)


def _best_transport(
    recipe: Recipe, engines: Sequence[EnginePlan], gpus: int
) -> tuple[TransportName, tuple[str, str] | None]:
    """The transport that suits this placement, and what keeps the run from it, if anything."""
    shares_gpus = gpus == 1 or recipe.cluster.colocate
    built_in = all(each.kind == "builtin" for each in engines)
    best: TransportName = "shared" if shares_gpus and built_in else "collective"
    obstacle = TRANSPORTS[best].obstacle(recipe, engines, gpus)
    if not obstacle and best == "collective" and gpus == 1:
        cause = "needs two GPUs, and the running server is probably on the only one that is seen"
        return best, (cause, 'set weights.transport="collective" if it is on another')
    return best, obstacle


def transport_warnings(plan: PolicyPlan, gpus: int) -> list[str]:
    """Says why a plan, once it is fitted to its GPUs, has fallen back to files, and the remedy."""
    recipe, placement = plan.recipe, plan.placement
    if placement.transport != "file" or recipe.weights.transport or not placement.trainers:
        return []
    best, obstacle = _best_transport(recipe, plan.engines, gpus)
    if plan.sends_adapter and not all(best in each.abilities.adapters for each in plan.engines):
        return []  # An adapter in a file is faster than merged weights in a broadcast.
    cause, remedy = obstacle or (
        "needs room on the GPU for another copy of the weights",
        "use a larger or a second GPU, or set lora.rank",
    )
    return [
        f'weights go by files, which is slower: weights.transport="{best}" {cause}. For faster '
        f'updates, {remedy}; weights.transport="file" silences this'
    ]
