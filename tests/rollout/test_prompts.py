"""From a row to the text that the model reads: all of it arrives, once, or the row is refused."""

import itertools
import json
from functools import cache

import pyarrow as pa
import pytest
import tokenizers
from pyarrow import parquet
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tailrace.core.errors import InputError
from tailrace.core.recipe.loading import load_recipe
from tailrace.planning.preflight import check_data
from tailrace.rollout.agents.loading import load_program
from tailrace.rollout.data.dataset import Dataset, Prompts
from tailrace.rollout.episodes import chat_of
from tests.support.plans import plan_for

TEMPLATE = (
    "{% if tools %}<|go|>tools {{ tools | tojson }} in <tool_call><|end|>{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<|go|>{{ m.role }} {{ m.content.split('</think>')[-1] | trim }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant {{ '!' if hurry }}{% endif %}"
)
ANY_ROLE = TEMPLATE.replace(" if m.role in ('system', 'user', 'assistant', 'tool')", "")
BRACKETS = (
    "{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content }}{% endfor %}"
)
WORDS = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n{% endfor %}Assistant:"
ASKED = "<|go|>user Q<|end|><|go|>assistant "
LED = f"<|go|>system S<|end|>{ASKED}"
ZERO = "A conversation between User and Assistant. Think.\nUser: Q\nAssistant: Well.\n<think>"
AGENTS = """
def add(a: int) -> int:
    "Adds one."
    return a + 1

def score(sample):
    return 0.0
"""
OWN_REWARD = {"reward.fn": "own.py:score"}


def said(role, content="Q", **more):
    return {"role": role, "content": content, **more}


def function(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "integer"}}}
    return {"name": name, "description": "Does it.", "parameters": schema}


def tool(name, parameter="a"):
    return {"type": "function", "function": function(name, parameter)}


def shown(*tools):
    return f"<|go|>tools {json.dumps(tools)} in <tool_call><|end|>"


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    @cache
    def folder(template):
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(models.BPE({c: n for n, c in enumerate(letters)}, []))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        inner.add_special_tokens(["<|go|>", "<|end|>"])
        path = tmp_path_factory.mktemp("model")
        made = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)
        made.save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture
