"""Every message on the bus. "From X" is sent by X to the coordinator, and "To X" the other way."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from msgspec import Struct

from tailrace.core import records, updates
from tailrace.core.metrics import EvalMetrics, RoleProcess, RunStatus, UpdateMetrics
from tailrace.core.plan import RunPlan

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)


class Message(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """The base of all messages. A subclass can cross the bus as soon as it is declared."""


def handles(*kinds: type[Message]) -> Callable[[H], H]:
    """Marks the method for these messages. In the coordinator, False from it means no progress."""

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


class Gap(Message, frozen=True):
    """From the bus itself, on behalf of a peer: a message was lost, so it is given up."""


class Ack(Message, frozen=True):
    """To whoever sent a `Heartbeat` or `Scale`. It reveals if an earlier message was lost."""


class Working(Message, frozen=True):
    """From the trainer or a keepalive thread: the role is busy, so neither stalled nor lost."""


# Rollout workers


class WorkerReady(Message, frozen=True):
    """From a worker: its engine has started. `weights/transport.py` explains how it is updated."""

    slots: int  # How many groups it can run at once.
    processes: list[RoleProcess]
    version: int | None  # The one that it serves; None if it must be sent one first.
    audience: str | None  # Engines with the same one receive together. None reads files.
    ranks: int  # How many of its processes join a broadcast.
    has_spare_buffer: bool = True  # False if receiving a version already serves it.


class Heartbeat(Message, frozen=True):
    """From a worker, several times a second: its load, which also shows that it makes progress."""

    running: int  # Requests that the engine is decoding.
    queued: int  # Requests that wait in the engine.
    scoring: int  # Episodes that wait for a reward.
    work_done: int  # Rises whenever the engine makes tokens.
    scored: int  # Episodes scored so far.
    eval_tokens: int  # Tokens made for evaluations since the last heartbeat.
    paused_s: float  # How long, in all, updates have paused the engine.
    acting: int  # Agents' episodes that are under way.
    slots: int  # The current value of `WorkerReady.slots`; 0 changes nothing.
    cache_limit: int  # How many sequences run, if the KV cache has no room for more; else 0.
    accepted_draft_tokens: int = 0  # In all.


class Assign(Message, frozen=True):
    """To a worker: generate and score what this group still lacks."""

    group: records.Group
    attempt: int


class Write(Message, frozen=True):
    """The base of a worker's changes to a stored group. Only the current `attempt` may write."""

    group: int
    attempt: int


class Begin(Write, frozen=True):
    """From a worker: a trajectory of an episode starts, with this prompt."""

    episode: int
    trajectory: int
    policy: str
    prompt: records.Payload
    images: tuple[records.ImageRef, ...] = ()


class Append(Write, frozen=True):
    """From a worker: the next tokens of a trajectory, stored so that they survive the worker."""

    episode: int
    trajectory: int
    segment: records.Segment


class Appends(Message, frozen=True):
    """From a worker: a batch of `Append`s, of any groups. The bus makes it; see `Channel`."""

    rows: list[records.SegmentRow]


class Retract(Write, frozen=True):
    """From a worker: drop all but the first `kept` segments, since a rerun did not use the rest."""

    episode: int
    trajectory: int
    kept: int


class Called(Write, frozen=True):
    """From a worker: a tool's result, to be stored so that a rerun need not call the tool again."""

    episode: int
    key: str
    result: records.ToolResult


class Scored(Write, frozen=True):
    """From a worker: an episode has ended, with this reward."""

    episode: int
    outcome: records.Outcome
    veto: records.Rejection | None = None  # From a custom filter, with the group's last episode.


class Abandon(Write, frozen=True):
    """From a worker: it has given up a group. With `retry`, another attempt may succeed."""

    reason: str
    detail: str
    retry: bool


class Recall(Message, frozen=True):
    """To a worker: stop this group and send the tokens that it has, so that it can be moved."""

    group: int
    attempt: int


class Returned(Write, frozen=True):
    """From a worker, in answer to `Recall`: all of the group's tokens have been sent."""


