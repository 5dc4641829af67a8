"""Checkpoints on disk: listing, writing and reading them.

A checkpoint is a folder with the trainer's tensors, the coordinator's `Snapshot`, and a manifest
of checksums. It is written under a hidden name, and published by a rename.
"""

import mmap
import operator
import os
import re
import shutil
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tailrace.core.errors import InputError
from tailrace.core.metrics import Totals
from tailrace.core.records import Group, Payload
from tailrace.core.rundir import RunDir, read_json, unpublished, write_json

FORMAT = 2
"""Format 1 had no token columns; see `_migrate_from_format_1`."""
MANIFEST, STATE = "manifest.json", "state.msgpack"
_MSGPACK_MAP, _MSGPACK_LIST = 0xDF, 0xDD
PART_BYTES = 4 << 20

T = TypeVar("T")
Checksums = Mapping[str, tuple[int, int]]
"""The size and CRC-32 of each file, by name."""


class InFlightGroup(Struct, frozen=True):
    """A group that is neither committed nor dropped, with every token stored of it."""

    group: Group
    deadline: int
    masked: bool


class JournalState(Struct):
    """The journal's counters, and the length of each history file when they were saved."""

    totals: Totals = msgspec.field(default_factory=Totals)
    lengths: dict[str, int] = {}
    # Since the last step.
    generated_before: int = 0
    accepted_draft_tokens: int = 0
    dropped_lengths: list[float] = []
    filtered_rewards: list[float] = []


class Snapshot(Struct, frozen=True, kw_only=True):
    """The coordinator's state for one policy, at a moment when the trainer holds `version`.

    Every random stream derives from the seed and a group's id, so none has a state to keep.
    """

    version: int = 0
    admitted: int = 0
    """The number of groups admitted so far, which is also the sampler's position."""
    flights: list[InFlightGroup] = []
    account: JournalState = msgspec.field(default_factory=JournalState)
    evaluations_due: dict[int, set[str]] = {}
    evaluations_done: dict[str, int] = {}
    planned: list[tuple[int, int]] = []
    """The row and size of each group that the curriculum has chosen, but not yet issued."""
    estimates: dict[str, Payload] = {}
    """The curriculum's statistics: arrays with a number for each row."""
    replayable: list[Group] = []
    scoring: int | None = None
    """The fingerprint of the reward that gave the stored scores, if it is known."""


class _GroupId(Struct):
    id: int


class _InFlightId(Struct):
    group: _GroupId


class Outline(Struct, frozen=True):
    """A snapshot without its tokens, which is quick to read at any size."""

    version: int = 0
    admitted: int = 0
    flights: list[_InFlightId] = []
    account: JournalState = msgspec.field(default_factory=JournalState)


class Manifest(Struct, frozen=True):
    """`manifest.json`: what the checkpoint's files must be, and whether the run was healthy."""

    format: int
    version: int
    files: dict[str, tuple[int, int]]
    """The size and CRC-32 of each file, by name."""
    healthy: bool = True


def checkpoints(run_dir: RunDir) -> list[Path]:
    """The published checkpoints, newest first."""
    found = [p for p in run_dir.checkpoints.glob("*") if re.fullmatch(r"\d+-version-\d+", p.name)]
    return sorted(found, key=_number, reverse=True)


def snapshot_files(run_dir: RunDir) -> list[Path]:
    return [each / STATE for each in checkpoints(run_dir)]


def joint_checkpoints(run_dir: RunDir) -> list[Path]:
    """Like `checkpoints`, but without the newest if a policy has not published its part of it."""
    found = checkpoints(run_dir)
    policies = run_dir.policies().values()
    latest = (max(map(_number, checkpoints(each)), default=0) for each in policies)
    return found[1:] if found and _number(found[0]) - 1 in latest else found


def counterpart(run_dir: RunDir, folder: str | Path | None) -> Path | None:
    """The checkpoint in `run_dir` that was taken together with another policy's `folder`."""
    wanted = _number(Path(folder)) if folder else None
    return next((each for each in checkpoints(run_dir) if _number(each) == wanted), None)


