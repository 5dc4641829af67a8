"""Refusing a recipe whose keys are each valid, but have no effect or cannot work together."""

import re
from collections.abc import Iterator
from operator import attrgetter
from typing import get_args

from msgspec.structs import replace

from tailrace.core.errors import shorten, suggestion
from tailrace.core.recipe.agent import VERIFIERS
from tailrace.core.recipe.config import (
    VARIABLE,
    EvalConfig,
    Recipe,
    RolloutConfig,
    SecondModelConfig,
)
from tailrace.core.recipe.keys import Key, Range
from tailrace.core.recipe.methods import CHOICES, SamplingConfig
from tailrace.core.recipe.schema import ROOT, is_taskset
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.secrets import without_credentials

_KEYS = dict(ROOT.walk())
Rules = dict[str, bool]
"""Each reason to refuse a recipe, and whether it holds."""
_COMPARING = ("grpo", "dr_grpo", "rloo")
_RANGES = [key for key, declared in ROOT.walk() if Range in get_args(declared.annotation)]


def conflict(recipe: Recipe) -> str | None:
    """Why the recipe cannot work, or None."""
    sets = [_data(recipe), *_rewards(recipe), _without_reward(recipe), *choice_rules(recipe)]
    sets += [_no_effect(recipe, key, declared) for key, declared in _KEYS.items() if declared.needs]
    sets += [_agent(recipe), _training(recipe), _cluster(recipe)]
    sets += [*method_rules(recipe), *_policies(recipe)]
    reasons = [reason for rules in sets for reason, broken in rules.items() if broken]
    reasons += [f"policies.{n}: {r}" for n in recipe.policies if (r := conflict(recipe.of(n)))]
    return next(iter(reasons), None)


def _no_effect(recipe: Recipe, key: str, declared: Key) -> Rules:
    """Refuses a key or a section that is set while its declared `needs` is not met."""
    needed, _, values = declared.needs.partition("=")
    if values:
        # A custom part may read any setting of the built-in ones.
        is_custom = bool(_KEYS[needed].choices) and any(":" in n for n in chosen(recipe, needed))
        is_read = is_custom or any(each in values.split("|") for each in chosen(recipe, needed))
        names = " or ".join(f'"{each}"' for each in values.split("|"))
        is_list = isinstance(_KEYS[needed].default_value, tuple)
        remedy = f"add {names} to {needed}" if is_list else f"set {needed} to {names}"
    else:
        is_read = any(_is_set(recipe, each) for each in needed.split("|"))
        remedy = f"set {needed.replace('|', ' or ')}"
    subject = f"the [{key}] settings have" if declared.children else f"{key} has"
    return {f"{subject} no effect: {remedy}": _is_set(recipe, key) and not is_read}


def _is_set(recipe: Recipe, key: str) -> bool:
    return bool(attrgetter(key)(recipe) != _KEYS[key].default_value)


