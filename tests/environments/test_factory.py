"""TRL's kinds of environment, reward and tool, played against a scripted engine."""

import json
import sqlite3
import threading
import time

import pytest

import tailrace
from tailrace.core.errors import InputError
from tailrace.core.objects.given import Objects
from tailrace.core.recipe.loading import load_recipe
from tailrace.dataflow import messages as m
from tests.support.agents import Speaker, make_chat_model, play, tool_call

ROW = {"prompt": [{"role": "user", "content": "Count."}], "start": 10}
UP = tool_call("up", by=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def run(model, tmp_path):
    def run(answers, size=1, recall_when=None, row=ROW, **keys):
        given = {"data.train": row and [row], "rollout.max_new_tokens": 200}
        given |= {key.replace("__", "."): value for key, value in keys.items()}
        objects = Objects(tmp_path / str(time.monotonic_ns()))
        recipe = load_recipe({"model.name": model} | given, objects=objects)
        objects.write()
        names = {key.replace(".", "__"): _value(recipe, key) for key in ["reward.fn", *given]}
        run.engine = Speaker(model, answers, pause_s=0.002 * bool(recall_when))
        group, run.said = play(model, run.engine, size, recall_when, **names)
        run.line = json.loads(group.episodes[0].outcome.readable.data)
        return [each.outcome for each in group.episodes]

    return run


def _value(recipe, key):
    section, name = key.split(".")
    return getattr(getattr(recipe, section), name)


def counter():
    class Counter:
        def __init__(self):
            self.lock, self.count = threading.Lock(), None

        @property
        def broken(self):
            raise AssertionError("a property was evaluated")

        def reset(self, start=0, **row):
            self.count = start
            return f" From {start}."

        def up(self, by: int) -> int:
            """Adds to the count."""
            self.count += by
            return self.count

        async def double(self) -> int:
            self.count *= 2
            return self.count

        def stop(self) -> str:
            raise tailrace.EpisodeOver

        def _hidden(self): ...

        async def get_reward(self):
            return self.count

    return Counter


def test_methods_are_tools_that_run_in_order_and_rewards_see_each_environment(run):
    def tenth(environments, **columns):
        return [each.count / 10 for each in environments]

    answers = [UP + tool_call("double") + UP, "Done."]
    outcomes = run(answers, size=3, agent__environment_factory=counter(), reward__fn=tenth)
    assert [each.score.reward for each in outcomes] == [pytest.approx(26 + 2.6)] * 3
    assert [each["content"] for each in run.line["messages"] if each["role"] != "assistant"] == [
        "Count. From 10.", "12", "24", "26",
    ]  # fmt: skip
    prompt = run.engine.tokenizer.decode(run.engine.requests[0].ids)
    assert prompt.startswith("<|im_start|>system\ndouble stop up <|im_end|>")


def test_after_a_restart_the_state_is_rebuilt_and_no_token_is_made_twice(run):
    def in_third_turn(said):
        return sum(isinstance(e, m.Append) and e.segment.version is None for e in said) >= 2

    answers = [UP, UP, UP, "Done."]
    (outcome,) = run(answers, recall_when=in_third_turn, agent__environment_factory=counter())
    assert (outcome.score.reward, outcome.events) == (16, {"tool_call": 3})
    assert len(run.line["tokens"]) == sum(len(run.engine.spell(each)) + 1 for each in answers)


@pytest.mark.parametrize(
    ("answers", "reward", "reason"),
    [([UP, tool_call("stop") + UP, "Never."], 12, "stop"), ([UP, UP, UP], 14, "max_turns")],
)
def test_a_tool_or_a_limit_ends_the_episode_and_it_is_scored(run, answers, reward, reason):
    (outcome,) = run(answers, agent__environment_factory=counter(), agent__max_turns=2)
    assert (outcome.score.reward, outcome.stop_reason, outcome.turns) == (reward, reason, 2)


def test_a_plain_tool_ends_the_episode_with_its_call_as_the_last_message(run):
    def submit(answer: int):
        raise tailrace.EpisodeOver

    def submitted(sample):
        return (
            sample.finished
            * sample.messages[-1]["tool_calls"][0]["function"]["arguments"]["answer"]
        )

    keys = {"agent__tools": [submit], "reward__fn": submitted, "agent__max_turns": 1}
    (outcome,) = run([tool_call("submit", answer=7)], **keys)
    assert (outcome.score.reward, outcome.events) == (7, {"tool_call": 1})


def test_a_row_chooses_among_several_and_sees_only_its_tools(run):
    class Echo:
        def reset(self, **row):
            self.columns = sorted(row)

        def echo(self, text: str): ...

        def get_reward(self):
            return float(self.columns == ["prompt", "start"])

    both = {"count": counter(), "echo": Echo}
    (outcome,) = run([UP, "."], row=ROW | {"environment": "echo"}, agent__environment_factory=both)
    assert (outcome.score.reward, outcome.events["bad_tool_call"]) == (1, 1)
    assert "system\necho <|" in run.engine.tokenizer.decode(run.engine.requests[0].ids)
    with pytest.raises(InputError, match=r"row 0: its \"environment\" is None; .* 'count', 'echo'"):
        run([], agent__environment_factory=both)


def test_without_data_the_environment_gives_the_prompt(run):
    keys = {"agent__environment_factory": counter(), "row": None}
    assert run([UP, "."], train__steps=1, **keys)[0].score.reward == 2
    assert run.line["messages"][0] == {"role": "user", "content": " From 0."}
    with pytest.raises(InputError, match=r"so set train\.steps"):
        run([], **keys)


def test_a_reward_that_needs_what_was_not_copied_is_told_so(run):
    def locked(environments, **columns):
        return [each.lock.locked() for each in environments]

    (outcome,) = run(["."], agent__environment_factory=counter(), reward__fn=locked)
    assert "a copy of Counter, without `lock`" in outcome.score.detail


def test_an_environment_that_cannot_work_is_refused_before_the_run(run):
    class Silent:
        def reset(self): ...

    class Untyped(Silent):
        def move(self, to): ...

    for factory, message in [
        (Silent, "reward.fn is required"),
        (Untyped, "Untyped.move cannot be a tool: its parameter to has no type"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (object, "object has no method reset"),
    ]:
        with pytest.raises(InputError, match=message):
            run([], agent__environment_factory=factory)


@pytest.mark.parametrize(
    ("name", "args", "reward"),
    [
        # Six tokens with the end, of which two are in the last four of eight.
        ("get_soft_overlong_punishment", {"max_completion_len": 8, "soft_punish_cache": 4}, -0.5),
        # Of the four trigrams, one repeats.
        ("get_repetition_penalty_reward", {}, -0.25),
    ],
)
def test_a_recipe_names_a_reward_factory_of_trl(run, name, args, reward):
    (outcome,) = run(["xyxyx"], reward__fn=f"trl.rewards:{name}", reward__args=args)
    assert outcome.score.reward == reward


def test_a_class_is_made_once_with_its_args(run):
    class Scaled:
        def __init__(self, by):
            self.by = by

        def __call__(self, sample):
            return self.by * sample.row["start"]

    class Agent(Scaled):
        async def __call__(self, episode):
            return self.by * len((await episode.generate()).text)

    keys = {"reward__args": {"by": 3}, "agent__args": {"by": 100}}
    assert run(["ab"], reward__fn=Scaled, agent__fn=Agent, **keys)[0].score.reward == 230


@pytest.mark.parametrize("answer", [tool_call("stop"), UP])
def test_a_get_reward_that_raises_fails_the_episode_however_it_ended(run, answer):
    class Faulty(counter()):
        def get_reward(self):
            return self.cuont

    keys = {"reward__fn": lambda sample: 0.5, "agent__max_turns": 1}
    (outcome,) = run([answer], agent__environment_factory=Faulty, **keys)
    assert outcome.score.reward is None
    assert (
        "no attribute 'cuont'" in outcome.score.detail
        and "return self.cuont" in run.line["traceback"]
    )


def test_an_episode_that_runs_out_of_time_still_gets_its_reward(run):
    class Slow(counter()):
        def wait(self):
            time.sleep(300)

        def get_reward(self):
            return self.count

    keys = {"agent__environment_factory": Slow, "agent__timeout_s": 2}
    (outcome,) = run([tool_call("up", by=-11), tool_call("wait")], **keys)
    assert (outcome.score.reward, outcome.stop_reason) == (-1, "timeout")


def test_an_instance_keeps_one_thread_so_that_it_can_hold_a_database(run):
    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def reset(self):
            self.connection.execute("CREATE TABLE IF NOT EXISTS t (n)")

        def up(self, by: int):
            self.connection.execute("INSERT INTO t VALUES (?)", [by])

        def step(self, text):
            self.up(5)
            return "", self.get_reward(), True

        def get_reward(self):
            return self.connection.execute("SELECT sum(n) FROM t").fetchone()[0]

    assert run(["."], agent__environment=Database)[0].score.reward == 5
    del Database.step
    assert run([UP, UP, "."], agent__environment_factory=Database)[0].score.reward == 4


def test_a_key_in_a_closure_reaches_neither_the_model_nor_the_samples(run, capfd):
    key = "sk-" + "a1b2c3d4" * 4

    def search():
        raise ConnectionError(f"401 for ?key={key}")

    def judge(sample):
        return {"reward": 0, "error": f"401 for ?key={key}"}

    run([tool_call("search"), "."], agent__tools=search, reward__fn=judge)
    assert "?key=<hidden" in run.line["notes"]["error"]
    assert "?key=<hidden" in run.line["messages"][2]["content"]
    assert key not in json.dumps(run.line) + capfd.readouterr().err
