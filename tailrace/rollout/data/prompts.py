"""Tokenizes a dataset's prompts and checks their length; also finds settings that change no row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tailrace.core.errors import InputError, shorten
from tailrace.core.recipe.config import Recipe, RowSettings, Source
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.dataset import Dataset
from tailrace.rollout.data.names import folded

_CAUSES = {
    "system_prompt": "every row has a system prompt of its own",
    "prompt_column": "the prompt_template does not fill in {prompt}",
}
# No tokenizer averages nearly this many, so a longer prompt is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 100


class TooLongError(InputError):
    def __init__(self, problem: str) -> None:
        super().__init__(f'{problem}; shorten it, or set data.overlong="skip"')
        self.problem = problem


@dataclass(frozen=True, slots=True)
class Prompts:
    """A dataset's items with their token ids. Indexing a long prompt raises TooLongError."""

    dataset: Dataset
    encode: Callable[[Item], list[int]]
    context: int
    new_tokens: int | None
    """The tokens that a prompt must leave free in the context; one if None."""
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


class Settings:
    """Finds the recipe's row settings, such as `system_prompt`, that have no effect on any row."""

    def __init__(self, recipe: Recipe) -> None:
        layers: dict[str, RowSettings] = {"data": recipe.data, "eval": recipe.eval}
        layers |= {f"data.mix.{name}": part for name, part in recipe.data.mix.items()}
        layers |= {f"eval.sets.{name}": each for name, each in recipe.eval.sets.items()}
        self._unused = {each: key for key, layer in layers.items() for each in _settings_of(layer)}
        """The recipe section of each setting that has had no effect yet, by name and value."""
        self._applied: set[tuple[str, str]] = set()

    def note(self, source: Source, item: Item) -> None:
        """Records which settings had an effect on this item."""
        for name, value in _settings_of(source) if self._unused else ():
            self._applied.add((name, value))
            if (value if name == "ignore_columns" else name) not in item.unused:
                self._unused.pop((name, value), None)

    def check(self, unread: Iterable[Dataset]) -> None:
        """Raises InputError for a setting that affects no noted item and no row of `unread`."""
        for dataset, index in ((each, index) for each in unread for index in each.scan()):
            if not self._unused:
                return
            self.note(dataset.source_of(index), dataset[index])
        for (name, value), section in self._unused.items():
            cause = _CAUSES.get(name, f"no row has {shorten(value, 60)!r}")
            if (name, value) not in self._applied:
                cause = "every dataset sets its own"
            raise InputError(f"{section}.{name} has no effect: {cause}; unset it")


def _settings_of(layer: RowSettings) -> Iterator[tuple[str, str]]:
    for name in RowSettings.__struct_fields__:
        if isinstance(value := getattr(layer, name), tuple):
            yield from ((name, folded(each)) for each in value)
        elif value:
            yield name, value