def recipe_for(tmp_path):
    numbers = itertools.count()

    def recipe(rows, keys=None, as_parquet=False):
        path = tmp_path / f"rows{next(numbers)}"
        if as_parquet:
            parquet.write_table(pa.Table.from_pylist(rows), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        (tmp_path / "own.py").write_text(AGENTS)
        tree = {"model": {"name": "a/b"}, "reward": {"fn": "exact"}, "data": {"train": path.name}}
        return load_recipe(tree, keys or {}, tmp_path)

    return recipe


@pytest.fixture
def texts(model_with, recipe_for):
    """What the model reads of each row."""

    def read(*rows, keys=None, template=TEMPLATE, as_parquet=False):
        recipe = recipe_for(list(rows), keys, as_parquet)
        chat = chat_of(recipe, model_with(template), load_program(recipe.agent))
        prompts = Prompts(Dataset.of(recipe), chat.encode, 10_000, 1)
        return [chat.tokenizer.decode(prompts[n][1], special=True) for n in range(len(rows))]

    return read


@pytest.mark.parametrize(
    ("row", "keys", "text"),
    [
        ({"prompt": "Q"}, {}, "Q"),
        ({"Prompt": "Q"}, {"data.prompt_column": "prompt"}, "Q"),
        ({"prompt": "Q"}, {"data.chat": True}, ASKED),
        ({"prompt": "Q"}, {"data.system_prompt": "S"}, LED),
        ({"prompt": "Q"}, {"data.prompt_template": "{prompt}"}, ASKED),
        ({"prompt": "Q"}, {"data.chat_template_args": {"hurry": True}}, f"{ASKED}!"),
        ({"prompt": "Q"}, {"agent.fn": "own.py:score"}, ASKED),
        ({"prompt": "Q", "system": "S"}, {}, LED),
        ({"prompt": "Q", "system": "", "tools": "[]", "images": []}, {}, "Q"),
        ({"prompt": "Q", "tools": [tool("f")]}, {}, shown(tool("f")) + ASKED),
        ({"prompt": "Q", "chat_template_kwargs": '{"hurry": true}'}, {}, f"{ASKED}!"),
        ({"question": "Q"}, {}, ASKED),
        ({"task": "Q"}, {"data.prompt_column": "task"}, ASKED),
        ({"question": "Q", "system": "S"}, {"data.chat": False}, "S\n\nQ"),
    ],
)
def test_text_in_the_prompt_column_is_sent_as_it_is_unless_a_chat_is_wanted(texts, row, keys, text):
    assert texts(row, keys=keys) == [text]


def test_raw_text_for_a_chat_model_is_said_once_and_arithmetic_is_a_chat(tiny, tmp_path):
    (path := tmp_path / "d").write_text('{"prompt": "a", "answer": 1}\n' * 3)
    plan = plan_for(tiny(), data__train=path, data__eval=path, data__chat=None)
    (warning,) = plan.warnings
    assert "set data.chat=true" in warning and plan.first_prompt == "'<s> a'"
    assert not plan_for(tiny(), data__train=path, data__chat=False).warnings
    assert plan_for(tiny(), data__chat=None).first_prompt.startswith("'<s> user ")


@pytest.mark.parametrize(
    ("row", "text", "answer"),
    [
        ({"problem": "Q", "solution": r"So $\boxed{\frac{1}{2}}$."}, ASKED, r"\frac{1}{2}"),
        ({"Query": "Q", "solution": r"$\boxed 2$", "level": 1}, ASKED, "2"),
        ({"problem": "Q", "solution": r"\boxed{1}, \boxed{2}"}, ASKED, r"\boxed{1}, \boxed{2}"),
        ({"problem": "Q", "solution": "Long.", "expected_answer": "3"}, ASKED, "3"),
        ({"question": "Q", "answer": r"It is \boxed{\{1\}}"}, ASKED, r"\{1\}"),
        ({"question": "Q", "answer": r"\boxed{1}"}, ASKED, r"\boxed{1}"),
        ({"question": "Q", "answer": None, "label": "algebra"}, ASKED, None),
        ({"conversations": '[{"id": 1, "from": "human", "value": "Q"}]'}, ASKED, None),
        ({"input": "Q", "label": 4}, ASKED, 4),
        ({"instruction": "Q", "input": "", "output": "4"}, ASKED, "4"),
        ({"instruction": "Q", "input": "R"}, ASKED.replace("Q", "Q\n\nR"), None),
        ({"problem": "Q", "messages": [said("user", "P"), said("assistant")]}, ASKED, None),
        ({"system": "S", "conversations": [{"from": "human", "value": "Q"}]}, LED, None),
        (
            {"conversations": [{"from": "Human", "value": "Q"}, {"from": "gpt", "value": "4"}]},
            ASKED,
            "4",
        ),
    ],
)
def test_the_usual_columns_of_public_datasets_are_read(texts, recipe_for, row, text, answer):
    assert texts(row) == [text]
    assert Dataset.of(recipe_for([row]))[0].answer == answer


CALL = {"name": "f", "arguments": {"a": 3}}
CALL_IN_TEXT = {"name": "f", "arguments": '{"a": 3}'}


@pytest.mark.parametrize(
    "messages",
    [
        [said("Developer", "S"), said("HUMAN"), said("gpt", None, function_call=CALL_IN_TEXT)],
        [said("system", "S"), said("user"), said("model", "", tool_calls=[CALL])],
        [said("system", "S"), said("user"), said("bot", "", tool_calls=json.dumps([CALL_IN_TEXT]))],
        [said("system", "S"), said("user"), said("function_call", json.dumps(CALL))],
        [
            said("system", [{"type": "text", "text": "S", "image": None}]),
            said("user", id="m1", weight=0),
            said("assistant", None, tool_calls=[{"id": "1", "function": CALL_IN_TEXT}]),
        ],
    ],
)
def test_roles_and_calls_in_any_usual_form_read_alike(texts, messages):
    results = [said(role, "7", name="f") for role in ("Tool", "function", "observation", "ipython")]
    expected = f"{LED}<tool_call>{json.dumps(CALL)}</tool_call><|end|><|go|>tool 7<|end|>"
    rows = [{"prompt": [*messages, each]} for each in results]
    assert texts(*rows) == [f"{expected}<|go|>assistant "] * 4


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [tool("f")]},
        {"Tools": json.dumps([tool("f")])},
        {"tools": [json.dumps(tool("f"))]},
        {"tools": str([function("f", "a")])},
        {"tools": [{"type": "function"} | function("f", "a")]},
        {"tools": json.dumps([function("f", "a")]).replace("parameters", "input_schema")},
        {"functions": [function("f", "a")]},
        {"functions": [function("f", "a")], "tools": [tool("f")]},
    ],
)
def test_a_rows_tools_in_any_usual_form_are_shown(texts, columns):
    assert texts({"prompt": [said("user")]} | columns) == [shown(tool("f")) + ASKED]


