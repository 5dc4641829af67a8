"""The command's end of a station: its bundle, its actor, and the orders on their way to it."""

import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tailrace.cluster.launch.launcher import Fault, RoleId, role_id_of
from tailrace.cluster.launch.local import ForkServer, LocalLauncher
from tailrace.core.errors import InputError, KilledError, TailraceError, shorten
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch
from tailrace.core.recipe.locations import files_of, locations
from tailrace.core.rundir import RunDir

# The Ray actor that holds one bundle's devices, and runs its roles as the local launcher would.


class RuntimeEnv(NamedTuple):
    """What the roles take over from the command."""

    variables: dict[str, str]
    cwd: str
    version: str


class NodeRequest(NamedTuple):
    kills: list[RoleId]
    starts: list[tuple[RoleId, Launch]]
    engines: list[RoleProcess]


class NodeReport(NamedTuple):
    processes: list[RoleProcess]
    faults: list[Fault]


class NodeAgent:
    def __init__(self, command: RuntimeEnv) -> None:
        self._command, self._host = command, ray.util.get_node_ip_address()
        os.environ.update(command.variables)
        with contextlib.suppress(OSError):  # Only code with relative paths needs it.
            os.chdir(command.cwd)
        if interface := interface_with(self._host):
            for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
                os.environ.setdefault(name, interface)
        self._forks = ForkServer()
        self._launcher = LocalLauncher(self._forks)

    def obey(self, orders: NodeRequest) -> NodeReport:
        self._launcher.kill(*orders.kills)
        faults: list[Fault] = []
        for place, launch in orders.starts:
            if problem := next(self._problems(place, launch), None):
                faults.append((place, InputError(problem)))
            else:
                scratch = str(self._forks.scratch)
                self._launcher.start(place, replace(launch, scratch=scratch, host=self._host))
        faults += self._launcher.faults(0, orders.engines)
        listed = self._launcher.processes(orders.engines)
        return NodeReport([replace(each, host=self._host) for each in listed], faults)

    def close(self) -> None:
        self._launcher.close()

    def _problems(self, place: RoleId, launch: Launch) -> Iterator[str]:
        node, wanted = f"the node {self._host}", self._command.version
        if version("tailrace") != wanted:
            yield f"{node} has Tailrace {version('tailrace')}; install {wanted} there"
        named = locations(launch.plan.recipe, "data", "code") if place[0] == "rollout" else ()
        paths = [
            *((each.key, path) for each in named for path in files_of(each)),
            ("model.name", Path(launch.plan.model.folder)),
            ("run.dir", RunDir(launch.run_dir).description),
        ]
        for key, path in paths:
            if not path.exists():
                yield f"{key}: {node} does not see {path}; put it on storage that all nodes share"


def interface_with(host: str) -> str | None:
    """The name of the network interface that has this address."""
    if ipaddress.ip_address(host).is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == host for each in addresses):
            return name
    return None


_Actor: Any = ray.remote(NodeAgent)


class Bundle:
    """Nothing here waits: a node may be gone, and the bundle waiting for another."""

    def __init__(self, group: Any, index: int, command: RuntimeEnv) -> None:
        self.group, self._index, self._command = group, index, command
        self.needs: dict[str, float] = group.bundle_specs[index]
        self.places: set[RoleId] = set()
        self.processes: list[RoleProcess] = []
        self.unplaced_since: float | None = None
        self.call: Any = None
        """The one that is not answered yet."""
        self._actor: Any = None
        self._starts: dict[RoleId, Launch] = {}
        self._kills: list[RoleId] = []
        self._dying: list[RoleId] = []

    @property
    def has_orders(self) -> bool:
        return bool(self._starts or self._kills)

    @property
    def is_killing(self) -> bool:
        return bool(self._kills or self._dying)

    def start(self, place: RoleId, launch: Launch) -> None:
        self.places.add(place)
        self._starts[place] = launch

    def kill(self, place: RoleId) -> None:
        self.places.discard(place)
        self.processes = [each for each in self.processes if role_id_of(each) != place]
        if self._starts.pop(place, None) is None and self._actor:
            self._kills.append(place)

    def ask(self, engines: list[RoleProcess]) -> None:
        if self._actor is None:
            strategy = PlacementGroupSchedulingStrategy(self.group, self._index)
            self._actor = _Actor.options(
                num_cpus=self.needs["CPU"],
                num_gpus=self.needs.get("GPU", 0),
                scheduling_strategy=strategy,
            ).remote(self._command)
            self.unplaced_since = time.monotonic()
            orders = NodeRequest([], [], [])
        else:
            orders = NodeRequest(self._kills, list(self._starts.items()), engines)
            self._dying, self._kills, self._starts = self._kills, [], {}
        self.call = self._actor.obey.remote(orders)

    def take_answer(self) -> list[Fault]:
        call, self.call, self._dying = self.call, None, []
        try:
            news: NodeReport = ray.get(call)
        except RayError as error:
            return self._lose(error)
        self.unplaced_since = None
        # What was killed or started again since the call is no longer the subject of its answer.
        running = self.places - self._starts.keys()
        self.processes = [each for each in news.processes if role_id_of(each) in running]
        return [fault for fault in news.faults if fault[0] in running]

    def close(self) -> Any:
        """Returns a call that ends when the roles have, if there can be any."""
        return self._actor.close.remote() if self._actor and not self.unplaced_since else None

    def abandon(self) -> None:
        """Its roles end with the actor. The next order makes another."""
        if self._actor:
            ray.kill(self._actor)
        self._actor, self.call, self._kills, self._dying, self.processes = None, None, [], [], []

    def _lose(self, error: RayError) -> list[Fault]:
        node = f"its node {self.processes[0].host}" if self.processes else "its node"
        lines = str(error).strip().splitlines()
        self.abandon()
        cause: TailraceError
        if getattr(error, "actor_init_failed", False):
            said = shorten(lines[-1], 300)
            cause = InputError(f"a Ray node cannot start Tailrace ({said}); install it on each")
            return [(place, cause) for place in sorted(self.places)]
        # Ray may send a new actor to a node before it knows that the node is gone.
        lost = sorted(self.places - self._starts.keys(), reverse=True)
        return [
            (p, KilledError(f"{p[0]} {p[1]} lost {node} ({type(error).__name__})")) for p in lost
        ]
