"""A turn's work does not grow with its history, and its prompt is that of a whole rendering."""

from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.records import image_mark
from tailrace.engines.conformance.bench import make_tokenizer
from tailrace.engines.protocol import Chunk
from tailrace.models.chat_template import ChatTemplate
from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.formats.probe import CALL, TOOLS
from tailrace.rollout.agents.history import forms
from tailrace.rollout.agents.history.reuse import PerMessage
from tailrace.rollout.agents.history.window import Formatter
from tests.support import vision
from tests.support.agents import END, TEMPLATE, Speaker, make_chat_model, play, tool_call

PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
ITEM = SimpleNamespace(is_raw=False, messages=[])


def looping(heading, start=""):
    return (
        "{% set ns = namespace(count=0) %}" + start + "{% for m in messages %}<{{ m.role }}>"
        + heading + "{{ m.content }}{% endfor %}<assistant>"
    )  # fmt: skip


ODD = {
    "numbers all": looping("{{ loop.index }}"),
    "numbers the rare": looping(
        "{% if m.role == 'system' %}{% set ns.count = ns.count + 1 %}{{ ns.count }}{% endif %}"
    ),
    "alternates": looping("{{ loop.index % 2 }}"),
    "toggles at results": looping(
        "{% if m.role == 'tool' %}{% set ns.count = not ns.count %}{% endif %}{{ ns.count }}"
    ),
    "changes late": looping("{% if loop.index > 70 %}!{% endif %}"),
    "changes where it is told": looping("{% if loop.index == late %}!{% endif %}"),
    "remembers a word": looping(
        "{% if 'whisper' in m.content %}{% set ns.count = 1 %}{% endif %}"
        "{{ ns.count if m.content.lstrip('Question ') == '41.' }}"
    ),
    "changes nothing": looping(""),
    "repeats the first": looping("{{ messages[0].content }}"),
    "starts with the last": looping("", "{{ messages[-1].role }}"),
}


def chat_with(folder, source, **args):
    make_tokenizer(source).save_pretrained(folder)
    return Chat(Tokenizer(str(folder), template_args=args), AgentConfig(tool_format="hermes"), [])


def made_round(kind, number):
    """An answer and what follows it. The words of `kind` say what they have."""
    answer = {"role": "assistant", "content": f"Answer {number}."}
    if "think" in kind:
        answer["content"] = f"<think>\nHm {number}.\n</think>\n\n{answer['content']}"
    if "reason" in kind:
        answer["reasoning_content"] = f"Hm {number}."
    ids = [f"call{number:04}{n}" for n in range(kind.count("call"))]
    if ids:
        answer["tool_calls"] = [{"id": id, "type": "function", "function": CALL} for id in ids]
    rest = [{"role": "tool", "tool_call_id": id, "content": f"Result {id}"} for id in ids]
    rest += [{"role": "system", "content": f"Rule {number}."}] * ("system" in kind)
    question = {"role": "user", "content": f"Question {number}." + " whisper" * ("whisper" in kind)}
    question["content"] += image_mark(f"{number}-48x32.png") * ("image" in kind)
    return [answer, *(rest if ids else [*rest, question])]


def compare(chat, kinds, tools=TOOLS):
    """Checks each turn against a whole rendering. Returns how many were spared one."""
    lengths, spared = [], 0

    def counted(messages, *more):
        lengths.append(len(messages))
        return chat.format(messages, *more)

    watched = SimpleNamespace(format=counted, tokenizer=chat.tokenizer, probe=chat.probe)
    formatter, history = Formatter(watched, ITEM), [{"role": "user", "content": "Begin."}]
    for number, kind in enumerate(kinds):
        longer = history + made_round(kind, number)
        lengths.clear()
        with suppress(ValueError):  # The template has no such round, which is then left out.
            formatted, history = formatter.format(longer, tools, {}), longer
        if len(longer) not in lengths:
            assert formatted == chat.format(longer, tools, ITEM, {}), (number, kind)
            spared += 1
    return spared


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gemma3", "gemma4", "lfm2", "glm5"]
)
def test_a_published_template_gives_the_text_of_a_whole_rendering(tmp_path, name):
    chat = chat_with(tmp_path, (PUBLISHED / f"{name}.jinja").read_text())
    # The last question makes some templates drop reasoning that lies far back.
    kinds = ["plain"] * 6 + ["reason call"] * 3 + ["call"] * 30 + ["plain", "system", "think"]
    assert compare(chat, kinds) >= 5


@pytest.mark.parametrize("source", [TEMPLATE, *ODD.values()], ids=["tests' own", *ODD])
def test_so_does_a_template_that_counts_or_looks_far_back(tmp_path, source):
    chat = chat_with(tmp_path, source, **({"late": 99} if "late" in source else {}))
    spared = compare(chat, ["plain"] * 8 + ["whisper"] + ["plain"] * 45, tools=())
    assert spared or source != ODD["changes nothing"]
    compare(chat, ["system"] * 8 + ["plain"] * 25 + ["system"], tools=())
    compare(chat, ["call"] * 9 + ["plain"] * 25 + ["call"] * 20, tools=())


