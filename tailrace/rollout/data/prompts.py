"""A dataset's items with their token ids."""

from collections.abc import Callable
from dataclasses import dataclass

from tailrace.core.errors import InputError
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.dataset import Dataset

# No vocabulary in use averages nearly this much, so a longer prompt is refused untokenized.
MAX_CHARACTERS_PER_TOKEN = 100


class TooLongError(InputError):
    def __init__(self, problem: str) -> None:
        super().__init__(f'{problem}; shorten it, or set data.overlong="skip"')
        self.problem = problem


@dataclass(frozen=True, slots=True)
class Prompts:
    dataset: Dataset
    encode: Callable[[Item], list[int]]
    context: int
    new_tokens: int | None
    """A prompt must leave room for so many, or for one token."""
    limit: int | None = None

    def __getitem__(self, index: int) -> tuple[Item, list[int]]:
        item = self.dataset[index]
        if (size := len(str(item.prompt))) > self.context * MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(index, self._past_context(f"{size} characters"))
        try:
            ids = self.encode(item)
        except ValueError as error:
            raise InputError(f"{self.dataset.place(index)}: {error}") from None
        if self.limit and len(ids) > self.limit:
            raise self._too_long(index, f"{len(ids)} tokens, over data.max_prompt_tokens")
        if len(ids) + (self.new_tokens or 1) > self.context:
            raise self._too_long(index, self._past_context(f"{len(ids)} tokens"))
        return item, ids

    def _past_context(self, size: str) -> str:
        answer = f"max_new_tokens={self.new_tokens}" if self.new_tokens else "an answer"
        return f"{size} and {answer} do not fit the model's context of {self.context} tokens"

    def _too_long(self, index: int, why: str) -> TooLongError:
        return TooLongError(f"{self.dataset.place(index)}: the prompt is too long: {why}")
