"""The Ray launcher. It attaches to a running cluster, and Ray only places and watches processes.

The coordinator stays on the command's machine. A trainer's ranks are one placement group, and are
numbered by where its bundles land (`seating.py`). The sender, the stages and any engine that shares
the ranks' GPUs run in those bundles. Every other engine is a group of its own, so that it can be
lost, added or drained alone.
"""

import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
import zmq
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tailrace.cluster.launch import seating
from tailrace.cluster.launch.launcher import KILL_S, Fault, Launcher
from tailrace.cluster.launch.ray_actor import Bundle, RuntimeEnv, node_address
from tailrace.core import errors
from tailrace.core.errors import InputError, RunError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import ControlEndpoint, Launch, RunPlan
from tailrace.core.processes import reserve_port
from tailrace.core.roles import ROLES, RoleId, split_role
from tailrace.core.rundir import RunDir
from tailrace.planning.placement import Devices

SLOW_START_S = 10.0
"""The user is warned of a role that has not started after this long."""
_ASK_EVERY_S = 0.25
_CALLS_A_SECOND = 500
_COORDINATOR = RoleId("coordinator", 0)


@contextlib.contextmanager
def attached(address: str | None) -> Iterator[int]:
    """Connects to Ray and yields its number of GPUs. An existing connection is used, and kept."""
    ours = not ray.is_initialized()
    if ours:
        _attach(address or os.environ.get("RAY_ADDRESS") or "auto")
    try:
        yield int(ray.cluster_resources().get("GPU", 0))
    finally:
        if ours:
            ray.shutdown()


def smallest_gpu() -> int | None:
    """The bytes of the attached cluster's smallest GPU; None if no node answers in time."""

    def ask() -> list[int]:
        # Ray knows only a GPU's model, some of which come in two sizes.
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        try:
            return [int(mib) << 20 for mib in subprocess.check_output(query, timeout=20).split()]
        except (OSError, ValueError, subprocess.SubprocessError):
            return []

    task: Any = ray.remote(num_cpus=0, max_retries=0)(ask)
    nodes = (e["NodeID"] for e in ray.nodes() if e["Alive"] and e["Resources"].get("GPU"))
    pins = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    calls = [task.options(scheduling_strategy=each).remote() for each in pins]
    sizes: list[int] = []
    for call in ray.wait(calls, num_returns=len(calls), timeout=30)[0] if calls else ():
        with contextlib.suppress(RayError):
            sizes += ray.get(call)
    return min(sizes, default=None)


