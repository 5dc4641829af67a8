"""Everything that is said on the bus. Each message goes to or comes from the coordinator."""

from msgspec import Struct

from tailrace.core.metrics import EvalMetrics, RoleProcess, Status, UpdateMetrics
from tailrace.core.records import (
    Group,
    Outcome,
    Payload,
    Probe,
    Score,
    Segment,
    WeightLayout,
    WeightUpdate,
)


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


# Rollout workers


class WorkerReady(Message, frozen=True):
    """The worker's engine can run `slots` groups at once, and takes `ranks` of a broadcast."""

    slots: int
    processes: list[RoleProcess]
    ranks: int = 1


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


class Scored(Write, frozen=True):
    episode: int
    outcome: Outcome


class Abandon(Write, frozen=True):
    """The worker has stopped work on a group; with `retry`, another attempt may succeed."""

    reason: str
    detail: str
    retry: bool


class Evaluate(Message, frozen=True):
    version: int
    sets: tuple[str, ...]


class Evaluated(Message, frozen=True):
    metrics: EvalMetrics
    failed: list[Score]


class Load(Message, frozen=True):
    """A worker's periodic report."""

    running: int
    queued: int
    scoring: int
    work_done: int
    """Rises with every decode step and every scored sample."""
    eval_tokens: int


# The reference policy


class Refer(Message, frozen=True):
    """The answer to its `Pull`: whole groups whose reference log-probabilities are wanted."""

    groups: list[Group]


class Referred(Message, frozen=True):
    """One array for each trajectory of the group, in order."""

    group: int
    logprobs: list[Payload]


# The trainer


class Pull(Message, frozen=True):
    """A stage is free. The trainer is answered by one `Lease`, `Export` or, at first, `Stage`."""


class Lease(Message, frozen=True):
    """Groups for the step that starts from `version`; `last` closes the step."""

    version: int
    groups: list[Group]
    last: bool


class Working(Message, frozen=True):
    """A micro-batch is done, so a long step is no stall."""


class Commit(Message, frozen=True):
    """The step is done. It is answered by `Stage`."""

    metrics: UpdateMetrics


class Stage(Message, frozen=True):
    """Copy the weights to the staging buffer, which is free, if they are `wanted`."""

    wanted: bool


class Staged(Message, frozen=True):
    """The staging buffer, which can be mapped at `path`, holds this version."""

    version: int
    path: str
    layout: WeightLayout
    probe: Probe | None = None


class Export(Message, frozen=True):
    """Write the weights and stop. Unless they are the `final` ones, it may come in mid-step."""

    final: bool


class Exported(Message, frozen=True):
    pass


# Weights


class SenderReady(Message, frozen=True):
    pass


class Send(Message, frozen=True):
    """Deliver the staged version to these engines, each with its number of ranks."""

    staged: Staged
    engines: dict[int, int]


class Fetch(Message, frozen=True):
    """From the sender, passed on to the engine's worker: the version can be received now."""

    engine: int
    update: WeightUpdate


class Sent(Message, frozen=True):
    """One `Send` no longer needs the staging buffer."""


class Fetched(Message, frozen=True):
    version: int


class Switch(Message, frozen=True):
    version: int


class Switched(Message, frozen=True):
    version: int


# The command


class Watch(Message, frozen=True):
    """Asks for one `Report`."""


class Report(Message, frozen=True):
    status: Status


class Stop(Message, frozen=True):
    """End the run early, keeping the weights."""
