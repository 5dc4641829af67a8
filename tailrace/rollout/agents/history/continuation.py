"""Recognising that a rendered prompt continues an earlier turn, whose ids can then be kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from tailrace.rollout.agents.episode import Message
from tailrace.rollout.agents.formats.probe import without_spaces
from tailrace.rollout.agents.history.forms import call_keys


@dataclass(frozen=True, slots=True)
class Turn:
    """The rendered prompt and the answer of a turn, by which its continuation is recognised."""

    prompt: str
    answers: list[str]
    """The ways in which the answer may be written in a history, without its end token."""
    has_end_token: bool
    """Whether the model wrote an end token, which then stands for the template's."""
    end_marks: Sequence[str]

    def continuation(self, text: str, messages: list[Message]) -> tuple[str, str] | None:
        """What `text` adds to the turn: an end mark that its ids have, and the rest; or None."""
        if not text.startswith(self.prompt):
            return None
        for answer in self.answers:
            if (rest := _after(answer, text[len(self.prompt) :])) is None:
                continue
            if not self.has_end_token:
                return "", rest
            for mark in self.end_marks:
                if rest.lstrip().startswith(mark):
                    return mark, rest.lstrip()[len(mark) :]
            # An end mark further on would mean that the history has a longer answer.
            if not any(mark in rest for mark in self.end_marks):
                return "", rest
        return None


@dataclass(frozen=True, slots=True)
class CallTurn:
    """A turn whose calls the template writes anew, perhaps with other spaces or another order.

    So it is recognised by its message, and the model's ids stand for the template's text.
    """

    prompt: str
    place: tuple[int, str]
    """The index of its message in a history, and that message's key."""
    reasoning: str
    """If the template strips this, the model is to see the history without it."""
    end_mark: str
    quoted_marks: int
    """How often the message itself spells that mark."""
    has_end_token: bool

    def continuation(self, text: str, messages: list[Message]) -> tuple[str, str] | None:
        """As that of `Turn`."""
        index, key = self.place
        if not (text.startswith(self.prompt) and index + 1 < len(messages)):
            return None
        if "tool_calls" not in messages[index] or call_keys(messages[index])[-1] != key:
            return None
        *parts, rest = text[len(self.prompt) :].split(self.end_mark, self.quoted_marks + 1)
        written, last = self.end_mark.join(parts), messages[index]["tool_calls"][-1]["function"]
        if len(parts) <= self.quoted_marks or last["name"] not in written:
            return None
        if without_spaces(self.reasoning) not in without_spaces(written):
            return None
        return (self.end_mark, rest) if self.has_end_token else ("", self.end_mark + rest)


def _after(answer: str, text: str) -> str | None:
    """The rest of `text`, if it starts with `answer`. White space may differ, as templates trim."""
    if text.startswith(answer):
        return text[len(answer) :]
    at = 0
    for character in "".join(answer.split()):
        while text[at : at + 1].isspace():
            at += 1
        if text[at : at + 1] != character:
            return None
        at += 1
    return text[at:].removeprefix(answer[len(answer.rstrip()) :])
