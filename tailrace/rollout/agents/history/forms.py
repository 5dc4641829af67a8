"""The two forms of an agent's messages: as rewards see them, and as the template is given them."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from tailrace.rollout.agents.episode import Message
from tailrace.rollout.agents.history.reuse import PerMessage
from tailrace.rollout.data.messages import is_message, plain_message

_NO_PROMPT = 'a prompt is text, ids, or messages with "role" and "content"'


class Forms:
    """Checks and converts one episode's messages. An unchanged one gives the same objects again."""

    def __init__(self) -> None:
        self._converted = PerMessage[tuple[Message, Message]]()
        self._written: dict[str, Message] = {}
        """For a message with tool calls, the form in which the template is given it."""
        self._asked: set[str] = set()
        """The keys of `_written` on which the converted messages depend."""

    def of(self, history: Any, fit: Callable[[str], str]) -> tuple[list[Message], list[Message]]:
        """The messages for rewards, and for the template, which gets the model's reasoning too.

        `fit` cuts a tool's result to its limit.
        """
        if not (isinstance(history, list) and history):
            raise ValueError(_NO_PROMPT)
        pairs = self._converted.map(partial(self._of_message, fit), history)
        return [seen for seen, _ in pairs], [shown for _, shown in pairs]

    def note_written(self, message: Message, shown: Message) -> None:
        """From now on the template is given `shown` for this answer with calls."""
        keys = call_keys(message)
        self._written |= dict.fromkeys(keys, shown)
        if not self._asked.isdisjoint(keys):
            self._asked, self._converted = set(), PerMessage()

    def _of_message(self, fit: Callable[[str], str], message: Any) -> tuple[Message, Message]:
        if not is_message(message):
            raise ValueError(_NO_PROMPT)
        seen = plain_message(message)
        if seen["role"] == "tool":
            seen["content"] = fit(seen["content"])
        return seen, self._as_written(seen) if "tool_calls" in seen else seen

    def _as_written(self, message: Message) -> Message:
        for key in call_keys(message):
            self._asked.add(key)
            if found := self._written.get(key):
                # Keep the agent's call ids, since its results refer to them.
                calls = {"tool_calls": message["tool_calls"]} if "tool_calls" in found else {}
                return found | calls
        return message


def call_keys(message: Message) -> list[str]:
    """Lookup keys of a message with calls: with an id, and without, as agents may change ids."""
    calls = [each.get("function") for each in message["tool_calls"]]
    key = json.dumps([message["content"].strip(), calls], sort_keys=True, default=str)
    return [f"{key}{message['tool_calls'][0].get('id')}", key]