def next_checkpoint(run_dir: RunDir, version: int) -> Path:
    """The next checkpoint's path. It is numbered, since a run can stop twice at one version."""
    number = max(map(_number, checkpoints(run_dir)), default=0) + 1
    return run_dir.checkpoints / f"{number:04}-version-{version}"


def version_of(folder: str | Path) -> int:
    return int(Path(folder).name.rpartition("-")[2])


def _number(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def encode_snapshot(snapshot: Snapshot) -> Iterator[bytes]:
    """Encodes a snapshot as msgpack, lazily and in parts, so that no call blocks for long."""
    encoder = msgspec.msgpack.Encoder(enc_hook=operator.attrgetter("data"))
    fields = msgspec.structs.asdict(snapshot)
    part = bytearray(struct.pack(">BI", _MSGPACK_MAP, len(fields)))
    for name, value in fields.items():
        encoder.encode_into(name, part, -1)
        if is_list := isinstance(value, list):
            part += struct.pack(">BI", _MSGPACK_LIST, len(value))
        for each in value if is_list else [value]:
            encoder.encode_into(each, part, -1)
            if len(part) >= PART_BYTES:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)


def publish(
    run_dir: RunDir,
    folder: Path,
    state: Iterable[bytes],
    keep: int,
    healthy: bool,
    written: Checksums | None = None,
) -> None:
    """Adds the encoded snapshot to the tensors in `unpublished(folder)`, and publishes the folder.

    Only then are checkpoints beyond `keep` removed. The newest healthy one always stays, so a run
    that keeps failing cannot push out its last good state. `written` has the files that their
    ranks have summed and synced, which are not opened again.
    """
    partial = unpublished(folder)
    with (partial / STATE).open("wb") as file:
        file.writelines(state)
    files = dict(written or {})
    own = [path for path in sorted(partial.iterdir()) if path.name not in files]
    files |= {path.name: size_and_crc(path) for path in own}
    write_json(partial / MANIFEST, Manifest(FORMAT, version_of(folder), files, healthy))
    # The history files are synced too, since a resume needs them at their present lengths.
    for path in [*own, partial / MANIFEST, partial, *filter(Path.exists, run_dir.histories)]:
        _sync(path)
    partial.rename(folder)
    _sync(folder.parent)
    found = checkpoints(run_dir)
    last_good = next(filter(_is_healthy, found), None)
    for old in found[keep:] if keep else []:
        if old != last_good:
            remove(old)


def _is_healthy(folder: Path) -> bool:
    try:
        return read_json(folder / MANIFEST, Manifest).healthy
    except InputError:
        return False


def remove(folder: Path) -> None:
    """Deletes a checkpoint. It is renamed first, so that it is never seen half deleted."""
    shutil.rmtree(unpublished(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(unpublished(folder)))


def read_snapshot(folder: str | Path | None) -> Snapshot:
    """Reads a checkpoint's snapshot. For None, it is that of a run that has not begun."""
    snapshot = _read_state(folder, Snapshot)
    if folder and read_json(Path(folder, MANIFEST), Manifest).format == 1:
        _migrate_from_format_1(snapshot, _read_state(folder, dict[str, Any]))
    return snapshot


def _migrate_from_format_1(snapshot: Snapshot, stored: dict[str, Any]) -> None:
    """Moves the reference log-probabilities from each stored trajectory to its segments."""
    groups = [each.group for each in snapshot.flights] + snapshot.replayable
    old = [each["group"] for each in stored.get("flights", ())] + stored.get("replayable", [])
    for group, fields in zip(groups, old, strict=True):
        trajectories = (each for episode in fields["episodes"] for each in episode["trajectories"])
        for trajectory, each in zip(group.trajectories(), trajectories, strict=True):
            if each.get("reference"):
                trajectory.set_column("reference", Payload(each["reference"]))


def read_outline(folder: str | Path | None) -> Outline:
    return _read_state(folder, Outline)


def _read_state(folder: str | Path | None, kind: type[T]) -> T:
    if folder is None:
        return kind()
    with Path(folder, STATE).open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with data:
        return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, raw: Payload(raw))


def size_and_crc(path: Path, is_over: Callable[[], bool] = bool) -> tuple[int, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while (block := file.read(1 << 22)) and not is_over():
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return size, checksum


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
