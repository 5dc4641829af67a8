"""Users' reward functions: their calling styles, results, failures, parts and filters."""

import asyncio
import json

import psutil
import pytest

from tailrace.core.errors import InputError
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.records import Sample, Score
from tailrace.rollout.rewards.scoring import Rewards

SOURCE = """
import asyncio, json, os, signal, subprocess, sys, time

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
    if sample.text == "hang":
        time.sleep(600)
    return row["value"]

async def later(sample):
    await asyncio.sleep(0)
    return len(sample.tokens) + sample.finished + (sample.row["value"] == 2**70)

async def together(sample):
    meeting.append(1)
    while len(meeting) < 20 or sample.text == "hang":
        await asyncio.sleep(0.01)
    return 1

meeting = []

async def patient(sample):
    await asyncio.sleep(600 * (sample.text == "hang"))
    return 1

def two(prompt, completion):
    return 1

def four(prompt, completion, answer, data_source=None):
    return 1

def optional(completion, answer=None):
    return 1

def logs(completion_ids, log_metric, log_extra):
    log_metric("mean", 0.5)
    log_extra("word", ["x", "y"])
    return [each[0] for each in completion_ids]

def seen(*values):
    return {"score": 1, "seen": json.dumps(values)}

def verl(ground_truth, solution_str, data_source, extra_info=None, bonus=0):
    return seen(data_source, solution_str, ground_truth, extra_info, bonus)

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [seen(solution_strs, ground_truths)] * len(solution_strs)

async def trl(prompts, completions, level, **others):
    return [seen(prompts, completions, level, others["completion_ids"], others["answer"])] * 2

def areal(prompt, completions, prompt_ids, completion_ids, answer, **row):
    return seen(prompt, completions, prompt_ids, completion_ids, answer, sorted(row))

def areal_renamed(prompt, text, ids, new_ids, **row):
    return seen(text, new_ids)

def as_listed(completions, value, **others):
    return value[0]

def needs(completions, solution):
    return [1, 1]

def scheduled(completions, trainer_state, field=None, **others):
    state = trainer_state
    if field:
        getattr(state, field)
    return [seen(state.global_step, state.max_steps, state.epoch, state.num_train_epochs)] * 2

def verl_both(data_source, solution_str, ground_truth, extra_info):
    return {"score": 1, "reward": 5}

def one(sample):
    return {"reward": 1, "n": 3, "why": "so"}

def keeps_mixed(group):
    return len({each["why"] for each in group}) > 1 / len(group[0]["why"])
"""


@pytest.fixture
def using(tmp_path):
    """`using(work, **keys of reward)` runs `work(rewards)`."""
    (tmp_path / "mine.py").write_text(SOURCE)

    def run(work, filter="none", **keys):
        tree = {"model": {"name": "a/b"}, "data": {"train": "d"}, "algorithm": {"filter": filter}}
        rewards = Rewards(load_recipe(tree | {"reward": {"workers": 1} | keys}, (), tmp_path), None)

        async def main():
            try:
                await rewards.start()
                return await work(rewards)
            finally:
                rewards.close()

        return asyncio.run(main())

    return run


@pytest.fixture
def score(using, tmp_path):
    """Scores each case as a separate row."""

    def run(cases, function="reward", **keys):
        async def work(rewards):
            rows = [{"value": value, "note": str(tmp_path / "note")} for _, value in cases]
            samples = [Sample(t, [5, 2], True, r) for (t, _), r in zip(cases, rows, strict=True)]
            calls = (rewards.score([each], [None], n) for n, each in enumerate(samples))
            return [each for (each,) in await asyncio.gather(*calls)]

        return using(work, fn=f"mine.py:{function}", **keys)

    return run


