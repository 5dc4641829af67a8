"""Loading the recipe's environment with local defaults, and its tasks as rows of data."""

import copy
import functools
import json
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.compile import validate_pairing

from tailrace.core.errors import InputError, TailraceError, describe
from tailrace.core.recipe.agent import VERIFIERS, AgentConfig
from tailrace.core.secrets import guard, redact
from tailrace.core.sources import add_folder
from tailrace.rollout.environments.verifiers import harness, hosted

ENDLESS_ROWS = 10_000
"""The tasks taken from a taskset that has no end."""


def load_environment(config: AgentConfig) -> Any:
    """The `Env` of `agent.verifiers` and `agent.args`. Raises InputError if it cannot be used."""
    return _environment(json.dumps(_settings(config, {})), config.local_shell, config.max_turns)


def _settings(config: AgentConfig, taskset: dict[str, Any]) -> dict[str, Any]:
    """verifiers' `[env]` block, with further settings of the taskset."""
    guard(config.args)
    given = config.args.get("taskset", {})
    if not isinstance(given, dict) or "id" in given:
        raise InputError("agent.args.taskset is a table without an id, which is agent.verifiers")
    return json.loads(json.dumps(config.args, default=str)) | {  # type: ignore[no-any-return]
        "taskset": given | taskset | {"id": config.verifiers}
    }


@functools.cache
def _environment(settings: str, has_shell: bool, max_turns: int) -> Any:
    hosted.install_guards()
    sys.modules[harness.HARNESS_ID] = harness
    add_folder(Path.cwd())
    given = json.loads(settings)
    for each in given.values():
        if isinstance(each, dict) and isinstance(each.get("client"), dict):
            each["client"].setdefault("type", "eval")
    try:
        config = vf.resolve_env_config(copy.deepcopy(given))
        for name, agent in agent_config_fields(config).items():
            local = _made_local(agent, given.get(name, {}), config.taskset.id, max_turns)
            config = config.model_copy(update={name: local})
        hosted.check_settings(config)
        for name, chosen in config.agent_harnesses().items():
            _check_harness(name, vf.load_harness(chosen), config, has_shell)
        return vf.load_environment(config)
    except TailraceError:
        raise
    except Exception as error:  # The environment's own code may raise anything.
        raise InputError(f"agent.verifiers: {_problem(error)}") from None


def _made_local(agent: Any, given: dict[str, Any], taskset: str, max_turns: int) -> Any:
    """One of the environment's agents, with this machine in place of a hosted default."""
    runtime, chosen = agent.runtime, agent.harness
    if "runtime" not in given and isinstance(runtime, vf.PrimeConfig):
        runtime = vf.SubprocessConfig()
    is_default = chosen is None and vf.default_harness_id(taskset) != taskset
    if isinstance(runtime, vf.SubprocessConfig) and (
        is_default or (chosen and chosen.id == "null")
    ):
        disabled = chosen and chosen.disabled_tools
        chosen = vf.HarnessConfig(id=harness.HARNESS_ID, disabled_tools=disabled)
    elif agent.max_turns is None:
        # Another harness would crash at Tailrace's limit, and so leave the episode unscored.
        agent = agent.model_copy(update={"max_turns": max_turns})
    return agent.model_copy(update={"runtime": runtime, "harness": chosen})


def _check_harness(name: str, chosen: Any, config: Any, has_shell: bool) -> None:
    runtime = getattr(config, name).runtime
    is_ours = isinstance(chosen, harness.ChatHarness)
    if isinstance(runtime, vf.SubprocessConfig) and not (is_ours or has_shell):
        raise InputError(
            f"agent.verifiers: the harness {chosen.config.id} of `{name}` would run the model's "
            f"commands on this machine; {harness.SHELL_REMEDY}"
        )
    validate_pairing(chosen, vf.task_type(config.taskset.id), runtime)


def _problem(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.__cause__:
        return f"{str(error).partition(' (')[0]} ({error.__cause__}); install its package"
    if not hasattr(error, "errors"):
        return redact(describe(error))
    first = error.errors()[0]  # Of pydantic, whose own text would show the values.
    return f"{'.'.join(map(str, ['agent.args', *first['loc']]))}: {first['msg']}"


def tasks_of(config: AgentConfig, name: str) -> list[Any]:
    """The tasks of the data `verifiers` or `verifiers:KEY=VALUE,...`, which changes the taskset."""
    options: dict[str, Any] = {}
    for each in filter(None, name.partition(":")[2].split(",")):
        key, equals, text = map(str.strip, each.partition("="))
        if not equals:
            raise InputError(f'{name}: write its settings as in "{VERIFIERS}:split=test,rows=100"')
        options[key] = text
        with suppress(tomllib.TOMLDecodeError):
            options[key] = tomllib.loads(f"value = {text}")["value"]
    rows, skip = options.pop("rows", None), options.pop("skip", 0)
    if not all(type(each) is int and each >= 0 for each in (rows or 0, skip)):
        raise InputError(f"{name}: rows and skip must be whole numbers")
    settings = json.dumps(_settings(config, options), default=str)
    return _tasks(_environment(settings, config.local_shell, config.max_turns), rows, skip)


@functools.cache
def _tasks(environment: Any, rows: int | None, skip: int) -> list[Any]:
    taskset = environment.taskset.skip(skip)
    if rows is not None or not taskset.bounded:
        taskset = taskset.take(ENDLESS_ROWS if rows is None else rows)
    try:
        return list(taskset)
    except Exception as error:
        raise InputError(f"agent.verifiers: loading its tasks raised {_problem(error)}") from None


def task_rows(config: AgentConfig, name: str) -> list[dict[str, Any]]:
    """A row for each task. It has what people and rewards need, and says where the task is."""
    return [
        {"prompt": shown_prompt(task), "task": name, "task_index": n, "task_hash": task.hash}
        | task.data.model_dump(mode="json", include={"answer"})
        for n, task in enumerate(tasks_of(config, name))
    ]


def shown_prompt(task: Any) -> list[dict[str, str]]:
    return [{"role": "user", "content": task.data.prompt_text}]