def _data(recipe: Recipe) -> Rules:
    data = recipe.data
    return {
        "data.chat_template_args.chat_template would hide model.chat_template: unset one": (
            bool(recipe.model.chat_template) and "chat_template" in data.chat_template_args
        ),
        "data.train is required": not recipe.train_sources(),
        "without data.train the environment gives the prompts, so set train.steps": (
            not (data.train or data.mix or recipe.train.steps or recipe.agent.verifiers)
        ),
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
        "reward.fn is required, or teacher.name": not (recipe.has_reward or recipe.teacher.name),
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


def _without_reward(recipe: Recipe) -> Rules:
    """A pure distillation gives every sample the reward 0, so nothing may depend on rewards."""
    algorithm, sampling = recipe.algorithm, recipe.sampling
    shaping = ("algorithm.reward_scale", "algorithm.reward_bias", "algorithm.normalize_batch")
    settings = {
        "teacher.weight=0": not recipe.teacher.weight,
        'algorithm.filter="equal_rewards"': algorithm.filter == "equal_rewards",
        f'algorithm.advantage="{algorithm.advantage}"': algorithm.advantage in ("remax", "spo"),
        **{key: _is_set(recipe, key) and not algorithm.length_penalty for key in shaping},
        "sampling.prompts": sampling.prompts != "uniform",
        "sampling.sizes": sampling.sizes != "fixed",
        "sampling.keep": bool(sampling.keep) and ":" not in sampling.subset,
        'replay.choice="priority"': recipe.replay.choice == "priority",
        "run.keep_best": bool(recipe.run.keep_best),
    }
    return {
        f"{name} needs a reward, and this run has only a teacher; unset it, or set reward.fn": (
            is_set and not recipe.has_reward
        )
        for name, is_set in settings.items()
    }


def _agent(recipe: Recipe) -> Rules:
    agent = recipe.agent
    return {
        "agent.environment runs the episode itself: unset agent.fn and agent.tools": (
            bool(agent.environment and (agent.fn or agent.tools))
        ),
        "agent.environment runs the episode itself: unset agent.mcp": (
            bool(agent.environment and agent.mcp)
        ),
        "agent.verifiers brings its own tools: unset agent.tools and agent.mcp": (
            bool(agent.verifiers and (agent.tools or agent.mcp))
        ),
        f"the data {VERIFIERS} is the tasks of agent.verifiers: set that": (
            not agent.verifiers and any(map(is_taskset, recipe.data_names()))
        ),
        "agent.openenv is shown and stored: write ${NAME} for its credential, and export NAME": (
            without_credentials(agent.openenv or "") != (agent.openenv or "")
        ),
        f"agent.{' and agent.'.join(agent.drivers)} each run the episode: set only one": (
            len(agent.drivers) > 1
        ),
        "agent.tool_format must be 'hermes', 'json', file.py:function or module:function": (
            agent.tool_format not in (None, "hermes", "json") and ":" not in str(agent.tool_format)
        ),
        "agent.tool_format has no effect: an environment reads the answer itself": (
            bool(agent.tool_format and agent.environment)
        ),
    }


def _training(recipe: Recipe) -> Rules:
    rollout, train = recipe.rollout, recipe.train
    return {
        "rollout.temperature must be above 0: greedy samples are all alike and teach nothing "
        "(eval.temperature may be 0)": rollout.temperature == 0,
        "train.warmup_steps and train.warmup_ratio are both set: unset one": (
            bool(train.warmup_steps and train.warmup_ratio)
        ),
        f"train.shard_size must divide train.ranks={train.ranks}": (
            train.ranks % (train.shard_size or 1) != 0
        ),
        f"train.context_parallel must divide train.ranks={train.ranks}": (
            train.ranks % train.context_parallel != 0
        ),
    }


def _cluster(recipe: Recipe) -> Rules:
    autoscale, engines = recipe.autoscale, recipe.engine_count()
    engine_gpus = sum((e.count or 1) * e.tensor_parallel for e in recipe.engine_sets().values())
    return {
        "cluster.listen must be HOST:PORT, as in 10.0.0.5:7700; port 0 is any free one": (
            not re.fullmatch(r"[\w.-]+:\d{1,5}", recipe.cluster.listen)
        ),
        "cluster.address must be the HOST:PORT of a running Ray head, as in 10.0.0.5:6379": (
            not re.fullmatch(r"[\w.-]+:\d{1,5}", recipe.cluster.address or "host:0")
        ),
        f"the run starts with {engines} engines (engine.count), which must be from "
        "autoscale.min_engines to autoscale.max_engines": (
            not autoscale.min_engines <= engines <= (autoscale.max_engines or engines)
        ),
        "autoscale.max_engines cannot add to the running servers of engine.urls; unset it": (
            bool(autoscale.max_engines and recipe.engine.urls)
        ),
        "cluster.colocate cannot put the running servers of engine.urls to sleep; unset one": (
            recipe.cluster.colocate and any(each.urls for each in recipe.engine_sets().values())
        ),
        "with cluster.colocate the trainer always waits for the engines, so autoscale.max_engines "
        "would add them without end; unset one": (
            recipe.cluster.colocate and bool(autoscale.max_engines)
        ),
        "on Ray, cluster.colocate needs a single policy whose engines take at most the GPUs of "
        "train.ranks; change those, or unset it": (
            recipe.cluster.colocate
            and recipe.cluster.launcher == "ray"
            and recipe.model.device != "cpu"
            and (bool(recipe.policies) or engine_gpus > recipe.train.ranks)
        ),
        'run.env lists only the names of variables, as in ["HF_TOKEN"]; set them in the shell': (
            not all(re.fullmatch(VARIABLE, name) for name in recipe.run.env)
        ),
    }


def _policies(recipe: Recipe) -> Iterator[Rules]:
    """What the policies of one run must have in common."""
    if not recipe.policies:
        return
    recipes = [recipe, *map(recipe.of, recipe.policies)]
    urls = [url for each in recipes for one in each.engine_sets().values() for url in one.urls]
    yield {
        "policies need agent.fn, which calls them by name": not recipe.agent.fn,
        'policies share their groups, so [sampling] and the advantage "remax" cannot be used': (
            recipe.sampling != SamplingConfig()
            or any(each.algorithm.advantage == "remax" for each in recipes)
        ),
        "with policies, checkpoint.keep must not be 1: a kill may leave the newest incomplete": (
            recipe.checkpoint.keep == 1
        ),
        'staleness.straggler="bootstrap" cannot be used with policies': (
            any(each.staleness.straggler == "bootstrap" for each in recipes)
        ),
        "autoscale.max_engines cannot be used with policies": bool(recipe.autoscale.max_engines),
        "each policy needs engine.urls of its own": len(set(urls)) < len(urls),
    }
    for name, policy in zip(recipe.policies, recipes[1:], strict=True):
        key, filters = f"policies.{name}", {policy.algorithm.filter, recipe.algorithm.filter}
        yield {
            f'{key}: a name is letters, digits and "_", and not "{DEFAULT_POLICY}" or "reward"': (
                not re.fullmatch(r"[A-Za-z]\w{0,31}", name, re.ASCII)
                or name in (DEFAULT_POLICY, "reward")
            ),
            f"{key} must have as many engines as the run: each worker has one of every policy": (
                policy.engine_count() != recipe.engine_count()
            ),
            f"{key}.rollout may differ only in max_new_tokens, stop, and how tokens are drawn": (
                _shared(policy.rollout) != _shared(recipe.rollout)
            ),
            f"{key}.algorithm.filter: a custom filter must be the same for all policies": (
                len(filters) > 1 and any(":" in each for each in filters)
            ),
            f"{key}.reward has no effect, since the policy is frozen": (
                recipe.policies[name].frozen and bool(recipe.policies[name].reward)
            ),
        }


def _shared(rollout: RolloutConfig) -> RolloutConfig:
    untruncated = replace(rollout, top_p=1.0, top_k=0, sets_memory_gb=None)
    return replace(untruncated, max_new_tokens=None, temperature=1.0, stop=())


def method_rules(recipe: Recipe) -> Iterator[Rules]:
    for key in _RANGES:
        low, high = attrgetter(key)(recipe)
        yield {f"{key} must be [low, high], with the lower first": low >= high}
    yield from (_loss(recipe), _groups(recipe), _critic(recipe), _steps(recipe), _windows(recipe))


def chosen(recipe: Recipe, key: str) -> tuple[str, ...]:
    """The names under a key that takes one name or a list of them."""
    value = attrgetter(key)(recipe)
    return (value,) if isinstance(value, str) else tuple(value)


def choice_rules(recipe: Recipe) -> Iterator[Rules]:
    """Each chosen part must be built in, or have the form of a custom function."""
    yield {'algorithm.advantage has no "ppo"; PPO\'s is "gae"': recipe.algorithm.advantage == "ppo"}
    for key, known in CHOICES.items():
        for name in chosen(recipe, key):
            wrong = f"{shorten(repr(name), 60)}{suggestion(name, known)}"
            reason = f"{key} must be {', '.join(known)} or file.py:function, not {wrong}"
            yield {reason: name not in known and ":" not in name}


def _loss(recipe: Recipe) -> Rules:
    algorithm = recipe.algorithm
    bands = algorithm.weight_range, algorithm.lookback_range, algorithm.sequence_range
    return {
        "algorithm.dual_clip must be above 1, or 0 to turn it off": 0 < algorithm.dual_clip <= 1,
        "algorithm.weight_range, .lookback_range and .sequence_range must include 1, the weight of "
        "a fresh token": any(not low <= 1 <= high for low, high in bands),
        'with algorithm.correction="ratio", so narrow a clip would silence every stale token; '
        'widen algorithm.clip_low and .clip_high, or choose "tis"': (
            algorithm.correction == "ratio"
            and recipe.staleness.bound > 0
            and max(algorithm.clip_low, algorithm.clip_high) < 0.001
        ),
        "algorithm.masks names one twice": len(set(algorithm.masks)) < len(algorithm.masks),
    }


def _groups(recipe: Recipe) -> Rules:
    algorithm, sampling, size = recipe.algorithm, recipe.sampling, recipe.rollout.group_size
    varies = sampling.sizes != "fixed"
    counts = {"rollout.group_size": size, "sampling.keep": sampling.keep or size}
    key, fewest = min(
        (counts | ({"sampling.min_size": sampling.min_size} if varies else {})).items(),
        key=lambda each: each[1],
    )
    return {
        f"{key} must be at least 2: {algorithm.advantage} compares the samples of a group": (
            fewest < 2
            and algorithm.advantage in _COMPARING
            and (recipe.has_reward or bool(algorithm.length_penalty))
        ),
        f'algorithm.filter="equal_rewards" would drop every group, since {key} is 1': (
            fewest < 2 and algorithm.filter == "equal_rewards" and algorithm.advantage != "remax"
        ),
        f'replay.choice="priority" would replay nothing, since {key} is 1': (
            fewest < 2 and recipe.replay.choice == "priority"
        ),
        "sampling.keep=1 has no room for both a success and a failure": (
            sampling.keep == 1 and ":" not in sampling.subset
        ),
        "algorithm.normalize_batch needs two samples a step at least": (
            algorithm.normalize_batch and fewest * recipe.train.groups_per_step < 2
        ),
        "sampling.sizes needs sampling.min_size < rollout.group_size < sampling.max_size": (
            varies and not sampling.min_size < size < (sampling.max_size or size + 1)
        ),
        "sampling.sizes shares out a step's samples, so train.groups_per_step must be above 1": (
            varies and recipe.train.groups_per_step == 1
        ),
        "sampling.keep would undo sampling.sizes; unset one": varies and bool(sampling.keep),
        f"sampling.keep must be below rollout.group_size={size}, from which it chooses": (
            (sampling.keep or 0) >= size
        ),
    }


def _critic(recipe: Recipe) -> Rules:
    critic, keys = recipe.critic, SecondModelConfig.__struct_fields__
    unused = [each for each in keys if not critic.name and _is_set(recipe, f"critic.{each}")]
    return {f"critic.{each} has no effect: set critic.name": True for each in unused} | {
        "critic.policy_share has no effect: the critic of critic.name shares nothing; unset one": (
            bool(critic.name) and _is_set(recipe, "critic.policy_share")
        )
    }


def _steps(recipe: Recipe) -> Rules:
    train = recipe.train
    return {
        "train.updates_per_step must be at most train.groups_per_step: each takes its own groups": (
            train.updates_per_step > train.groups_per_step
        ),
        "train.step_tokens needs train.steps: the steps in an epoch are not known in advance": (
            bool(train.step_tokens) and not train.steps
        ),
        "replay.ratio must be at most staleness.bound: each use of a group is a version later": (
            recipe.fresh_bound < 0
        ),
    }


def _windows(recipe: Recipe) -> Rules:
    if recipe.staleness.straggler != "bootstrap":
        return {}
    rule = 'staleness.straggler="bootstrap"'
    early = f"{rule} trains tokens before their group is scored, so it cannot be used with"
    return {
        f'{rule} needs a critic to judge unfinished answers: set algorithm.advantage="gae"': (
            recipe.algorithm.advantage != "gae"
        ),
        f"{early} algorithm.filter": recipe.algorithm.filter != "none",
        f"{early} sampling.keep": bool(recipe.sampling.keep),
        f"{rule} trains each token once, so it cannot be used with replay.ratio": (
            bool(recipe.replay.ratio)
        ),
    }
