"""What the planner refuses, before it simulates anything."""

from collections.abc import Mapping

from tailrace.cluster.simulator.scenario import Scenario
from tailrace.core.errors import InputError

MAX_GROUPS, MAX_SEQUENCES = 65_536, 524_288
"""Of one simulated run. A plan is about 40 of them."""

RANGES: dict[str, tuple[float, float]] = {
    "gpus": (2, 2048),
    "max_bound": (0, 16),
    "min_ranks": (1, 1024),
    "groups_per_step": (1, 65_536),
    "group_size": (1, 65_536),
    "steps": (1, 200),
    "median_tokens": (1, 10**7),
    "sigma": (0, 5),
    "max_new_tokens": (1, 10**7),
    "decode_ms": (0.001, 10**5),
    "sequence_ms": (0, 10**5),
    "max_sequences": (1, 65_536),
    "tensor_parallel": (1, 1024),
    "train_tokens_per_s": (0.001, 10**9),
    "publish_s": (0, 10**5),
    "update_s": (0, 10**5),
    "pause_share": (0, 1),
}


def check_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name in RANGES and isinstance(value, int | float):
            low, high = RANGES[name]
            if not low <= value <= high:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(f"{flag} must be from {low:,} to {high:,}, not {value}")


def most_steps(scenario: Scenario) -> int:
    groups = min(MAX_GROUPS, MAX_SEQUENCES // scenario.group_size)
    return groups // scenario.groups_per_step


def check_size(scenario: Scenario) -> None:
    if scenario.steps > (most := most_steps(scenario)):
        remedy = f"--steps to {most}" if most else "--groups-per-step or --group-size"
        raise InputError(
            f"{scenario.steps} steps of {scenario.groups_per_step:,} groups of "
            f"{scenario.group_size:,} are over the limit of {MAX_GROUPS:,} groups or "
            f"{MAX_SEQUENCES:,} answers; lower {remedy}"
        )
