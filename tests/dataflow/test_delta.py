import asyncio
import random

import numpy as np
import pytest

from tailrace.core.errors import RunError
from tailrace.dataflow.weights.download import Download, apply_delta, delta_name, make_delta

FILE = "model.safetensors"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("tailrace.dataflow.weights.download.BLOCK_WORDS", 4096)


def versions(folder, words, share, seed=0):
    """Two files of any bits, NaNs and negative zeros among them, and so many words changed."""
    rng, paths = np.random.default_rng(seed), []
    bits = rng.integers(0, 1 << 16, words, dtype=np.uint16)
    for version in (1, 2):
        (folder / f"version-{version}").mkdir(exist_ok=True)
        bits.tofile(path := folder / f"version-{version}" / FILE)
        paths.append(path)
        changed = rng.choice(words, int(words * share), replace=False)
        bits[changed] += rng.choice(np.array([1, 0xFFFF, 0x8000], np.uint16), len(changed))
    return paths


@pytest.mark.parametrize("words", [1, 4095, 4096, 4097, 20_000])
@pytest.mark.parametrize("share", [0, 0.001, 0.25])
def test_a_delta_gives_the_new_file_bit_for_bit(tmp_path, words, share):
    old, new = versions(tmp_path, words, share)
    before = old.read_bytes()
    apply_delta(old, make_delta(old, new), tmp_path / "made")
    assert ((tmp_path / "made").read_bytes(), old.read_bytes()) == (new.read_bytes(), before)


def test_there_is_none_for_a_dense_change_or_another_size(tmp_path):
    old, new = versions(tmp_path, 20_000, 0.4)
    assert make_delta(old, new) is None
    new.write_bytes(old.read_bytes() + b"ab")
    assert make_delta(old, new) is None


def test_a_damaged_delta_or_a_wrong_base_never_gives_a_wrong_file(tmp_path):
    old, new = versions(tmp_path, 10_000, 0.01)
    sound, made, rng, refused = make_delta(old, new), tmp_path / "made", random.Random(0), 0
    for _ in range(300):
        at = rng.randrange(len(sound))
        damaged = sound[:at] + rng.randbytes(rng.randrange(3)) + sound[at + rng.choice([1, 999]) :]
        try:
            apply_delta(old, damaged, made)
            assert made.read_bytes() == new.read_bytes()
        except RunError:
            refused += 1
    assert refused > 250
    with pytest.raises(RunError, match="checksum"):
        apply_delta(new, sound, made)


@pytest.mark.parametrize(("harm", "whole"), [(None, False), ("delta", True), ("base", True)])
def test_a_download_reads_only_the_delta_and_falls_back_to_the_whole(tmp_path, harm, whole):
    old, new = versions(tmp_path, 10_000, 0.01)
    sparse = make_delta(old, new)
    new.with_name(delta_name(FILE, old.parent)).write_bytes(
        sparse[:-9] if harm == "delta" else sparse
    )
    asked = set()

    async def send(read):
        folder = tmp_path / f"version-{read.version}"
        asked.add((read.version, read.name))
        if read.name:
            download.parts.put_nowait((folder / read.name).read_bytes()[read.offset :][:7000])
        else:
            download.parts.put_nowait(" ".join(each.name for each in folder.iterdir()).encode())

    download = Download(send, copies := tmp_path / "copies")

    async def fetch_both():
        await download.fetch(1)
        if harm == "base":
            (copies / "version-1" / FILE).write_bytes(bytes(20_000))
        await download.fetch(2)

    asyncio.run(fetch_both())
    assert list(copies.glob("*/*")) == [copies / "version-2" / FILE]
    assert (copies / "version-2" / FILE).read_bytes() == new.read_bytes()
    assert ((2, FILE) in asked) == whole
