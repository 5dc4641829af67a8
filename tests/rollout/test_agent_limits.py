"""An agent's time limits count only its own time, and no request field or result is lost."""

import pytest

from tailrace.core.errors import InputError
from tests.support.agents import Run, make_chat_model, tool_call


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def run(model, tmp_path):
    return lambda *given, **keys: Run(model, tmp_path)(*given, reward__fn=None, **keys)


def endings(run):
    return {(each.outcome.stop_reason, each.outcome.score.reward) for each in run.group.episodes}


def test_no_episode_times_out_in_the_engines_queue(run):
    result = run(["a", "b"], {"queued_s": [0.04] * 24}, size=24, fn="asks_again", timeout_s=0.5)
    assert endings(result) == {("stop", 0.5)}


def test_no_episode_and_no_call_times_out_for_want_of_a_slot(run):
    limits = {"tool_concurrency": 1, "timeout_s": 0.7, "tool_timeout_s": 0.7}
    result = run([tool_call("nap"), "."], size=12, fn="uses_tools", tools=["nap"], **limits)
    assert endings(result) == {("stop", 1)}
    assert not any("tool_timeout" in each.outcome.events for each in result.group.episodes)


def test_no_episode_times_out_for_others_that_hold_the_event_loop_or_its_threads(run):
    assert endings(run(["a"], size=6, fn="blocks", timeout_s=0.7)) == {("stop", 1)}
    assert endings(run(["a"], size=48, fn="needs_a_thread", timeout_s=10)) == {("stop", 1)}


@pytest.mark.parametrize("fn", ["sleeps_between", "asks_in_vain", "calls_forever"])
def test_an_episode_that_goes_round_in_circles_times_out(run, fn):
    result = run([tool_call("sub")], fn=fn, tools=["add"], timeout_s=0.2, max_turns=500)
    assert result.outcome.stop_reason == "timeout"


def test_an_episode_whose_tool_hangs_times_out_while_it_also_waits_for_an_answer(run):
    call = tool_call("hangs")
    engine = {"queued_s": [0] * (len(call) // 5 + 1) + [600]}
    result = run([call], engine, fn="hangs_in_a_tool_meanwhile", tools=["hangs"], timeout_s=0.2)
    assert (result.outcome.stop_reason, result.outcome.events["tool_call"]) == ("timeout", 1)


@pytest.mark.parametrize(("stream", "retries"), [(False, 2), (True, 0)])
def test_a_clients_timeout_neither_loses_nor_doubles_a_turn_that_waits(run, stream, retries):
    args = {"stream": stream, "retries": retries}
    outcome = run(["Hi."], {"queued_s": [1.3]}, fn="impatient", args=args).outcome
    assert (outcome.turns, outcome.score.reward) == (1, 1)


def test_a_client_that_hangs_up_and_asks_again_gets_the_same_turn_and_then_a_new_one(run):
    result = run(
        ["Hi."], {"queued_s": [0.6]}, fn="posts", args={"requests": [{}, {}], "give_up_s": 0.3}
    )
    assert [each["content"] for each in result.line["info"]["found"]] == ["Hi.", "Hi."]
    assert result.outcome.turns == 2


def test_a_field_of_a_request_takes_effect_or_is_refused_by_name(run):
    tools = [{"type": "function", "function": {"name": "add"}}]
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    refused = {
        "response_format": {"response_format": {"type": "json_object"}},
        "logprobs": {"logprobs": True},
        "chat_template_kwargs": {"chat_template_kwargs": {"enable_thinking": True}},
        "functions": {"functions": [{"name": "add"}]},
        "guided_regex": {"guided_regex": "a+"},
        "a tool is": {"tools": [{"type": "web_search"}]},
        "only text": {"messages": picture},
    }
    harmless = {"user": "me", "logprobs": False, "response_format": {"type": "text"}, "long": True}
    taken = [
        harmless | {"chat_template_kwargs": {"enable_thinking": False}},
        {"tools": tools, "parallel_tool_calls": False, "temperature": 0.5},
    ]
    result = run(
        [tool_call("add") * 2],
        fn="posts",
        args={"requests": [*refused.values(), *taken]},
        data__chat_template_args={"enable_thinking": False},
    )
    *problems, plain, single = result.line["info"]["found"]
    assert [name for name, said in zip(refused, problems, strict=True) if name not in said] == []
    assert (plain["content"], len(single["tool_calls"])) == (tool_call("add") * 2, 1)
    assert result.outcome.events["ignored_setting"] == 1


def test_a_result_is_given_whole_as_text(run):
    whats = ["b'caf\\xc3\\xa9'", "{(1, 2): 3}", "numpy.zeros(1001, int)"]
    calls = "".join(tool_call("gives", what=each) for each in whats)
    limits = {"rollout__max_new_tokens": 400, "max_observation_tokens": 4000}
    result = run([calls], fn="keeps_results", tools=["gives"], **limits)
    assert result.line["info"]["results"] == ["café", '{"(1, 2)": 3}', str([0] * 1001)]


@pytest.mark.parametrize("what", ["[Image()]", "b'\\x89PNG'", "[{'type': 'audio', 'data': 'x'}]"])
def test_a_result_that_is_no_text_fails_its_episode(run, what):
    result = run([tool_call("gives", what=what), "."], fn="uses_tools", tools=["gives"])
    assert "which the model cannot read; return text" in result.line["failure"]


@pytest.mark.parametrize(
    ("tool", "problem"), [("draws", "an image"), ("streams", "yields"), ("takes_any", "by name")]
)
def test_a_function_that_cannot_give_or_take_what_a_tool_does_is_refused(run, tool, problem):
    with pytest.raises(InputError, match=problem):
        run(["."], fn="uses_tools", tools=[tool])


def test_a_rows_tools_and_template_arguments_reach_every_turn(run):
    row = {
        "tools": [{"type": "function", "function": {"name": "reserve"}}],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    result = run([tool_call("add", a=1), "."], row=row, fn="uses_tools", tools=["add"])
    assert result.last_prompt.startswith("<|im_start|>system\nreserve add <|im_end|>")
    assert result.last_prompt.endswith("assistant\n<think></think>.<|im_end|>")


def test_an_answer_that_the_row_has_begun_is_in_the_next_prompt_once(run):
    begun = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Well,"}]
    result = run(["a", "b"], row={"prompt": begun}, environment="Counting", args={"goal": 2})
    contents = [each["content"] for each in result.line["messages"]]
    assert contents == ["Go.\n\nCount to 7.", "Well,a", '{"left": 1}', "b"]


@pytest.mark.slow
def test_more_episodes_than_a_client_has_connections_wait_at_the_endpoint_together(run):
    result = run(["Hi."], {"queued_s": [30]}, size=1200, fn="shares_a_client", timeout_s=15)
    assert endings(result) == {("stop", 1)}
    assert {each.outcome.turns for each in result.group.episodes} == {1}