class Flush(Message, frozen=True):
    """To a worker whose engine serves `version`: send all older tokens, since a window is due."""

    version: int


class Flushed(Message, frozen=True):
    """From a worker, in answer to `Flush`: it will send no more tokens from before `version`."""

    version: int


class ImageFile(Message, frozen=True):
    """From a remote worker: a new image, before any message names it. To one: a stored image."""

    name: str
    data: bytes


class ReadImage(Message, frozen=True):
    """From a remote worker: asks for the `ImageFile` that a stored result of a tool names."""

    name: str


class Leave(Message, frozen=True):
    """From a worker: a signal has asked it to end, and it has sent all that it had."""


class Evaluate(Message, frozen=True):
    """To a worker: evaluate the version that its engine serves on these evaluation sets."""

    version: int
    sets: tuple[str, ...]


class Evaluated(Message, frozen=True):
    """From a worker: the result on one evaluation set, with the scores whose reward failed."""

    metrics: EvalMetrics
    failed: list[records.Score]
    samples: list[records.Payload]


# The trainer, and stages such as the reference policy and the reward models


class Pull(Message, frozen=True):
    """From the trainer or a stage: it is free, and waits for work or another order."""


class StageTask(Message, frozen=True):
    """Work for a stage: a whole group or, from a worker, exchanges for a part of the reward."""

    stage: str
    ticket: int
    group: records.Group | None = None
    part: str = ""
    exchanges: list[records.Exchange] = []


class StageBatch(Message, frozen=True):
    """To a stage, in answer to its `Pull`: the tasks to do next."""

    tasks: list[StageTask]


class StageResult(Message, frozen=True):
    """From a stage: the result of one task. It is passed on if a worker sent the task."""

    ticket: int
    columns: dict[str, list[records.Payload]] = {}  # By column, an array for each trajectory.
    scores: list[records.Score] = []  # One for each exchange.


class Lease(Message, frozen=True):
    """To the trainer: groups for the step that starts from `version`. `last` completes the step.

    A group may be a window, in which an episode without an outcome is unfinished.
    """

    version: int
    groups: list[records.Group]
    last: bool
    replays: list[records.Group]


class Commit(Message, frozen=True):
    """From the trainer: the optimizer has stepped. It is answered by `StageWeights`."""

    metrics: UpdateMetrics


class StageWeights(Message, frozen=True):
    """To the trainer: if the weights are `wanted`, the staging buffer is free; copy them there."""

    wanted: bool
    probe: bool = False  # A server has yet to be verified.
    stream: bool = False  # Engines are ready, so pass the weights on as they are gathered.
    keep: bool = True  # Leave all of them in the staging buffer too.


class Staged(Message, frozen=True):
    """From the trainer: the staging buffer, which can be mapped at `path`, holds this version."""

    version: int
    path: str
    layout: updates.WeightLayout
    probe: updates.Probe | None
    checksum: int = 0


class Stream(Struct, frozen=True):
    """Where the sender finds a version while it is gathered; see `weights/staging.py`."""

    ring: str
    pipes: str


class Streaming(Message, frozen=True):
    """From the trainer: it begins to gather. `staged` follows on its own, with its checksum."""

    staged: Staged
    stream: Stream


class Save(Message, frozen=True):
    """To the trainer: write a checkpoint of `version` in the background."""

    version: int
    healthy: bool  # Training has got further since the last checkpoint, and shows no trouble.
    folder: str = ""  # Rank 0 fills it in for the other ranks.


class ReadState(Message, frozen=True):
    """From the trainer's checkpoint thread: asks for the next `Part` of the coordinator's state."""


class Saved(Message, frozen=True):
    """From the trainer's checkpoint thread: the checkpoint is written, or else why it is not."""

    failure: str = ""
    held_s: float = 0.0  # How long the trainer waited for the copy to the host.


class Export(Message, frozen=True):
    """To the trainer, when training is over: write the weights, as `final` or as an export."""

    final: bool


