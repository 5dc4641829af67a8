"""A model's tool calls are parsed or refused, and their results reach its next prompt."""

import json

import pytest

from tailrace.core.errors import InputError
from tests.support.agents import TEMPLATE, Run, make_chat_model, tool_call

ADD, SIZE = tool_call("add", a=3, b=4), tool_call("size", text="a</think></tool_call>")
LISTED = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\nASKED<|im_end|>{% endif %}"
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{% set f = c.function %}WRITTEN{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It shows a result within the turn of its call.
INSIDE = LISTED + TURNS.replace("in messages", "in messages if m.role != 'tool'").replace(
    "WRITTEN",
    "use {{ f.name }} on {{ f.arguments | tojson }}{% for r in messages "
    "if r.tool_call_id == c.id %} gave {{ r.content }}{% endfor %}",
)
# It shows a result only after a message with `tool_calls`.
AFTER = LISTED + TURNS.replace(
    "in messages %}",
    "in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
    "{{ raise_exception('no call') }}{% endif %}",
).replace("WRITTEN", "use {{ f.name }} on {{ f.arguments | tojson }}")
USE = 'Well. use add on {"a": 300, "b": 4}'


def template(asked=None, written=""):
    listed = "" if asked is None else LISTED.replace("ASKED", asked)
    return listed + TURNS.replace("WRITTEN", written)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"), special=["[CALL]", "[WITH]"])


@pytest.fixture
def episode(model, tmp_path):
    def episode(template, answer, fn="uses_tools", parser=None, **keys):
        (model / "chat_template.jinja").write_text(template)
        if parser:
            keys["tool_format"] = f"{tmp_path}/mine.py:{parser}"
        if fn == "uses_tools":
            keys["tools"] = ["add", "size"]
        return Run(model, tmp_path)([answer, "Done."], fn=fn, reward__fn=None, **keys)

    return episode


@pytest.mark.parametrize(
    ("asked", "written"),
    [
        ("Write calls as YAML in <tool_call></tool_call>.", ""),
        ('Write JSON: <tool_call>{"tool": NAME, "args": ARGUMENTS}</tool_call>.', ""),
        ('Write <call>{"name": NAME, "parameters": ARGUMENTS}</call>.', ""),
        ("", "<tool_call>{{ f.name }}(text={{ f.arguments.text }})</tool_call>"),
        ("", "<call>{{ f.arguments | tojson }}</call>"),
        ("", "<call>{{ f.name }}{% for k, v in f.arguments.items() %} {{ v }}{% endfor %}</call>"),
    ],
)
def test_a_format_that_no_parser_reads_is_refused(episode, asked, written):
    with pytest.raises(InputError, match=r"agent\.tool_format"):
        episode(template(asked, written), ADD)


def test_it_is_refused_too_when_the_tools_come_through_the_endpoint(episode):
    with pytest.raises(InputError, match=r"agent\.tool_format"):
        episode(
            template("Write <tool_call>NAME(...)</tool_call>"), ADD, "on_openai", args={"stream": 0}
        )


BARE = '{"name": "add", "parameters": {"a": 3, "b": 4}}'
AS_BARE = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
NAME_FIRST = "<tool_call>{{ f.name }} {{ f.arguments | tojson }}</tool_call>"
WITHOUT_RESULTS = TEMPLATE.replace('"<|im_start|>user\\n<tool_response>" + m.content + ', "")


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        (template("Write calls as JSON in <tool_call></tool_call>."), ADD),
        (template("", NAME_FIRST), '<tool_call>add {"a": 3, "b": 4}</tool_call>'),
        (template("", AS_BARE), f"<think>Hm.</think>\n{BARE}"),
        (template("", AS_BARE), f"[CALL]{BARE}"),
        (template().replace("in messages", "in messages if m.role != 'system'"), ADD),
        ("{# No tools. #}" + template(), ADD),
        (WITHOUT_RESULTS, ADD),
    ],
    ids=["asked", "name first", "reasoned", "marked", "no system", "mentioned", "no results"],
)
def test_a_known_format_makes_the_round_trip(episode, source, answer):
    run = episode(source, answer)
    before, _, after = run.last_prompt.partition(answer)
    assert (run.observations, "size" in before, "7" in after) == (["7"], True, True)


