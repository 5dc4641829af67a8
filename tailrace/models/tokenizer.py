"""Prompts to ids, once; and ids to text, for rewards and people."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from tailrace.core.errors import InputError, describe
from tailrace.core.records import Prompt


class Formatted(NamedTuple):
    """A prompt as the model reads it."""

    text: str
    add_start: bool = False


class Tokenizer:
    def __init__(
        self, folder: str, chat: bool | None = None, template_args: Mapping[str, Any] | None = None
    ) -> None:
        """With `chat`, a text prompt is a user's message, if the model has a chat template."""
        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Each tokenizer backend raises errors of its own.
            cause = describe(error)[:300]
            raise InputError(
                f"model.name: cannot load the tokenizer of {folder}: {cause}"
            ) from None
        self.end_id: int | None = self.inner.eos_token_id
        self.template = str(self.inner.chat_template or "")
        self._chat, self._template_args = chat is not False, template_args or {}
        self._markers = tuple(
            token.content for token in self.inner.added_tokens_decoder.values() if token.special
        )
        self._marker = re.compile("|".join(map(re.escape, self._markers)) or "(?!)")

    def wraps(self, prompt: Prompt) -> bool:
        """Whether it goes through the chat template."""
        if not isinstance(prompt, str):
            return True
        return self._chat and bool(self.template) and not prompt.startswith(self._markers)

    def format(self, prompt: Prompt, tools: Sequence[Any] = ()) -> Formatted:
        """Raises ValueError for a prompt that this model cannot take.

        A last message of the assistant's is left open, for the model to go on with.
        """
        if isinstance(prompt, str):
            if self.wraps(prompt):
                return self.format([{"role": "user", "content": prompt}], tools)
            return self.raw(prompt)
        if not self.template:
            raise ValueError("the prompt is a list of messages, but the model has no chat template")
        is_open = prompt[-1]["role"] == "assistant"
        ending = {"continue_final_message": is_open, "add_generation_prompt": not is_open}
        options = {"tools": list(tools) or None, **ending, **self._template_args}
        try:
            # The template is the whole format, start token included.
            return Formatted(self.inner.apply_chat_template(prompt, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses the prompt: {describe(error)}") from None

    def raw(self, text: str) -> Formatted:
        """Text as it is, after the model's start token."""
        start = self.inner.bos_token
        return Formatted(text, add_start=not (start and text.startswith(start)))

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
        """Leaves out ids that the model has but the tokenizer lacks."""
        known = [id for id in ids if self.inner.convert_ids_to_tokens(id) is not None]
        text: str = self.inner.decode(known, skip_special_tokens=not special)
        return text

    def defang(self, text: str) -> str:
        """Text in which nothing is a special token, so that it cannot end or begin a turn."""
        return self._marker.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)


class TextStream:
    """The text of a growing list of ids, piece by piece, at a cost that does not grow with it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        self._seen = self._read = 0
        self._before: Sequence[int] = []
        """The last piece's ids. They are decoded again, since they decide on the next's space."""

    def more(self, ids: Sequence[int]) -> str:
        """What `ids` add to the text so far. While a letter lacks some of its bytes, nothing."""
        if len(ids) == self._seen:
            return ""
        self._seen, fresh = len(ids), ids[self._read :]
        text = self._decode([*self._before, *fresh])
        # A letter has four bytes at most, so a long run of broken ones stays broken.
        if text.endswith("\ufffd") and not text.endswith("\ufffd" * 8):
            return ""
        self._read = len(ids)
        if new := text[len(self._decode(self._before)) :]:
            self._before = fresh
        return new
