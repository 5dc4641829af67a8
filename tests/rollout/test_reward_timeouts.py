"""Slow and hung calls: each fails alone, and only a reward that always hangs ends the run."""

import asyncio
import os
import signal
from collections import Counter

import pytest

from tailrace.core.errors import InputError, RunError
from tailrace.core.recipe.config import Source
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.records import Sample
from tailrace.rollout.data.columns import ReadOptions, read_item
from tailrace.rollout.rewards import pool
from tailrace.rollout.rewards.scoring import Rewards

SOURCE = """
import asyncio, os, pathlib, re, time

def note(sample):
    with open(pathlib.Path(__file__).with_name("calls"), "a") as file:
        print(sample.row["n"], file=file)

def plain(sample):
    note(sample)
    time.sleep(sample.row.get("block", 0))
    return {"reward": 1, "pid": os.getpid()}

def group(completions, block, **others):
    time.sleep(sum(block))
    return [1] * len(completions)

async def step(row):
    time.sleep(row.get("block", 0))
    if row.get("spin"):
        re.match("(a+)+b", "a" * 99)
    if row.get("exit"):
        os._exit(3)

server = asyncio.Semaphore(1)

async def in_turn(sample):
    async with server:
        await asyncio.sleep(sample.row.get("wait", 0.02))
    return 1

def by_program(sample):
    return 1 + os.system("true")

def leaks(sample, headers):
    raise OSError(f"429 for https://judge/?key={headers['Authorization'].split()[1]}")

def lengths(prompts, completions, **others):
    return [len(each) + len(prompts[0]) / 10 for each in completions]

async def judge(sample):
    note(sample)
    await asyncio.create_task(step(sample.row))
    await asyncio.sleep(sample.row.get("wait", 0))
    await asyncio.to_thread(time.sleep, sample.row.get("thread", 0))
    return 1
"""


@pytest.fixture
def using(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)

    def run(work, run=None, **keys):
        tree = {"model": {"name": "a/b"}, "data": {"train": "d"}, "run": run or {}}
        rewards = Rewards(load_recipe(tree | {"reward": {"workers": 1} | keys}, (), tmp_path), None)

        async def main():
            try:
                await rewards.start()
                return await asyncio.wait_for(work(rewards), 200)
            finally:
                rewards.close()

        return asyncio.run(main())

    return run


@pytest.fixture
def failures(using):
    """Scores the samples, `size` to a row, and returns how each failed."""

    def run(function, rows, size=1, **keys):
        samples = [Sample("", [], True, row | {"n": n}) for n, row in enumerate(rows)]

        async def work(rewards):
            starts = range(0, len(samples), size)
            calls = (rewards.score(samples[n : n + size], [None] * size, n) for n in starts)
            return [each.failure for scores in await asyncio.gather(*calls) for each in scores]

        return using(work, fn=f"mine.py:{function}", **keys)

    return run


def calls(folder):
    return Counter((folder / "calls").read_text().split())


def test_hung_calls_that_expire_together_do_not_end_the_run(failures):
    rows = ([{"wait": 600}] + [{}] * 11) * 20
    assert failures("judge", rows, timeout_s=1) == (["timeout"] + [None] * 11) * 20


def test_hung_calls_at_the_start_do_not_end_the_run(failures):
    rows = [{"wait": 600}] * 64 + [{}] * 8
    assert failures("judge", rows, timeout_s=0.5) == ["timeout"] * 64 + [None] * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "size"),
    [(([{"block": 600}] + [{}] * 11) * 32, 8), ([{"block": 600}] * 96 + [{}] * 32, 16)],
)
def test_hung_plain_calls_that_fill_every_process_do_not_end_the_run(failures, rows, size):
    expected = ["timeout" if each else None for each in rows]
    assert failures("plain", rows, size, workers=12, timeout_s=2) == expected


@pytest.mark.parametrize(
    ("function", "hang"),
    [("judge", {"wait": 600}), pytest.param("plain", {"block": 600}, marks=pytest.mark.slow)],
)
def test_a_reward_that_always_hangs_ends_the_run(failures, function, hang):
    with pytest.raises(RunError, match=rf"no sample of \d+ rows .*{function} timed out after"):
        failures(function, [hang] * 4096, 16, timeout_s=0.05)


@pytest.mark.parametrize(
    "hang", [{"wait": 600}, pytest.param({"thread": 600}, marks=pytest.mark.slow)]
)
def test_a_hung_async_call_costs_no_other(failures, tmp_path, hang):
    rows = [hang] + [{"thread": 0.3}] * 63
    assert failures("judge", rows, timeout_s=1.5) == ["timeout"] + [None] * 63
    assert set(calls(tmp_path).values()) == {1}


