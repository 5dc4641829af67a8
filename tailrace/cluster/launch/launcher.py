"""The interface through which the supervisor starts, watches and kills a run's processes."""

import secrets
from typing import Protocol

from msgspec import Struct

from tailrace.core.errors import TailraceError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch
from tailrace.core.roles import split_role


class RoleId(Struct, frozen=True, order=True):
    """Identifies one process of a run, such as "rollout 2" or "trainer@checker 0"."""

    name: str
    index: int

    @classmethod
    def of(cls, process: RoleProcess) -> "RoleId":
        """The id of a listed process. An engine has the id of its rollout worker."""
        return cls("rollout" if process.role == "engine" else process.role, process.index)

    @property
    def role(self) -> str:
        """The key in `ROLES`: the name without its policy."""
        return split_role(self.name)[0]

    def __str__(self) -> str:
        return f"{self.name} {self.index}"


Fault = tuple[RoleId, TailraceError]


def new_incarnation() -> str:
    """A random tag that tells a process from earlier ones with the same `RoleId`."""
    return secrets.token_hex(4)


class Launcher(Protocol):
    """Runs the processes of a run's roles, on this machine or on a Ray cluster."""

    incarnations: dict[RoleId, str]
    """The incarnation of each role that was started and has not ended."""

    def start(self, role_id: RoleId, launch: Launch) -> None:
        """Starts a role. In each attempt at a run, the coordinator is started first."""

    def kill(self, *role_ids: RoleId) -> None:
        """Kills these roles, and returns when they and their children are gone."""

    def faults(self, wait_s: float, engines: list[RoleProcess]) -> list[Fault]:
        """The roles that have ended or are frozen, the likeliest cause first."""

    def processes(self, engines: list[RoleProcess]) -> list[RoleProcess]:
        """The running roles, and those of `engines` whose worker is among them."""

    def release(self, role_id: RoleId) -> None:
        """Gives up the devices of a role that was killed and will not be replaced."""
        return  # On one machine, the run keeps its GPUs for the next engine that it adds.

    def unplaced(self) -> list[RoleId]:
        """The roles that have been waiting a long time for room on the cluster."""
        return []

    def close(self) -> None:
        """Kills every role."""
