"""Finding a setting for rows that makes no difference to any of them."""

from collections.abc import Iterable, Iterator

from tailrace.core.config import Recipe, RowSettings, Source
from tailrace.core.errors import InputError, shorten
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.dataset import Dataset
from tailrace.rollout.data.names import folded

_CAUSES = {
    "system_prompt": "every row has a system prompt of its own",
    "prompt_column": "the prompt_template does not fill in {prompt}",
}


class Settings:
    def __init__(self, recipe: Recipe) -> None:
        layers: dict[str, RowSettings] = {"data": recipe.data, "eval": recipe.eval}
        layers |= {f"data.mix.{name}": part for name, part in recipe.data.mix.items()}
        layers |= {f"eval.sets.{name}": each for name, each in recipe.eval.sets.items()}
        self._waiting = {each: key for key, layer in layers.items() for each in _given(layer)}
        """By name and value, the section of each setting that has had no effect yet."""
        self._reached: set[tuple[str, str]] = set()

    def note(self, source: Source, item: Item) -> None:
        for name, value in _given(source) if self._waiting else ():
            self._reached.add((name, value))
            if (value if name == "ignore_columns" else name) not in item.unused:
                self._waiting.pop((name, value), None)

    def check(self, unread: Iterable[Dataset]) -> None:
        """Raises InputError, unless rows of `unread` that were not yet noted clear the rest."""
        for dataset, index in ((each, index) for each in unread for index in each.scan()):
            if not self._waiting:
                return
            self.note(dataset.source_of(index), dataset[index])
        for (name, value), section in self._waiting.items():
            cause = _CAUSES.get(name, f"no row has {shorten(value, 60)!r}")
            if (name, value) not in self._reached:
                cause = "every dataset sets its own"
            raise InputError(f"{section}.{name} has no effect: {cause}; unset it")


def _given(layer: RowSettings) -> Iterator[tuple[str, str]]:
    for name in RowSettings.__struct_fields__:
        if isinstance(value := getattr(layer, name), tuple):
            yield from ((name, folded(each)) for each in value)
        elif value:
            yield name, value
