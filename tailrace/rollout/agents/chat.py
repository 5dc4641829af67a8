"""Tools in a conversation: showing them to the model, and finding its calls."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tailrace.core import usercode
from tailrace.core.config import AgentConfig
from tailrace.core.errors import InputError
from tailrace.core.records import Prompt
from tailrace.models.tokenizer import Formatted, Tokenizer
from tailrace.rollout.agents.episode import Message
from tailrace.rollout.data.columns import Item, as_messages

OPENING = "<tool_call>"
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_INSTRUCTIONS = (
    "You have these tools:\n{tools}\nTo use one, write\n"
    '<tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>'
)


class Parsed(NamedTuple):
    content: str
    calls: list[dict[str, Any]]
    """Each has a name and a dict of arguments."""
    malformed: bool = False


class Chat:
    def __init__(self, tokenizer: Tokenizer, config: AgentConfig, tools: Sequence[Any]) -> None:
        """`tools` are the recipe's own."""
        self.tokenizer, self._tools = tokenizer, tools
        template, given = tokenizer.template, config.tool_format
        self._has_tools = bool(re.search(r"\btools\b", template))
        self._parse: Callable[[str], Parsed] | None = None
        if given and ":" in given:
            self._parse = _custom(usercode.load("agent.tool_format", given))
        elif given:
            self._parse = {"hermes": _hermes, "json": _json}[given]
        elif not self._has_tools or (OPENING in template and "<function=" not in template):
            self._parse = _hermes
        elif '"parameters": ' in template:
            self._parse = _json
        self.is_tagged = self._parse is _hermes
        if tools and (problem := self._obstacle()):
            raise InputError(f"agent.tools: {problem}")

    def encode(self, item: Item) -> list[int]:
        """A row's prompt, as the first turn will have it."""
        if item.is_raw:
            return self.tokenizer.encode(self.tokenizer.raw(str(item.prompt)))
        return self.tokenizer.encode(self.format(item.prompt, self._tools or item.tools))

    def format(self, prompt: Prompt, tools: Sequence[Any]) -> Formatted:
        """Raises ValueError for what this model cannot take."""
        if tools and (problem := self._obstacle()):
            raise ValueError(problem)
        if self._has_tools or not self.tokenizer.wraps(prompt):
            return self.tokenizer.format(prompt, tools)
        if not tools and isinstance(prompt, str):
            return self.tokenizer.format(prompt)
        return self.tokenizer.format(self._in_words(as_messages(prompt), tools))

    def parse(self, text: str) -> Parsed:
        assert self._parse is not None
        return self._parse(text)

    def _obstacle(self) -> str | None:
        if not self.tokenizer.template:
            return "tools need a model with a chat template"
        if self._parse is None:
            return "how this model writes a tool call is not known; set agent.tool_format"
        return None

    def _in_words(self, messages: list[Message], tools: Sequence[Any]) -> list[Message]:
        """For a template that knows no tools. With another format, the prompt must explain it."""
        if tools and self.is_tagged:
            listed = "\n".join(json.dumps(each.get("function", each)) for each in tools)
            text = _INSTRUCTIONS.format(tools=listed)
            if messages[0]["role"] == "system":
                text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
            messages = [{"role": "system", "content": text}, *messages]
        worded: list[Message] = []
        for before, message in zip([{}, *messages], messages, strict=False):
            if not tools or (message["role"] != "tool" and "tool_calls" not in message):
                worded.append(message)
            elif message["role"] != "tool":
                calls = (json.dumps(each["function"]) for each in message["tool_calls"])
                content = message["content"] + "".join(f"{OPENING}{c}</tool_call>" for c in calls)
                worded.append({"role": message["role"], "content": content})
            elif before.get("role") == "tool":
                worded[-1]["content"] += f"\n{self._response(message)}"
            else:
                worded.append({"role": "user", "content": self._response(message)})
        return worded

    def _response(self, message: Message) -> str:
        text: str = message["content"]
        return f"<tool_response>{text}</tool_response>" if self.is_tagged else text


def _call(value: Any) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, dict) and isinstance(value.get("name"), str):
            arguments = value.get("arguments", value.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            call = {"name": value["name"], "arguments": arguments}
            json.dumps(call, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
            return call if isinstance(arguments, dict) else None
    return None


def _hermes(text: str) -> Parsed:
    # A call that the model only thinks about is not made.
    thought, closing, rest = text.rpartition("</think>")
    calls = list(map(_call, _TAGGED.findall(rest)))
    if not any(calls):
        return Parsed(text, [], malformed=bool(calls))
    content = (thought + closing + _TAGGED.sub("", rest)).rstrip()
    return Parsed(content, [each for each in calls if each], malformed=not all(calls))


def _json(text: str) -> Parsed:
    call = _call(text)
    return Parsed("", [call]) if call else Parsed(text, [], text.lstrip().startswith('{"name"'))


def _custom(find: Callable[[str], Any]) -> Callable[[str], Parsed]:
    def parse(text: str) -> Parsed:
        calls = list(map(_call, find(text) or ()))
        return Parsed(text, [each for each in calls if each], malformed=not all(calls))

    return parse