def test_images_keep_their_places_and_the_numbers_that_a_template_gives_them(tmp_path):
    vision.build(tmp_path, "qwen2_5_vl", (PUBLISHED / "qwen2_5_vl.jinja").read_text())
    kinds = ["plain"] * 24 + ["image", "plain"] * 16
    for args in ({}, {"add_vision_id": True}):
        chat = Chat(Tokenizer(str(tmp_path), template_args=args), AgentConfig(), [])
        assert compare(chat, kinds, tools=()) >= (5 if args else 15)


def test_a_result_for_a_call_far_back_is_rendered_with_the_whole_history(tmp_path):
    naming = (
        "{% for other in messages if m.tool_call_id %}{% for c in other.tool_calls or [] %}"
        "{{ other.content if c.id == m.tool_call_id }}{% endfor %}{% endfor %}"
    )
    chat = chat_with(tmp_path, looping(naming + "{{ m.tool_calls }}"))
    formatter, history = Formatter(chat, ITEM), [{"role": "user", "content": "Begin."}]
    for number in range(24):
        answer, result = made_round("call", number)
        result["tool_call_id"] = "call00070" if number == 23 else result["tool_call_id"]
        formatted = formatter.format(history := [*history, answer, result], (), {})
    assert formatted == chat.format(history, (), ITEM, {})


def test_a_message_is_converted_again_after_any_edit_in_place():
    arguments, seen = {"a": 1, "b": 2}, []
    convert = partial(PerMessage().map, seen.append)
    message = {"content": "x", "tool_calls": [{"arguments": arguments}]}
    edits = [
        lambda: None,
        lambda: arguments.update(a=True),
        lambda: arguments.update(a=arguments.pop("a")),
        lambda: message.update(content="y"),
        lambda: message.update(content=message.pop("content")),
        lambda: message.update(name="z"),
    ]
    for count, edit in enumerate(edits, 1):
        edit()
        convert([message])
        convert([dict(message)])
        assert len(seen) == count
    message["content"] = np.zeros((2, 2, 3), np.uint8)
    convert([message])
    convert([message])
    assert len(seen) == len(edits) + 2


AGENTS = """
import json, urllib.request

async def talks(episode, turns, edit_at=None):
    for turn in range(turns):
        if turn == edit_at:
            episode.messages[20]["content"] = "Edited."
        reply = await episode.generate(episode.messages)
        episode.messages += [reply.message, {"role": "user", "content": f"Go on, {turn}."}]

def posts(messages, base_url, turns):
    for turn in range(turns):
        body = json.dumps({"messages": messages}).encode()
        with urllib.request.urlopen(f"{base_url}/chat/completions", body, 30) as response:
            said = json.load(response)["choices"][0]["message"]
        messages += [said, {"role": "user", "content": f"Go on, {turn}."}]

def f() -> str:
    return "7"
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_chat_model(tmp_path_factory.mktemp("chat"), context=16_384)
    (folder / "mine.py").write_text(AGENTS)
    return folder


def episode_of(model, answer, turns, **keys):
    """The sequences of an episode in which the model always gives this answer, as texts."""
    speaker = Speaker(model, [])

    async def generate(request):
        yield Chunk(tokens := [*speaker.spell(answer), END], [0.0] * len(tokens), 0, "stop")

    keys |= {"agent__max_turns": turns, "rollout__max_new_tokens": 100}
    group, _ = play(model, SimpleNamespace(generate=generate), **keys)
    (episode,) = group.episodes
    assert (episode.outcome.turns, episode.outcome.score.failure) == (turns, None)
    return [speaker.tokenizer.decode(e.prompt.ids() + e.tokens()) for e in episode.trajectories]


@pytest.mark.parametrize("driver", ["talks", "posts", "f"])
def test_an_episodes_work_is_in_proportion_to_its_turns(model, monkeypatch, driver):
    rendered, checked, turns = [], [], 120
    render, check = ChatTemplate.render, forms.plain_message
    monkeypatch.setattr(
        ChatTemplate, "render", lambda s, m, *a: rendered.append(len(m)) or render(s, m, *a)
    )
    monkeypatch.setattr(forms, "plain_message", lambda m: checked.append(m) or check(m))
    if driver == "f":
        texts = episode_of(model, tool_call("f"), turns, agent__tools=[f"{model}/mine.py:f"])
    else:
        keys = {"agent__fn": f"{model}/mine.py:{driver}", "agent__args": {"turns": turns}}
        texts = episode_of(model, "Yes.", turns, **keys)
    assert len(texts) == 1 and texts[0].count("<|im_start|>assistant") == turns
    assert len(checked) == 2 * turns - 1
    assert sum(rendered) < 35 * turns  # Whole renderings would have `turns` messages a turn.


def test_calls_that_an_agent_renames_take_the_form_that_was_last_written():
    known, (asked, result) = forms.Forms(), made_round("call", 0)
    for number in (1, 2):
        answer = asked | {"tool_calls": [asked["tool_calls"][0] | {"id": number}]}
        known.note_written(answer, answer | {"thinking": str(number)})
        assert known.of([asked, result], str)[1][0] == asked | {"thinking": str(number)}


def test_an_edit_in_place_deep_in_a_long_history_starts_a_sequence(model):
    keys = {"agent__fn": f"{model}/mine.py:talks", "agent__args": {"turns": 40, "edit_at": 30}}
    before, after = episode_of(model, "Yes.", 40, **keys)
    assert "Go on, 9." in before and after.startswith(before.replace("Go on, 9.", "Edited."))
