"""`scale`, `join` and `drain`: changing the engines of a run that is under way."""

import contextlib
import shutil
import tempfile
import time

import msgspec
from msgspec.structs import replace

from tailrace.cluster.control import ControlClient
from tailrace.cluster.launch.launcher import ForkServer, LocalLauncher
from tailrace.cluster.plans import engine_plan
from tailrace.cluster.supervisor import RestartPolicy
from tailrace.core.errors import InputError, RunError, TailraceError
from tailrace.core.plan import Launch, PolicyPlan, RunPlan
from tailrace.core.processes import Interrupted, catching_signals
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.recipe.schema import may_set_on_join
from tailrace.core.roles import RoleId
from tailrace.core.rundir import RunDir
from tailrace.core.sources import Sources
from tailrace.dataflow import messages as m
from tailrace.monitoring.progress import read_overview
from tailrace.monitoring.terminal import print_lines

POLL_S = 0.2
ANSWER_S = 15.0
"""The wait for a first answer. A remote worker then waits longer, to outlast a restart."""


def drain(run: str, index: int) -> None:
    """Removes an engine, and returns when it has handed on its rollouts and left."""
    request = m.GetWorkerState(index, drain=True)
    with contextlib.closing(ControlClient(run)) as control:
        while (state := _worker_state(control, request, ANSWER_S)) == "working":
            time.sleep(POLL_S)
    if state == "unknown":
        raise InputError(f"engine {index} does not exist")
    if state == "needed":
        raise InputError(f"engine {index} is the last that the run started itself; it must stay")
    print_lines([f"Engine {index} is drained." if state == "drained" else "The run has ended."])


def scale(run_dir: RunDir, engines: int) -> None:
    """Asks the run for this number of engines, and returns once it has the request."""
    run = read_overview(run_dir)
    if run is None or run.phase not in ("starting", "running") or not run.max_engines:
        raise InputError("only a run that is under way can be scaled; this one is starting or over")
    if engines > run.max_engines:
        raise InputError(
            f"this run has room for at most {run.max_engines} engines; "
            "docs/cluster.md says what limits it"
        )
    with contextlib.closing(ControlClient(run_dir.path)) as control:
        _request(control, m.Scale(engines), ANSWER_S)


def join(run: str, overrides: list[str]) -> None:
    """Adds an engine on this machine, until the run ends, a signal comes or it is drained."""
    for override in overrides:
        if not may_set_on_join(key := override.partition("=")[0]):
            raise InputError(f"{key} is set by the run; `join` cannot override it")
    with contextlib.closing(ControlClient(run)) as control, ForkServer() as fork_server:
        _RemoteWorker(control, fork_server, overrides).run()


def _request(control: ControlClient, message: m.Message, limit_s: float) -> m.Message:
    """Repeats a request until it is answered. A run that has ended answers "over"."""
    deadline = time.monotonic() + limit_s
    while not (answer := control.ask(message)):
        if control.run_has_ended:
            return m.WorkerState("over")
        if time.monotonic() > deadline:
            raise RunError(
                f"no answer from {control.key.address} in {limit_s:g} s: the run has ended, is out "
                "of reach (cluster.listen), or has another key"
            )
    return answer


def _worker_state(control: ControlClient, request: m.GetWorkerState, limit_s: float) -> str:
    answer = _request(control, request, limit_s)
    assert isinstance(answer, m.WorkerState)
    return answer.state


