"""A disk cache of converted data files, shared by all processes and runs."""

import hashlib
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from boltons.fileutils import atomic_save

SMALL_BYTES = 4 << 20
"""A file up to this size is not cached: each process converts it again."""
KEEP_UNUSED_S = 30 * 86_400
_FORMAT = 1


def folder() -> Path:
    home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    return Path(home).expanduser() / "tailrace"


def key_of(paths: Iterable[Path], *settings: object) -> str:
    """A cache key that changes whenever one of the files or of the settings does."""
    found = [(str(path), path.stat()) for path in paths]
    stamps = [(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found]
    return hashlib.sha256(repr((_FORMAT, stamps, settings)).encode()).hexdigest()[:32]


def converted(source: Path, write: Callable[[BinaryIO], None], *settings: object) -> BinaryIO:
    """Opens the file that `write` makes from `source`. The `settings` are part of its cache key."""
    if source.stat().st_size > SMALL_BYTES:
        with suppress(OSError):  # If the cache cannot be written, use a temporary file.
            return cached(key_of([source], *settings), write).open("rb")
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        write(file)
        file.flush()
        on_failure.pop_all()
    return file


def cached(key: str, write: Callable[[BinaryIO], None]) -> Path:
    """The cache's file for `key`. If it is missing, `write` makes it and old files are deleted."""
    path = folder() / key
    if not path.exists():
        folder().mkdir(parents=True, exist_ok=True)
        for old in folder().iterdir():
            with suppress(OSError):
                if time.time() - old.stat().st_mtime > KEEP_UNUSED_S:
                    old.unlink()
        part = folder() / uuid.uuid4().hex  # Several processes may write the same key at once.
        try:
            with atomic_save(path, part_file=part.name, file_perms=0o600) as file:
                write(file)
        finally:
            part.unlink(missing_ok=True)  # atomic_save leaves it behind when the disk is full.
    with suppress(OSError):
        os.utime(path)
    return path
