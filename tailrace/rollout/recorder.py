"""Generating an episode's answers and recording them, so that nothing interrupts the episode.

When the weights change, the engine stamps later tokens with the new version, or ends the request as
"interrupted". `Generator.complete` then asks again with the tokens so far, and starts a new segment
at the change. Each segment is sent to the coordinator.

When a worker is lost or a group is moved, another worker gets the stored record and runs the
episode from its start. `EpisodeRecorder` answers from the record up to the last stored token, and
only then generates.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from tailrace.core.columns import KEPT, Column
from tailrace.core.plan import derive_seed
from tailrace.core.records import (
    EpisodeRecord,
    ImageRef,
    Payload,
    Sampling,
    Segment,
    StopReason,
    ToolResult,
    Trajectory,
)
from tailrace.dataflow import messages as m
from tailrace.engines.protocol import Chunk, Engine, Request
from tailrace.models.tokenizer import Tokenizer

OnSegment = Callable[[Segment], Awaitable[None]]
"""Takes a segment that has yet to be given its index."""
Write = Callable[..., Awaitable[None]]
"""Sends the coordinator a kind of `messages.Write`, given its fields after the episode's number."""


class Answer:
    """Collects the tokens of one reply and detects its end.

    The tokens outlast an interruption, so a stop string that is split by one is still found.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: Sequence[int], limit: int, stop: Sequence[str] = ()
    ) -> None:
        self.tokens: list[int] = []
        self.end: StopReason | None = None if limit > 0 else "length"
        self.limit, self.stop = limit, stop
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        # A token has a byte at least, and the first of a window may be decoded without its space.
        self._window = max((len(each.encode()) for each in stop), default=0) + 4

    def add(self, tokens: list[int]) -> int:
        """Takes tokens until the answer ends, and returns how many it took."""
        before = len(self.tokens)
        for token in tokens:
            if self.end:
                break
            self.tokens.append(token)
            if token in self._stop_ids:
                self.end = "stop"
            elif self.stop and self._has_stop_string():
                self.end = "stop_string"
            elif len(self.tokens) >= self.limit:
                self.end = "length"
        return len(self.tokens) - before

    def _has_stop_string(self) -> bool:
        tail = self._tokenizer.decode(self.tokens[-self._window :], special=True)
        return any(each in tail for each in self.stop)


class Unsent:
    """The tokens that a generator's open answers have received, and not yet made a segment of."""

    def __init__(self) -> None:
        self.cutters: set[_SegmentCutter] = set()
        self.oldest = 0
        """No token from before this version may be sent any more."""

    async def flush(self, version: int) -> None:
        """Sends them all. A token from before `version` that arrives later is sampled again."""
        self.oldest = max(self.oldest, version)
        for cutter in list(self.cutters):
            await cutter.cut()


@dataclass(frozen=True, slots=True)
class Generator:
    """An engine with the settings of one use: training, or an evaluation set."""

    engine: Engine
    sampling: Sampling
    max_new_tokens: int
    segment_tokens: int
    columns: Sequence[Column] = ()
    """Those that the engine makes."""
    evaluates: bool = False
    unsent: Unsent = field(default_factory=Unsent)

    async def complete(
        self,
        prompt: list[int],
        answer: Answer,
        seed: int,
        on_segment: OnSegment,
        images: tuple[ImageRef, ...] = (),
    ) -> None:
        """Generates until `answer` ends. Whenever a request ends before that, it makes another.

        Tokens that were received are stored even if the engine then fails.
        """
        cutter = _SegmentCutter(self.segment_tokens, self.columns, on_segment)
        records_sets, is_greedy = KEPT in self.columns, self.sampling.temperature == 0
        self.unsent.cutters.add(cutter)
        try:
            while not answer.end:
                done = len(answer.tokens)
                # The seed changes with the offset, or a continuation would repeat its draws.
                request = Request(
                    prompt + answer.tokens,
                    answer.limit - done,
                    self.sampling,
                    derive_seed(seed, done),
                    images,
                    with_sets=records_sets and not is_greedy,
                    evaluates=self.evaluates,
                )
                async with aclosing(self.engine.generate(request)) as chunks:
                    async for chunk in chunks:
                        if chunk.tokens and chunk.version < self.unsent.oldest:
                            break
                        if records_sets and is_greedy:
                            chunk = _with_sets_of_one(chunk)
                        await cutter.add(chunk, taken := answer.add(chunk.tokens))
                        # An answer may end where the engine goes on.
                        if answer.end == "stop_string" or taken < len(chunk.tokens):
                            break
        finally:
            try:
                await cutter.cut()
            finally:
                self.unsent.cutters.remove(cutter)


