"""Finding out what a chat template does with tools, by having it render made-up exchanges."""

from collections.abc import Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.agents.calls import REASONING, without_last_marks
from tailrace.rollout.agents.episode import Message
from tailrace.rollout.agents.formats import pieces as p
from tailrace.rollout.agents.formats.pieces import Call

RESULT, _CONTENT, _THOUGHT = "probe result", "probe answer", "probe thought"
QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = {"role": "assistant", "content": _CONTENT}
CALL = p.call(text=p.VALUE)
_TYPES = {"text": "string", "digits": "string", "count": "integer", "flag": "boolean"}
_TYPES |= {"list": "array", "table": "object", p.KEY: "integer", p.OTHER_KEY: "integer"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()},
    "required": ["text"],
}
_FUNCTION = {"name": p.NAME, "description": "A tool.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]


class TemplateProbe:
    """What one template shows of tools, calls, results and reasoning."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.tools, self.names_by_id = tokenizer, TOOLS, False
        self.lists_tools = p.NAME in self._render()
        if not self.lists_tools:
            self.tools = []
        self.prompt = self._render()
        called, spoken = self._exchange(self.calling(CALL)), self._exchange(_ANSWER)
        unlisted = self._exchange(self.calling(CALL | {"name": p.OTHER_NAME}))
        self.writes_calls = p.VALUE in called or p.OTHER_NAME in unlisted
        made = self.write(CALL).partition(p.VALUE)[0]
        self.names_by_id = p.ID in made and p.NAME not in self.write(CALL)
        """Whether it writes a call's id and not its name, so that the id must hold the name."""
        self.writes_several = self.write(CALL, CALL).count(p.VALUE) > 1
        self.shows_results = RESULT in spoken and _CONTENT in spoken
        """Whether it shows a result even after a message whose call is plain text."""
        after = without_spaces(spoken.partition(_CONTENT)[2])
        is_alike = self.shows_results and without_spaces(called).endswith(after)
        # A call in plain text cannot supply the tool's name or the call's id, if those are shown.
        is_alike = is_alike and p.NAME not in after and p.ID not in after
        self.needs_calls = self.writes_calls and RESULT in called and not is_alike
        """Whether it shows a result properly only after a message with `tool_calls`."""
        self.has_system = _CONTENT in self._render(first={"role": "system", "content": _CONTENT})
        self.ordinary = self._render(_ANSWER, QUESTION).partition(QUESTION["content"])[2]
        """The text of an exchange without calls."""
        self.after_answer = self.ordinary.partition(_CONTENT)[2].lstrip()
        self.after_call = self.write(CALL).rpartition(p.VALUE)[2]
        turns = [self._turn(text) for text in (called, unlisted)]
        self.call_opening = commonprefix(turns).split("</think>")[-1].strip()  # noqa: RUF071
        with_text = self._exchange(self.calling(CALL) | _ANSWER)
        self.takes_text = bool(with_text) and _CONTENT not in with_text.partition(RESULT)[2]
        """Whether a message with calls may have text. Gemma 4 takes it for the final answer."""
        self.reasoning = dict(REASONING)
        """The marks around reasoning, with this template's own."""
        self.reasoning_key = self._find_reasoning()
        """The key of a message under which it shows reasoning."""
        both = self.calling(CALL) | _ANSWER | {self.reasoning_key or "content": _THOUGHT}
        self.takes_both = bool(self._exchange(both))
        """Whether a message with calls may have both reasoning and text."""

    def call_id(self, name: str, number: int) -> str | None:
        """The id that a call must have, if the template leaves no choice."""
        return f"functions.{name}:{number}" if self.names_by_id else None

    def calling(self, *calls: Call) -> Message:
        """A message with these calls."""
        listed = [
            {"id": self.call_id(c["name"], n) or f"{p.ID}{n}", "type": "function", "function": c}
            for n, c in enumerate(calls)
        ]
        return {"role": "assistant", "content": "", "tool_calls": listed}

    def write(self, *calls: Call) -> str:
        """The template's text from where a model would begin these calls to their first result."""
        text = self._turn(self._exchange(self.calling(*calls))).partition(RESULT)[0]
        # It may first write reasoning that is empty.
        for closing in REASONING.values():
            before, found, rest = text.partition(closing)
            text = rest if found and not without_last_marks(before, REASONING) else text
        return text

    def accepts(self, message: Message) -> bool:
        """Whether the template renders this message with calls, and their results."""
        return bool(self._exchange(message))

    def _find_reasoning(self) -> str | None:
        for key in ("reasoning_content", "thinking", "reasoning"):
            text = self._exchange(self.calling(CALL) | {key: _THOUGHT})
            before, found, after = text.partition(_THOUGHT)
            if not found:
                continue
            opening = self._turn(before).strip() or "".join(p.cut(before)[-1:])
            closing = "".join(p.cut(after)[:1])
            is_new = p.is_mark(closing) and not any(each in opening for each in REASONING)
            if is_new and opening + _CONTENT not in self.ordinary:
                self.reasoning[opening] = closing
            return key
        return None

    def _turn(self, text: str) -> str:
        """The part of a rendered exchange that follows the prompt."""
        question = QUESTION["content"]
        return p.after_shared(text.partition(question)[2], self.prompt.partition(question)[2])

    def _exchange(self, message: Message) -> str:
        """Renders the question, this answer to it, and a result for each call."""
        made = message.get("tool_calls") or self.calling(CALL)["tool_calls"]
        return self._render(message, *results(made))

    def _render(self, *messages: Message, first: Message | None = None) -> str:
        """Renders the question and these messages. Empty if the template refuses them."""
        with suppress(ValueError):
            history = [*filter(None, [first]), QUESTION, *messages]
            return self._tokenizer.render(history, self.tools)
        return ""


def results(calls: Sequence[Any]) -> list[Message]:
    result = {"role": "tool", "name": p.NAME, "content": RESULT}
    return [result | {"tool_call_id": each["id"]} for each in calls]


def without_spaces(text: str) -> str:
    return "".join(text.split())
