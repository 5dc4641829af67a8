"""Choosing the program that a recipe's `[agent]` asks for."""

from collections import Counter

from tailrace.core.errors import InputError
from tailrace.core.recipe.agent import AgentConfig
from tailrace.rollout.agents.program import Program
from tailrace.rollout.environments.extras import load_adapter

_PROGRAMS = {
    "fn": "tailrace.rollout.agents.program:FunctionProgram",
    "environment": "tailrace.rollout.agents.program:StepProgram",
    "environment_factory": "tailrace.rollout.environments.factory:FactoryProgram",
    "openenv": "tailrace.rollout.environments.openenv:OpenEnvProgram",
    "verifiers": "tailrace.rollout.environments.verifiers.program:VerifiersProgram",
}
"""The class for each key that runs the episode. An adapter's package is imported only with it."""


def load_program(config: AgentConfig, is_patient: bool = True) -> Program | None:
    """Imports the user's code, and asks its servers for their tools. None for single answers.

    A check is not patient, and refuses a server that does not answer. A worker waits for it.
    """
    if not config.is_set:
        return None
    key = next(iter(config.drivers), None)
    program: Program = (load_adapter(key, _PROGRAMS[key]) if key else Program)(config)
    for target in config.mcp:
        server = load_adapter("mcp", "tailrace.rollout.environments.mcp:McpServer")(target, config)
        program.servers.append(server)
        for tool in server.discover(is_patient):
            program.tools.add("agent.mcp", tool)
    program.discover(is_patient)
    names = [each["function"]["name"] for each in program.schemas]
    if twice := [each for each, count in Counter(names).items() if count > 1]:
        raise InputError(f"agent.{key} and {config.tools_key} each have a tool named {twice[0]}")
    return program
