"""The records that a run passes around: rollouts and their scores.

A group is the episodes of one prompt. An episode is one attempt at the prompt, and holds one or
more trajectories. A trajectory is a prompt and the segments that follow it. A segment is a run of
tokens that one version of the policy sampled, or that the environment supplied. Version `s` is the
weights after `s` steps.

Checkpoints store these records by their field names, and leave out many that have their default.
So renaming a field, or changing its default, needs a migration.
"""

import re
import secrets
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

DEFAULT_POLICY = "policy"
"""The name of the policy that a recipe's top-level sections describe."""

Prompt = str | list[dict[str, Any]]
"""Plain text, or chat messages."""
ToolResult = str | list[str]
"""A tool's text or, if it gave images too, texts and images' names in turn."""
FailureKind = Literal["error", "timeout", "crash"]
StopReason = Literal[
    "stop", "stop_string", "length", "max_turns", "max_tokens", "context", "timeout", "error"
]
Wire = Literal["flat", "sglang", "vllm"]
"""A protocol for broadcasting weights: Tailrace's own, or an inference server's."""


class Payload:
    """An array of 4-byte numbers that crosses the bus as raw bytes, unread on the way."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def of_ids(cls, ids: Sequence[int]) -> "Payload":
        return cls(array("i", ids).tobytes())

    @classmethod
    def of_floats(cls, values: Sequence[float]) -> "Payload":
        return cls(array("f", values).tobytes())

    @classmethod
    def of_json(cls, data: bytes) -> "Payload":
        return cls(data + b" " * (-len(data) % 4))

    def ids(self) -> list[int]:
        return array("i", self.data).tolist()

    def floats(self) -> list[float]:
        return array("f", self.data).tolist()

    def __len__(self) -> int:
        return len(self.data) // 4

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Payload) and self.data == other.data


class ImageRef(Struct, frozen=True):
    """An image within a sequence of ids. Its pixels are in a file, which all samples share."""

    name: str
    """The file's name in the folder of images, made from a hash of its content."""
    start: int
    stop: int
    """`ids[start:stop]` runs from the image's first placeholder token to its last, counted from
    the start of the prompt. A placeholder outside every image is an ordinary token."""


def image_size(name: str) -> tuple[int, int]:
    """The width and height of a stored image, which its name has after the hash."""
    width, height = name.partition("-")[2].partition(".")[0].split("x")
    return int(width), int(height)


_SECRET = secrets.token_hex(12)
IMAGE_MARK = re.compile(rf"\[image {_SECRET} ([\w.-]+)\]")
"""Within Tailrace a message's content is text, and this stands for an image in it. No mark is
shown to a model or a tool, so neither can write one. Its `split` gives texts and names in turn."""


def image_mark(name: str) -> str:
    return f"[image {_SECRET} {name}]"


def as_parts(text: str, image_part: Callable[[str], Any]) -> str | list[Any]:
    """Text with marks as a list of parts. `image_part` makes that of an image from its name."""
    if len(pieces := IMAGE_MARK.split(text)) == 1:
        return text
    filled = ((n % 2, each) for n, each in enumerate(pieces) if each)
    return [image_part(e) if is_name else {"type": "text", "text": e} for is_name, e in filled]


class Segment(Struct, frozen=True, gc=False, omit_defaults=True):
    """A run of tokens from one source: one version of the policy, or the environment.

    It holds the bytes of its two arrays itself, so that msgspec reads and writes the commonest
    record without calling Python.
    """

    sequence: int
    """Its index in the trajectory."""
    version: int | None
    """The version that sampled it. None marks context, which is read but not trained."""
    raw_tokens: bytes = field(name="tokens")
    raw_logprobs: bytes | None = field(name="logprobs")
    """Each token's log-probability as it was sampled. Context has none, and no columns."""
    columns: dict[str, Payload] = {}
    """Further values for each token, by the name of their `Column`."""
    images: tuple[ImageRef, ...] = ()
    """Those among its tokens. Only context has any."""

    @classmethod
    def of(
        cls,
        sequence: int,
        version: int | None,
        ids: Sequence[int],
        logprobs: Sequence[float] | None,
        columns: dict[str, Payload] | None = None,
        images: tuple[ImageRef, ...] = (),
    ) -> "Segment":
        floats = None if logprobs is None else Payload.of_floats(logprobs).data
        return cls(sequence, version, Payload.of_ids(ids).data, floats, columns or {}, images)

    @property
    def length(self) -> int:
        return len(self.raw_tokens) // 4

    @property
    def tokens(self) -> Payload:
        return Payload(self.raw_tokens)

    @property
    def logprobs(self) -> Payload | None:
        return None if self.raw_logprobs is None else Payload(self.raw_logprobs)