class _RemoteWorker:
    """Runs a rollout worker here for another command's run, and rejoins after a failure."""

    def __init__(self, control: ControlClient, server: ForkServer, overrides: list[str]) -> None:
        self._control, self._fork_server, self._overrides = control, server, overrides
        self._run_dir = RunDir(tempfile.mkdtemp(prefix="tailrace-join-"))
        self._run_dir.logs.mkdir()
        self._silence_s = ANSWER_S

    def run(self) -> None:
        restarts, progress = None, 0
        while isinstance(welcome := _request(self._control, m.Join(), self._silence_s), m.Welcome):
            recipe = welcome.run.recipe
            if recipe.policies:
                self._control.ask(m.GetWorkerState(welcome.index, welcome.incarnation, drain=True))
                raise InputError("a run with several policies cannot be joined; use `scale`")
            restarts = restarts or RestartPolicy(recipe.cluster.max_restarts)
            self._silence_s = 3 * recipe.cluster.heartbeat_timeout_s + ANSWER_S
            began = time.monotonic()
            outcome = self._serve(welcome, *self._local_plan(welcome))
            if isinstance(outcome, str):
                shutil.rmtree(self._run_dir.path)  # The logs stay only after a failure.
                drained = outcome == "drained"
                print_lines(["This engine is drained." if drained else "The run has ended."])
                return
            # A minute of work counts as progress.
            progress += time.monotonic() - began > 60
            if failure := restarts.verdict("engine", outcome, progress):
                raise failure
            print_lines([f"warning: {outcome}; joining again"])

    def _local_plan(self, welcome: m.Welcome) -> tuple[PolicyPlan, Sources]:
        """The run's plan with this host's files, devices and engine; and the user's code here."""
        plan, tree = welcome.run.lead, msgspec.to_builtins(welcome.run.recipe)
        tree["engine"] |= {"count": None, "urls": (), "sets": {}}
        engine_only = {
            "train": tree["train"] | {"ranks": 1, "shard_size": None, "context_parallel": 1},
            "weights": {"transport": "file"},
            "autoscale": {},
            "metrics": {},
            "cluster": {"threads": tree["cluster"]["threads"]},
        }
        if any(each.startswith("engine.kind") for each in self._overrides):
            tree["engine"] = {}
        if any(each.startswith("model.name") for each in self._overrides):
            tree["model"]["revision"] = None
        recipe = load_recipe(tree | engine_only, self._overrides)
        planned, sources = engine_plan(self._fork_server, recipe, scores=False)
        local = planned.lead
        for key, fingerprint in plan.fingerprints.items():
            if local.fingerprints.get(key, fingerprint) != fingerprint:
                raise InputError(f"{key} has other contents here than in the run")
        if len(local.engines) > 1 or (plan.sends_adapter and not local.sends_adapter):
            raise InputError("give one engine, which takes LoRA adapters if the run sends those")
        local = replace(
            local.with_engine(welcome.index, local.placement.engines[0]),
            recipe=replace(recipe, cluster=plan.recipe.cluster, weights=plan.recipe.weights),
            model=replace(local.model, dtype=plan.model.dtype),
            sends_adapter=plan.sends_adapter,
        )
        return local, sources

    def _serve(self, welcome: m.Welcome, plan: PolicyPlan, sources: Sources) -> str | TailraceError:
        """Runs the worker until it ends. Returns its last state, or the error that ended it."""
        key, index, incarnation = self._control.key, welcome.index, welcome.incarnation
        launch = Launch(
            RunPlan.of(plan),
            key.address,
            str(self._fork_server.scratch),
            str(self._run_dir.path),
            time.time(),
            incarnation=incarnation,
            key=key.key,
            remote=True,
            sources=sources,
        )
        launcher, role_id = LocalLauncher(self._fork_server), RoleId("rollout", index)
        launcher.start(role_id, launch)
        print_lines([f"Joining as engine {index}; logs in {self._run_dir.logs}. Ctrl-C drains it."])
        try:
            with catching_signals() as signals:
                while len(signals) < 2:
                    request = m.GetWorkerState(index, incarnation, drain=bool(signals))
                    state = _worker_state(self._control, request, self._silence_s)
                    if state == "unknown" and not signals:
                        return RunError("the run has restarted, or has dropped this engine")
                    if state != "working":
                        return "drained" if state == "unknown" else state
                    for _, error in launcher.faults(POLL_S, []):
                        return error
                raise Interrupted(signals[0])
        finally:
            launcher.kill(role_id)
