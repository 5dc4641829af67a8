"""Weights over the bus, for a worker that shares no disk with the run."""

import asyncio
import shutil
from pathlib import Path

from tailrace.core.records import FileSource
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import AsyncLink


class Download:
    def __init__(self, link: AsyncLink, folder: Path) -> None:
        self.parts: asyncio.Queue[bytes] = asyncio.Queue()
        """The answers to its reads."""
        self._link, self._folder = link, folder

    async def fetch(self, version: int) -> FileSource:
        """Copies the version's folder. The copy lasts until the next fetch."""
        shutil.rmtree(self._folder, ignore_errors=True)
        target = self._folder / f"version-{version}"
        target.mkdir(parents=True)
        for name in (await self._read(m.Read(version))).decode().split():
            with (target / Path(name).name).open("wb") as file:
                while part := await self._read(m.Read(version, name, file.tell())):
                    await asyncio.to_thread(file.write, part)
        return FileSource(str(target))

    async def _read(self, request: m.Read) -> bytes:
        await self._link.send(request)
        return await self.parts.get()
