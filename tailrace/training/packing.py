"""Packing sequences into micro-batches in which every common prefix appears once.

A micro-batch is a tree of tokens, laid out depth first. The sequences are sorted, so each adds
only what follows its common prefix with the one before.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace.core.columns import KEPT, Column
from tailrace.core.errors import FatalError
from tailrace.core.records import ImageRef, Trajectory
from tailrace.models.vision import Stretch, common_prefix, same_until

Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True, eq=False)
class Sequence:
    """A trajectory as arrays: its token ids, and what the loss needs for the trained ones."""

    ids: Ints
    trained: Ints
    """The positions of the policy's tokens."""
    columns: dict[str, NDArray[Any]]
    """Values for each of those tokens: "logprobs" as sampled, "advantages", and the run's token
    columns. Each is `[trained tokens]`, or `[trained tokens, width]` if it is wider than one."""
    images: tuple[ImageRef, ...] = ()
    kept: NDArray[np.int32] | None = None
    """Under top-k or top-p, the sets that those tokens were drawn from, as words of `KeptSets`."""
    earlier: int = 0
    """How many of those tokens earlier windows have trained. Now only a critic learns from them."""

    @classmethod
    def ending_in(cls, ids: list[int]) -> "Sequence":
        """A sequence of which only the last token is scored."""
        return cls(np.array(ids), np.array([len(ids) - 1]), {})

    @classmethod
    def of(
        cls, trajectory: Trajectory, advantage: float = 0.0, columns: Iterable[Column] = ()
    ) -> "Sequence":
        segments = trajectory.segments
        data = b"".join([trajectory.prompt.data, *(each.tokens.data for each in segments)])
        sampled = np.repeat(
            [each.version is not None for each in segments],
            np.array([len(each.tokens) for each in segments], np.int64),
        )
        trained = np.flatnonzero(sampled) + len(trajectory.prompt)
        logprobs = b"".join(each.logprobs.data for each in segments if each.logprobs)
        arrays: dict[str, NDArray[Any]] = {
            "logprobs": np.frombuffer(logprobs, np.float32),
            "advantages": np.full(len(trained), advantage, np.float32),
        }
        is_truncated = any(KEPT.name in each.columns for each in segments)
        for column in (*columns, KEPT) if is_truncated else columns:
            if any(map(column.is_missing_in, segments)):
                raise FatalError(f"the column {column.name!r} does not cover a rollout's tokens")
            values = np.frombuffer(trajectory.column(column.name).data, column.dtype)
            arrays[column.name] = values.reshape(-1, column.width) if column.width > 1 else values
        ids = np.frombuffer(data, np.int32).astype(np.int64)
        kept = arrays.pop(KEPT.name, None)
        return cls(ids, trained, arrays, trajectory.all_images(), kept, trajectory.trained)

    @property
    def untrained(self) -> int:
        """How many tokens are for the policy's loss."""
        return len(self.trained) - self.earlier

    @property
    def inputs(self) -> Ints:
        """The tokens that something trained depends on."""
        return self.ids[: self.trained[-1]]

    @property
    def seen_images(self) -> tuple[ImageRef, ...]:
        """The images among those tokens."""
        return tuple(each for each in self.images if each.start < self.trained[-1])


@dataclass(frozen=True, slots=True)
class Pack:
    """One micro-batch: its tree of tokens, and which of them predict a trained token."""

    tokens: Ints
    positions: Ints
    subtree_ends: Ints
    """Token `i` attends to token `j` if `j <= i < subtree_ends[j]`."""
    sources: Ints
    """For each trained token, the packed token whose output predicts it."""
    targets: Ints
    """The ids of the trained tokens."""
    columns: dict[str, NDArray[Any]]
    """The sequences' columns, joined in the order of the trained tokens."""
    sequences: list[Sequence]
    """The sequences, in that same order."""
    stretches: list[Stretch]
    """Where the tokens of the sequences with images lie."""

    @property
    def is_untrained(self) -> NDArray[np.bool_]:
        """For each trained token, whether it is for the policy's loss: not of an earlier window."""
        return np.concatenate([np.arange(len(e.trained)) >= e.earlier for e in self.sequences])