def test_the_nulls_that_arrow_pads_with_are_not_shown(texts):
    def row(name):
        call = {"function": {"name": "f", "arguments": {name: 1}}}
        history = [said("user"), said("assistant", "", tool_calls=[call]), said("tool", "7")]
        return {
            "prompt": history,
            "tools": [tool("f", name)],
            "chat_template_kwargs": {"hurry": None},
        }

    assert texts(row("a"), row("b"), as_parquet=True) == texts(row("a"), row("b"))
    assert "null" not in texts(row("a"), row("b"), as_parquet=True)[1]


def test_a_rows_tools_join_the_agents_and_must_be_among_them(texts):
    keys = {"agent.tools": ["own.py:add"]}
    own, recipes = texts({"prompt": "Q", "tools": [tool("add", "n")]}, {"prompt": "Q"}, keys=keys)
    assert own == shown(tool("add", "n")) + ASKED and "Adds one." in recipes
    with pytest.raises(InputError, match=r"row 0.*'f', which agent.tools lacks"):
        texts({"prompt": "Q", "tools": [tool("f")]}, keys=keys)


def test_a_rows_tools_arrive_through_a_template_that_lists_none(texts):
    template = TEMPLATE.replace("tools | tojson", "''")
    (text,) = texts({"prompt": "Q", "tools": [tool("f")]}, template=template)
    assert json.dumps(function("f", "a")) in text


def test_tools_that_the_prompt_lists_itself_are_not_shown_again(texts):
    listing = json.dumps(tool("f"))
    (text,) = texts({"prompt": [said("system", listing), said("user")], "tools": [tool("f")]})
    assert text == f"<|go|>system {listing}<|end|>{ASKED}"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (TEMPLATE, ASKED),
        (TEMPLATE, f"\n{LED}Let me see.\n<think>"),
        (TEMPLATE, f"Be brief.\n{ASKED}"),
        (TEMPLATE, ZERO),
        (None, ZERO),
        (BRACKETS, "[INST] Q [/INST] Well"),
        (WORDS, "User: Q\nAssistant:"),
    ],
)
def test_formatted_text_is_not_formatted_again(texts, template, text):
    rows = {"prompt": [said("user", text)]}, {"question": text}
    assert texts(*rows, template=template) == [text, text]


@pytest.mark.parametrize(
    "question", ["What is <|end|> for?", "User: a\nAssistant: b\nWho won?", "[1] or <b>2</b>?"]
)
def test_a_question_that_only_resembles_a_format_is_a_question(texts, question):
    assert texts({"question": question}) == [ASKED.replace("Q", question)]


IMAGE = {"bytes": None, "path": "a.png"}
AFTER_CALL = [said("user"), said("assistant", "Hm.", tool_calls=[CALL]), said("tool", "7")]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "Q", "images": [IMAGE]}, {"keys": OWN_REWARD}, "the model reads only text"),
        ({"prompt": "Q", "Audio URL": "https://a.b/c"}, {"keys": OWN_REWARD}, "'audio_url' has"),
        ({"prompt": "Q", "figure": IMAGE}, {}, "column 'figure' has an image"),
        ({"prompt": "<image 1> Q", "x": {"y": "a.jpg"}}, {"keys": OWN_REWARD}, "column 'x' has"),
        ({"prompt": [said("user", images=["a.png"])]}, {}, "a message has 'images'"),
        ({"prompt": [said("user", [{"type": "video", "text": ""}])]}, {}, r"an image \(video\)"),
        ({"prompt": [said("user", [{"text": "Q", "image": "a.png"}])]}, {}, "reads only text"),
        ({"prompt": [said("user", context="C")]}, {}, "leaves out the 'context' of message 0"),
        ({"prompt": [said("user", name="Ann")]}, {}, "leaves out the 'name' of message 0"),
        ({"prompt": [said("user"), said("assistant", thinking="T")]}, {}, "the 'thinking' of"),
        ({"prompt": [said("user"), said("critic")]}, {}, "message 1, whose role is 'critic'"),
        ({"prompt": [said("user"), said("critic")]}, {"template": BRACKETS}, "the role 'critic'"),
        (
            {"prompt": [said("system"), said("user")]},
            {"template": TEMPLATE.replace("'system', ", "")},
            "message 0, whose role is 'system'",
        ),
        (
            {"prompt": AFTER_CALL},
            {"template": TEMPLATE.replace("m.tool_calls or ", "")},
            "the tool calls of message 1",
        ),
        (
            {"prompt": AFTER_CALL},
            {"template": TEMPLATE.replace("| trim", "if not m.tool_calls")},
            "the 'content' of message 1",
        ),
        ({"question": "What does </think> end?"}, {}, "leaves out part of message 0"),
        ({"prompt": "Q", "tools": ["saw"]}, {}, "not schemas"),
        ({"prompt": ASKED, "tools": [tool("f")]}, {}, "alone could apply its tools"),
        ({"prompt": "Q", "chat_template_kwargs": {"hury": 1}}, {}, "does not read 'hury'"),
        ({"prompt": [said("system"), said("user")], "system": "S"}, {}, "different system prompts"),
        ({"question": "Q", "choices": ["A", "B"]}, {"keys": OWN_REWARD}, "without 'choices'"),
        ({"question": "Q", "choices": [1, 2]}, {}, "without 'choices'"),
        ({"question": "Q", "context": "C"}, {}, "without 'context'"),
        ({"prompt": ASKED}, {"keys": {"data.system_prompt": "S"}}, "formatted twice"),
        ({"prompt": [said("user"), said("assistant"), said("user", ASKED)]}, {}, "2 has the marks"),
        ({"prompt": [said("user", "<|go|>user Q")]}, {}, "formatted twice"),
        ({"question": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"}, {}, "twice"),
        ({"prompt": [said("system")]}, {"keys": {"data.prompt_template": "{prompt}"}}, "is none"),
    ],
)
def test_what_would_not_reach_the_model_is_refused(texts, row, options, message):
    with pytest.raises(InputError, match=rf"line 1 \(row 0\): .*{message}"):
        texts(row, **options)