@pytest.mark.parametrize(("source", "sequences"), [(INSIDE, 2), (AFTER, 1)], ids=["in", "after"])
def test_a_template_that_needs_the_call_to_show_its_result_gets_it(episode, source, sequences):
    run = episode(source, USE, parser="marked")
    assert (run.last_prompt.count("use add"), "304" in run.last_prompt) == (1, True)
    assert ("Well." in run.last_prompt, len(run.episode.trajectories)) == (True, sequences)


def test_a_derived_format_reaches_an_agent_through_the_endpoint(episode):
    pairs = "{% for k, v in f.arguments.items() %}<arg={{ k }}>{{ v }}</arg>{% endfor %}"
    said = "So. [CALL]add[WITH]\n<arg=b>4</arg>\n<arg=a>3</arg></call>"
    source = template("", "[CALL]{{ f.name }}[WITH]" + pairs + "</call>")
    run = episode(source, said, "on_openai", args={"stream": True})
    assert (run.observations, "".join(json.loads(run.notes[0]))) == (["7"], "So.")
    assert (len(run.episode.trajectories), run.texts()[1]) == (1, f"{said}<|im_end|>")


def test_a_parser_sees_special_tokens_and_the_message_has_none(episode):
    run = episode(template(""), '[CALL]add[WITH]{"a": 3, "b": 4}', parser="marked")
    assert (run.observations, run.line["info"]["content"]) == (["7"], ['add{"a": 3, "b": 4}'])
    assert len(run.episode.trajectories) == 1


def test_tools_that_neither_template_nor_prompt_names_are_listed(episode):
    assert '"name": "size"' in episode(template(), USE, parser="marked").texts()[0]


OPENS = TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"


@pytest.mark.parametrize(
    ("source", "answer", "parser", "results"),
    [
        (TEMPLATE, f"<think>Perhaps {ADD} but", None, []),
        (TEMPLATE, f"<think>{SIZE}{ADD}", None, []),
        (TEMPLATE, f"{ADD}<think>Or {ADD}", None, ["7"]),
        (TEMPLATE, f"[THINK]{ADD}[/THINK]No.", None, []),
        (OPENS, f"Perhaps {ADD}", None, []),
        (OPENS, f"Perhaps {ADD}</think>{SIZE}", None, ["21"]),
        (TEMPLATE, tool_call("size", text="<think>") + ADD, None, ["7", "7"]),
        (TEMPLATE, '<tool_call>{"name": "add", "args": {"a": 1}}</tool_call>', None, []),
        (OPENS, USE, "marked", []),
        (TEMPLATE, f'<think>{USE}</think>use size on {{"text": "</think>"}}', "marked", ["8"]),
    ],
    ids=range(10),
)
def test_only_calls_outside_the_reasoning_are_made(episode, source, answer, parser, results):
    assert episode(source, answer, parser=parser).observations == results


def test_a_closing_tag_in_an_argument_reaches_the_next_prompt_whole(episode):
    splits = TEMPLATE.replace("m.content if loop.index >= last.user else ", "")
    run = episode(splits, SIZE)
    assert (run.observations, '"a</think></tool_call>"' in run.last_prompt) == (["21"], True)


@pytest.mark.parametrize("stream", [False, True])
def test_the_endpoint_makes_no_call_of_reasoning_that_the_prompt_opened(episode, stream):
    run = episode(OPENS, f"Hm {ADD}", "on_openai", args={"stream": stream})
    assert (run.outcome.turns, run.outcome.score.failure) == (1, None)
    if stream:
        assert "".join(json.loads(run.notes[0])) == f"Hm {ADD}"


def test_a_call_whose_tags_are_special_tokens_is_read_and_not_streamed_as_text(tmp_path):
    model = make_chat_model(tmp_path / "model", special=["<tool_call>", "</tool_call>"])
    given = {"fn": "on_openai", "args": {"stream": True}, "reward__fn": None}
    run = Run(model, tmp_path)([f"So. {ADD}", "It is 7 €."], {"pause_s": 0.003}, **given)
    assert (run.outcome.score.reward, "".join(json.loads(run.notes[0]))) == (1, "So.")
