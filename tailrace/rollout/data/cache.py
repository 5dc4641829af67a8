"""Files that are made from a user's data once, for all processes and runs."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

SMALL_BYTES = 4 << 20
"""A source up to this size is converted anew by each process."""
KEPT_S = 30 * 86_400
_FORMAT = 1


def folder() -> Path:
    home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    return Path(home).expanduser() / "tailrace"


def key_of(paths: Iterable[Path], *settings: object) -> str:
    """Changes when one of the files does."""
    found = [(str(path), path.stat()) for path in paths]
    marks = [(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found]
    return hashlib.sha256(repr((_FORMAT, marks, settings)).encode()).hexdigest()[:32]


def converted(source: Path, write: Callable[[BinaryIO], None], *settings: object) -> BinaryIO:
    """An open file with what `write` makes of `source`, which depends on the `settings` too."""
    if source.stat().st_size > SMALL_BYTES:
        with suppress(OSError):  # Without a cache that can be written, it only takes longer.
            return cached(key_of([source], *settings), write)
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        write(file)
        file.flush()
        on_failure.pop_all()
    return file


def cached(key: str, write: Callable[[BinaryIO], None]) -> BinaryIO:
    path = folder() / key
    if not path.exists():
        folder().mkdir(parents=True, exist_ok=True)
        for old in folder().iterdir():
            with suppress(OSError):
                if time.time() - old.stat().st_mtime > KEPT_S:
                    old.unlink()
        descriptor, partial = tempfile.mkstemp(dir=folder())
        try:
            with os.fdopen(descriptor, "wb") as file:
                write(file)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
    with suppress(OSError):
        os.utime(path)
    return path.open("rb")