@pytest.mark.parametrize(
    ("more", "keys"),
    [
        ({"image": None, "videos": [], "audio": {"bytes": None, "path": None}, "image_id": 3}, {}),
        ({"image": "A cat on a mat.", "functions": ["f"], "tools": 2, "options": ["Q"]}, {}),
        ({"image": "python:3.12", "target_drawing": IMAGE, "context": "C"}, OWN_REWARD),
        ({"image": IMAGE, "system": "x + y = 2"}, {"data.ignore_columns": ["image", "System"]}),
        ({"options": ["Q "]}, {}),
        ({"choices": ["A"]}, {"data.prompt_column": "question"}),
    ],
)
def test_columns_that_are_not_for_the_model_do_no_harm(texts, more, keys):
    assert texts({"question": "Q"} | more, keys=keys) == [ASKED]


def test_a_template_may_trim_strip_earlier_reasoning_and_show_any_role(texts):
    earlier = said("assistant", "<think>T</think> A ", reasoning_content="R")
    row = {"prompt": [said("user", " Q\n", lang="en"), earlier, said("critic", "C")]}
    (text,) = texts(row, template=ANY_ROLE, keys={"data.ignore_columns": ["lang"]})
    assert text == f"{ASKED}A<|end|><|go|>critic C<|end|><|go|>assistant "
    switched = TEMPLATE.replace("| trim", "| replace('/fast', '') | trim")
    assert texts({"question": "Q /fast"}, template=switched) == [ASKED]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.system_prompt": "T"}, "data.system_prompt has no effect: every row has"),
        (
            {"data.ignore_columns": ["sytem"]},
            "data.ignore_columns has no effect: no row has 'sytem'",
        ),
        (
            {"data.prompt_column": "question", "data.prompt_template": "{system}"},
            "prompt_column has",
        ),
        (
            {"data.train": None, "data.answer_column": "a"}
            | {"data.mix.x": {"data": "rows0", "answer_column": "answer"}},
            "data.answer_column has no effect: every dataset sets its own",
        ),
    ],
)
def test_a_setting_that_changes_no_row_is_refused(recipe_for, keys, message):
    with pytest.raises(InputError, match=message):
        check_data(
            recipe_for([{"question": "Q", "system": "S", "answer": 1}], keys), thorough=False
        )


def test_a_setting_that_one_row_needs_is_found_beyond_a_quick_scan(recipe_for, monkeypatch):
    monkeypatch.setattr("tailrace.planning.preflight.QUICK_SCAN_S", 0)
    rows = [{"question": "Q", "system": "S" * (n != 1001), "answer": 1} for n in range(3000)]
    check_data(recipe_for(rows, {"data.system_prompt": "T"}), thorough=False)


def test_keywords_that_no_template_reads_are_refused(tiny):
    for name in ("enable_thinking", "content"):
        with pytest.raises(InputError, match=f"chat_template_args.{name} has no effect"):
            plan_for(tiny(), data__chat_template_args={name: False})
    with pytest.raises(InputError, match=r"has no effect: .* data.chat is false"):
        plan_for(tiny(), data__chat_template_args={"bos_token": "a"}, data__chat=False)
