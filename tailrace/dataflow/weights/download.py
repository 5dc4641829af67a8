"""Weights over the bus, for a worker that shares no disk with the run."""

import asyncio
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from tailrace.core.errors import RunError
from tailrace.core.records import FileSource
from tailrace.dataflow import messages as m
from tailrace.dataflow.weights.delta import SUFFIX, apply_delta, delta_name


class Download:
    def __init__(self, send: Callable[[m.Read], Awaitable[None]], folder: Path) -> None:
        self.parts: asyncio.Queue[bytes] = asyncio.Queue()
        """The answers to its reads."""
        self._send, self._folder = send, folder
        self._held: int | None = None

    async def fetch(self, version: int) -> FileSource:
        """Copies the version's folder. The copy lasts until the next fetch.

        Where the run has a delta from the version held here, only that is read.
        """
        base, self._held = self._held, None
        target = self._folder / f"version-{version}"
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        names = [Path(each).name for each in (await self._read(m.Read(version))).decode().split()]
        for name in (each for each in names if not each.endswith(SUFFIX)):
            sparse = base is not None and delta_name(name, base) in names
            if not (sparse and await self._patch(name, base or 0, version)):
                with (target / name).open("wb") as file:
                    async for part in self._parts_of(version, name):
                        await asyncio.to_thread(file.write, part)
        for older in set(self._folder.iterdir()) - {target}:
            shutil.rmtree(older)
        self._held = version
        return FileSource(str(target))

    async def _patch(self, name: str, base: int, version: int) -> bool:
        delta = b"".join([part async for part in self._parts_of(version, delta_name(name, base))])
        old, new = (self._folder / f"version-{each}" / name for each in (base, version))
        try:
            await asyncio.to_thread(apply_delta, old, delta, new)
        except RunError as error:
            print(f"version {version}: {error}; reading the whole", file=sys.stderr, flush=True)
            return False
        print(f"version {version}: read a delta of {len(delta):,} bytes", flush=True)
        return True

    async def _parts_of(self, version: int, name: str) -> AsyncIterator[bytes]:
        offset = 0
        while part := await self._read(m.Read(version, name, offset)):
            offset += len(part)
            yield part

    async def _read(self, request: m.Read) -> bytes:
        await self._send(request)
        return await self.parts.get()