SegmentRow = tuple[int, int, int, int, int, int, bytes, bytes]
"""A policy's segment without columns, as it is sent in a batch: the group, attempt, episode and
trajectory that it belongs to, and then its sequence, version, tokens and log-probabilities."""


class Trajectory(Struct, gc=False, omit_defaults=True):
    """One training sequence: a prompt and the segments appended to it."""

    policy: str
    prompt: Payload
    segments: list[Segment] = []
    retracted: dict[int, int] | None = None
    """By version, how many of the policy's tokens `retract` has taken out."""
    images: tuple[ImageRef, ...] = ()
    """Those in the prompt."""
    trained: int = 0
    """How many of the policy's tokens, from the first on, earlier steps have trained in windows."""

    def all_images(self) -> tuple[ImageRef, ...]:
        return (*self.images, *(image for each in self.segments for image in each.images))

    @property
    def sampled(self) -> int:
        """How many of its tokens the policy sampled."""
        return sum(each.length for each in self.segments if each.version is not None)

    def set_column(self, name: str, values: Payload) -> None:
        """Splits the values for all of the policy's tokens among its segments."""
        token_bytes, end = len(values.data) // max(1, self.sampled), 0
        for index, segment in enumerate(self.segments):
            if segment.version is not None:
                start, end = end, end + token_bytes * segment.length
                columns = segment.columns | {name: Payload(values.data[start:end])}
                self.segments[index] = replace(segment, columns=columns)

    def column(self, name: str) -> Payload:
        """The values for all of the policy's tokens."""
        return Payload(b"".join(e.columns[name].data for e in self.segments if name in e.columns))

    def retract(self, kept: int) -> None:
        """Keeps only the first `kept` segments, when a rerun of the episode took another path."""
        counts = self.retracted = dict(self.retracted or {})
        for segment in self.segments[kept:]:
            if segment.version is not None:
                counts[segment.version] = counts.get(segment.version, 0) + segment.length
        del self.segments[kept:]
        self.trained = min(self.trained, self.sampled)

    def untrained(self) -> Iterator[tuple[int, int]]:
        """The version and length of each run of the policy's tokens after the `trained` ones."""
        skip = self.trained
        for segment in self.segments:
            if segment.version is not None:
                if (count := segment.length - skip) > 0:
                    yield segment.version, count
                skip = max(0, -count)

    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens.ids()]

    def logprobs(self) -> list[float | None]:
        values: list[float | None] = []
        for segment in self.segments:
            known = segment.logprobs
            values += [None] * segment.length if known is None else known.floats()
        return values

    def versions(self) -> list[int | None]:
        return [segment.version for segment in self.segments for _ in range(segment.length)]


class Score(Struct, frozen=True, gc=False, omit_defaults=True):
    """A sample's reward with its other fields, or the reason why scoring failed."""

    reward: float | None
    extras: dict[str, float] = {}
    failure: FailureKind | None = None
    detail: str = ""
    notes: dict[str, str] = {}
    """The fields that are not numbers."""
    traceback: str = ""

    def fields(self) -> dict[str, Any]:
        """The score as a reward function would return it, with "reward" first."""
        reward = {"reward": self.reward}
        return reward | self.extras | self.notes | reward


class Rejection(Struct, frozen=True):
    """Why a scored group is not trained."""

    reason: str
    detail: str


class Exchange(Struct, frozen=True):
    """The parts of a sample that a reward model reads."""

    prompt: str
    answer: str
    messages: str
    """The whole conversation, as JSON."""


class Passage(Struct, frozen=True):
    """A run of an answer's tokens from one version, as text."""

    text: str
    version: int | None
    tokens: int


class Example(Struct, frozen=True):
    """The start of a sample, to show on the terminal."""

    prompt: str
    text: str
    reward: float | None


class Outcome(Struct, frozen=True, gc=False, omit_defaults=True):
    """How an episode ended."""

    score: Score
    finished: bool
    example: Example | None = None
    stop_reason: StopReason = "stop"
    source: str | None = None
    turns: int = 1
    events: dict[str, int] = {}
    readable: Payload | None = None
    """A `SampleLine` as JSON, for the few episodes that may be written out."""


