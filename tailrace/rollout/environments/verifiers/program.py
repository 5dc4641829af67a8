"""Playing an episode of a verifiers environment, whose calls of the model come to Tailrace."""

import asyncio
from contextlib import AsyncExitStack, suppress
from statistics import fmean
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.compile import resolve_runtime_config

from tailrace.core.errors import FatalError, InputError, describe
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.records import DEFAULT_POLICY
from tailrace.core.secrets import redact
from tailrace.rollout.agents.endpoint import shared_address
from tailrace.rollout.agents.episode import Episode, ScoringError
from tailrace.rollout.agents.program import Program
from tailrace.rollout.environments.server import PROBE_S, Server, in_background, waiting
from tailrace.rollout.environments.verifiers import hosted, tasks
from tailrace.rollout.environments.verifiers.harness import HARNESS_ID, PLAYING, Playing

_NOT_THE_MODELS = ("SandboxError", "ToolsetError", "InterceptionError")
"""The errors of verifiers that say that a container or a server has failed."""
_FROM_A_LIMIT = ("HarnessError", "ProviderError")
"""Those by which a harness may report that the episode has met a limit."""


class Serving(Server):
    """What the environment starts for all episodes: its relay to the model, and tool servers."""

    def __init__(self, environment: Any, config: AgentConfig) -> None:
        super().__init__("agent.verifiers", str(config.verifiers), config)
        self._environment = environment
        self._holding: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        async def hold() -> None:
            async with self._environment.serving():
                started.set_result(None)
                await asyncio.Future()

        started: asyncio.Future[None] = asyncio.Future()
        self._holding = holding = in_background(hold())
        await asyncio.wait([started, holding], return_when=asyncio.FIRST_COMPLETED)
        if holding.done():
            holding.result()

    async def disconnect(self) -> None:
        holding, self._holding = self._holding, None
        if holding:
            holding.cancel()
            await asyncio.wait([holding], timeout=3 * PROBE_S)


