"""Formatting a long history without rendering all of it at every turn.

The window is the history without rounds that merely repeat others. A new round is rendered after
it, and the text that this adds is added to the whole. A template is a program, though, so that is
trusted only where it has given the same text as a rendering of the whole history.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from tailrace.models.tokenizer import Formatted
from tailrace.rollout.agents.calls import without_last_marks
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.episode import Message
from tailrace.rollout.agents.history.reuse import Snapshot
from tailrace.rollout.agents.history.rounds import Rounds, literals_of
from tailrace.rollout.data.columns import Item

SHORT = 24
"""A history of up to so many messages is always rendered whole."""


@dataclass(slots=True)
class _Window:
    messages: list[Message]
    text: str
    left_out: frozenset[int]
    """The kinds of the rounds that it lacks."""
    limit: int
    """The number of messages at which it is cut anew."""


@dataclass(slots=True)
class _Thread:
    """A history that grows by a round at each turn, and what is known of its rendering."""

    messages: list[Message]
    formatted: Formatted
    settings: Snapshot
    rounds: Rounds | None = None
    window: _Window | None = None
    proven: set[Hashable] = field(default_factory=set)
    """The circumstances in which the window has given the right text."""
    rewriting: set[int] = field(default_factory=set)
    """The kinds of round after which the template has changed earlier text."""

    def leads_to(self, messages: list[Message], settings: Any) -> bool:
        """Whether the messages are these very objects and one more round."""
        answers = [each["role"] == "assistant" for each in messages[len(self.messages) :]]
        is_round = len(answers) > 1 and answers[0] and not any(answers[1:])
        return is_round and all(map(is_, self.messages, messages)) and self.settings == settings


class Formatter:
    """Gives what `Chat.format` does, for the histories of one episode."""

    def __init__(self, chat: Chat, item: Item) -> None:
        self._chat, self._item = chat, item
        self._thread: _Thread | None = None
        self._tools: Sequence[Any] = ()
        self._args: Mapping[str, Any] = {}
        self._has_failed = False
        """Whether a window has given another text than the whole. No other is then tried."""

    def format(
        self, messages: list[Message], tools: Sequence[Any], args: Mapping[str, Any]
    ) -> Formatted:
        """A message that has changed since the last call must be another object."""
        self._tools, self._args = tools, args
        if len(messages) <= SHORT or self._has_failed:
            return self._render(messages)
        thread, self._thread = self._thread, None  # An error leaves none that is half updated.
        if thread and thread.leads_to(messages, [tools, args]):
            thread.formatted, thread.messages = self._extend(thread, messages), messages
        else:
            thread = _Thread(messages, self._render(messages), Snapshot([tools, args]))
        if messages[-1]["role"] != "assistant":
            self._thread = thread
        return thread.formatted

    def _render(self, messages: list[Message]) -> Formatted:
        return self._chat.format(messages, self._tools, self._item, self._args)

    def _extend(self, thread: _Thread, messages: list[Message]) -> Formatted:
        if not (literals := literals_of(self._chat.tokenizer.chat_template.with_args(self._args))):
            self._has_failed = True
            return self._render(messages)
        rounds = thread.rounds = thread.rounds or Rounds(literals)
        rounds.catch_up(messages)
        place, stem = rounds.places[-1], self._stem(thread.formatted.text)
        added = None
        if thread.window and not (rounds.refers_back or place.kind in thread.rewriting):
            added = self._add_to(thread.window, rounds.messages[-1])
        if thread.window and added is not None:
            formatted = thread.formatted._replace(text=stem + added)
            case = place, len(rounds.kinds), thread.window.left_out, len(messages).bit_length()
            if case not in thread.proven:
                guess, formatted = formatted, self._render(messages)
                self._has_failed = guess != formatted
                thread.proven.add(case)
        else:
            formatted, thread.window = self._render(messages), None
        if not formatted.text.startswith(stem):
            thread.rewriting.add(place.kind)
            thread.proven.clear()
        elif not (thread.window and len(thread.window.messages) < thread.window.limit):
            thread.window = self._cut(rounds, len(messages), formatted.text[len(stem) :])
        return formatted

    def _add_to(self, window: _Window, messages: list[Message]) -> str | None:
        """The text that a round adds. None if the template refuses it, or changes earlier text."""
        with suppress(ValueError):
            stem = self._stem(window.text)
            window.messages = window.messages + messages
            window.text = self._render(window.messages).text
            if window.text.startswith(stem):
                return window.text[len(stem) :]
        return None

    def _cut(self, rounds: Rounds, length: int, ending: str) -> _Window | None:
        """A window of at most half the history's `length`, whose text has the same `ending`."""
        kept = rounds.without_repeats()
        messages = [each for number in kept for each in rounds.messages[number]]
        if 2 * len(messages) > length or rounds.refers_back:
            return None
        with suppress(ValueError):
            if (text := self._render(messages).text).endswith(ending):
                others = set(range(len(rounds.places))).difference(kept)
                left_out = frozenset(rounds.places[number].kind for number in others)
                return _Window(messages, text, left_out, 2 * len(messages))
        self._has_failed = True
        return None

    def _stem(self, text: str) -> str:
        return without_last_marks(text, self._chat.probe.reasoning)
