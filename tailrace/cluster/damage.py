"""Verifying a checkpoint against its manifest, for a resume or an audit."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from tailrace.core.checkpoint import FORMAT, MANIFEST, STATE, Checksums, Manifest, size_and_crc
from tailrace.core.errors import InputError, describe

_READERS = 32
"""How many files are verified at once. Reading and summing both release the interpreter lock."""


def find_damage(folder: Path) -> str | None:
    """Verifies every byte and describes the first fault. Raises InputError for a later format."""
    try:
        data = (folder / MANIFEST).read_bytes()
        if (number := msgspec.json.decode(data, type=dict).get("format")) not in (1, FORMAT):
            if isinstance(number, int) and number > FORMAT:
                raise InputError(f"{folder} has format {number}; upgrade Tailrace to read it")
            return f"{MANIFEST} has no format"
        if name := _first_changed(folder, msgspec.json.decode(data, type=Manifest).files):
            return f"{name} is not as it was written"
    except OSError as error:
        return f"{Path(error.filename or MANIFEST).name}: {error.strerror}"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return f"{MANIFEST}: {describe(error)}"
    return None


def _first_changed(folder: Path, files: Checksums) -> str | None:
    """The first file that differs from its checksum. The files are read side by side."""
    names, over = list(dict.fromkeys([STATE, *files])), threading.Event()
    with ThreadPoolExecutor(_READERS) as pool:
        try:
            found = pool.map(
                lambda name: size_and_crc(folder / Path(name).name, over.is_set), names
            )
            pairs = zip(names, found, strict=True)
            return next((name for name, each in pairs if each != files.get(name)), None)
        finally:
            over.set()  # After a fault or Ctrl-C, the other readers give up.
