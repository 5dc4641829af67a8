import asyncio
import os

import psutil
import pytest

from tailrace.core.config import RewardConfig
from tailrace.core.errors import InputError, RunError
from tailrace.core.records import Sample
from tailrace.rollout.reward_pool import RewardPool
from tailrace.rollout.rewards import BUILT_IN, math_score

SOURCE = """
import asyncio, os, signal, subprocess, sys, time

def reward(sample):
    row = sample.row
    if sample.text == "loop":
        child = subprocess.Popen(["sleep", "600"])
        open(row["note"], "w").write(f"{os.getpid()} {child.pid}")
        while True:
            pass
    if sample.text == "exit":
        os._exit(3)
    if sample.text == "quit":
        sys.exit(4)
    if sample.text == "raise":
        raise KeyError("boom")
    if sample.text == "alarm":
        signal.alarm(1)
    if sample.text == "slow":
        time.sleep(1.2)
    return row["value"]

async def later(sample):
    await asyncio.sleep(0)
    return len(sample.tokens) + sample.finished + (sample.row["value"] == 2**70)

def two(prompt, completion):
    return 1
"""


@pytest.fixture
def score(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)

    def run(cases, function="reward", **config):
        async def main():
            pool = RewardPool(RewardConfig(f"{tmp_path}/mine.py:{function}", **config))
            try:
                await pool.start()
                rows = [{"value": value, "note": str(tmp_path / "note")} for _, value in cases]
                samples = [
                    Sample(t, [5, 2], True, row) for (t, _), row in zip(cases, rows, strict=True)
                ]
                return await asyncio.gather(*(pool.score(s, n) for n, s in enumerate(samples)))
            finally:
                pool.close()

        return asyncio.run(main())

    return run


def test_stuck_and_dead_processes_are_replaced_and_counted_apart_from_wrong_answers(
    score, tmp_path
):
    texts = ["loop", "exit", "raise", "quit", "alarm", "slow", "normal"]
    scores = score([(text, 0) for text in texts], workers=2, timeout_s=4)
    assert [each.failure for each in scores] == ["timeout", "crash", "error", "error", *[None] * 3]
    assert [each.reward for each in scores] == [None] * 4 + [0.0] * 3
    assert "mine.py:reward failed on row 1: its process exited with status 3" in scores[1].detail
    assert "KeyError: 'boom' (mine.py, line 16)" in scores[2].detail
    for pid in map(int, (tmp_path / "note").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_reward_that_stops_answering_ends_the_run(score):
    with pytest.raises(RunError, match="no sample of 8 rows"):
        score([("normal", 1)] + [("slow", 1)] * 9, workers=1, timeout_s=0.3)


def test_a_caller_that_gives_up_costs_no_process_and_misleads_nobody(tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, time\n"
        "def f(sample):\n"
        "    time.sleep(sample.row['wait'])\n"
        "    return {'reward': sample.row['wait'], 'pid': os.getpid()}\n"
    )

    async def main():
        pool = RewardPool(RewardConfig(f"{tmp_path}/r.py:f", workers=1))
        await pool.start()
        before = await pool.score(Sample("", [], True, {"wait": 0}), 0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.score(Sample("", [], True, {"wait": 0.5}), 1), 0.05)
        assert await pool.score(Sample("", [], True, {"wait": 0}), 2) == before
        pool.close()

    asyncio.run(main())


def test_a_reward_that_never_answers_ends_the_run(score):
    with pytest.raises(RunError, match=r"no sample of 4 rows .*timed out"):
        score([("slow", 1)] * 30, workers=2, timeout_s=0.01)


def test_numbers_and_dicts_are_rewards_and_nothing_else_is(score):
    good = [3, True, {"reward": 0.5, "length": 4, "note": "x"}, {"score": -1}]
    bad = [None, float("nan"), "1.0", [1], {"accuracy": 1}]
    scores = score([("", value) for value in good + bad])
    assert [each.reward for each in scores] == [3, 1, 0.5, -1] + [None] * 5
    assert scores[2].extras == {"length": 4}
    assert "row 6: ValueError: it returned '1.0'" in scores[6].detail


def test_an_async_reward_sees_the_whole_sample(score):
    assert score([("", 2**70)], "later")[0].reward == 4


@pytest.mark.parametrize(
    ("function", "message"), [("rewadr", "did you mean reward"), ("two", "one parameter")]
)
def test_a_function_that_cannot_be_called_is_bad_input(score, function, message):
    with pytest.raises(InputError, match=message):
        score([], function)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("So 3 + 4 = 7.", "7", 1),
        ("So 3 + 4 = 8.", "7", 0),
        ("It costs $1,200 in all.", 1200, 1),
        ("\\boxed{\\frac{1}{2}}", 0.5, 1),
        ("The answer is $\\sqrt{2}$", "\\sqrt{2}", 1),
        ("The answer is 0.0000001", 1e-7, 1),
        ("She has 72 clips.", "48 + 24 = 72 of 96\n#### 72", 1),
        ("x+1", "x+1", 1),
        ("So \\boxed{New York}.", "New York", 1),
        ("It is -5", "5", 0),
        ("", "0", 0),
    ],
)
def test_math_compares_values_not_spellings(text, answer, expected):
    assert math_score(text, answer) == expected


def test_math_does_not_run_an_answer(tmp_path):
    assert math_score(f"$__import__('os').mkdir('{tmp_path}/x')$", "123456") == 0
    assert os.listdir(tmp_path) == []  # noqa: PTH208


@pytest.mark.parametrize(
    ("name", "text", "finished", "expected"),
    [
        ("exact", " 12\n", False, 1),
        ("exact", "12.", True, 0),
        ("last_number", "5 + 7 = 12.", True, 1),
        ("last_number", "5 + 7 = 12", False, 0),
        ("last_number", "12 is 5 + 7", True, 0),
        ("last_number", "3,12", True, 1),
        ("last_number", "1,012", True, 0),
        ("last_number", "It is .12", True, 0),
        ("last_number", "It is...12", True, 1),
        ("last_number", "12.5", True, 0),
        ("last_number", "twelve", True, 0),
    ],
)
def test_the_simple_rewards(name, text, finished, expected):
    assert BUILT_IN[name](Sample(text, [], finished, {"answer": 12})) == expected
