"""What the supervisor needs of a launcher: the processes of a run's roles."""

import secrets
from typing import Protocol

from tailrace.core.errors import TailraceError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch

RoleId = tuple[str, int]
"""A role and its index."""
Fault = tuple[RoleId, TailraceError]


def new_incarnation() -> str:
    return secrets.token_hex(4)


def role_id_of(process: RoleProcess) -> RoleId:
    """An engine has its worker's."""
    return "rollout" if process.role == "engine" else process.role, process.index


class Launcher(Protocol):
    incarnations: dict[RoleId, str]
    """Of the roles that were started and have not ended."""

    def start(self, place: RoleId, launch: Launch) -> None:
        """Of each start of a run, the coordinator comes first."""

    def kill(self, *places: RoleId) -> None:
        """Returns when they, and all that they started, are gone."""

    def faults(self, wait_s: float, engines: list[RoleProcess]) -> list[Fault]:
        """The roles that have ended or are frozen, the likeliest cause first."""

    def processes(self, engines: list[RoleProcess]) -> list[RoleProcess]:
        """The roles, and those of `engines` that are theirs."""

    def release(self, place: RoleId) -> None:
        """A role that was killed will not be replaced, so others may have its devices."""

    def unplaced(self) -> list[RoleId]:
        """The roles for which there has long been no room."""
        return []

    def close(self) -> None:
        """Kills every role."""
