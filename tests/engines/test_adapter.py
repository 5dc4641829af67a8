"""The built-in engine in its own process, driven as a rollout worker drives it."""

import asyncio
import os
import random
import signal

import pytest

from tailrace.core.errors import RunError
from tailrace.core.records import Payload, Sampling, Trajectory
from tailrace.engines.builtin.adapter import BuiltinEngine
from tailrace.engines.protocol import Request, RequestError
from tailrace.rollout.generation import Generator
from tailrace.rollout.worker import engine_spec
from tests.support.engines import perturbed, update_of
from tests.support.models import load_plain, plain_logprobs
from tests.support.plans import plan_for


def test_requests_survive_updates_and_interruptions_until_the_engine_dies(tiny, tmp_path):
    plan = plan_for(tiny(), engine__max_sequences=8, engine__on_update="recompute")
    models = [perturbed(load_plain(tiny()), seed) for seed in range(3)]
    model_of = {0: load_plain(tiny())} | {v: models[v % 3] for v in range(1, 201)}
    rng, trajectories = random.Random(0), []

    async def client(generator, updating):
        while True:
            await asyncio.sleep(rng.random() * 0.02)
            trajectory = Trajectory("policy", Payload.of_ids([1, rng.randrange(4, 8)]))
            completion = await generator.complete(trajectory, rng.randrange(10**9))
            assert completion.tokens == trajectory.tokens()
            assert completion.finished or len(completion.tokens) == 16
            trajectories.append(trajectory)
            if updating.done():
                return

    async def update(engine):
        for version in range(1, 201):
            await engine.fetch(update_of(model_of[version], version, tmp_path / "w"))
            if version % 3 == 0:
                await engine.interrupt()
            await engine.switch(version)

    async def main():
        engine = BuiltinEngine(engine_spec(plan, 0))
        try:
            await engine.start()
            generator = Generator(engine, plan.model, Sampling(), 16, segment_tokens=64)
            updating = asyncio.create_task(update(engine))
            await asyncio.gather(updating, *(client(generator, updating) for _ in range(64)))
            assert (engine.health().running, engine.health().queued) == (0, 0)

            with pytest.raises(RequestError, match="context of 128"):
                await anext(engine.generate(Request([5] * 120, 9, Sampling(), 0)))
            os.kill(engine.pids()[0], signal.SIGKILL)
            with pytest.raises(RunError, match="SIGKILL"):
                await anext(engine.generate(Request([5], 9, Sampling(), 0)))
            with pytest.raises(RunError, match="SIGKILL"):
                await engine.watch()
        finally:
            await engine.close()

    asyncio.run(main())
    assert sum(len(set(each.versions())) > 1 for each in trajectories) > 10
    for trajectory in trajectories:
        tokens, versions = trajectory.tokens(), trajectory.versions()
        assert len(tokens) <= 16
        assert versions == sorted(versions)
        by_version = {
            v: plain_logprobs(model_of[v], trajectory.prompt.ids(), tokens) for v in set(versions)
        }
        expected = [by_version[version][at] for at, version in enumerate(versions)]
        assert trajectory.logprobs() == pytest.approx(expected, abs=1e-4)