class EpisodeRecord(Struct, gc=False, omit_defaults=True):
    """All that is stored of one attempt at a prompt. It has an outcome once it is scored."""

    trajectories: list[Trajectory] = []
    outcome: Outcome | None = None
    results: dict[str, ToolResult] = {}
    """What its tools have answered, by call, so that a restart need not call them again."""
    use: Literal["train", "baseline", "spare"] = "train"
    """Only "train" is trained. A "baseline" is decoded greedily, for the advantage `remax`; a
    "spare" was scored and then left out."""
    masked_tokens: int = 0
    """How many of the policy's tokens were too old to train, and have become context."""
    settled: bool = False
    """Whether it was scored before a window took it, so that no later step needs it."""

    @property
    def reward(self) -> float | None:
        """The reward to train on; None if the episode is unscored or is not trained."""
        return self.outcome.score.reward if self.outcome and self.use == "train" else None

    @property
    def length(self) -> int:
        """How many tokens the policies sampled."""
        return self.masked_tokens + sum(count for _, count in self.sampled())

    def sampled(self, policy: str | None = None) -> Iterator[tuple[int, int]]:
        """The version and length of each segment that `policy` sampled, or that any did."""
        trajectories = (each for each in self.trajectories if policy in (None, each.policy))
        for segment in (each for t in trajectories for each in t.segments):
            if segment.version is not None:
                yield segment.version, segment.length


class Window(Struct, frozen=True):
    """The tokens of a group that one step trained, before the step that took the group itself."""

    step: int
    tokens_by_version: dict[int, int]


class Group(Struct):
    """The episodes of one prompt. Ids count up from 0 in the order of admission."""

    id: int
    row: int
    episodes: list[EpisodeRecord]
    engine: int = 0
    """The engine that it was last assigned to."""
    value: float | None = None
    """Its prompt's running mean reward, from before this group."""
    windows: list[Window] = []

    def sampled(self) -> Iterator[tuple[EpisodeRecord, int, int]]:
        """The episode, version and length of each segment that a policy made."""
        return ((episode, *each) for episode in self.episodes for each in episode.sampled())

    def trajectories(self) -> list[Trajectory]:
        return [each for episode in self.episodes for each in episode.trajectories]

    def trained_tokens(self) -> int:
        return sum(count for episode, _, count in self.sampled() if episode.reward is not None)

    def newest_version(self) -> int:
        """The version of the latest token that could be trained."""
        return max((v for episode, v, _ in self.sampled() if episode.reward is not None), default=0)

    def sampled_rewards(self) -> list[float]:
        """The rewards of all but the baseline, including the spare episodes."""
        outcomes = (each.outcome for each in self.episodes if each.use != "baseline")
        return [o.score.reward for o in outcomes if o and o.score.reward is not None]


class Sample(Struct, frozen=True):
    """What a reward function is given."""

    text: str
    """The answer, without special tokens; the last answer if there were several turns."""
    tokens: list[int]
    """The generated ids, the end token included."""
    finished: bool
    """Whether the episode ended by itself, not at a limit."""
    row: dict[str, Any]
    """The row of the data, with its values as stored."""
    messages: list[dict[str, Any]] = []
    """The whole conversation, from the prompt to the last answer."""
    stop_reason: StopReason = "stop"
    info: dict[str, Any] = {}
    """What the episode has put in its own `info`."""
    answer: Any = None
    """The right answer, from whichever column has it."""
    source: str | None = None
    """The row's `data_source`."""
    prompt: Prompt = ""
    """The prompt after the recipe's template and system prompt were applied."""
    prompt_ids: list[int] = []
    prompt_text: str = ""
    """Those ids as text, with the chat template's tokens."""
    turns: int = 1
    """How many answers the model gave."""
    transcript: str | None = None
    """With several turns: all that followed the prompt, as text without special tokens."""
    version: int = 0
    """The newest version of the policy that made one of its tokens."""
    steps: int = 0
    """How many steps the run is planned to have."""
    steps_per_epoch: float = 1.0
    """How many steps take as many prompts as the training data has rows."""
    raw_text: str | None = None
    """`text` with its special tokens, the end token aside, if it has any."""
    environment: Any = None
    """With `agent.environment_factory`: a copy of the episode's environment, as it ended."""


class Sampling(Struct, frozen=True):
    """How tokens are drawn. Temperature 0 is greedy; `top_k` 0 is no limit."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
