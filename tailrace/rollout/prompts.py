"""A dataset's rows as token ids."""

from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.datasets import Dataset, Row

# No vocabulary in use averages nearly this much, so a longer prompt is refused untokenized.
_MAX_CHARACTERS_PER_TOKEN = 100


class Prompts:
    def __init__(
        self, dataset: Dataset, tokenizer: Tokenizer, context: int, new_tokens: int | None
    ) -> None:
        """A prompt must leave room for `new_tokens`, or for one token if no limit was set."""
        self.dataset = dataset
        self._tokenizer, self._context, self._new_tokens = tokenizer, context, new_tokens

    def __getitem__(self, index: int) -> tuple[Row, list[int]]:
        row = self.dataset[index]
        if (size := len(str(row["prompt"]))) > self._context * _MAX_CHARACTERS_PER_TOKEN:
            raise self.dataset.error(index, self._too_long(f"{size} characters"))
        try:
            ids = self._tokenizer.encode(row["prompt"])
        except ValueError as error:
            raise self.dataset.error(index, str(error)) from None
        if len(ids) + (self._new_tokens or 1) > self._context:
            raise self.dataset.error(index, self._too_long(f"{len(ids)} tokens"))
        return row, ids

    def _too_long(self, size: str) -> str:
        answer = f"max_new_tokens={self._new_tokens}" if self._new_tokens else "an answer"
        return (
            f"the prompt is too long: {size} and {answer} do not fit the model's context of "
            f"{self._context} tokens; shorten one of them"
        )
