"""The folder of a run's images. A file's name is a hash of its content, and its size in pixels.

Workers write the files, and all else refers to them by name. A remote worker has a folder of its
own, and exchanges files with the coordinator, which is the other end in this module.
"""

import hashlib
import re
import uuid
from pathlib import Path

from boltons.fileutils import atomic_save

from tailrace.core.errors import RunError, describe
from tailrace.dataflow import messages as m

_NAME = re.compile(r"[0-9a-f]{32}-\d+x\d+\.(png|jpeg)")


def name_of(data: bytes, size: tuple[int, int], kind: str) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:32]}-{size[0]}x{size[1]}.{kind}"


def write_image(folder: Path, name: str, data: bytes) -> None:
    """Writes the file unless it is there. It appears whole, though several may write it at once."""
    if not _NAME.fullmatch(name):
        raise RunError(f"{name[:80]!r} is not the name of an image")
    if (folder / name).exists():
        return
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