class VerifiersProgram(Program):
    """`agent.verifiers`: the package runs the episode and scores it."""

    uses_endpoint = True

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        self._environment = environment = tasks.load_environment(config)
        self._serving, taskset = Serving(environment, config), environment.taskset
        self.servers.append(self._serving)
        self._shared = frozenset(each.server_name for each in taskset.toolsets(taskset.config))
        harnesses = environment.config.agent_harnesses().values()
        is_light = all(each.id == HARNESS_ID for each in harnesses)
        is_light &= all(e.config.url for e in taskset.task_type().toolsets(taskset.config.task))
        self._slots = None if is_light else asyncio.Semaphore(config.tool_concurrency)
        """Limits the episodes that start processes or containers of their own."""

    def discover(self, is_patient: bool) -> None:
        """Refuses an agent that must not be trained, such as a judge, and has no other model."""
        agents = vf.Agents(self._environment.config, lambda name, agent: _AgentStub(agent))
        with suppress(Exception):  # Its `setup` may want real agents. Episodes check again.
            self._serving.ask_before_run(lambda: self._environment.setup(agents), False)
        for name in agent_config_fields(self._environment.config):
            policy = _policy_of((agent := getattr(agents, name)).config, None)
            if not agent.trainable and policy == DEFAULT_POLICY:
                raise InputError(f"agent.verifiers: {_untrained(name)}")
            if policy:
                self.policies[f"agent.args.{name}.model"] = policy

    def check_row(self, row: dict[str, Any]) -> None:
        task = self._task(row)
        for agent in agent_config_fields(self._environment.config).values():
            if isinstance(agent.runtime, vf.SubprocessConfig) and task.data.image:
                raise ValueError(
                    f"the task needs the image {task.data.image}; set the agent's runtime.type in "
                    "agent.args to docker, podman or apptainer"
                )
            resolve_runtime_config(agent.runtime, task)

    def _task(self, row: dict[str, Any]) -> Any:
        """The row's task: one of the taskset's, or else one whose data is the row's columns."""
        if "task_hash" in row:
            return tasks.tasks_of(self.config, row["task"])[row["task_index"]]
        kind, settings = self._environment.taskset.task_type(), self._environment.taskset.config
        try:
            return kind(kind.data_type().model_validate(row), settings.task)
        except ValueError as error:
            raise ValueError(f"it is no task of {settings.id}: {describe(error)}") from None

    async def run(self, episode: Episode) -> dict[str, Any] | None:
        task = self._task(episode.row)
        if episode.messages != tasks.shown_prompt(task):
            task = _with_prompt(task, episode.messages, is_whole="task_hash" not in episode.row)
        # verifiers keeps a client for each address, so all episodes share one.
        url, secret = shared_address(episode.base_url)
        client = vf.EvalClientConfig(base_url=url, api_key_var="TAILRACE_NO_KEY")
        context = vf.ModelContext(DEFAULT_POLICY, client, vf.SamplingConfig(user=secret))
        PLAYING.set(Playing(episode, self.config, self._serving, self._shared))
        async with AsyncExitStack() as held:
            if self._slots:
                with waiting():
                    await held.enter_async_context(self._slots)
                await self._serving.ready()
            played = await self._serving.unless_lost(self._environment.run_episode(task, context))
        return self._reward(played, url)

    def _reward(self, played: Any, url: str) -> dict[str, Any]:
        """The mean over the main policy's traces, with each of their rewards and metrics.

        Another policy's reward is the field of its name.
        """
        for agent in (each.agent for each in played.traces):
            if not agent.trainable and _policy_of(agent.config, url) == DEFAULT_POLICY:
                hosted.refuse(_untrained(agent.name))
        if hosted.refusals:
            raise FatalError(hosted.refusals[0])
        if not self._environment.complete(played):
            error = [*(e for each in played.traces for e in each.errors), *played.errors][0]
            cause = redact(" ".join(f"{error.type}: {error.message}".split()))
            if error.type in _NOT_THE_MODELS:
                raise self._serving.lose_episode(cause)
            raise (RuntimeError if error.type in _FROM_A_LIMIT else ScoringError)(cause)
        fields: dict[str, list[float]] = {}
        for trace in (each for each in played.traces if each.ok):
            if trace.stop_condition == "scoring_timeout":
                raise ScoringError("the task's rewards took longer than its timeout.scoring")
            if (policy := _policy_of(trace.agent.config, url)) == DEFAULT_POLICY:
                scores = {name: each and each.score for name, each in trace.rewards.items()}
                found = trace.metrics | scores | {"reward": trace.reward}
            else:
                found = {policy: trace.reward} if policy else {}
            for name, value in found.items():
                if value is not None:
                    fields.setdefault(name, []).append(value)
        return {name: fmean(values) for name, values in fields.items()}


class _AgentStub:
    """Stands in for an agent, for an environment's `setup` to say whether it is trained."""

    def __init__(self, config: Any) -> None:
        self.config, self.trainable = config, True


def _policy_of(agent: Any, url: str | None) -> str | None:
    """The policy that answers this agent. None if it has a server of its own, other than `url`."""
    is_ours = agent.client is None or agent.client.base_url == url
    return (agent.model or DEFAULT_POLICY) if is_ours else None


def _untrained(name: str) -> str:
    return (
        f"its agent `{name}` must not be trained; set agent.args.{name}.model to a frozen policy, "
        f"or agent.args.{name}.client.base_url to a server of yours"
    )


def _with_prompt(task: Any, messages: list[Any], is_whole: bool) -> Any:
    """The task with the prompt that the recipe's settings, such as `system_prompt`, have made.

    Unless the row has the whole prompt, it shows only the text of the task's.
    """
    system = messages[0]["content"] if messages[0]["role"] == "system" else None
    rest = messages[system is not None :]
    changes = {} if system is None else {"system_prompt": system}
    if rest != tasks.shown_prompt(task):
        if not (is_whole or isinstance(task.data.prompt, str)):
            raise FatalError("agent.verifiers: a prompt_template needs tasks whose prompt is text")
        is_text = len(rest) == 1 and isinstance(rest[0]["content"], str)
        changes["prompt"] = rest[0]["content"] if is_text else vf.TaskData(prompt=rest).prompt
    return task.with_data(**changes)