def _with_sets_of_one(chunk: Chunk) -> Chunk:
    """Greedy decoding keeps only the token itself, so no engine is asked for those sets."""
    words = [word for token in chunk.tokens for word in KEPT.words([token])]
    return replace(chunk, columns=chunk.columns | {KEPT.name: words})


class _SegmentCutter:
    """Gathers an engine's chunks into segments of one version and about `size` tokens."""

    def __init__(self, size: int, columns: Sequence[Column], on_segment: OnSegment) -> None:
        self._size, self._on_segment = size, on_segment
        self._version = 0
        self._sending = asyncio.Lock()
        """A flush cuts from another task, and must also wait for a segment that is on its way."""
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._columns = {each: each.empty() for each in columns}

    async def add(self, chunk: Chunk, count: int) -> None:
        """Takes the chunk's first `count` tokens."""
        if chunk.version != self._version:
            await self.cut()
            self._version = chunk.version
        self._tokens += chunk.tokens[:count]
        self._logprobs += chunk.logprobs[:count]
        for column, values in self._columns.items() if count else ():
            made = chunk.columns[column.name]
            values.extend(made if count == len(chunk.tokens) else column.first(made, count))
        if len(self._tokens) >= self._size:
            await self.cut()

    async def cut(self) -> None:
        async with self._sending:
            if not self._tokens:
                return
            columns = {e.name: Payload(values.tobytes()) for e, values in self._columns.items()}
            segment = Segment.of(0, self._version, self._tokens, self._logprobs, columns)
            self._tokens, self._logprobs = [], []
            self._columns = {each: each.empty() for each in self._columns}
            await self._on_segment(segment)


@dataclass(slots=True, eq=False)
class OpenSequence:
    """A trajectory that an episode is still extending: all its ids so far, prompt included."""

    ids: list[int]
    images: tuple[ImageRef, ...] = ()
    number: int | None = None
    """The trajectory's index in the record, once it has one."""
    played: int = 0
    """How many of the trajectory's segments are in `ids`."""
    unstored: list[int] = field(default_factory=list)
    """An observation at the end of `ids`. It is stored only once an answer follows it."""


async def _write_nowhere(*_: Any) -> None:
    pass