class Exported(Message, frozen=True):
    """From the trainer, in answer to `Export`: the weights are written."""


class Halt(Message, frozen=True):
    """To the trainer, at any time: the run is stopping, so abandon the step if there is one."""


class Halted(Message, frozen=True):
    """From the trainer, in answer to `Halt`: it can now save and export."""


# Weight updates, in the order in which they happen


class SenderReady(Message, frozen=True):
    """From the sender: it has started, and can be given a `Send`."""

    streams: bool = False  # It can send a version while the trainer gathers it.


class Send(Message, frozen=True):
    """To the sender: deliver the staged version to these engines, which are of one audience."""

    staged: Staged
    audience: str | None
    engines: dict[int, int]  # Each engine's number of ranks.
    incarnations: dict[int, str]  # An engine that was replaced needs a new broadcast group.
    stream: Stream | None = None


class Fetch(Message, frozen=True):
    """From the sender, and passed on to the engine's worker: receive this version now."""

    engine: int
    update: updates.WeightUpdate


class Read(Message, frozen=True):
    """From a remote worker: asks for a `Part` of a version's file; without a name, the names."""

    version: int
    name: str = ""
    offset: int = 0


class Part(Message, frozen=True):
    """To whoever sent a `Read` or a `ReadState`: the next bytes, or none at the end."""

    data: bytes


class Sent(Message, frozen=True):
    """From the sender: the oldest `Send` no longer needs the staging buffer."""


class Fetched(Message, frozen=True):
    """From a worker: its engine has received and verified this version, and can switch to it."""

    version: int


class FetchFailed(Message, frozen=True):
    """From a worker: the version did not arrive whole. The engine still serves the one before."""

    cause: str


class Switch(Message, frozen=True):
    """To a worker: serve the fetched version from now on."""

    version: int


class Switched(Message, frozen=True):
    """From a worker: its engine serves this version, so new groups get a later deadline."""

    version: int


# Colocation


class Sleep(Message, frozen=True):
    """To the trainer or a worker: its turn is over, so free the GPUs' memory."""


class Asleep(Message, frozen=True):
    """From the trainer or a worker: it has left the GPUs. A new worker begins with this."""


class Wake(Message, frozen=True):
    """To a worker: its engine may take the GPUs. It generates once it serves this version."""

    version: int


def needs_device(order: Message | None) -> bool:
    """Whether a colocated trainer must have its turn for this order. It only keeps early leases."""
    return (
        order.last if isinstance(order, Lease) else isinstance(order, StageWeights | Save | Export)
    )


# The supervisor, and commands such as `tailrace join`


class Watch(Message, frozen=True):
    """From the supervisor: asks for one `Report`."""


class Report(Message, frozen=True):
    """To the supervisor: the run's status, which it displays, and by which it replaces roles."""

    status: RunStatus


class Stop(Message, frozen=True):
    """From the supervisor: end the run early with a checkpoint; with `export`, the weights too."""

    export: bool = True


class Replace(Message, frozen=True):
    """From the supervisor: forget this role's process, and expect the one of this incarnation."""

    role: str
    index: int
    incarnation: str


class StartWithout(Message, frozen=True):
    """From the supervisor: begin the run without this engine, which may come later."""

    engine: int


class Join(Message, frozen=True):
    """From the supervisor or `tailrace join`: asks for an index for one more worker."""


class Welcome(Message, frozen=True):
    """To whoever sent a `Join`: what it needs to start the new worker."""

    run: RunPlan
    index: int
    incarnation: str


class Scale(Message, frozen=True):
    """From `tailrace scale`, and passed to the supervisor in a `Report`: run this many engines."""

    engines: int


class GetWorkerState(Message, frozen=True):
    """From the supervisor or a command: asks for a `WorkerState`, and may ask for a drain."""

    index: int
    incarnation: str | None = None  # None means whichever is the current one.
    drain: bool = False


class WorkerState(Message, frozen=True):
    """To whoever asked. The last that remains of the planned engines is "needed": it stays."""

    state: Literal["working", "needed", "drained", "unknown", "over"]
