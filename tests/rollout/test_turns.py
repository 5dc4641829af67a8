"""A worker's side of colocation, on an engine that only notes what it is asked."""

import asyncio

import pytest

from tailrace.core.errors import RunError
from tailrace.engines.protocol import Chunk
from tailrace.rollout.turns import TurnTaker


class Noting:
    version = 0

    async def generate(self, request):
        yield Chunk([1], [0.0], self.version, "stop")

    async def sleep(self):
        pass

    wake = sleep

    async def switch(self, version):
        self.version = version


async def answer(engine):
    return [each async for each in engine.generate(None)]


def test_a_request_during_sleep_is_answered_by_the_next_version():
    async def run():
        engine = TurnTaker(Noting(), 60)
        engine.started(0, 0)
        await engine.sleep()
        held = asyncio.create_task(answer(engine))
        await engine.wake_for(1)
        await asyncio.sleep(0.01)
        await engine.switch(1)
        return await held

    assert [each.version for each in asyncio.run(run())] == [1]


def test_an_engine_that_does_not_fall_asleep_is_given_up():
    (stuck := Noting()).sleep = asyncio.Event().wait
    with pytest.raises(RunError, match=r"did not leave its GPUs in 0\.1 s \(weights\.timeout_s"):
        asyncio.run(TurnTaker(stuck, 0.1).sleep())