class EpisodeRecorder:
    """An episode's only way to one policy's engine. It plays back stored tokens first.

    A `Conversation` calls `open` with the prompt, then `answer` and `observe` in turn, and
    `retract_unplayed` at the end. Tools' results go through `remember`.
    """

    def __init__(
        self,
        record: EpisodeRecord,
        generators: Mapping[str, Generator],
        seed: int,
        write: Write = _write_nowhere,
        policy: str | None = None,
    ) -> None:
        """It records for `policy`, which by default is the first of the `generators`."""
        policy = policy or next(iter(generators))
        self.record, self._generators, self._seed, self._write = record, generators, seed, write
        self.generator, self._policy = generators[policy], policy
        self._unclaimed = [n for n, each in enumerate(record.trajectories) if each.policy == policy]
        self._sequences: list[OpenSequence] = []
        self._turns = 0

    async def retract_unplayed(self) -> bool:
        """Discards the stored tokens that this run of the episode did not reach.

        They had no part in its reward. Returns whether there were any.
        """
        played = dict.fromkeys(self._unclaimed, 0)
        played |= {each.number: each.played for each in self._sequences if each.number is not None}
        stored = self.record.trajectories
        kept = {n: count for n, count in played.items() if count < len(stored[n].segments)}
        for number, count in kept.items():
            stored[number].retract(count)
            await self._write(m.Retract, number, count)
        return bool(kept)

    def for_policy(self, policy: str) -> "EpisodeRecorder":
        """A recorder for another policy, which writes to the same record."""
        seed = derive_seed(self._seed, "policy", policy)
        return EpisodeRecorder(self.record, self._generators, seed, self._write, policy)

    def open(self, ids: list[int], images: tuple[ImageRef, ...] = ()) -> OpenSequence:
        """Begins a sequence with this prompt, reusing a stored trajectory that has the same."""
        self._sequences.append(sequence := OpenSequence(list(ids), images))
        for number in self._unclaimed:
            stored = self.record.trajectories[number]
            if (stored.prompt, stored.images) == (Payload.of_ids(ids), images):
                self._unclaimed.remove(number)
                sequence.number = number
                break
        return sequence

    def observe(
        self, sequence: OpenSequence, ids: list[int], images: tuple[ImageRef, ...] = ()
    ) -> OpenSequence:
        """Appends the environment's tokens. If others were stored here, begins a new sequence.

        The places of `images` count from the start of `ids`.
        """
        at = len(sequence.ids)
        images = tuple(ImageRef(each.name, at + each.start, at + each.stop) for each in images)
        stored = self._not_played(sequence)[:1]
        expected = stored[0].tokens.ids() if stored and stored[0].version is None else []
        if stored and (expected, stored[0].images) != (ids, images):
            return self.open(sequence.ids + ids, sequence.images + images)
        sequence.ids += ids
        sequence.images += images
        sequence.played += bool(expected)
        sequence.unstored = [] if stored else sequence.unstored + ids
        return sequence

    async def answer(self, sequence: OpenSequence, answer: Answer) -> None:
        """Fills `answer` from the record and then from the engine, and appends it."""
        seed = derive_seed(self._seed, "turn", self._turns) if self._turns else self._seed
        self._turns += 1
        for segment in self._not_played(sequence):
            if answer.end or segment.version is None:  # An observation shows that the turn ended.
                answer.end = answer.end or "length"
                break
            sequence.played += 1
            # Stored tokens are all kept, even past today's limit. Only the last can have ended it.
            answer.limit = max(answer.limit, len(answer.tokens) + segment.length)
            *most, last = segment.tokens.ids()
            answer.tokens += most
            answer.add([last])
        store = partial(self._store, sequence)
        await self.generator.complete(sequence.ids, answer, seed, store, sequence.images)
        sequence.ids += answer.tokens

    async def remember(self, key: str, result: ToolResult) -> None:
        """Stores a tool's result, so that a rerun need not call the tool again."""
        self.record.results[key] = result
        await self._write(m.Called, key, result)

    def _not_played(self, sequence: OpenSequence) -> list[Segment]:
        if sequence.number is None:
            return []
        return self.record.trajectories[sequence.number].segments[sequence.played :]

    async def _store(self, sequence: OpenSequence, segment: Segment) -> None:
        # A trajectory begins with its first tokens. Writing it earlier would delay its request,
        # and the engine could then not compute the group's prompt just once.
        if sequence.number is None:
            sequence.number, prompt = len(self.record.trajectories), Payload.of_ids(sequence.ids)
            sequence.unstored = []
            self.record.trajectories.append(
                Trajectory(self._policy, prompt, images=sequence.images)
            )
            await self._write(m.Begin, sequence.number, self._policy, prompt, sequence.images)
        if observation := sequence.unstored:
            sequence.unstored = []
            at = len(sequence.ids) - len(observation)
            images = tuple(each for each in sequence.images if each.start >= at)
            context = Segment.of(0, None, observation, None, images=images)
            await self._append(sequence, context)
        await self._append(sequence, segment)

    async def _append(self, sequence: OpenSequence, segment: Segment) -> None:
        assert sequence.number is not None
        segments = self.record.trajectories[sequence.number].segments
        segments.append(replace(segment, sequence=len(segments)))
        sequence.played += 1
        await self._write(m.Append, sequence.number, segments[-1])