@pytest.fixture
def score_group(using):
    """Scores the answers "a" and "b" to row 4."""

    def run(row=None, prompt="Q", source="gsm8k", messages=(), fields=None, **keys):
        row = {"prompt": prompt, "answer": "so #### 7"} | (row or {})
        given = {"answer": "7", "source": source, "prompt": prompt, "messages": list(messages)}
        given |= fields or {}
        samples = [
            Sample(text, [n], True, row, prompt_ids=[9], prompt_text="<Q>", **given)
            for n, text in enumerate("ab")
        ]
        return using(lambda rewards: rewards.score(samples, [None, None], 4), **keys)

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
    assert 'raise KeyError("boom")' in scores[2].traceback
    for pid in map(int, (tmp_path / "note").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_caller_that_gives_up_costs_no_process_and_misleads_nobody(using, tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, time\n"
        "def f(sample):\n"
        "    time.sleep(sample.row['wait'])\n"
        "    return {'reward': sample.row['wait'], 'pid': os.getpid()}\n"
    )

    async def work(rewards):
        def score(wait):
            return rewards.score([Sample("", [], True, {"wait": wait})], [None], 0)

        before = await score(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(score(2), 0.05)
        assert await score(0) == before

    using(work, fn="r.py:f")


def test_numbers_and_dicts_are_rewards_and_nothing_else_is(score):
    good = [3, True, {"reward": 0.5, "length": 4, "note": "x"}, {"score": -1}]
    bad = [None, float("nan"), "1.0", [1], {"accuracy": 1}]
    scores = score([("", value) for value in good + bad])
    assert [each.reward for each in scores] == [3, 1, 0.5, -1] + [None] * 5
    assert (scores[2].extras, scores[2].notes) == ({"length": 4}, {"note": "x"})
    assert "mine.py:reward failed on row 6: it returned '1.0'" in scores[6].detail


def test_an_async_reward_sees_the_whole_sample(score):
    assert score([("", 2**70)], "later")[0].reward == 4


@pytest.mark.parametrize(
    ("function", "message"), [("rewadr", "did you mean reward"), ("two", "one parameter")]
)
def test_a_function_that_cannot_be_called_is_bad_input(score, function, message):
    with pytest.raises(InputError, match=message):
        score([], function)


def test_calls_of_an_async_reward_wait_together_and_one_that_hangs_fails_alone(score):
    assert [each.reward for each in score([("", 0)] * 20, "together")] == [1] * 20
    scores = score([("", 0), ("hang", 0), ("", 0)], "patient", timeout_s=1)
    assert [each.failure for each in scores] == [None, "timeout", None]


VERLS = {"turn_scores": [], "tool_rewards": [], "rollout_reward_scores": {}}


def seen(scores):
    assert scores[0].reward == 1, scores[0].detail
    return json.loads(scores[0].notes["seen"])


def test_verls_functions_are_called_by_keyword(score_group):
    scores = score_group({"extra_info": {"n": 1}}, fn="mine.py:verl", args={"bonus": 2})
    assert seen(scores) == ["gsm8k", "a", "7", VERLS | {"n": 1, "num_turns": 2}, 2]
    assert seen(score_group(fn="mine.py:verl_batch")) == [["a", "b"], ["7", "7"]]


def test_trls_functions_get_a_group_with_its_columns_and_an_argument_wins(score_group):
    row = {"Level": 3, "completions": "a column", "completion_ids": None}
    rest = [[3, 3], [[0], [1]], ["so #### 7"] * 2]
    assert seen(score_group(row, fn="mine.py:trl")) == [["Q", "Q"], ["a", "b"], *rest]
    prompt, turns = [{"role": "user", "content": "Q"}], [{"role": "assistant", "content": "a"}] * 2
    scores = score_group(row, prompt, messages=prompt + turns, fn="mine.py:trl")
    assert seen(scores) == [[prompt] * 2, [turns] * 2, *rest]


def test_verls_functions_get_every_turn(score_group):
    fields = {"turns": 3, "transcript": "call result a", "info": {"calls": 2}}
    scores = score_group(fields=fields, fn="mine.py:verl")
    assert seen(scores)[1:4] == ["call result a", "7", VERLS | {"calls": 2, "num_turns": 6}]


def test_verls_reward_is_the_one_under_score(score_group):
    assert score_group(fn="mine.py:verl_both")[0] == Score(1, {"reward": 5})


def test_trls_functions_see_how_far_the_run_is(score_group):
    fields = {"version": 30, "steps": 50, "steps_per_epoch": 20.0}
    assert seen(score_group(fields=fields, fn="mine.py:scheduled")) == [30, 50, 1.5, 3]
    (score, _) = score_group(fn="mine.py:scheduled", args={"field": "log_history"})
    assert "trainer_state has no log_history" in score.detail


def test_no_field_of_a_result_is_lost(score):
    turns = {f"turn {n}": n for n in range(500)} | {f"note {n}": "x" for n in range(500)}
    texts = {f"{n} {end}": "x" * n + end for n in (100_000, 1_000_000) for end in "ab"}
    (whole,) = score([("", {"reward": 1} | turns | texts)])
    assert (len(whole.extras), len(set(whole.notes.values()))) == (500, 5)
    assert whole.notes["100000 a"] == texts["100000 a"]


def test_what_a_function_of_trls_logs_stays_with_the_samples(score_group):
    assert score_group(fn="mine.py:logs")[1] == Score(1, {"mean": 0.5}, notes={"word": "y"})


@pytest.mark.parametrize("function", ["four", "optional"])
def test_a_signature_is_not_guessed_at_if_the_answer_could_go_astray(score, function):
    with pytest.raises(InputError, match="a reward takes one parameter"):
        score([], function)


def test_areals_functions_get_one_sample_and_its_row(score_group):
    scores = score_group({"level": 3, "prompt_ids": "a column"}, fn="mine.py:areal")
    assert seen(scores) == ["<Q>", "a", [9], [0], "so #### 7", ["level"]]
    assert seen(score_group(fn="mine.py:areal_renamed")) == ["a", [0]]


@pytest.mark.parametrize(
    ("function", "value", "message"),
    [
        ("as_listed", [1], "as_listed failed on row 4: it returned [1], not a list of 2"),
        ("as_listed", 1.0, "not a list of 2"),
        ("as_listed", ["1", 1], "it returned '1'"),
        ("as_listed", [None, 1], "no reward for row 4: every reward returned None"),
        ("as_listed", [float("nan"), 1], "every reward returned None"),
        ("needs", 0, "nothing to pass as 'solution'; there are answer, value"),
    ],
)
def test_a_batch_of_another_shape_names_function_and_row(score_group, function, value, message):
    assert message in score_group({"value": value}, fn=f"mine.py:{function}")[0].detail


def test_parts_are_routed_weighted_and_named_and_none_does_not_apply(score_group):
    parts = {
        "listed": {"fn": "mine.py:as_listed", "weight": 0.5},
        "one": {"fn": "mine.py:one", "weight": -2},
        "code": {"fn": "mine.py:needs", "sources": ["code"]},
    }
    first, second = score_group({"value": [None, 3]}, parts=parts)
    assert (first.reward, first.extras, first.notes) == (
        -2,
        {"one": 1, "one/n": 3},
        {"one/why": "so"},
    )
    assert (second.reward, second.extras["listed"]) == (-0.5, 3)
    failed = score_group({"value": [1, 1]}, source="code", parts=parts)[0]
    assert (failed.reward, failed.failure, failed.extras["one"]) == (None, "error", 1)


def test_a_filter_sees_the_text_fields_and_its_failure_is_no_verdict(using):
    async def work(rewards):
        groups = [["a", "b"], ["a", "a"], ["", "a"]]
        return [await rewards.judge([Score(0, notes={"why": w}) for w in g], 4) for g in groups]

    kept, dropped, failed = using(work, "mine.py:keeps_mixed", fn="exact")
    assert (kept, dropped.reason, failed.reason) == (None, "filtered", "error")
    assert "failed on row 4: ZeroDivisionError" in failed.detail