def _attach(address: str) -> None:
    remedy = "start one with `ray start`, and give its HOST:PORT as cluster.address or RAY_ADDRESS"
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":
            # Ray would try a dead address for minutes, and for "local" start a cluster.
            host, _, port = address.rpartition(":")
            socket.create_connection((host, int(port)), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        cause = errors.shorten(errors.describe(error), 200)
        raise InputError(f"no Ray cluster can be used at {address} ({cause}); {remedy}") from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


class RayLauncher(Launcher):
    """Runs each role in a bundle of a Ray placement group, and the coordinator locally."""

    def __init__(
        self,
        local: Launcher,
        run: RunPlan,
        warn: Callable[[str], None],
        on_wait: Callable[[str], None],
    ) -> None:
        self.incarnations = {}
        self._local, self._run, self._warn, self._on_wait = local, run, warn, on_wait
        variables = {name: os.environ[name] for name in run.recipe.run.env}
        self._env = RuntimeEnv(variables, str(Path.cwd()), version("tailrace"))
        self._trainers: dict[str, list[Bundle]] = {}
        self._seats: dict[str, list[seating.Seat]] = {}
        """Both by policy. The seats are those of the present attempt."""
        self._workers: dict[RoleId, Bundle] = {}
        """The bundles of the workers that have one to themselves."""
        self._attempt = contextlib.ExitStack()
        self._faults: list[Fault] = []
        self._unplaced: list[RoleId] = []
        self._asked_at = 0.0

    def reserve(self, queued: bool) -> None:
        """Waits until the planned roles have room; if `queued`, for as long as others use it."""
        run, limit = self._run, self._run.recipe.cluster.placement_timeout_s
        ranks = {
            each.policy: [self._needs(e, len(e)) for e in seating.blocks(each.placement)]
            for each in run.trained
        }
        workers = {
            role_id: self._needs(_worker_devices(run, index))
            for index in range(len(run.lead.engines))
            if not _rank_beside(role_id := RoleId("rollout", index), run)
        }
        of_ranks = [need for each in ranks.values() for need in each]
        needs, deadline = [*of_ranks, *workers.values()], time.monotonic() + limit

        def wait_for(bundles: Iterable[Bundle]) -> None:
            nonlocal deadline
            waiting = [each.group.ready() for each in bundles]
            while waiting := _unanswered(waiting, 1):
                fits = _could_fit(needs)
                state = f"the Ray cluster is too {'busy' if fits else 'small'} for {_total(needs)}"
                if fits and queued:
                    deadline = time.monotonic() + limit
                if time.monotonic() > deadline:
                    raise RunError(f"after {limit:g} s (cluster.placement_timeout_s), {state}")
                self._on_wait(f"Waiting: {state}.")

        # The trainer first and then the widest engines, since those are the hardest to fit.
        bundles = iter(self._new_group(of_ranks))
        self._trainers = {name: [next(bundles) for _ in each] for name, each in ranks.items()}
        wait_for(self._rank_bundles[:1])
        for role_id in sorted(workers, key=lambda each: -workers[each].get("GPU", 0)):
            (self._workers[role_id],) = self._new_group([workers[role_id]])
        wait_for(self._workers.values())

    def place_ranks(self) -> Iterator[None]:
        began, limit = time.monotonic(), self._run.recipe.cluster.placement_timeout_s
        while unplaced := [each for each in self._rank_bundles if each.place is None]:
            for bundle in unplaced:
                if bundle.call is None:
                    bundle.send_request([])
            self._exchange([], _ASK_EVERY_S)
            waited, needs = time.monotonic() - began, _total([each.needs for each in unplaced])
            state = f"the trainer lacks {needs}: a node is slow, or Ray has no room"
            if waited > limit:
                raise RunError(f"after {limit:g} s (cluster.placement_timeout_s), {state}")
            if waited > min(SLOW_START_S, limit / 2) and not _has_room(unplaced[0]):
                self._on_wait(f"Waiting: {state}.")
                self._make_room()
            yield
        node_gpus = max(int(each["Resources"].get("GPU", 0)) for each in ray.nodes())
        for policy, bundles in self._trainers.items():
            seats = seating.seat_ranks([each.place for each in bundles if each.place])
            if warning := seating.split_groups(self._run.policies[policy], seats, node_gpus):
                self._warn(warning)
            self._seats[policy] = seats

    def start(self, role_id: RoleId, launch: Launch) -> None:
        self.incarnations[role_id] = launch.incarnation
        if role_id == _COORDINATOR:
            endpoints = *launch.endpoints, self._open_endpoint(launch)
            self._local.start(role_id, replace(launch, endpoints=endpoints))
            return
        if beside := _rank_beside(role_id, launch.run):
            policy, rank = beside
            seats = self._seats[policy]
            bundle = self._trainers[policy][seats[rank].bundle]
            bundle.visible = seats[rank].visible
            plan = seating.seen_from_a_rank(launch.run.policies[policy], seats)
            run = RunPlan(launch.run.policies | {policy: plan})
        else:
            if role_id not in self._workers:
                needs = self._needs(_worker_devices(launch.run, role_id.index))
                (self._workers[role_id],) = self._new_group([needs])
            bundle, run = self._workers[role_id], seating.seen_from_a_worker(launch.run)
        bundle.start(role_id, replace(launch, run=run, endpoints=(), **self._connection))

    def kill(self, *role_ids: RoleId) -> None:
        self._local.kill(*role_ids)
        self._faults = [each for each in self._faults if each[0] not in role_ids]
        for role_id in role_ids:
            self.incarnations.pop(role_id, None)
        for bundle in self._bundles:
            for role_id in bundle.role_ids.intersection(role_ids):
                bundle.kill(role_id)
        # Only a rollback must wait. Ray takes a minute to give up a node that is cut off, and
        # meanwhile the other engines go on.
        while not self.incarnations and any(each.killing_since for each in self._bundles):
            self._exchange([], 0.05)

    def faults(self, wait_s: float, engines: list[RoleProcess]) -> list[Fault]:
        local = self._local.faults(wait_s, [])
        self._exchange(engines, 0)
        self._note_unplaced()
        faults, self._faults = local + self._faults, []
        return sorted(faults, key=lambda each: not isinstance(each[1], errors.KilledError))

    def processes(self, engines: list[RoleProcess]) -> list[RoleProcess]:
        remote = (each for bundle in self._bundles for each in bundle.processes)
        return [*self._local.processes([]), *remote]

    def release(self, role_id: RoleId) -> None:
        if bundle := self._workers.pop(role_id, None):
            _release([bundle])

    def unplaced(self) -> list[RoleId]:
        return self._unplaced

    def close(self) -> None:
        bundles, self._trainers, self._workers = self._bundles, {}, {}
        try:
            _release(bundles)
        finally:
            self._attempt.close()

    @property
    def _rank_bundles(self) -> list[Bundle]:
        return [bundle for each in self._trainers.values() for bundle in each]

    @property
    def _bundles(self) -> list[Bundle]:
        return [*self._rank_bundles, *self._workers.values()]

    def _make_room(self) -> None:
        """Gives up all engines' bundles but one, since the ranks cannot do with fewer.

        Each engine asks again when it is started, and the run goes on with those that then fit.
        """
        in_order = sorted(self._workers, key=lambda each: self._workers[each].place is None)
        _release([self._workers.pop(each) for each in in_order[1:]])

    def _open_endpoint(self, launch: Launch) -> ControlEndpoint:
        """Makes a new port and key for each attempt, so that no earlier role can connect."""
        self._attempt.close()
        host = node_address()
        port = self._attempt.enter_context(reserve_port(host)).getsockname()[1]
        key, secret = (each.decode() for each in zmq.curve_keypair())
        rendezvous = RunDir(launch.run_dir).rendezvous
        (shared := rendezvous / launch.incarnation).mkdir(parents=True)
        self._attempt.callback(shutil.rmtree, rendezvous, ignore_errors=True)
        self._connection = {"address": f"tcp://{host}:{port}", "key": key, "shared": str(shared)}
        return ControlEndpoint(self._connection["address"], secret)

    def _needs(self, devices: Devices, roles: int = 1) -> dict[str, float]:
        gpus = sum(each != "cpu" for each in devices)
        return {"CPU": roles * self._run.lead.placement.threads} | ({"GPU": gpus} if gpus else {})

    def _new_group(self, needs: list[dict[str, float]]) -> list[Bundle]:
        group = placement_group(needs, strategy="PACK")
        return [Bundle(group, index, self._env) for index in range(len(needs))]

    def _exchange(self, engines: list[RoleProcess], wait_s: float) -> None:
        """Collects the actors' reports, and sends the next requests that are due."""
        bundles = self._bundles
        calls = {each.call: each for each in bundles if each.call is not None}
        for call in calls.keys() - _unanswered(list(calls), wait_s):
            self._faults += calls[call].take_report()
        now = time.monotonic()
        due = now - self._asked_at > max(_ASK_EVERY_S, len(bundles) / _CALLS_A_SECOND)
        self._asked_at = now if due else self._asked_at
        for bundle in bundles:
            if now - (bundle.killing_since or now) > KILL_S:
                self._faults += bundle.abandon(f"no answer in {KILL_S:g} s")
            if bundle.call is None and (bundle.has_request or (due and bundle.role_ids)):
                bundle.send_request([e for e in engines if RoleId.of(e) in bundle.role_ids])

    def _note_unplaced(self) -> None:
        """A run goes on without an engine that has no room, and stalls without any."""
        now, limit = time.monotonic(), self._run.recipe.cluster.placement_timeout_s
        known, self._unplaced = self._unplaced, []
        for role_id, bundle in self._workers.items():
            waited = now - (bundle.unplaced_since or now)
            if role_id in self.incarnations and waited > min(SLOW_START_S, limit):
                self._unplaced.append(role_id)
                needs = _total([bundle.needs])
                if role_id not in known:
                    self._warn(
                        f"{role_id} has not started: its node is slow, or none has {needs} free"
                    )


def _rank_beside(role_id: RoleId, run: RunPlan) -> tuple[str, int] | None:
    """The policy and the rank in whose bundle a role runs; None for a worker with its own."""
    role, policy = split_role(role_id.name)
    if role != "rollout":
        rank = ROLES[role].beside_rank
        return policy, role_id.index if rank is None else rank
    for each in run.trained:
        if ranks := seating.ranks_under(each.placement, each.placement.engines[role_id.index]):
            return each.policy, ranks[0]
    return None


def _worker_devices(run: RunPlan, index: int) -> Devices:
    return tuple(
        device for each in run.policies.values() for device in each.placement.engines[index]
    )


def _has_room(bundle: Bundle) -> bool:
    return bool(placement_group_table(bundle.group)["state"] == "CREATED")


def _unanswered(calls: list[Any], wait_s: float) -> list[Any]:
    return ray.wait(calls, num_returns=len(calls), timeout=wait_s)[1] if calls else []


def _release(bundles: list[Bundle]) -> None:
    _unanswered([call for each in bundles if (call := each.close()) is not None], KILL_S)
    for group in {each.group.id: each.group for each in bundles}.values():
        remove_placement_group(group)


def _could_fit(needs: list[dict[str, float]]) -> bool:
    """Whether these bundles would fit on the cluster's nodes if nothing else ran there."""
    nodes = [Counter(each["Resources"]) for each in ray.nodes() if each["Alive"]]
    for need in sorted(map(Counter, needs), key=lambda n: (n["GPU"], n["CPU"]), reverse=True):
        if (node := next((each for each in nodes if each >= need), None)) is None:
            return False
        node.subtract(need)
    return True


def _total(needs: list[dict[str, float]]) -> str:
    total: Counter[str] = sum(map(Counter, needs), Counter())
    return " and ".join(errors.counted(count, name) for name, count in total.items())
