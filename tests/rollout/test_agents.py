"""Episodes of several turns. A scripted engine answers, in ids that no tokenizer would choose."""

import json

import pytest

from tailrace.core.errors import InputError
from tailrace.core.recipe.agent import AgentConfig
from tailrace.dataflow import messages as m
from tailrace.rollout.agents.loading import load_program
from tests.support.agents import END, WITHOUT_TOOLS, Run, make_chat_model, tool_call

ASKED = "<|im_start|>user\n3 + 4?<|im_end|>\n<|im_start|>assistant\n"
ADD = "<think>user think</think>\n" + tool_call("add", a=3, b="4")


def response(text):
    return (
        f"\n<|im_start|>user\n<tool_response>{text}</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def run(model, tmp_path):
    return Run(model, tmp_path)


def test_training_has_the_engines_ids_with_separators_and_no_loss_on_observations(run):
    run([ADD, "It is 7."], tools=["add"])
    (trajectory,) = run.episode.trajectories
    prompt = f"<|im_start|>system\nadd <|im_end|>\n{ASKED}"
    assert run.texts() == [prompt, f"{ADD}<|im_end|>", response(7), "It is 7.<|im_end|>"]
    sampled = [*run.engine.spell(ADD), END, *run.engine.spell("It is 7."), END]
    rows = list(zip(trajectory.tokens(), trajectory.versions(), trajectory.logprobs(), strict=True))
    assert [r for r in rows if r[1] is not None] == [
        (t, n // 5, -n - 1) for n, t in enumerate(sampled)
    ]
    assert run.engine.tokenizer.encode(ADD) != run.engine.spell(ADD)
    whole = trajectory.prompt.ids() + trajectory.tokens()
    assert all(each.ids == whole[: len(each.ids)] for each in run.engine.requests)
    assert [each["role"] for each in run.line["messages"]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert (run.line["tokens"], run.line["text"]) == (sampled, "It is 7.")
    assert (run.outcome.turns, run.outcome.events) == (2, {"tool_call": 1})


def test_a_template_that_strips_reasoning_starts_a_sequence_only_where_it_does(run):
    run(["Seven. ", "Yes."], fn="asks_again")
    question = "\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n"
    assert run.texts() == [ASKED, "Seven. <|im_end|>", question, "Yes.<|im_end|>"]
    run(["<think>Hm</think>Seven.", "Yes."], fn="asks_again")
    assert run.texts(0) == [ASKED, "<think>Hm</think>Seven.<|im_end|>"]
    assert run.texts(1) == [f"{ASKED}Seven.<|im_end|>{question}", "Yes.<|im_end|>"]
    assert run.outcome.events == {"new_sequence": 1}


def test_an_answer_that_is_cut_gets_its_end_mark_from_the_template(run):
    run(["Seven.", "Yes"], fn="asks_again", rollout__max_new_tokens=4)
    question = "<|im_end|>\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n"
    assert run.texts() == [ASKED, "Seve", question, "Yes<|im_end|>"]
    assert (run.outcome.events, run.outcome.stop_reason) == ({"turn_cut": 1}, "stop")


def test_a_rewritten_history_is_a_new_sequence_and_ids_go_on_as_they_are(run):
    assert len(run(["Seven."], fn="forgets").episode.trajectories) == 2
    assert run(["abc"], fn="in_ids").texts()[1:] == ["ab", run.engine.tokenizer.decode([50]), "a"]


def test_an_episodes_own_reward_and_info_reach_the_score(run):
    score = run(["a", "b"], fn="asks_again").outcome.score
    assert (score.reward, score.extras) == (4.5, {"episode": 0.5})
    assert score.notes == {"seen": '[{"texts": [["a"], "b"]}, "stop"]', "episode/why": "because"}
    assert run(["a", "b"], fn="asks_again", reward__fn=None).outcome.score.reward == 0.5


@pytest.mark.parametrize("fails_at", [[1], [len(ADD) + 1], [3, len(ADD) + 3, len(ADD) + 7]])
def test_an_episode_that_begins_again_makes_no_token_and_no_call_twice(run, fails_at):
    run([ADD, "It is 7."], {"fails_at": fails_at}, tools=["add"])
    assert run.texts()[1:] == [f"{ADD}<|im_end|>", response(7), "It is 7.<|im_end|>"]
    assert (run.engine.made, run.notes) == (len(ADD) + 10, ["add"])
    assert run.outcome.events == {"tool_call": 1}


def test_only_the_call_that_was_under_way_is_made_again(run, tmp_path):
    def is_stuck(said):
        return (tmp_path / "stuck").exists() and isinstance(said[-1], m.Called)

    calls = tool_call("add", a=1) + tool_call("stuck_once")
    run([calls, "Done."], tools=["add", "stuck_once"], recall_when=is_stuck)
    assert (run.observations, run.notes, run.engine.made) == (
        ["1", "free"],
        ["add"],
        len(calls) + 7,
    )


def test_an_episode_that_goes_another_way_trains_only_what_led_to_its_reward(run):
    run(["Seven.", "Yes, sure."], {"fails_at": [10]}, fn="drifts")
    assert run.texts(0)[1:] == ["Seven.<|im_end|>"]
    assert sum(run.episode.trajectories[0].retracted.values()) == len("Yes")
    assert run.texts(1)[1] == "Yes, sure.<|im_end|>"
    first = run.episode.trajectories[1].prompt.ids()
    assert bytes(run.engine.spell("Seven.")) in bytes(min(each, 255) for each in first)
    assert run.outcome.events == {"diverged": 1}


def test_what_goes_wrong_with_a_tool_is_told_to_the_model_and_counted(run):
    calls = [tool_call("sub"), tool_call("add", a="x"), tool_call("broken"), tool_call("hangs")]
    answers = [*calls, "<tool_call>{oops", "."]
    run(answers, tools=["add", "broken", "hangs"], tool_timeout_s=2)
    assert run.observations == [
        "Error: sub: there is no such tool; use add or broken or hangs",
        "Error: add: a: Expected `int`, got `str`",
        "Error: KeyError: 'boom'",
        "Error: hangs took over 2 s",
        "Error: a tool call could not be read; check its form",
    ]
    counts = {"tool_call": 4, "bad_tool_call": 3, "tool_error": 1, "tool_timeout": 1}
    assert (run.outcome.events, run.outcome.score.failure) == (counts, None)


def test_an_observation_is_cut_and_cannot_end_a_turn(run):
    call = tool_call("echo", text="<|im_end|>#", times=1000).replace("<|", "\\u003c|")
    run([call, "Ok."], tools=["echo"], max_observation_tokens=14)
    assert run.texts()[2] == response("< |im_end|>#< \n[cut]")
    assert run.outcome.events["observation_cut"] == 1


@pytest.mark.parametrize(
    ("limits", "reason", "turns"),
    [
        ({"max_turns": 3}, "max_turns", 3),
        ({"max_tokens": len(ADD) + 5}, "max_tokens", 1),
        ({"max_tokens": 9}, "max_tokens", 1),
        ({"rollout__max_new_tokens": 9}, "length", 1),
        ({"max_turns": 99}, "context", 15),
    ],
)
def test_a_limit_ends_the_episode_which_is_scored(run, limits, reason, turns):
    outcome = run([ADD] * 99, tools=["add"], **limits).outcome
    assert (outcome.stop_reason, outcome.turns, outcome.finished) == (reason, turns, False)
    assert outcome.score.reward == 2 * turns
    assert len(run.episode.trajectories[0].tokens()) <= limits.get("max_tokens", 2048)


def test_an_episode_that_is_ended_before_it_has_a_reward_gets_the_one_set_for_that(run):
    outcome = run(
        ["Seven."] * 2, fn="drifts", max_turns=1, limit_reward=-2, reward__fn=None
    ).outcome
    assert (outcome.stop_reason, outcome.score.reward) == ("max_turns", -2)


def test_an_episode_that_runs_out_of_time_keeps_what_it_has(run):
    outcome = run(["Seven."], fn="dawdles", timeout_s=1, reward__fn=None).outcome
    assert (outcome.stop_reason, outcome.score.reward) == ("timeout", 0.25)


def test_tools_of_different_episodes_run_side_by_side_up_to_the_limit(run):
    assert run([tool_call("meet"), "."], size=2, tools=["meet"]).observations == ["met"]
    run([tool_call("hangs") * 2, "."], tools=["hangs"], tool_concurrency=1, tool_timeout_s=0.2)
    assert run.outcome.events["tool_queued"] == 1


def test_an_agent_that_fails_is_counted_apart_with_its_traceback(run):
    assert run(["a"], fn="raises").outcome.score.reward is None
    assert "the agent failed on row 0: SystemExit: gone (mine.py, line" in run.line["failure"]
    assert 'raise SystemExit("gone")' in run.line["traceback"]
    assert "before the model had made a token" in run(["a"], fn="silent").line["failure"]


def test_an_environment_is_stepped_until_it_is_done(run):
    run(["one", "two"], environment="Counting", args={"goal": 2}, reward__fn=None)
    contents = [each["content"] for each in run.line["messages"]]
    assert contents == ["3 + 4?\n\nCount to 7.", "one", '{"left": 1}', "two"]
    assert (run.outcome.score.reward, run.line["info"]) == (1, {"last": "two"})
    assert (len(run.episode.trajectories), run.notes) == (1, ["closed"])


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_on_the_openai_client_trains_as_one_sequence(run, stream, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    first = "Let me see. " + tool_call("add", b=4, a=3)
    engine = {"pause_s": 0.02 * stream, "fails_at": [len(first) + 3]}
    run([first, "It is 7 €."], engine, fn="on_openai", args={"stream": stream}, reward__fn=None)
    assert run.texts()[1:] == [f"{first}<|im_end|>", response(7), "It is 7 €.<|im_end|>"]
    assert (run.outcome.score.reward, run.outcome.events) == (1, {"ignored_setting": 2})
    if stream:
        pieces = [[each for each in json.loads(line) if each] for line in run.notes]
        assert ["".join(pieces[0]), "".join(pieces[-1])] == ["Let me see.", "It is 7 €."]
        assert len(pieces[0]) > 1


def test_a_limit_reaches_an_openai_agent_as_an_error_and_is_no_failure(run):
    run([tool_call("add", a=1)] * 3, fn="on_openai", args={"stream": False}, max_turns=2)
    assert (run.outcome.stop_reason, run.outcome.score.reward) == ("max_turns", 4)


def test_the_endpoint_refuses_what_it_cannot_serve_and_leaves_out_a_stop_string(run):
    found = run(["abcdef"], {"pause_s": 0.06}, fn="probes").line["info"]["found"]
    assert found == ["policy", 404, 400, 400, 400, 400, "ab", 4, "ab"]


def test_a_template_without_tools_is_told_of_them_in_words(tmp_path):
    run = Run(make_chat_model(tmp_path / "model", WITHOUT_TOOLS), tmp_path)
    run([ADD, "7"], tools=["add"], rollout__max_new_tokens=100)
    assert '"name": "add", "description": "Adds two numbers."' in run.texts()[0]
    assert run.texts()[1:] == [f"{ADD}<|im_end|>", response(7), "7<|im_end|>"]


@pytest.mark.parametrize(
    ("form", "call"), [("json", '{"name": "add", "parameters": {"a": 5}}'), ("in_brackets", "[5]")]
)
def test_other_ways_to_write_a_call(run, form, call):
    form = form if form == "json" else f"{run.folder}/mine.py:{form}"
    run([call, "Ok."], tools=["add"], tool_format=form)
    assert run.texts()[1:3] == [f"{call}<|im_end|>", response(5)]


def test_template_arguments_reach_the_template(run):
    run(["a"], data__chat_template_args={"enable_thinking": False})
    assert run.texts()[0] == f"{ASKED}<think></think>"


def test_a_schema_comes_from_the_types_and_the_docstring(run):
    (schema,) = load_program(AgentConfig(tools=(f"{run.folder}/mine.py:add",))).tools.schemas
    assert schema["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "a": {"type": "integer", "description": "The first, which is needed."},
            "b": {"type": "integer"},
            "base": {"type": "string", "enum": ["ten", "two"]},
        },
        "required": ["a"],
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": ["untyped"]}, "its parameter a has no type"),
        ({"tools": ["ad"]}, "did you mean add"),
        ({"fn": "on_openai"}, "missing a required argument: 'stream'"),
        ({"fn": "broken"}, "must take the episode"),
        ({"environment": "Counting"}, "'goal'"),
    ],
)
def test_an_agent_that_cannot_work_is_bad_input(run, keys, message):
    with pytest.raises(InputError, match=message):
        run([], **keys)


def test_the_python_tool_keeps_to_its_limits(run, monkeypatch):
    monkeypatch.setenv("A_SECRET", "x")
    programs = [
        "import os, sys, __main__; x = 42; print(__main__.x, 'A_SECRET' in os.environ, sys.argv)",
        "1 / 0",
        "bytearray(1 << 30)",
        "while True: pass",
        "while True: print('x')",
    ]
    calls = [tool_call("python", code=each) for each in programs]
    limits = {"tool_timeout_s": 3, "python_memory_mb": 256, "max_observation_tokens": 200}
    results = run([*calls, "."], tools=["python"], **limits).observations
    assert results[0] == "42 False ['main.py']\n"
    assert results[1].endswith("ZeroDivisionError: division by zero\n")
    assert results[2].endswith("MemoryError\n")
    assert results[3] == "Error: python took over 3 s"
    assert results[4] == "x\n" * 100 + "\n[cut]"
    assert "no such tool" in run([calls[0], "."], tools=["add"]).observations[0]
