"""Choosing the program that a recipe's `[agent]` asks for."""

from pkgutil import resolve_name

from tailrace.core.recipe.config import AgentConfig
from tailrace.rollout.agents.program import Program

_PROGRAMS = {
    "fn": "tailrace.rollout.agents.program:FunctionProgram",
    "environment": "tailrace.rollout.agents.program:StepProgram",
    "environment_factory": "tailrace.rollout.environments.factory:FactoryProgram",
}
"""The class for each key that runs the episode. An adapter's package is imported only with it."""


def load_program(config: AgentConfig) -> Program | None:
    """Imports the user's code. Returns None if an episode is a single answer."""
    if not config.is_set:
        return None
    kind: type[Program] = resolve_name(_PROGRAMS[config.drivers[0]]) if config.drivers else Program
    return kind(config)
