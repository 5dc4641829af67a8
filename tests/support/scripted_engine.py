"""An engine adapter without a model, so that jobs of real size are cheap.

A prompt's last word decides the answer's length: "a" is two or three tokens, and "z" never ends,
so that it stays in flight. Any other has a log-normal length. The variable SCRIPTED_MEDIAN sets
its median.
"""

import asyncio
import math
import os
import random
import shutil

from tailrace.engines import Chunk, Engine, Health

A, Z, ASSISTANT = 6, 31, 5
CHUNK, HELD_AFTER = 64, 3


def install(folder):
    """Returns the variables with which `engine.kind="scripted"` finds this adapter."""
    (info := folder / "site/scripted-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[tailrace.engines]\nscripted=scripted_engine:Scripted\n"
    )
    shutil.copy(__file__, info.parent)
    paths = filter(None, [str(info.parent), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


class Scripted(Engine):
    def __init__(self, spec):
        self._end, self._median = spec.model.stop_ids[0], int(os.getenv("SCRIPTED_MEDIAN", "12"))
        self._slots = asyncio.Semaphore(spec.engine.max_sequences)
        self._letters = random.Random(0).choices(range(A, Z + 1), k=4096)
        self._version = self._requests = self._chunks = 0

    async def generate(self, request):
        start = request.ids.index(ASSISTANT)
        word, done = request.ids[start - 1], len(request.ids) - start - 1
        rng = random.Random(request.seed)
        wanted = self._length(word, done, rng) - done
        left = min(wanted, request.max_new_tokens)
        self._requests += 1
        try:
            async with self._slots:
                while left > 0:
                    at, count = rng.randrange(len(self._letters) - CHUNK), min(CHUNK, left)
                    tokens, end, left = self._letters[at : at + count], None, left - count
                    if not left and word != Z:
                        end = "stop" if wanted <= request.max_new_tokens else "length"
                        tokens[-1] = self._end if end == "stop" else tokens[-1]
                    self._chunks += 1
                    yield Chunk(tokens, [-math.log(40)] * count, self._version, end)
                    await asyncio.sleep(0)
                if word == Z:
                    await asyncio.Event().wait()
        finally:
            self._requests -= 1

    def _length(self, word, done, rng):
        """Of the whole answer, given that it has `done` tokens and has not ended."""
        if word == Z:
            return HELD_AFTER
        if word == A:
            return max(done + 1, rng.randint(2, 3))
        while (length := round(self._median * rng.lognormvariate(0, 1))) <= done:
            pass
        return length

    def health(self):
        return Health(self._version, running=self._requests, work_done=self._chunks)

    async def switch(self, version):
        self._version = version

    async def start(self): ...

    async def interrupt(self): ...

    async def fetch(self, update): ...
