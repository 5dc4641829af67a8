"""`scale`, `join` and `drain`: changing the engines of a run that is under way."""

import contextlib
import shutil
import tempfile
import time

import msgspec
from msgspec.structs import replace

from tailrace.cluster.api import plan_as_remote
from tailrace.cluster.control import ControlClient
from tailrace.cluster.launch.local import ForkServer, LocalLauncher
from tailrace.cluster.signals import Interrupted, catching_signals
from tailrace.cluster.supervisor import RestartPolicy
from tailrace.core.errors import InputError, RunError, TailraceError
from tailrace.core.plan import Launch, PolicyPlan, RunPlan
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.monitoring.progress import read_overview
from tailrace.monitoring.terminal import print_lines
from tailrace.planning.fingerprints import sources_of

POLL_S = 0.2
ANSWER_S = 15.0
"""For a first answer. Later silences may be restarts, and may last longer."""
_LOCAL_KEYS = (
    *("engine.", "model.name", "model.device", "cluster.threads"),
    *("data.", "eval.sets.", "reward.", "agent.", "algorithm.filter"),
)


def drain(run: str, index: int) -> None:
    """Returns when the engine has handed on its rollouts and left."""
    with contextlib.closing(ControlClient(run)) as control:
        while (
            state := _state(_insist(control, m.GetWorkerState(index, drain=True), ANSWER_S))
        ) == "working":
            time.sleep(POLL_S)
    if state in ("unknown", "needed"):
        reason = (
            "does not exist" if state == "unknown" else "is the last that the run started itself"
        )
        raise InputError(f"engine {index} {reason}")
    print_lines([f"Engine {index} is drained." if state == "drained" else "The run has ended."])


def scale(run_dir: RunDir, engines: int) -> None:
    """Returns once the run has the request."""
    run = read_overview(run_dir)
    if run is None or run.phase not in ("starting", "running") or not run.max_engines:
        raise InputError("only a run that is under way can be scaled; this one is starting or over")
    if engines > run.max_engines:
        raise InputError(
            f"this run has room for at most {run.max_engines} engines; "
            "docs/cluster.md says what limits it"
        )
    with contextlib.closing(ControlClient(run_dir.path)) as control:
        _insist(control, m.Scale(engines), ANSWER_S)


def join(run: str, overrides: list[str]) -> None:
    """Serves the run until it ends, or until a signal or `drain` takes this engine out."""
    for override in overrides:
        if not override.startswith(_LOCAL_KEYS) or override.startswith(
            ("engine.count", "engine.sets")
        ):
            raise InputError(f"{override.partition('=')[0]} is the run's to set, not an engine's")
    with contextlib.closing(ControlClient(run)) as control, ForkServer() as forks:
        _Guest(control, forks, overrides).run()


def _insist(control: ControlClient, message: m.Message, limit_s: float) -> m.Message:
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


def _state(answer: m.Message) -> str:
    assert isinstance(answer, m.WorkerState)
    return answer.state


class _Guest:
    def __init__(self, control: ControlClient, forks: ForkServer, overrides: list[str]) -> None:
        self._control, self._forks, self._overrides = control, forks, overrides
        self._run_dir = RunDir(tempfile.mkdtemp(prefix="tailrace-join-"))
        self._run_dir.logs.mkdir()
        self._silence_s = ANSWER_S

    def run(self) -> None:
        patience, stays = None, 0
        while isinstance(welcome := _insist(self._control, m.Join(), self._silence_s), m.Welcome):
            recipe = welcome.run.recipe
            if recipe.policies:
                self._control.ask(m.GetWorkerState(welcome.index, welcome.incarnation, drain=True))
                raise InputError("a run with several policies cannot be joined; use `scale`")
            patience = patience or RestartPolicy(recipe.cluster.max_restarts)
            self._silence_s = 3 * recipe.cluster.heartbeat_timeout_s + ANSWER_S
            began = time.monotonic()
            outcome = self._serve(welcome, self._local_plan(welcome))
            if isinstance(outcome, str):
                shutil.rmtree(self._run_dir.path)  # The logs stay only after a failure.
                print_lines(
                    ["This engine is drained." if outcome == "drained" else "The run has ended."]
                )
                return
            # A minute of work counts as progress.
            stays += time.monotonic() - began > 60
            if failure := patience.verdict("engine", outcome, stays):
                raise failure
            print_lines([f"warning: {outcome}; joining again"])

    def _local_plan(self, welcome: m.Welcome) -> PolicyPlan:
        """The run's plan, with this host's files, devices and engine."""
        plan, tree = welcome.run.lead, msgspec.to_builtins(welcome.run.recipe)
        tree["engine"] |= {"count": None, "urls": (), "sets": {}}
        alone = {
            "train": tree["train"] | {"ranks": 1, "shard_size": None},
            "weights": {"transport": "file"},
            "autoscale": {},
            "metrics": {},
        }
        if any(each.startswith("engine.kind") for each in self._overrides):
            tree["engine"] = {}
        recipe = load_recipe(
            tree | alone | {"cluster": {"threads": tree["cluster"]["threads"]}}, self._overrides
        )
        here = plan_as_remote(self._forks, recipe).lead
        for key, fingerprint in plan.fingerprints.items():
            if here.fingerprints.get(key, fingerprint) != fingerprint:
                raise InputError(f"{key} has other contents here than in the run")
        if len(here.engines) > 1 or (plan.sends_adapter and not here.sends_adapter):
            raise InputError("give one engine, which takes LoRA adapters if the run sends those")
        return replace(
            here.with_engine(welcome.index, here.placement.engines[0]),
            recipe=replace(recipe, cluster=plan.recipe.cluster, weights=plan.recipe.weights),
            model=replace(here.model, dtype=plan.model.dtype),
            sends_adapter=plan.sends_adapter,
        )

    def _serve(self, welcome: m.Welcome, plan: PolicyPlan) -> str | TailraceError:
        key, place = self._control.key, ("rollout", welcome.index)
        scratch = str(self._forks.scratch)
        launch = Launch(
            RunPlan.of(plan),
            key.address,
            scratch,
            str(self._run_dir.path),
            time.time(),
            incarnation=welcome.incarnation,
            key=key.key,
            remote=True,
            sources=sources_of(plan.recipe),
        )
        launcher = LocalLauncher(self._forks)
        launcher.start(place, launch)
        print_lines(
            [f"Joining as engine {welcome.index}; logs in {self._run_dir.logs}. Ctrl-C drains it."]
        )
        try:
            with catching_signals() as signals:
                while len(signals) < 2:
                    asked = m.GetWorkerState(
                        welcome.index, welcome.incarnation, drain=bool(signals)
                    )
                    state = _state(_insist(self._control, asked, self._silence_s))
                    if state == "unknown" and not signals:
                        return RunError("the run has restarted, or has given this engine up")
                    if state != "working":
                        return "drained" if state == "unknown" else state
                    for _, error in launcher.faults(POLL_S, []):
                        return error
                raise Interrupted(signals[0])
        finally:
            launcher.kill(place)
