"""An episode's record: it is written as the episode goes, and played back if that begins again.

So an episode never sees an interruption. Run anew, it is given the answers that it had, up to the
last stored token, and generation goes on from there.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tailrace.core.records import POLICY, Episode, Payload, Segment, Trajectory
from tailrace.core.seeds import derive_seed
from tailrace.dataflow import messages as m
from tailrace.rollout.generation import Answer, Generator

Write = Callable[..., Awaitable[None]]
"""Takes a kind of `Write`, and its fields after the episode's number."""


@dataclass(slots=True, eq=False)
class Strand:
    """One training sequence, as far as the episode has come in it."""

    ids: list[int]
    number: int | None = None
    """Of its trajectory, once that has begun."""
    played: int = 0
    """How many of the trajectory's segments are in `ids`."""
    unstored: list[int] = field(default_factory=list)
    """The end of `ids`, an observation, is stored only when an answer follows it."""


async def _unwritten(*_: Any) -> None:
    pass


class Tape:
    def __init__(
        self,
        record: Episode,
        generators: Mapping[str, Generator],
        seed: int,
        write: Write = _unwritten,
        policy: str = POLICY,
    ) -> None:
        self.record, self._generators, self._seed, self._write = record, generators, seed, write
        self.generator, self._policy = generators[policy], policy
        self._unclaimed = [n for n, each in enumerate(record.trajectories) if each.policy == policy]
        self._strands: list[Strand] = []
        self._turns = 0

    async def retract_unplayed(self) -> bool:
        """Gives up the stored tokens that the episode, run anew, has not come to.

        They have no part in its reward. Returns whether there were any.
        """
        played = dict.fromkeys(self._unclaimed, 0)
        played |= {each.number: each.played for each in self._strands if each.number is not None}
        stored = self.record.trajectories
        kept = {n: count for n, count in played.items() if count < len(stored[n].segments)}
        for number, count in kept.items():
            stored[number].retract(count)
            await self._write(m.Retract, number, count)
        return bool(kept)

    def for_policy(self, policy: str) -> "Tape":
        """Another policy's tape, on the same record."""
        seed = derive_seed(self._seed, "policy", policy)
        return Tape(self.record, self._generators, seed, self._write, policy)

    def open(self, ids: list[int]) -> Strand:
        self._strands.append(strand := Strand(list(ids)))
        for number in self._unclaimed:
            if self.record.trajectories[number].prompt == Payload.of_ids(ids):
                self._unclaimed.remove(number)
                strand.number = number
                break
        return strand

    def observe(self, strand: Strand, ids: list[int]) -> Strand:
        """The strand with these tokens of the environment; a new one if others are stored."""
        stored = self._unplayed(strand)[:1]
        expected = stored[0].tokens.ids() if stored and stored[0].version is None else []
        if stored and expected != ids:
            return self.open(strand.ids + ids)
        strand.ids += ids
        strand.played += bool(expected)
        strand.unstored = [] if stored else ids
        return strand

    async def answer(self, strand: Strand, answer: Answer) -> None:
        """Fills `answer`, and adds it to the strand."""
        seed = derive_seed(self._seed, "turn", self._turns) if self._turns else self._seed
        self._turns += 1
        for segment in self._unplayed(strand):
            if answer.end or segment.version is None:
                answer.end = answer.end or "length"
                break
            strand.played += 1
            answer.limit = max(answer.limit, len(answer.tokens) + len(segment.tokens))
            *most, last = segment.tokens.ids()
            answer.tokens += most
            answer.add([last])
        await self.generator.complete(strand.ids, answer, seed, partial(self._store, strand))
        strand.ids += answer.tokens

    async def remember(self, key: str, result: str) -> None:
        self.record.results[key] = result
        await self._write(m.Called, key, result)

    def _unplayed(self, strand: Strand) -> list[Segment]:
        if strand.number is None:
            return []
        return self.record.trajectories[strand.number].segments[strand.played :]

    async def _store(self, strand: Strand, version: int, ids: Payload, logprobs: Payload) -> None:
        # Not before now: a wait would let a group's requests reach the engine apart.
        if strand.number is None:
            strand.number, prompt = len(self.record.trajectories), Payload.of_ids(strand.ids)
            strand.unstored = []
            self.record.trajectories.append(Trajectory(self._policy, prompt))
            await self._write(m.Begin, strand.number, self._policy, prompt)
        if observation := strand.unstored:
            strand.unstored = []
            await self._append(strand, None, Payload.of_ids(observation), None)
        await self._append(strand, version, ids, logprobs)

    async def _append(
        self, strand: Strand, version: int | None, ids: Payload, logprobs: Payload | None
    ) -> None:
        assert strand.number is not None
        segments = self.record.trajectories[strand.number].segments
        segments.append(Segment(len(segments), version, ids, logprobs))
        strand.played += 1
        await self._write(m.Append, strand.number, segments[-1])
