"""The folder of a run's images. A file's name is a hash of its content, and its size in pixels.

Workers write the files, and all else refers to them by name. A remote worker has a folder of its
own, and exchanges files with the coordinator, which is the other end in this module.
"""

import hashlib
import os
import re
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from boltons.fileutils import atomic_save

from tailrace.core.checkpoint import snapshot_files
from tailrace.core.errors import RunError, describe
from tailrace.core.records import Group
from tailrace.core.rundir import RunDir, unpublished
from tailrace.dataflow import messages as m

_NAME = re.compile(r"[0-9a-f]{32}-\d+x\d+\.(?:png|jpeg)")
SWEEP_EVERY_S, SWEEPS_KEPT = 600.0, 12
"""An image that no file names is deleted once it has not been used for this many sweeps."""


def name_of(data: bytes, size: tuple[int, int], kind: str) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:32]}-{size[0]}x{size[1]}.{kind}"


def write_image(folder: Path, name: str, data: bytes) -> None:
    """Writes the file, or marks it as used. It appears whole, though several write it at once."""
    if not _NAME.fullmatch(name):
        raise RunError(f"{name[:80]!r} is not the name of an image")
    with suppress(OSError):
        return os.utime(folder / name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_save(folder / name, part_file=f".{uuid.uuid4().hex}") as file:
            file.write(data)
    except OSError as error:
        raise RunError(f"cannot store an image in {folder}: {describe(error)}") from None


def answer_read_image(folder: Path, request: m.ReadImage) -> m.ImageFile:
    """A missing file reads as empty."""
    name = request.name
    is_there = _NAME.fullmatch(name) and (folder / name).exists()
    return m.ImageFile(name, (folder / name).read_bytes() if is_there else b"")


def names_in(groups: Iterable[Group]) -> set[str]:
    episodes = [each for group in groups for each in group.episodes]
    results = (r for each in episodes for r in each.results.values() if isinstance(r, list))
    shown = (ref for each in episodes for t in each.trajectories for ref in t.all_images())
    return {ref.name for ref in shown} | {name for each in results for name in each[1::2]}


class Sweeper:
    """Deletes the images that are used no more, unless a checkpoint or a written sample has them.

    A worker marks an image as used before any message names it, so age alone protects it then.
    """

    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._times: deque[float] = deque(maxlen=SWEEPS_KEPT + 1)
        """Of the last sweeps. They are counted, since nothing ages while a run is suspended."""

    def sweep(self, in_use: set[str]) -> None:
        """`in_use` are those of the groups in the coordinator's memory."""
        folder = self._run_dir.images
        self._times.append(time.time())
        for name in in_use:
            with suppress(OSError):
                os.utime(folder / name)
        if len(self._times) <= SWEEPS_KEPT:
            return
        with suppress(OSError):  # A checkpoint may be removed meanwhile; the next sweep will do.
            if old := {each.name for each in folder.glob("[!.]*") if self._is_old(each)}:
                for name in filter(_NAME.fullmatch, old.difference(self._written())):
                    self._delete(folder / name)

    def _is_old(self, path: Path) -> bool:
        return path.stat().st_mtime < self._times[0]

    def _delete(self, path: Path) -> None:
        # A worker may use it just now. After the rename, it would write the file anew.
        if self._is_old(hidden := path.rename(unpublished(path))):
            hidden.unlink()
        else:
            hidden.replace(path)

    def _written(self) -> Iterator[str]:
        """The names in the run's files. JSON and msgpack both have them as plain text."""
        for each in self._run_dir.policies().values():
            texts = [each.examples, each.uncommitted, each.samples]
            texts += each.eval_samples.glob("*.jsonl")
            texts += each.earlier.rglob("*.jsonl")
            for path in [*filter(Path.exists, texts), *snapshot_files(each)]:
                with path.open("rb") as file:
                    for line in file:
                        yield from _NAME.findall(line.decode("latin-1"))
