"""Choosing a model's parser of tool calls: the first that reads back what its template writes."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.agents import calls
from tailrace.rollout.agents.calls import CLOSING, OPENING, ParsedAnswer, RawAnswer
from tailrace.rollout.agents.formats import pieces as p
from tailrace.rollout.agents.formats.grammar import grammars
from tailrace.rollout.agents.formats.pieces import Call
from tailrace.rollout.agents.formats.probe import CALL, PARAMETERS, TemplateProbe

Parser = Callable[[RawAnswer], ParsedAnswer]

_TYPED = p.call(count=3, digits="007", flag=True, list=[1.5, "a"], table={"k": "v"}, text=p.VALUE)
_CODE = p.call(text='if a < b:\n    say("it\'s", r"\\d")')

# Sample calls in a template's instructions to the model.
_EXAMPLE = re.compile(rf"{OPENING}((?:(?!{OPENING}).)*?){CLOSING}", re.DOTALL)
_NO_EXAMPLE = re.compile(r"[\s.\u2026]*|\s*(and|tags?)\b.*", re.DOTALL)
_OBJECT = re.compile(
    r"""\s*\{(?=.*['"]name['"])(?=.*['"](arguments|parameters)['"]).*\}\s*""", re.S
)
_BARE_OBJECT = re.compile(rf'\w[:.]?\s+\{{"name": (?!"{p.NAME})[^\n]*?"parameters": ')
# The forms of a call, and of each argument, for which instructions ask besides JSON.
_ASKED = [
    ("<tool_call><function={}>{}</function></tool_call>", "<parameter={}>\n{}\n</parameter>"),
    ("<tool_call>{}{}</tool_call>", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"),
]


class Format(NamedTuple):
    """A way to write calls: `hermes`, `name_first`, `json`, `derived`, `declared` or `custom`."""

    name: str
    parse: Parser


def named(name: str, tokenizer: Tokenizer) -> Format:
    """One of the formats that need nothing from a template."""
    if name == "json":
        special = sorted(tokenizer.special_tokens, key=len, reverse=True)
        return Format(name, partial(calls.parse_json, special=special))
    return Format(name, partial(calls.parse_tagged, name_first=name == "name_first"))


def own_format(probe: TemplateProbe, tokenizer: Tokenizer) -> Format | None:
    """The format that the template writes, or else asks for. None if no parser reads it."""
    examples = [e for e in _EXAMPLE.findall(probe.prompt) if not _NO_EXAMPLE.fullmatch(e)]
    asks_for_other = not all(map(_OBJECT.fullmatch, examples))
    if probe.writes_calls:
        candidates = _candidates(probe, tokenizer)
        found = next((each for each in candidates if _reads_back(each, probe, tokenizer)), None)
        return None if found and found.name == "hermes" and asks_for_other else found
    if not probe.lists_tools:
        return named("hermes", tokenizer)  # `Chat` asks for this format in the system prompt.
    if declared := _declared(probe, tokenizer):
        return declared
    if asks_for_other:
        return _asked_for(examples)
    if OPENING in probe.prompt:
        return named("hermes", tokenizer) if examples or "json" in probe.prompt.lower() else None
    return named("json", tokenizer) if _BARE_OBJECT.search(probe.prompt) else None


def _candidates(probe: TemplateProbe, tokenizer: Tokenizer) -> Iterator[Format]:
    yield from (named(each, tokenizer) for each in ("hermes", "name_first", "json"))
    yield from (Format("derived", each) for each in grammars(probe.write, probe.ordinary))
    yield from filter(None, [_declared(probe, tokenizer)])


def _reads_back(format: Format, probe: TemplateProbe, tokenizer: Tokenizer) -> bool:
    """Whether it reads one call and two, and, unless it is plain JSON, all kinds of values."""
    trials = [[CALL], *([[CALL, CALL]] if probe.writes_several else [])]
    if format.name in ("derived", "declared"):
        trials += [[_TYPED], [_CODE], [p.call()]]
    for made in trials:
        if not (text := probe.write(*made)) and made != [CALL]:
            continue  # What the template refuses, it does not write.
        for answer in _possible_answers(text, tokenizer):
            parsed = format.parse(answer)
            found = [{key: each[key] for key in ("name", "arguments")} for each in parsed.calls]
            if found == made and not parsed.malformed:
                break
        else:
            return False
    return True


def _possible_answers(text: str, tokenizer: Tokenizer) -> Iterator[RawAnswer]:
    """The text, ended at each token that could be the model's last."""
    tools = {p.NAME: PARAMETERS}
    yield RawAnswer(text, tools=tools)
    for token in tokenizer.special_tokens:
        if (at := text.find(token)) >= 0:
            yield RawAnswer(text[:at], tools=tools, end=token)


def _asked_for(examples: list[str]) -> Format | None:
    """The known format that reads the sample calls in a template's instructions."""
    # Braces only mark the places that the model is to fill in.
    shown = [RawAnswer(OPENING + re.sub("[{}]", "", each) + CLOSING) for each in examples]
    for forms in _ASKED:
        for grammar in grammars(partial(_write, *forms)):
            if any(call["arguments"] for each in shown for call in grammar(each).calls):
                return Format("derived", grammar)
    return None


def _write(call_form: str, argument_form: str, *made: Call) -> str:
    def arguments(call: Call) -> str:
        return "".join(argument_form.format(*each) for each in call["arguments"].items())

    return "".join(call_form.format(each["name"], arguments(each)) for each in made)


def _declared(probe: TemplateProbe, tokenizer: Tokenizer) -> Format | None:
    """The parser of `transformers`, if the tokenizer has a `response_template` for calls."""
    declared = getattr(tokenizer.inner, "response_template", None)
    if "tool_calls" not in json.dumps(declared):
        return None
    prefix = calls.without_last_marks(probe.prompt, probe.reasoning)
    prefix += probe.prompt[len(prefix) :].partition("<")[0]

    def parse(answer: RawAnswer) -> ParsedAnswer:
        if (start := calls.answer_start(answer)) is None:
            return ParsedAnswer(answer.text, [])
        functions = [{"name": name, "parameters": each} for name, each in answer.tools.items()]
        tools = [{"type": "function", "function": each} for each in functions]
        try:
            text = answer.text[start:] + answer.end
            message: Any = tokenizer.inner.parse_response(text, prefix=prefix, tools=tools)
            made = message.get("tool_calls") or ()
            found = [calls.as_call(each.get("function", each)) for each in made]
        except Exception:  # A response template is a program, and may raise anything.
            return ParsedAnswer(answer.text, [], malformed=True)
        content = answer.text[:start] + (message.get("content") or "")
        valid = [each for each in found if each]
        return ParsedAnswer(content if valid else answer.text, valid, malformed=not all(found))

    return Format("declared", parse)
