"""The Ray launcher. It attaches to a running cluster, and Ray only places and watches processes.

The coordinator stays on the command's machine. The trainer's ranks are one placement group, with
the sender beside the first rank and the reference beside the last. Each engine is a group of its
own, so that it can be lost, added or drained alone.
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
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
import zmq
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tailrace.cluster.launch.launcher import KILL_S, Fault, Launcher
from tailrace.cluster.launch.ray_actor import Bundle, RuntimeEnv
from tailrace.core import errors
from tailrace.core.errors import InputError, RunError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import ControlEndpoint, Launch, RunPlan
from tailrace.core.processes import reserve_port
from tailrace.core.roles import ROLES, RoleId, role_of, split_role
from tailrace.core.rundir import RunDir
from tailrace.planning.placement import on_gpus

SLOW_START_S = 10.0
"""The user is warned of a role that has not started after this long."""
_ASK_EVERY_S = 0.25
_CALLS_A_SECOND = 500
_COORDINATOR = RoleId("coordinator", 0)
_Devices = dict[RoleId, tuple[str, ...]]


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

    def __init__(self, local: Launcher, run: RunPlan, warn: Callable[[str], None]) -> None:
        self.incarnations = {}
        self._local, self._run, self._warn = local, run, warn
        variables = {name: os.environ[name] for name in run.recipe.run.env}
        self._env = RuntimeEnv(variables, str(Path.cwd()), version("tailrace"))
        self._bundles: dict[RoleId, Bundle] = {}
        self._attempt = contextlib.ExitStack()
        self._faults: list[Fault] = []
        self._unplaced: list[RoleId] = []
        self._asked_at = 0.0

    def reserve(self, on_wait: Callable[[str], None], queued: bool) -> None:
        """Waits until the planned roles have room; if `queued`, for as long as others use it."""
        run, limit = self._run, self._run.recipe.cluster.placement_timeout_s
        trainers: _Devices = {
            RoleId(role_of("trainer", each.policy), n): (device,)
            for each in run.trained
            for n, device in enumerate(each.placement.trainers)
        }
        engines: _Devices = {
            RoleId("rollout", n): _worker_devices(run, n) for n in range(len(run.lead.engines))
        }
        groups = [trainers, *({e: engines[e]} for e in engines if self._bundle_owner(e) == e)]
        needs = [self._needs(devices) for group in groups for devices in group.values()]
        deadline = time.monotonic() + limit
        # The trainer first, since it is the hardest to fit.
        for stage in (groups[:1], groups[1:]):
            waiting = [self._add_group(group).ready() for group in stage]
            while waiting := _unanswered(waiting, 1):
                fits = _could_fit(needs)
                state = f"the Ray cluster is too {'busy' if fits else 'small'} for {_total(needs)}"
                if fits and queued:
                    deadline = time.monotonic() + limit
                if time.monotonic() > deadline:
                    raise RunError(f"after {limit:g} s (cluster.placement_timeout_s), {state}")
                on_wait(f"Waiting: {state}.")

    def start(self, role_id: RoleId, launch: Launch) -> None:
        self.incarnations[role_id] = launch.incarnation
        if role_id == _COORDINATOR:
            endpoints = *launch.endpoints, self._open_endpoint(launch)
            self._local.start(role_id, replace(launch, endpoints=endpoints))
            return
        owner = self._bundle_owner(role_id)
        if owner not in self._bundles:
            self._add_group({owner: _worker_devices(launch.run, role_id.index)})
        launch = replace(launch, run=_with_local_devices(owner, launch.run), endpoints=())
        self._bundles[owner].start(role_id, replace(launch, **self._connection))

    def kill(self, *role_ids: RoleId) -> None:
        self._local.kill(*role_ids)
        self._faults = [each for each in self._faults if each[0] not in role_ids]
        for role_id in role_ids:
            if self.incarnations.pop(role_id, None) is not None and role_id != _COORDINATOR:
                self._bundles[self._bundle_owner(role_id)].kill(role_id)
        deadline = time.monotonic() + KILL_S
        while killing := [each for each in self._bundles.values() if each.is_killing]:
            self._exchange([], 0.05)
            if time.monotonic() > deadline:
                for bundle in killing:
                    cause = "its node does not answer"
                    self._faults += [
                        (e, errors.KilledError(f"{e}: {cause}")) for e in bundle.role_ids
                    ]
                    bundle.abandon()

    def faults(self, wait_s: float, engines: list[RoleProcess]) -> list[Fault]:
        local = self._local.faults(wait_s, [])
        self._exchange(engines, 0)
        self._note_unplaced()
        faults, self._faults = local + self._faults, []
        return sorted(faults, key=lambda each: not isinstance(each[1], errors.KilledError))

    def processes(self, engines: list[RoleProcess]) -> list[RoleProcess]:
        remote = (each for bundle in self._bundles.values() for each in bundle.processes)
        return [*self._local.processes([]), *remote]

    def release(self, role_id: RoleId) -> None:
        if bundle := self._bundles.pop(role_id, None):
            _release([bundle])

    def unplaced(self) -> list[RoleId]:
        return self._unplaced

    def close(self) -> None:
        bundles, self._bundles = list(self._bundles.values()), {}
        try:
            _release(bundles)
        finally:
            self._attempt.close()

    def _open_endpoint(self, launch: Launch) -> ControlEndpoint:
        """Makes a new port and key for each attempt, so that no earlier role can connect."""
        self._attempt.close()
        host = ray.util.get_node_ip_address()
        port = self._attempt.enter_context(reserve_port(host)).getsockname()[1]
        key, secret = (each.decode() for each in zmq.curve_keypair())
        rendezvous = RunDir(launch.run_dir).rendezvous
        (shared := rendezvous / launch.incarnation).mkdir(parents=True)
        self._attempt.callback(shutil.rmtree, rendezvous, ignore_errors=True)
        self._connection = {"address": f"tcp://{host}:{port}", "key": key, "shared": str(shared)}
        return ControlEndpoint(self._connection["address"], secret)

    def _bundle_owner(self, role_id: RoleId) -> RoleId:
        """The role whose bundle this one runs in."""
        role, policy = split_role(role_id.name)
        placement = self._run.policies[policy].placement
        shares_the_gpu = placement.engines == (placement.trainers,) == (("cuda:0",),)
        rank = 0 if role == "rollout" and shares_the_gpu else ROLES[role].beside_rank
        if rank is None:
            return role_id
        return RoleId(role_of("trainer", policy), rank % len(placement.trainers))

    def _needs(self, devices: tuple[str, ...]) -> dict[str, float]:
        gpus = sum(each != "cpu" for each in devices)
        return {"CPU": self._run.lead.placement.threads} | ({"GPU": gpus} if gpus else {})

    def _add_group(self, devices: _Devices) -> Any:
        group = placement_group(list(map(self._needs, devices.values())), strategy="PACK")
        for index, role_id in enumerate(devices):
            self._bundles[role_id] = Bundle(group, index, self._env)
        return group

    def _exchange(self, engines: list[RoleProcess], wait_s: float) -> None:
        """Collects the actors' reports, and sends the next requests that are due."""
        calls = {each.call: each for each in self._bundles.values() if each.call is not None}
        for call in calls.keys() - _unanswered(list(calls), wait_s):
            self._faults += calls[call].take_report()
        now = time.monotonic()
        due = now - self._asked_at > max(_ASK_EVERY_S, len(self._bundles) / _CALLS_A_SECOND)
        self._asked_at = now if due else self._asked_at
        for bundle in self._bundles.values():
            if bundle.call is None and (bundle.has_request or (due and bundle.role_ids)):
                bundle.send_request([e for e in engines if RoleId.of(e) in bundle.role_ids])

    def _note_unplaced(self) -> None:
        now, limit = time.monotonic(), self._run.recipe.cluster.placement_timeout_s
        known, self._unplaced = self._unplaced, []
        for role_id, bundle in self._bundles.items():
            waited = now - (bundle.unplaced_since or now)
            if role_id in self.incarnations and waited > min(SLOW_START_S, limit):
                self._unplaced.append(role_id)
                needs = _total([bundle.needs])
                wants = f"{role_id} has not started: its node is slow, or none has {needs} free"
                if role_id not in known:
                    self._warn(wants)
                # A run goes on without an engine, and stalls without any.
                if role_id.role == "trainer" and waited > limit:
                    cause = f"after {limit:g} s (cluster.placement_timeout_s), {wants}"
                    self._faults.append((role_id, errors.FatalError(cause)))


def _worker_devices(run: RunPlan, index: int) -> tuple[str, ...]:
    return tuple(
        device for each in run.policies.values() for device in each.placement.engines[index]
    )


def _with_local_devices(owner: RoleId, run: RunPlan) -> RunPlan:
    """Renumbers the plan's GPUs from 0, since a bundle sees only the GPUs that it holds."""
    seen, taken = [], 0
    for each in run.policies.values():
        placement = each.placement
        if on_gpus(each):
            is_trainer = owner.role == "trainer"
            trainers = ("cuda:0",) * len(placement.trainers) * is_trainer
            engines = tuple(
                tuple(f"cuda:{taken + n}" for n in range(len(e))) for e in placement.engines
            )
            placement = replace(placement, trainers=trainers, engines=engines)
            taken += len(engines[-1])
        seen.append(replace(each, placement=placement))
    return RunPlan.of(*seen)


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
