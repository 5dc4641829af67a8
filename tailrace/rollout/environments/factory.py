"""`agent.environment_factory`: TRL's environments, whose public methods are the model's tools."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tailrace.core import usercode
from tailrace.core.errors import InputError, shorten
from tailrace.core.recipe.agent import AgentConfig
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.content import as_content, joined
from tailrace.rollout.agents.episode import Episode
from tailrace.rollout.agents.program import Program, check_binding, last_question
from tailrace.rollout.agents.tools import FunctionTool
from tailrace.rollout.environments.snapshot import Snapshot

KEY = "agent.environment_factory"


class _Instance:
    """One object of an environment, with its methods as tools."""

    def __init__(self, environment: Any, thread: threads.OwnThread) -> None:
        """`thread` has made the object, and makes all its calls."""
        self.environment, self.thread, self.is_sound = environment, thread, True
        kind = type(self.environment)
        # Listed on the class, so that no property is evaluated.
        names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
        if "reset" not in names:
            raise InputError(f"{KEY}: {kind.__name__} has no method reset")
        self.gives_reward = "get_reward" in names
        self.tools = {
            name: FunctionTool.checked(
                f"{KEY}: {kind.__name__}.{name}", name, getattr(environment, name), thread.call
            )
            for name in names
            if not name.startswith("_") and name not in ("reset", "get_reward")
        }


class FactoryProgram(Program):
    """Gives each episode an instance, which serves another only when this one has its score."""

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        given = usercode.load_value(KEY, str(config.environment_factory))
        self._is_routed = isinstance(given, Mapping)
        factories: Mapping[Any, Any] = given if self._is_routed else {None: given}
        self._makers = {name: _maker(each, config.args) for name, each in factories.items()}
        self._idle = {name: [_first_instance(make)] for name, make in self._makers.items()}
        firsts = [instances[0] for instances in self._idle.values()]
        self.gives_reward = all(each.gives_reward for each in firsts)
        self._schemas = {n: tool.schema for each in firsts for n, tool in each.tools.items()}

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [*self.tools.schemas, *self._schemas.values()]

    def check_row(self, row: dict[str, Any]) -> None:
        name = row.get("environment")
        if self._is_routed and not (isinstance(name, str | int) and name in self._makers):
            known = shorten(", ".join(map(repr, self._makers)), 200)
            raise ValueError(f'its "environment" is {shorten(repr(name), 60)}; {KEY} has {known}')

    async def run(self, episode: Episode) -> None:
        self.check_row(row := dict(episode.row))
        instance = await self._take(row.pop("environment") if self._is_routed else None, episode)
        episode.own_tools = dict(instance.tools)
        shared = [each for each in episode.tools if each["function"]["name"] not in self._schemas]
        episode.tools = shared + copy.deepcopy([each.schema for each in instance.tools.values()])
        await _reset(instance, row, episode)
        episode.environment = instance
        await super().run(episode)

    async def _take(self, name: Any, episode: Episode) -> _Instance:
        """An idle instance or a new one, which is the episode's until that has its score."""
        idle = self._idle[name]
        instance = idle.pop() if idle else None
        thread = instance.thread if instance else threads.OwnThread()

        def put_back() -> None:
            if instance and instance.is_sound:
                idle.append(instance)
            else:
                thread.close()

        episode.until_scored.callback(put_back)
        instance = instance or _Instance(await thread.call(self._makers[name]), thread)
        instance.is_sound = False
        return instance

    async def finish(self, episode: Episode) -> Any:
        instance, reward = episode.environment, None
        if instance.gives_reward:
            reward = await instance.thread.call(instance.environment.get_reward)
        episode.environment = await instance.thread.call(Snapshot, instance.environment)
        instance.is_sound = not instance.thread.was_abandoned
        return reward

    async def close(self) -> None:
        await super().close()
        for instance in (each for idle in self._idle.values() for each in idle):
            instance.thread.close()


def _maker(factory: Any, args: Mapping[str, Any]) -> Callable[[], Any]:
    if not callable(factory):
        kind = type(factory).__name__
        problem = f"must be a class, a function or a dict of them, not an instance of {kind}"
        raise InputError(f"{KEY} {problem}")
    check_binding(KEY, factory, args)
    return partial(factory, **args)


def _first_instance(make: Callable[[], Any]) -> _Instance:
    try:
        return _Instance((thread := threads.OwnThread()).submit(make).result(), thread)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{KEY} raised {usercode.failure(error).detail}") from error


async def _reset(instance: _Instance, row: dict[str, Any], episode: Episode) -> None:
    """Gives `reset` the columns that it takes, and appends what it returns to the prompt."""
    parameters = inspect.signature(reset := instance.environment.reset).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    offered = {"seed": episode.seed} | row if "seed" in parameters else row
    given = {name: value for name, value in offered.items() if takes_all or name in parameters}
    question = last_question(episode.messages)
    if (first := await instance.thread.call(reset, **given)) is not None:
        seen = await episode.observation(as_content(first, "the environment's reset"))
        question["content"] = joined(question["content"], seen)
    if not any(each["content"] for each in episode.messages):
        raise ValueError("the prompt is empty; have reset return one, or set data.train")
