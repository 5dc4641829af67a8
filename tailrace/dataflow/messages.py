"""Everything that is said on the bus. Each message goes to or comes from the coordinator."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from msgspec import Struct

from tailrace.core.metrics import EvalMetrics, RoleProcess, RunStatus, UpdateMetrics
from tailrace.core.plan import RunPlan
from tailrace.core.records import (
    Exchange,
    Group,
    Outcome,
    Payload,
    Probe,
    Rejection,
    Score,
    Segment,
    WeightLayout,
    WeightUpdate,
    Wire,
)

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)


class Message(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """The base of all messages. A subclass can cross the bus as soon as it is declared."""


def handles(*kinds: type[Message]) -> Callable[[H], H]:
    """Marks a method as the one that deals with these kinds of message."""

    def mark(method: H) -> H:
        vars(method)["handles"] = kinds
        return method

    return mark


def handlers_of(*receivers: object) -> dict[type[Message], Handler]:
    """The marked methods of these objects, by the kind of message."""
    return {
        kind: getattr(receiver, name)
        for receiver in receivers
        for name, method in vars(type(receiver)).items()
        for kind in getattr(method, "handles", ())
    }


# Rollout workers


class WorkerReady(Message, frozen=True):
    """The worker's engine can run `slots` groups at once, and takes `ranks` of a broadcast."""

    slots: int
    processes: list[RoleProcess]
    version: int | None
    wire: Wire | None
    """None takes files."""
    ranks: int


class Gap(Message, frozen=True):
    """From the bus itself: a message of this peer was lost."""


class Assign(Message, frozen=True):
    """Generate what is missing of this group."""

    group: Group
    attempt: int


class Write(Message, frozen=True):
    """A worker's word on a group. It counts only while `attempt` is the current one."""

    group: int
    attempt: int


class Begin(Write, frozen=True):
    episode: int
    trajectory: int
    policy: str
    prompt: Payload


class Append(Write, frozen=True):
    episode: int
    trajectory: int
    segment: Segment


class Retract(Write, frozen=True):
    """Only the first `kept` segments of a trajectory have led to the episode's reward."""

    episode: int
    trajectory: int
    kept: int


class Called(Write, frozen=True):
    """A tool has answered."""

    episode: int
    key: str
    result: str


class Scored(Write, frozen=True):
    episode: int
    outcome: Outcome
    veto: Rejection | None = None
    """With a group's last episode, from the user's own filter."""


class Abandon(Write, frozen=True):
    """The worker has stopped work on a group; with `retry`, another attempt may succeed."""

    reason: str
    detail: str
    retry: bool


class Recall(Message, frozen=True):
    """Store what there is of this group, and hand it back."""

    group: int
    attempt: int


class Returned(Write, frozen=True):
    """The answer to `Recall`."""


class Leave(Message, frozen=True):
    """A signal has asked the worker to end, and it has sent all that it had."""


class Evaluate(Message, frozen=True):
    version: int
    sets: tuple[str, ...]


class Evaluated(Message, frozen=True):
    metrics: EvalMetrics
    failed: list[Score]
    samples: list[Payload]


class Heartbeat(Message, frozen=True):
    """A worker's heartbeat. It is answered by `Ack`, which shows if an order was lost."""

    running: int
    queued: int
    scoring: int
    work_done: int
    """Rises whenever the engine makes tokens."""
    scored: int
    eval_tokens: int
    """Since the previous report."""
    paused_s: float
    acting: int
    """Agents' episodes that are under way."""
    slots: int
    """As in `WorkerReady`, for now; 0 changes nothing."""
    crowded: int
    """How many sequences run, if more wait only because the KV cache is full."""


class Ack(Message, frozen=True):
    pass


# Stages


class StageTask(Message, frozen=True):
    """Work for a stage: a whole group, or the exchanges that one part of the reward is to score."""

    stage: str
    ticket: int
    group: Group | None = None
    part: str = ""
    exchanges: list[Exchange] = []


class StageBatch(Message, frozen=True):
    """The answer to a stage's `Pull`."""

    tasks: list[StageTask]