@pytest.mark.parametrize(
    ("culprit", "failure"), [({"spin": True}, "timeout"), ({"exit": True}, "crash")]
)
def test_an_async_call_that_takes_its_process_down_fails_alone(
    failures, tmp_path, culprit, failure
):
    rows = [{"wait": 0.2}] * 3 + [culprit] + [{"wait": 0.2}] * 3
    assert failures("judge", rows, timeout_s=1) == [None] * 3 + [failure] + [None] * 3
    assert calls(tmp_path)["3"] == 1


def test_an_async_call_is_not_charged_for_others_that_block_the_loop(failures):
    assert failures("judge", [{"block": 0.1}] * 16, timeout_s=1) == [None] * 16


def test_an_async_call_is_not_charged_for_waiting_behind_those_sent_with_it(failures):
    assert failures("in_turn", [{}] * 64, timeout_s=0.6) == [None] * 64


def test_a_call_for_a_group_has_the_time_of_all_its_samples(failures):
    assert failures("group", [{"block": 0.15}] * 8, 8, timeout_s=0.6) == [None] * 8


def test_a_hung_async_part_holds_up_no_plain_one(using, tmp_path):
    parts = {name: {"fn": f"mine.py:{name}", "sources": [name]} for name in ("judge", "plain")}

    async def work(rewards):
        slow, quick = (Sample("", [], True, {"n": 0, "wait": 600}, source=each) for each in parts)
        hung = asyncio.create_task(rewards.score([slow], [None], 0))
        await asyncio.sleep(0.1)
        assert (await rewards.score([quick], [None], 1))[0].reward == 1
        hung.cancel()

    using(work, parts=parts, timeout_s=600)


def test_a_signal_to_stop_the_job_fails_no_call(using, tmp_path):
    async def work(rewards):
        (first,) = await rewards.score([Sample("", [], True, {"n": 0})], [None], 0)
        sample = Sample("", [], True, {"n": 1, "block": 0.3})
        call = asyncio.create_task(rewards.score([sample], [None], 1))
        while "1" not in calls(tmp_path):
            await asyncio.sleep(0.01)
        os.kill(int(first.extras["pid"]), signal.SIGTERM)
        assert await call == [first]

    using(work, fn="mine.py:plain")


def test_an_import_may_take_as_long_as_a_stall(using, tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(600)")
    with pytest.raises(InputError, match=r"took over 0.5 s \(run.stall_timeout_s\)"):
        using(None, {"stall_timeout_s": 0.5}, fn="slow.py:f")


@pytest.mark.slow
@pytest.mark.parametrize("function", ["plain", "judge"])
def test_a_whole_step_with_long_samples_may_wait(using, function):
    turns = [{"role": "assistant", "content": f"{n} " + "word " * 64} for n in range(500)]
    long = Sample("word " * 32_000, list(range(32_000)), True, {"n": 0}, turns)
    group = [long] + [Sample("", [], True, {"n": 0})] * 15

    async def work(rewards):
        groups = (rewards.score(group, [None] * 16, row) for row in range(1024))
        return Counter(each.reward for scores in await asyncio.gather(*groups) for each in scores)

    assert using(work, fn=f"mine.py:{function}", workers=2, timeout_s=2) == {1: 16_384}


def test_a_hung_call_costs_none_of_those_that_wait_behind_it(failures):
    rows = [{}, {"wait": 600}] + [{}] * 30
    assert failures("in_turn", rows, timeout_s=1) == [None, "timeout"] + [None] * 30


def test_a_score_that_rests_on_another_process_waits_for_a_stop_signal(using, monkeypatch):
    monkeypatch.setattr(pool, "SIGNAL_SPREAD_S", 600)

    async def work(rewards):
        call = asyncio.create_task(rewards.score([Sample("", [], True, {})], [None], 0))
        while not (call.done() or rewards._pool._processes[0].runs_programs):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        return call.done()

    assert not using(work, fn="mine.py:by_program")


def test_an_error_that_quotes_a_key_is_stored_and_logged_without_it(using, capfd):
    (score,) = using(
        lambda rewards: rewards.score([Sample("", [], True, {})], [None], 0),
        fn="mine.py:leaks",
        args={"headers": {"Authorization": "Bearer sk-0123456789"}},
    )
    for text in (score.detail, score.traceback, capfd.readouterr().err):
        assert ("key=<hidden" in text, "sk-0123" in text) == (True, False)


def test_a_system_column_leaves_text_completions_text_for_trl(using):
    item = read_item({"question": "Why?", "system": "Be brief."}, Source(()), ReadOptions())
    sample = Sample("Since.", [], True, item.row, prompt=item.prompt)
    (score,) = using(lambda rewards: rewards.score([sample], [None], 0), fn="mine.py:lengths")
    assert (len(item.prompt), score.reward) == (2, 6.4)
