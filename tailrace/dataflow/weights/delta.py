"""A lossless, sparse difference between two versions of a weight file.

At the rates of reinforcement learning, a step moves few weights far enough to change their bf16
value. A file is read as 16-bit words, in blocks. A delta is a header (the file's size and its
CRC-32) and then, for each block, a length and so many bytes of zlib: the gaps between the changed
words as four planes of bytes, and the differences of their bits as two.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tailrace.core.errors import RunError, describe

SUFFIX = ".delta"
BLOCK_WORDS = 1 << 22
MAX_CHANGED = 0.3
"""Beyond this share of the words, a delta saves too little to be worth its time."""
_HEADER, _LENGTH = struct.Struct("<QI"), struct.Struct("<I")


def delta_name(file: str, base: int) -> str:
    """Of the delta that makes `file` from the same file of version `base`."""
    return f"{file}.from-{base}{SUFFIX}"


def make_delta(old: Path, new: Path) -> bytes | None:
    """None if the whole file serves better."""
    size = new.stat().st_size
    if size != old.stat().st_size or size % 2 or not size:
        return None
    parts, checksum, allowed = [], 0, MAX_CHANGED * size / 2
    for before, after in zip(_blocks(old), _blocks(new), strict=True):
        checksum = zlib.crc32(after.data, checksum)
        changed = np.flatnonzero(before != after)
        if (allowed := allowed - len(changed)) < 0:
            return None
        gaps, steps = np.diff(changed, prepend=0).astype("<u4"), after[changed] - before[changed]
        # Planes, since nearly all high bytes are alike. There are runs, but no other repeats.
        packer = zlib.compressobj(strategy=zlib.Z_RLE)
        part = packer.compress(_planes(gaps) + _planes(steps)) + packer.flush()
        parts += [_LENGTH.pack(len(part)), part]
    return b"".join([_HEADER.pack(size, checksum), *parts])


def apply_delta(old: Path, delta: bytes, new: Path) -> None:
    """`old` stays as it is, since an engine may have mapped it."""
    try:
        (size, expected), at, checksum = _HEADER.unpack_from(delta), _HEADER.size, 0
        if size != old.stat().st_size:
            raise ValueError("it is for a file of another size")
        with new.open("wb") as file:
            for block in _blocks(old):
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(delta, at)[0]
                data = zlib.decompressobj().decompress(delta[start:at], 6 * len(block))
                planes = np.frombuffer(data, np.uint8).reshape(6, len(data) // 6)
                gaps, steps = _values(planes[:4], "<u4"), _values(planes[4:], "<u2")
                block[gaps.cumsum(dtype=np.int64)] += steps
                checksum = zlib.crc32(block.data, checksum)
                file.write(block.data)
        if checksum != expected:
            raise ValueError("the checksum of the result differs")
    except (OSError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise RunError(f"cannot apply a delta to {old.name}: {describe(error)}") from error


def _blocks(path: Path) -> Iterator[NDArray[np.uint16]]:
    with path.open("rb") as file:
        while len(block := np.fromfile(file, "<u2", BLOCK_WORDS)):
            yield block


def _planes(values: NDArray[np.unsignedinteger]) -> bytes:
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _values(planes: NDArray[np.uint8], dtype: str) -> NDArray[np.unsignedinteger]:
    return np.frombuffer(planes.T.tobytes(), dtype)