def pack(sequences: Iterable[Sequence], max_tokens: int) -> Iterator[Pack]:
    """Micro-batches of at most `max_tokens`; a longer sequence is one by itself."""
    return (each for each in share_out(sequences, max_tokens, 0, 1) if each)


def share_out(
    sequences: Iterable[Sequence], max_tokens: int, rank: int, ranks: int
) -> Iterator[Pack | None]:
    """One rank's micro-batches. All ranks have as many, with None where there is nothing to do.

    Ranks wait for each other after each, so the largest is made as small as it can be.
    """
    tree = _Sorted(sequences)
    count = math.ceil(len(tree.cut(max_tokens)) / ranks) * ranks
    limit = bisect_left(range(max_tokens), True, key=lambda limit: len(tree.cut(limit)) <= count)
    runs = tree.cut(limit)
    for number in range(rank, count, ranks):
        yield tree.pack(runs[number]) if number < len(runs) else None


def split_off_full(
    sequences: Iterable[Sequence], max_tokens: int, ranks: int
) -> tuple[list[Sequence], list[Sequence]]:
    """The sequences that fill whole rounds of micro-batches on all ranks, and those left over."""
    tree = _Sorted(sequences)
    runs = tree.cut(max_tokens)
    # The last micro-batch is the only one that may have room for more.
    end = runs[(len(runs) - 1) // ranks * ranks].start if runs else 0
    return tree.sequences[:end], tree.sequences[end:]


class _Sorted:
    """The sequences with trained tokens, in the order that puts common prefixes side by side."""

    def __init__(self, sequences: Iterable[Sequence]) -> None:
        # Big-endian bytes sort as the ids do.
        self.sequences = sorted(
            (each for each in sequences if len(each.trained)),
            key=lambda each: ([e.name for e in each.images], each.inputs.astype(">u4").tobytes()),
        )
        self._lengths = [len(each.inputs) for each in self.sequences]
        self._shared = [0, *(_common_prefix(*each) for each in pairwise(self.sequences))]

    def cut(self, limit: int) -> list[range]:
        """Cuts the sequences into ranges, each as long as fits in `limit` packed tokens."""
        starts: list[int] = []
        size = 0
        for index, length in enumerate(self._lengths):
            size += length - self._shared[index]
            if not starts or size > limit:
                starts.append(index)
                size = length
        return [range(*each) for each in pairwise([*starts, len(self._lengths)])]

    def pack(self, run: range) -> Pack:
        return _build([(self.sequences[n], self._shared[n] * (n > run[0])) for n in run])


def _common_prefix(first: Sequence, second: Sequence) -> int:
    length = same_until(first.images, second.images, min(len(first.inputs), len(second.inputs)))
    return common_prefix(first.ids, second.ids, length)


def _build(members: list[tuple[Sequence, int]]) -> Pack:
    """Lays out sequences, each given with the length of the prefix that it shares with the last."""
    size = sum(len(sequence.inputs) - shared for sequence, shared in members)
    tokens, positions, subtree_ends = np.zeros((3, size), np.int64)
    sources, stretches = [], []
    path, end = np.zeros(0, np.int64), 0
    for sequence, shared in members:
        start, end = end, end + len(sequence.inputs) - shared
        tokens[start:end] = sequence.inputs[shared:]
        positions[start:end] = np.arange(shared, len(sequence.inputs))
        path = np.concatenate([path[:shared], np.arange(start, end)])
        subtree_ends[path] = end
        if sequence.images:
            stretches.append(Stretch(start, shared, len(sequence.inputs), sequence.images))
        sources.append(path[sequence.trained - 1])
    sequences = [sequence for sequence, _ in members]
    columns = {n: np.concatenate([e.columns[n] for e in sequences]) for n in sequences[0].columns}
    return Pack(
        tokens,
        positions,
        subtree_ends,
        np.concatenate(sources),
        np.concatenate([each.ids[each.trained] for each in sequences]),
        columns,
        sequences,
        stretches,
    )