class StageResult(Message, frozen=True):
    """What a stage made of the task with this ticket."""

    ticket: int
    columns: dict[str, list[Payload]] = {}
    """For each column, an array for each trajectory of the group."""
    scores: list[Score] = []
    """One for each exchange."""


# The trainer


class Pull(Message, frozen=True):
    """A stage is free. The trainer is answered by a `Lease` or another order."""


class Lease(Message, frozen=True):
    """Groups for the step that starts from `version`; `last` closes the step."""

    version: int
    groups: list[Group]
    last: bool
    replays: list[Group]


class Working(Message, frozen=True):
    """The role is busy, and so neither stalled nor lost."""


class Commit(Message, frozen=True):
    """The step is done. It is answered by `StageWeights`, and a `Pull` follows."""

    metrics: UpdateMetrics


class StageWeights(Message, frozen=True):
    """Copy the weights to the staging buffer, which is free, if they are `wanted`."""

    wanted: bool
    probe: bool = False
    """An engine that has joined needs a probe, though the plan has none that does."""


class Staged(Message, frozen=True):
    """The staging buffer, which can be mapped at `path`, holds this version."""

    version: int
    path: str
    layout: WeightLayout
    probe: Probe | None


class Export(Message, frozen=True):
    """Write the weights, as the `final` ones or as an export. Nothing is trained after it."""

    final: bool


class Halt(Message, frozen=True):
    """Abandon the step, if there is one, and answer `Halted`. It may come at any time."""


class Halted(Message, frozen=True):
    pass


class Save(Message, frozen=True):
    """Write a checkpoint of `version` in the background. Rank 0 chooses the `folder`."""

    version: int
    healthy: bool
    """Training has got further since the last checkpoint, and shows no trouble."""
    folder: str = ""


class ReadState(Message, frozen=True):
    """From the thread that writes a checkpoint, for the next `Part` of the encoded snapshot."""


class Saved(Message, frozen=True):
    """From the thread that wrote it."""

    failure: str = ""


class Exported(Message, frozen=True):
    pass


# Weights


class SenderReady(Message, frozen=True):
    pass


class Send(Message, frozen=True):
    """Deliver the staged version to these engines, each with its number of ranks."""

    staged: Staged
    wire: Wire | None
    engines: dict[int, int]
    incarnations: list[str]
    """A group can be used again only if they are the same."""


class Fetch(Message, frozen=True):
    """From the sender, passed on to the engine's worker: the version can be received now."""

    engine: int
    update: WeightUpdate


class Sent(Message, frozen=True):
    """One `Send` no longer needs the staging buffer."""


class Fetched(Message, frozen=True):
    version: int


class FetchFailed(Message, frozen=True):
    """The engine still serves what it did."""

    cause: str


class Read(Message, frozen=True):
    """From a worker on another host, which is answered by `Part`. No name asks for the names."""

    version: int
    name: str = ""
    offset: int = 0


class Part(Message, frozen=True):
    """It is empty at the end of a file."""

    data: bytes


class Switch(Message, frozen=True):
    version: int


class Switched(Message, frozen=True):
    version: int


# The command


class Watch(Message, frozen=True):
    """Asks for one `Report`."""


class Report(Message, frozen=True):
    status: RunStatus


class Stop(Message, frozen=True):
    """End the run early with a checkpoint, and with `export` the weights too."""

    export: bool = True


class Replace(Message, frozen=True):
    """Forget this role, and listen for the one of this life."""

    role: str
    index: int
    incarnation: str


class StartWithout(Message, frozen=True):
    """Begin without this engine, which may come later."""

    engine: int


class Join(Message, frozen=True):
    """Asks for a place for one more worker. It is answered by `Welcome`."""


class Welcome(Message, frozen=True):
    run: RunPlan
    index: int
    incarnation: str


class Scale(Message, frozen=True):
    """Asks the run's command for so many engines. It is answered by `Ack`."""

    engines: int


class GetWorkerState(Message, frozen=True):
    """Asks how a worker stands, of that life if one is given; with `drain`, that it be drained."""

    index: int
    incarnation: str | None = None
    drain: bool = False


class WorkerState(Message, frozen=True):
    state: Literal["working", "needed", "drained", "unknown", "over"]
    """The run's last own engine is "needed", and is not drained."""
