"""Keys that are each well-formed, but cannot work together."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from tailrace.core.recipe.config import (
    VARIABLE,
    AgentConfig,
    AutoscaleConfig,
    EvalConfig,
    LoraConfig,
    Recipe,
    RolloutConfig,
)
from tailrace.core.recipe.keys import Rules
from tailrace.core.recipe.method_conflicts import method_rules
from tailrace.core.recipe.methods import SamplingConfig
from tailrace.core.records import DEFAULT_POLICY

# What the policies of one job must have in common.


def policy_rules(recipe: Recipe) -> Iterator[Rules]:
    if not recipe.policies:
        return
    cast = [recipe, *map(recipe.of, recipe.policies)]
    urls = [url for each in cast for engines in each.engine_sets().values() for url in engines.urls]
    yield {
        "policies need agent.fn, which calls them by name": not recipe.agent.fn,
        'policies share their groups, so [sampling] and the advantage "remax" cannot be used': (
            recipe.sampling != SamplingConfig()
            or any(each.algorithm.advantage == "remax" for each in cast)
        ),
        "with policies, checkpoint.keep must not be 1: a kill may leave the newest incomplete": (
            recipe.checkpoint.keep == 1
        ),
        "autoscale.max_engines cannot be used with policies": bool(recipe.autoscale.max_engines),
        "each policy needs engine.urls of its own": len(set(urls)) < len(urls),
    }
    for name, own in zip(recipe.policies, cast[1:], strict=True):
        key, filters = f"policies.{name}", {own.algorithm.filter, recipe.algorithm.filter}
        yield {
            f'{key}: a name is letters, digits and "_", and not "{DEFAULT_POLICY}" or "reward"': (
                not re.fullmatch(r"[A-Za-z]\w{0,31}", name, re.ASCII)
                or name in (DEFAULT_POLICY, "reward")
            ),
            f"{key} must have as many engines as the run: each worker has one of every policy": (
                own.engine_count() != recipe.engine_count()
            ),
            f"{key}.rollout may differ only in max_new_tokens, temperature and stop": (
                _shared(own.rollout) != _shared(recipe.rollout)
            ),
            f"{key}.algorithm.filter: a filter of your own is for all policies": (
                len(filters) > 1 and any(":" in each for each in filters)
            ),
            f"{key}.reward has no effect, since the policy is frozen": (
                recipe.policies[name].frozen and bool(recipe.policies[name].reward)
            ),
        }


def _shared(rollout: RolloutConfig) -> RolloutConfig:
    return replace(rollout, max_new_tokens=None, temperature=1.0, stop=())


def conflict(recipe: Recipe) -> str | None:
    """Why the recipe cannot work, or None."""
    sets = [_data(recipe), *_rewards(recipe), _agent(recipe), _training(recipe), _cluster(recipe)]
    sets += [*method_rules(recipe), *policy_rules(recipe)]
    reasons = [reason for rules in sets for reason, broken in rules.items() if broken]
    reasons += [f"policies.{n}: {r}" for n in recipe.policies if (r := conflict(recipe.of(n)))]
    return next(iter(reasons), None)


def _data(recipe: Recipe) -> Rules:
    data = recipe.data
    return {
        "data.train is required": not data.train and not data.mix,
        "data.train and data.mix are both set: move data.train into the mix": (
            bool(data.train and data.mix)
        ),
        "data.mix needs data.shuffle, or its parts would come one after the other": (
            len(data.mix) > 1 and not data.shuffle
        ),
        'run.keep_best must name an evaluation set; that of data.eval is "eval"': (
            recipe.run.keep_best not in (None, *recipe.eval_sets())
        ),
        "eval.sets.eval has the name that data.eval takes: rename the set": (
            bool(data.eval) and "eval" in recipe.eval.sets
        ),
        "the [eval] settings have nothing to evaluate: set data.eval or add a set to eval.sets": (
            recipe.eval != EvalConfig() and not recipe.eval_sets()
        ),
    }


def _rewards(recipe: Recipe) -> Iterator[Rules]:
    reward, algorithm = recipe.reward, recipe.algorithm
    yield {
        "reward.fn is required": (
            not reward.all_parts() and not (recipe.agent.fn or recipe.agent.environment)
        ),
        "reward.parts is set, so reward.fn and reward.model must move into a part of it": (
            bool(reward.parts and (reward.fn or reward.model))
        ),
        "reward.label, reward.answer_only and reward.args need reward.fn or reward.model": (
            bool(reward.label or reward.answer_only or reward.args)
            and not (reward.fn or reward.model)
        ),
        "algorithm.filter must be 'none', 'equal_rewards', file.py:function or module:function": (
            algorithm.filter not in ("none", "equal_rewards") and ":" not in algorithm.filter
        ),
        'algorithm.filter_on has no effect: set algorithm.filter="equal_rewards"': (
            bool(algorithm.filter_on) and algorithm.filter != "equal_rewards"
        ),
    }
    for name, part in reward.all_parts().items():
        key = reward.key_of(name)
        yield {
            f"{key} needs either fn or model; for both, make two of reward.parts": (
                bool(part.fn) == bool(part.model)
            ),
            f"{key}.label and {key}.answer_only are for a reward model, not a function": (
                bool(part.fn and (part.label or part.answer_only))
            ),
            f"{key}.args are for a function, not a reward model": bool(part.model and part.args),
        }


def _agent(recipe: Recipe) -> Rules:
    agent, usual = recipe.agent, AgentConfig()
    has_python = "python" in agent.tools
    unread = {
        "python_sandbox": not has_python and 'agent.tools has no "python"',
        "python_memory_mb": not has_python and 'agent.tools has no "python"',
        "tool_timeout_s": not agent.tools and "agent.tools is not set",
        "tool_concurrency": not agent.tools and "agent.tools is not set",
        "tool_format": agent.environment and "an environment reads the answer itself",
    }
    return {
        "the [agent] settings have no effect: set agent.fn, agent.tools or agent.environment": (
            not agent.is_set and agent != usual
        ),
        "agent.environment runs the episode itself: unset agent.fn and agent.tools": (
            bool(agent.environment and (agent.fn or agent.tools))
        ),
        "agent.args has no effect: it is given to agent.fn or agent.environment": (
            bool(agent.args) and not (agent.fn or agent.environment)
        ),
        "agent.tool_format must be 'hermes', 'json', file.py:function or module:function": (
            agent.tool_format not in (None, "hermes", "json") and ":" not in str(agent.tool_format)
        ),
    } | {
        f"agent.{name} has no effect: {why}": getattr(agent, name) != getattr(usual, name)
        for name, why in unread.items()
        if why
    }


def _training(recipe: Recipe) -> Rules:
    rollout, train = recipe.rollout, recipe.train
    truncated = "the trainer would score tokens under another distribution than the engine's"
    return {
        "rollout.temperature must be above 0: greedy samples are all alike and teach nothing "
        "(eval.temperature may be 0)": rollout.temperature == 0,
        f"rollout.top_p must be 1: {truncated} (eval.top_p is free)": rollout.top_p != 1,
        f"rollout.top_k must be 0: {truncated} (eval.top_k is free)": rollout.top_k != 0,
        'train.min_lr_ratio has no effect: set train.schedule to "linear" or "cosine"': (
            train.min_lr_ratio > 0 and train.schedule == "constant"
        ),
        f"train.shard_size must divide train.ranks={train.ranks}": (
            train.ranks % (train.shard_size or 1) != 0
        ),
        "train.offload_reference has no effect: without algorithm.kl_coef there is no reference": (
            train.offload_reference and not recipe.algorithm.kl_coef
        ),
        "the [lora] settings have no effect: set lora.rank": (
            not recipe.lora.rank and recipe.lora != LoraConfig()
        ),
    }


def _cluster(recipe: Recipe) -> Rules:
    autoscale, engines = recipe.autoscale, recipe.engine_count()
    return {
        "cluster.listen must be HOST:PORT, as in 10.0.0.5:7700; port 0 is any free one": (
            not re.fullmatch(r"[\w.-]+:\d{1,5}", recipe.cluster.listen)
        ),
        "cluster.address must be the HOST:PORT of a running Ray head, as in 10.0.0.5:6379": (
            not re.fullmatch(r"[\w.-]+:\d{1,5}", recipe.cluster.address or "host:0")
        ),
        'cluster.address has no effect: set cluster.launcher="ray"': (
            bool(recipe.cluster.address) and recipe.cluster.launcher != "ray"
        ),
        "the [autoscale] settings have no effect: set autoscale.max_engines": (
            not autoscale.max_engines and autoscale != AutoscaleConfig()
        ),
        f"the run starts with {engines} engines (engine.count), which must be from "
        "autoscale.min_engines to autoscale.max_engines": (
            not autoscale.min_engines <= engines <= (autoscale.max_engines or engines)
        ),
        "autoscale.max_engines cannot add to the running servers of engine.urls; unset it": (
            bool(autoscale.max_engines and recipe.engine.urls)
        ),
        'run.env lists only the names of variables, as in ["HF_TOKEN"]; set them in the shell': (
            not all(re.fullmatch(VARIABLE, name) for name in recipe.run.env)
        ),
    }
