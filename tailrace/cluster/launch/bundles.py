"""The command's end of a station: its bundle, its actor, and the orders on their way to it."""

import time
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tailrace.cluster.launch.crew import Fault, Place, place_of
from tailrace.cluster.launch.station import News, Orders, Station, Surroundings
from tailrace.core.errors import InputError, KilledError, TailraceError, shorten
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch

_Actor: Any = ray.remote(Station)


class Bundle:
    """Nothing here waits: a node may be gone, and the bundle waiting for another."""

    def __init__(self, group: Any, index: int, command: Surroundings) -> None:
        self.group, self._index, self._command = group, index, command
        self.needs: dict[str, float] = group.bundle_specs[index]
        self.places: set[Place] = set()
        self.processes: list[RoleProcess] = []
        self.unplaced_since: float | None = None
        self.call: Any = None
        """The one that is not answered yet."""
        self._actor: Any = None
        self._starts: dict[Place, Launch] = {}
        self._kills: list[Place] = []
        self._dying: list[Place] = []

    @property
    def has_orders(self) -> bool:
        return bool(self._starts or self._kills)

    @property
    def is_killing(self) -> bool:
        return bool(self._kills or self._dying)

    def start(self, place: Place, launch: Launch) -> None:
        self.places.add(place)
        self._starts[place] = launch

    def kill(self, place: Place) -> None:
        self.places.discard(place)
        self.processes = [each for each in self.processes if place_of(each) != place]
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
            orders = Orders([], [], [])
        else:
            orders = Orders(self._kills, list(self._starts.items()), engines)
            self._dying, self._kills, self._starts = self._kills, [], {}
        self.call = self._actor.obey.remote(orders)

    def take_answer(self) -> list[Fault]:
        call, self.call, self._dying = self.call, None, []
        try:
            news: News = ray.get(call)
        except RayError as error:
            return self._lose(error)
        self.unplaced_since = None
        # What was killed or started again since the call is no longer the subject of its answer.
        running = self.places - self._starts.keys()
        self.processes = [each for each in news.processes if place_of(each) in running]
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
