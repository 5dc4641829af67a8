"""Parsers that are derived from a template read what it writes, and the sequence goes on."""

import asyncio
import json
import time
from functools import cache
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tailrace.core.errors import InputError
from tailrace.core.recipe.agent import AgentConfig
from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.agents.calls import RawAnswer
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.conversation import Conversation
from tailrace.rollout.agents.episode import GenerateRequest
from tailrace.rollout.agents.formats.values import typed

END = "<|end|>"
SPECIAL = [END, "<|turn|>", "<|do|>", "<|on|>", "<|q|>", "<|wait|>", "<|muse|>", "<|mused|>"]
HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"]
LISTED = "{% if tools %}<|turn|>system\n{{ tools | tojson }}<|end|>{% endif %}"
QUESTION = {"role": "user", "content": "Go."}


def template(call, around=("", "", ""), end=END, result="<|turn|>tool\n{{ m.content }}<|end|>"):
    first, between, last = around
    return (
        LISTED + "{% for m in messages %}{% if m.role == 'tool' %}" + result + "{% else %}"
        "<|turn|>{{ m.role }}\n{% if m.thinking %}<|muse|>{{ m.thinking }}<|mused|>{% endif %}"
        "{{ m.content }}{% if m.tool_calls %}" + first + "{% for c in m.tool_calls %}"
        "{% set f = c.function %}" + call + "{% if not loop.last %}" + between + "{% endif %}"
        "{% endfor %}" + last + end + "{% else %}<|end|>{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def each(pair, between=""):
    return (
        "{% for k, v in f.arguments.items() %}" + pair + "{% if not loop.last %}" + between
        + "{% endif %}{% endfor %}"
    )  # fmt: skip


BARE, JSON = "{{ v if v is string else v | tojson }}", "{{ f.arguments | tojson }}"
TAGS = "<call>\n<fn={{ f.name }}>\n" + each("<arg={{ k }}>\n{{ v }}\n</arg>\n") + "</fn>\n</call>"
MARKED = "<|do|>{{ f.name }}<|on|>" + JSON
FLAGGED = '<p name="{{ k }}" text="{{ v is string }}">' + BARE + "</p>"
OWN_QUOTES = "{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}"
UNESCAPED = '{{ k }}={{ "\'" + v + "\'" if v is string else v }}'
LIST = "<|do|>[", ", ", "]<|on|>"
FORMATS = {
    "tags": template(TAGS),
    "keys as tags": template("<c>{{ f.name }}" + each("<{{ k }}>" + BARE + "</{{ k }}>") + "</c>"),
    "flagged": template('<c name="{{ f.name }}">' + each(FLAGGED) + "</c>", ("<cs>", "", "</cs>")),
    "entities": template("<c={{ f.name }}>" + each("<p={{ k }}>{{ v | e }}</p>") + "</c>"),
    "marked JSON": template(MARKED),
    "JSON list": template('{"tool": "{{ f.name }}", "with": ' + JSON + "}", LIST),
    "python": template("{{ f.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")", LIST),
    "unescaped": template("{{ f.name }}(" + each(UNESCAPED, ", ") + ")", LIST),
    "own quotes": template("<|do|>{{ f.name }}{ " + each(OWN_QUOTES, ",") + "}<|on|>"),
    "words": template("Use: {{ f.name }}\nOn: " + JSON + "\n"),
    "own end": template(MARKED, end="<|wait|>", result="[{{ m.name }} {{ m.content }}]"),
    "name in id": template("<|do|>{{ c.id }}<|on|>" + JSON),
}

KINDS = {"code": "string", "zip": "string", "blank": "string", "flag": "boolean"}
KINDS |= {"rate": "number", "items": "array", "table": "object", "limit": ["integer", "null"]}
PROPERTIES = {key: {"type": kind} for key, kind in KINDS.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
    for name, properties in [("run", PROPERTIES), ("now", {})]
]
CODE = "  def f(x):\n\tprint(\"<b>é</b>\", x['k'], g(y='1', w='2'))  # </think> & \\n\n"
VALUES = {"code": CODE, "zip": "007", "blank": "", "flag": False, "rate": -1.5e-7, "limit": None}
VALUES |= {"items": [1, "a, b", True, []], "table": {"k": {"zip": "3"}, "two words": "it's"}}
RICH, NOW = {"name": "run", "arguments": VALUES}, {"name": "now", "arguments": {}}
SMALL = {"name": "run", "arguments": {"zip": "3", "limit": 41}}


class Model:
    """A byte-level tokenizer with a template, and a recorder that gives scripted answers."""

    def __init__(self, folder, source, special=SPECIAL, stops=(END,), given=None, **more):
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        inner = Inner(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        inner.add_special_tokens(special)
        more |= {"tokenizer_object": inner, "chat_template": source, "eos_token": stops[0]}
        PreTrainedTokenizerFast(**more).save_pretrained(folder)
        self.tokenizer, config = Tokenizer(str(folder)), AgentConfig(tool_format=given)
        self.chat = Chat(self.tokenizer, config, TOOLS)
        stop_ids = self.tokenizer.ids("".join(stops))
        self.plan = SimpleNamespace(
            recipe=SimpleNamespace(agent=config, rollout=SimpleNamespace(stop=())),
            model=SimpleNamespace(stop_ids=stop_ids, reach=10**6),
            max_episode_tokens=10**6,
        )

    def writes(self, *calls, **message):
        """The template's own text for an answer with these calls."""
        prompt = self.tokenizer.render([QUESTION], TOOLS)
        history = [QUESTION, self.chat.probe.calling(*calls) | message]
        ending = {"continue_final_message": False}
        return self.tokenizer.render(history, TOOLS, ending).removeprefix(prompt)

    def play(self, *answers, stop=()):
        """Gives each call the result 7. Returns the replies, and keeps the prompts and events."""
        script, self.prompts = [*answers, "Done." + END], []

        class Sequence:
            def __init__(self, ids):
                self.ids = ids

        async def answer(sequence, answer):
            self.prompts.append(self.tokenizer.decode(sequence.ids, special=True))
            answer.add(self.tokenizer.ids(script.pop(0)))
            sequence.ids = sequence.ids + answer.tokens

        recorder = SimpleNamespace(
            open=lambda ids, *images: Sequence(ids),
            observe=lambda base, ids, *images: Sequence(base.ids + ids),
            answer=answer,
            generator=SimpleNamespace(max_new_tokens=10**4),
        )
        item = SimpleNamespace(template_args={}, messages=[QUESTION], is_raw=False)
        conversation = Conversation(self.plan, self.chat, item, recorder)
        self.events, messages, replies = conversation.events, [QUESTION], []
        while script and (not replies or replies[-1].tool_calls):
            request = GenerateRequest(messages, TOOLS, None, stop, "policy")
            replies.append(asyncio.run(conversation.generate(request)))
            made = replies[-1].tool_calls
            results = [{"role": "tool", "tool_call_id": c["id"], "content": "7"} for c in made]
            messages = [*messages, replies[-1].message, *results]
        return replies


def calls_of(reply):
    """As JSON, in which False is not 0."""
    return json.dumps([each["function"] for each in reply.tool_calls])


@pytest.fixture(scope="module")
def models_by_format(tmp_path_factory):
    return cache(lambda name: Model(tmp_path_factory.mktemp("model"), FORMATS[name]))


@pytest.fixture(params=FORMATS)
def model(request, models_by_format):
    return models_by_format(request.param)


def test_calls_are_read_with_their_types_and_continue_one_sequence(model):
    first = model.writes(NOW, RICH, SMALL, content="Let me see.\n", thinking="Hm.")
    one, two, last = model.play(first, second := model.writes(SMALL))
    assert (calls_of(one), calls_of(two)) == (json.dumps([NOW, RICH, SMALL]), json.dumps([SMALL]))
    assert (one.message["content"], one.message["reasoning_content"]) == ("Let me see.", "Hm.")
    assert (last.message["content"], model.events) == ("Done.", {})
    assert model.prompts[2].startswith(model.prompts[1] + second)
    history = [QUESTION, one.message | {"content": "Let me see.\n", "thinking": "Hm."}]
    for call in one.tool_calls:
        history.append({"role": "tool", "name": call["function"]["name"], "content": "7"})
    assert model.prompts[1] == model.tokenizer.render(history, TOOLS)


def test_a_call_within_reasoning_is_not_made(model):
    call = model.writes(SMALL).removesuffix(END).removesuffix("<|wait|>")
    for thought in (call, call[: call.index("41")]):
        assert calls_of(model.play(model.writes(NOW, thinking=thought))[0]) == json.dumps([NOW])
    assert (model.play(f"<think>{call}{END}")[0].tool_calls, model.events) == ([], {})


def test_a_broken_call_is_counted_and_the_whole_one_before_it_is_made(model):
    text = model.writes(NOW, SMALL)
    reply = model.play(text[: text.index("41") + 1] + END)[0]
    assert (calls_of(reply), reply.bad_call) == (json.dumps([NOW]), True)
    assert model.events["bad_tool_call"] == 1


def test_prose_is_no_call(model):
    prose = 'Use: care\nOn: {"a": 1}, as in run(zip="3") or [1, 2] <b>now</b>.'
    (reply,) = model.play(prose + END)
    assert (reply.message, reply.bad_call) == ({"role": "assistant", "content": prose}, False)


def test_a_long_answer_of_broken_calls_is_read_quickly(model):
    text, started = model.writes(SMALL), time.process_time()
    for part in (text[: text.index("3")] * 500, text[: text.index("3")] + " " * 30_000):
        for answer in (part, f"<think>{part}"):
            assert not model.chat.read(RawAnswer(answer, tools={"run": {}}), answer).calls
    assert time.process_time() - started < 3


def test_the_sequence_keeps_a_call_that_the_template_would_write_otherwise(models_by_format):
    model, said = models_by_format("tags"), "<fn=run><arg=flag>true</arg></fn></call>"
    reply = model.play(said + END)[0]
    assert reply.tool_calls[0]["function"]["arguments"] == {"flag": True}
    assert model.prompts[1].startswith(f"{model.prompts[0]}{said}{END}<|turn|>tool\n7")


def test_a_name_and_a_key_between_marks_may_have_spaces(models_by_format):
    call = {"name": "web: look up", "arguments": {"page [size]": 2}}
    model = models_by_format("flagged")
    assert calls_of(model.play(model.writes(call))[0]) == json.dumps([call])


def test_a_call_that_a_stop_string_ends_gets_the_end_token(models_by_format):
    model = models_by_format("tags")
    model.play(said := model.writes(SMALL), stop=["</call>"])
    assert model.prompts[1].startswith(f"{model.prompts[0]}{said}<|turn|>tool\n7")


@pytest.mark.parametrize(("end", "kept"), [("<|wait|>[now 8]", ""), (END, END)])
def test_the_templates_end_of_calls_ends_the_turn_or_is_added(models_by_format, end, kept):
    model = models_by_format("own end")
    model.play("<|do|>now<|on|>{}" + end)
    assert f"<|do|>now<|on|>{{}}{kept}<|wait|>[now 7]" in model.prompts[1]


def test_the_id_that_a_model_writes_names_the_result_unless_it_is_taken(tmp_path):
    result = "<|turn|>{{ m.tool_call_id }} {{ m.content }}<|end|>"
    model = Model(tmp_path, template("<|do|>{{ f.name }}#{{ c.id }}<|on|>" + JSON, result=result))
    said = "<|do|>now #abc<|on|>{}" + END
    assert not model.play("No." + END)[0].tool_calls
    ids = [each.tool_calls[0]["id"] for each in model.play(said, said)[:2]]
    assert (ids, "<|turn|>abc 7" in model.prompts[1]) == (["abc", "c00020000"], True)


def test_reasoning_that_the_template_strips_starts_a_new_sequence(tmp_path):
    stripped = "{{ m.content.split('</think>')[-1] }}{% if"
    source = template(TAGS).replace("{{ m.content }}{% if", stripped)
    model = Model(tmp_path, source.replace("m.thinking", "false"))
    model.play("<think>Hm.</think>" + model.writes(SMALL))
    assert (model.events, "Hm." in model.prompts[1]) == ({"new_sequence": 1}, False)


CHANNELS = (
    "{{ tools | tojson }}{% for m in messages %}{% if m.thinking %}<|start|>assistant<|channel|>"
    "analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>" + JSON + "<|call|>"
    "{% else %}{% if m.role == 'assistant' %}<|channel|>final"
    "{% endif %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)


def test_harmony_is_read_in_the_order_in_which_models_write_it(tmp_path):
    model = Model(tmp_path, CHANNELS, [END, *HARMONY], ("<|return|>", "<|call|>"))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    call = 'commentary to=functions.run <|constrain|>json<|message|>{"zip":"3","limit":41}<|call|>'
    one, two = model.play(thought + call, thought + "final<|message|>Seven.<|return|>")
    assert (calls_of(one), one.message["content"], model.events) == (json.dumps([SMALL]), "", {})
    assert two.message == {"role": "assistant", "content": "Seven.", "reasoning_content": "Hm."}
    assert model.play(thought + "commentary to=python<|message|>1<|call|>")[0].bad_call


@pytest.mark.parametrize(
    ("example", "said"),
    [
        (
            "<function=NAME><parameter=KEY>VALUE</parameter></function>",
            "\n<function=run>\n<parameter=zip>\n3\n</parameter>\n<parameter=limit>\n41\n"
            "</parameter>\n</function>\n",
        ),
        (
            "{name} <arg_key>{key}</arg_key> <arg_value>{value}</arg_value>",
            "run\n<arg_key>zip</arg_key><arg_value>3</arg_value>\n<arg_key>limit</arg_key>"
            "<arg_value>41</arg_value>\n",
        ),
    ],
    ids=["function", "arg_key"],
)
def test_a_template_that_writes_no_calls_is_read_by_its_example(tmp_path, example, said):
    asking = "tojson }} Write <tool_call>" + example + "</tool_call>."
    model = Model(tmp_path, template("").replace("tojson }}", asking))
    reply = model.play(f"<tool_call>{said}</tool_call>{END}")[0]
    assert (calls_of(reply), model.events) == (json.dumps([SMALL]), {})


@pytest.mark.skipif(
    transformers.__version__.startswith("5.19."), reason="it keeps no groups of a close_pattern"
)
def test_a_response_template_reads_what_no_derived_parser_does(tmp_path):
    source = template("<call>" + JSON + " for {{ f.name }}</call>")
    with pytest.raises(InputError, match="cannot read back"):
        Model(tmp_path / "without", source)
    call = {"name": "{name}", "arguments": "{content}"}
    field = {"open": "<call>", "close_pattern": r" for (?P<name>\w+)</call>", "content": "json"}
    field |= {"repeats": True, "transform": {"type": "function", "function": call}}
    fields = {"tool_calls": field, "content": {"close": END, "content": "text"}}
    declared = {"start_anchor": "<|turn|>assistant\n", "fields": fields}
    model = Model(tmp_path / "with", source, response_template=declared)
    reply = model.play(model.writes(RICH, NOW, content="So.", thinking="Hm."))[0]
    assert (calls_of(reply), reply.message["content"]) == (json.dumps([RICH, NOW]), "So.")
    assert (model.events, model.play("<call>{ for now</call>" + END)[0].bad_call) == ({}, True)


def test_a_template_that_lists_no_tools_shows_an_example_in_its_own_format(tmp_path):
    model = Model(tmp_path, template(MARKED).removeprefix(LISTED))
    model.play("<|do|>now<|on|>{}" + END)
    assert 'write\n<|do|>NAME<|on|>{"KEY": "VALUE"}<|end|><|turn|>user' in model.prompts[0]
    assert model.prompts[1].endswith("<|turn|>tool\n7<|end|><|turn|>assistant\n")


def test_a_template_that_can_show_no_result_is_refused(tmp_path):
    only_first = template(MARKED, result="").replace(
        "{{ m.content }}", "{{ m.content * loop.first }}"
    )
    with pytest.raises(InputError, match="cannot show a tool's result"):
        Model(tmp_path, only_first)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": "integer"}, "3 apples", "3 apples"),
        ({"type": "array"}, "[(1, 'a\\n'), None]", [[1, "a\n"], None]),
        ({}, "12", 12),
        ({}, "NaN", "NaN"),
    ],
)
def test_bare_text_takes_its_type_from_the_schema(schema, text, value):
    parameters = {"properties": {"key": schema}, "$defs": {"Code": {"type": "string"}}}
    assert typed(text, parameters, "key") == value
