"""Prompts to ids, once; and ids to text, for rewards and people."""

from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer

from tailrace.core.errors import InputError, describe

Prompt = str | list[dict[str, Any]]


class Tokenizer:
    def __init__(self, folder: str, chat: bool = True) -> None:
        """With `chat`, a text prompt is a user's message, if the model has a chat template."""
        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Each tokenizer backend raises errors of its own.
            cause = describe(error)[:300]
            raise InputError(
                f"model.name: cannot load the tokenizer of {folder}: {cause}"
            ) from None
        self.end_id: int | None = self.inner.eos_token_id
        self.wraps_text = chat and bool(self.inner.chat_template)
        self._markers = tuple(
            token.content for token in self.inner.added_tokens_decoder.values() if token.special
        )

    def encode(self, prompt: Prompt) -> list[int]:
        """Raises ValueError for a prompt that this model cannot take."""
        if isinstance(prompt, str):
            if self.wraps_text and not prompt.startswith(self._markers):
                return self.encode([{"role": "user", "content": prompt}])
            start = self.inner.bos_token
            return self._ids(prompt, add_start=not (start and prompt.startswith(start)))
        if not self.inner.chat_template:
            raise ValueError("the prompt is a list of messages, but the model has no chat template")
        try:
            text = self.inner.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses the prompt: {describe(error)}") from None
        # The template is the whole format, start token included.
        return self._ids(text, add_start=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out special tokens, and ids that the model has but the tokenizer lacks."""
        known = [id for id in ids if self.inner.convert_ids_to_tokens(id) is not None]
        text: str = self.inner.decode(known, skip_special_tokens=True)
        return text

    def _ids(self, text: str, add_start: bool) -> list[int]:
        text.encode()  # Half a surrogate pair gives a clear error here, and an obscure one below.
        ids: list[int] = self.inner.encode(text, add_special_tokens=add_start, verbose=False)
        if not ids:
            raise ValueError("the prompt has no tokens")
        return ids
