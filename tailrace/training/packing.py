"""Packing sequences into micro-batches in which every common prefix appears once.

A micro-batch is a tree of tokens, laid out depth first. The sequences are sorted, so each adds
only what follows its common prefix with the one before.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tailrace.core.records import Trajectory

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Sequence:
    """A trajectory as the loss sees it."""

    ids: Ints
    trained: Ints
    """The positions of the policy's tokens."""
    logprobs: Floats
    """Of those tokens, as sampled."""
    advantage: float

    @classmethod
    def of(cls, trajectory: Trajectory, advantage: float) -> "Sequence":
        segments = trajectory.segments
        data = b"".join([trajectory.prompt.data, *(each.tokens.data for each in segments)])
        sampled = np.repeat(
            [each.version is not None for each in segments], [len(each.tokens) for each in segments]
        )
        logprobs = b"".join(each.logprobs.data for each in segments if each.logprobs)
        return cls(
            np.frombuffer(data, np.int32).astype(np.int64),
            np.flatnonzero(sampled) + len(trajectory.prompt),
            np.frombuffer(logprobs, np.float32),
            advantage,
        )

    @property
    def inputs(self) -> Ints:
        """The tokens that something trained depends on."""
        return self.ids[: self.trained[-1]]


@dataclass(frozen=True, slots=True)
class Pack:
    tokens: Ints
    positions: Ints
    subtree_ends: Ints
    """Token `i` attends to token `j` if `j <= i < subtree_ends[j]`."""
    sources: Ints
    """For each trained token, the packed token whose output predicts it."""
    targets: Ints
    logprobs: Floats
    advantages: Floats


def pack(sequences: Iterable[Sequence], max_tokens: int) -> Iterator[Pack]:
    """Micro-batches of at most `max_tokens`; a longer sequence is one by itself."""
    # Big-endian bytes sort as the ids do.
    ordered = sorted(
        (each for each in sequences if len(each.trained)),
        key=lambda each: each.inputs.astype(">u4").tobytes(),
    )
    members: list[tuple[Sequence, int]] = []
    size = 0
    for sequence in ordered:
        shared = _common_prefix(members[-1][0].inputs, sequence.inputs) if members else 0
        if members and size + len(sequence.inputs) - shared > max_tokens:
            yield _build(members, size)
            members, size, shared = [], 0, 0
        members.append((sequence, shared))
        size += len(sequence.inputs) - shared
    if members:
        yield _build(members, size)


def _common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _build(members: list[tuple[Sequence, int]], size: int) -> Pack:
    tokens, positions, subtree_ends = np.zeros((3, size), np.int64)
    sources = []
    path, end = np.zeros(0, np.int64), 0
    for sequence, shared in members:
        start, end = end, end + len(sequence.inputs) - shared
        tokens[start:end] = sequence.inputs[shared:]
        positions[start:end] = np.arange(shared, len(sequence.inputs))
        path = np.concatenate([path[:shared], np.arange(start, end)])
        subtree_ends[path] = end
        sources.append(path[sequence.trained - 1])
    sequences = [sequence for sequence, _ in members]
    advantages = np.array([each.advantage for each in sequences], np.float32)
    return Pack(
        tokens,
        positions,
        subtree_ends,
        np.concatenate(sources),
        np.concatenate([each.ids[each.trained] for each in sequences]),
        np.concatenate([each.logprobs for each in sequences]),
        np.repeat(advantages, [len(each.trained) for each in sequences]),
    )
