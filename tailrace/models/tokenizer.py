"""Formatting and tokenizing prompts, and decoding ids to text for rewards and people."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from tailrace.core.recipe.config import Recipe
from tailrace.core.records import Prompt
from tailrace.core.rundir import read_json
from tailrace.models.chat_template import ChatTemplate, Message, TurnMarks
from tailrace.models.config import load_error


class Formatted(NamedTuple):
    """A prompt as the model reads it."""

    text: str
    add_start: bool = False


class Tokenizer:
    """A model's tokenizer and chat template, which refuses prompts that they would garble."""

    def __init__(
        self,
        folder: str,
        chat: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
        *,
        template: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """With `chat`, a text prompt is a user's message, if the model has a chat template."""
        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # Each tokenizer backend raises errors of its own.
            raise load_error("model.name", f"load the tokenizer of {folder}", error) from None
        if template := template or _processor_template(folder):
            self.inner.chat_template = template
        self.end_id: int | None = self.inner.eos_token_id
        self.chat_template = ChatTemplate(self.inner, template_args or {})
        self.template, self._chat = self.chat_template.source, chat is not False
        self.render = self.chat_template.render
        """Applies the template, without checking whether it leaves anything out."""
        self.special_tokens = tuple(
            token.content for token in self.inner.added_tokens_decoder.values() if token.special
        )
        self._marker = re.compile("|".join(map(re.escape, self.special_tokens)) or "(?!)")

    @classmethod
    def of(cls, recipe: Recipe, folder: str) -> "Tokenizer":
        """The tokenizer in `folder`, with all that a policy's recipe says about it."""
        model, data = recipe.model, recipe.data
        return cls(
            folder,
            data.chat,
            data.chat_template_args,
            template=model.chat_template,
            trust_remote_code=model.trust_remote_code,
        )

    @cached_property
    def _turn_marks(self) -> TurnMarks:
        return TurnMarks(self.render, self.inner.get_added_vocab())

    @cached_property
    def _starts(self) -> tuple[str, ...]:
        """The start token, and the first that the tokenizer puts before a text."""
        first = self.ids("a", add_start=True)[:1]
        added = self.decode(first, special=True) if first != self.ids("a")[:1] else None
        return tuple(filter(None, [self.inner.bos_token, added]))

    def wraps(self, prompt: Prompt) -> bool:
        """Whether a prompt goes through the chat template. One that is formatted does not."""
        if not isinstance(prompt, str):
            is_lone = len(prompt) == 1 and prompt[0]["role"] == "user"
            return not (is_lone and self._turn_marks.is_whole(prompt[0]["content"]))
        if not (self._chat and self.template) or prompt.lstrip().startswith(self.special_tokens):
            return False
        return not self._turn_marks.is_whole(prompt)

    def format(
        self, prompt: Prompt, tools: Sequence[Any] = (), args: Mapping[str, Any] | None = None
    ) -> Formatted:
        """Formats a prompt. Raises ValueError if the model cannot take all of it.

        A final assistant message is left open, for the model to continue. `args` are a row's
        keywords for the template, which override the recipe's.
        """
        if not self.wraps(prompt):
            text = prompt if isinstance(prompt, str) else prompt[0]["content"]
            if args or not all(each.get("function", each)["name"] in text for each in tools):
                raise ValueError(
                    "the prompt does not go through the chat template, which alone could apply its "
                    f"{'chat_template_kwargs' if args else 'tools'}; give it as plain messages"
                )
            return self.raw(text)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # Later messages of an agent's history are its observations, which may quote anything.
        self._check_unformatted(messages[: 1 + (messages[0]["role"] != "user")])
        # The template is the whole format, start token included.
        text = self.render(messages, tools, args)
        self.chat_template.check_complete(messages, tools, args or {})
        self.chat_template.check_uncut(text, messages, tools, args or {})
        return Formatted(text)

    def check_row(self, prompt: Prompt) -> None:
        """Applies the stricter checks that hold for a row's messages but not for an agent's."""
        if not isinstance(prompt, str) and self.template and self.wraps(prompt):
            self._check_unformatted(prompt)
            self.chat_template.check_keys(prompt)

    def _check_unformatted(self, messages: Sequence[Message]) -> None:
        for number, message in enumerate(messages):
            is_written = message["role"] in ("system", "user")
            if is_written and self.template and self._turn_marks.are_in(message["content"]):
                raise ValueError(
                    f"message {number} has the marks of a chat template, and would be formatted "
                    "twice; remove them, or give the whole prompt as text with data.chat=false"
                )

    def raw(self, text: str) -> Formatted:
        """Takes text without the template. It gets a start token unless it has one."""
        return Formatted(text, add_start=not text.lstrip().startswith(self._starts))

    def encode(self, prompt: Prompt | Formatted) -> list[int]:
        formatted = prompt if isinstance(prompt, Formatted) else self.format(prompt)
        if not (ids := self.ids(*formatted)):
            raise ValueError("the prompt has no tokens")
        return ids

    def ids(self, text: str, add_start: bool = False) -> list[int]:
        text.encode()  # Half a surrogate pair gives a clear error here, and an obscure one below.
        ids: list[int] = self.inner.encode(text, add_special_tokens=add_start, verbose=False)
        return ids

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Decodes ids, leaving out those that the model has but the tokenizer lacks."""
        known = [id for id in ids if self.inner.convert_ids_to_tokens(id) is not None]
        text: str = self.inner.decode(known, skip_special_tokens=not special)
        return text

    def defang(self, text: str) -> str:
        """Breaks up any special token in the text, so that it cannot end or begin a turn."""
        return self._marker.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)


def _processor_template(folder: str) -> str | None:
    """A vision model's template, from the files that only its processor would read."""
    paths = (Path(folder, name) for name in ("processor_config.json", "chat_template.json"))
    found = (read_json(path, dict).get("chat_template") for path in paths if path.is_file())
    return next(filter(None, found), None)


class TextStream:
    """Decodes a growing list of ids piece by piece, at a constant cost per piece."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        self._seen = self._read = 0
        self._before: Sequence[int] = []
        """The last piece's ids. They decide whether the next piece starts with a space."""

    def more(self, ids: Sequence[int]) -> str:
        """Returns the new text in `ids`, or nothing while a character lacks some bytes."""
        if len(ids) == self._seen:
            return ""
        self._seen, fresh = len(ids), ids[self._read :]
        text = self._decode([*self._before, *fresh])
        # A character has four bytes at most, so a long run of broken ones stays broken.
        if text.endswith("\ufffd") and not text.endswith("\ufffd" * 8):
            return ""
        self._read = len(ids)
        if new := text[len(self._decode(self._before)) :]:
            self._before = fresh
        return new
