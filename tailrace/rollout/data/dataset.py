"""A recipe's data as numbered items, of one dataset or a weighted mix, and as tokenized prompts."""

import bisect
import heapq
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Literal

from tailrace.core.errors import InputError, shorten, suggestion
from tailrace.core.objects.pickles import is_from_python, shown
from tailrace.core.recipe.agent import EMPTY_PROMPTS
from tailrace.core.recipe.config import Recipe, RowSettings, Source
from tailrace.core.recipe.schema import REASONING_GYM, TASKS, expand, is_gym_task, is_taskset
from tailrace.rollout.data import names
from tailrace.rollout.data.columns import Item, ReadOptions, read_item
from tailrace.rollout.data.formats import ExpectedColumns, open_table
from tailrace.rollout.data.images import ImageError, RowOrigin, check_image, read_image
from tailrace.rollout.data.names import folded
from tailrace.rollout.data.tables import EmptyPrompts, InMemory, Table
from tailrace.rollout.environments.extras import load_adapter
from tailrace.rollout.environments.reasoning_gym.tasks import TaskRows

MAX_FILES = 500
"""The most files in one dataset, since each is held open."""
MAX_MIXED_ROWS = 20_000_000
_SAMPLE_ROWS, _GENERATED_ROWS = 1000, 16
_NUMERIC_REWARDS = ("math", "last_number")
_CAUSES = {
    "system_prompt": "every row has a system prompt of its own",
    "image_column": "no row has an image in it",
    "prompt_column": "the prompt_template does not fill in {prompt}",
}
# No tokenizer averages nearly this many, so a longer prompt is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 100


class _Part:
    """One dataset of a mix, or the only one: the rows of its files, one file after another."""

    def __init__(self, source: Source, reading: ReadOptions) -> None:
        self.source = source
        self.tables = [
            table for name in source.files for table in _open_tables(name, source, reading)
        ]
        self._starts = [0, *accumulate(map(len, self.tables))]
        if not len(self):
            raise InputError(f"{', '.join(map(shown, source.files)) or source.key}: it has no rows")

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def is_generated(self) -> bool:
        return any(each.is_generated for each in self.tables)

    def checked(self) -> list[range]:
        """The rows that are read before a run: all, but for the later ones of a generated table."""
        if not self.is_generated:
            return [range(len(self))]
        each = zip(pairwise(self._starts), self.tables, strict=True)
        return [
            range(*ends)[: _GENERATED_ROWS if table.is_generated else None] for ends, table in each
        ]

    def find(self, index: int) -> tuple[Table, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self.tables[number], index - self._starts[number]


class Dataset:
    """The items of one dataset or of a weighted mix, numbered from 0 without blank rows.

    In a mix each part gets a block of numbers in proportion to its weight. The blocks are just
    large enough for every row to appear, and a part with fewer rows than numbers repeats them.
    """

    def __init__(
        self, sources: list[Source], reading: ReadOptions, may_fetch: bool = False
    ) -> None:
        self._parts = [_Part(source, reading) for source in sources]
        not_csv = replace(reading, wants_numbers=False)
        readings = dict.fromkeys(("json", "jsonl"), not_csv) | {
            "csv": reading,
            "arrow": replace(not_csv, is_padded=True),
            "built-in": replace(not_csv, chat=reading.chat is not False),
        }
        self._readings = {
            table.name: replace(readings[table.kind], origin=_origin(table.name, may_fetch))
            for part in self._parts
            for table in part.tables
        }
        scale = max(len(part) / part.source.weight for part in self._parts)
        if len(sources) > 1 and scale * sum(each.weight for each in sources) > MAX_MIXED_ROWS:
            raise InputError(
                f"data.mix: with these weights an epoch would have over {MAX_MIXED_ROWS:,} rows; "
                "give the largest dataset more weight, or fewer rows"
            )
        blocks = (max(len(part), round(scale * part.source.weight)) for part in self._parts)
        self._starts = [0, *accumulate(blocks)]

    @classmethod
    def of(cls, recipe: Recipe, name: str | None = None) -> "Dataset":
        """Opens the recipe's training data, or its evaluation set `name`."""
        sources = recipe.train_sources() if name is None else [recipe.eval_source(name)]
        data, has_agent = recipe.data, recipe.agent.is_set
        functions = [part.fn for part in recipe.reward.all_parts().values() if part.fn]
        implies_chat = data.chat is None and (has_agent or data.chat_template_args)
        reading = ReadOptions(
            chat=True if implies_chat else data.chat,
            has_agent=has_agent,
            agent=recipe.agent,
            has_custom_reward=any(":" in each or each == REASONING_GYM for each in functions),
            wants_numbers=any(each in _NUMERIC_REWARDS for each in functions),
        )
        return cls(sources, reading, data.fetch_images)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Item:
        part, table, row = self._find(index)
        try:
            return read_item(table.row(row), part.source, self._readings[table.name])
        except ValueError as error:
            raise InputError(f"{self.place(index)}: {error}") from None

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def check_images(self, index: int, item: Item) -> None:
        """Decodes the images of the row's item, and raises InputError if one is unusable."""
        for number, each in enumerate(item.images):
            try:
                check_image(read_image(each, item.origin))
            except ImageError as error:
                raise InputError(f"{self.place(index)}: image {number}: {error}") from None

    def place(self, index: int) -> str:
        """The row's file, line and number, for an error message."""
        _, table, row = self._find(index)
        if is_from_python(table.name):
            return f"{shown(table.name)}, row {row}"
        return f"{table.place(row)} (row {row})"

    def source_of(self, index: int) -> Source:
        return self._find(index)[0].source

    def fingerprint(self) -> int:
        """A checksum that changes when any row does."""
        checksums = [table.fingerprint() for part in self._parts for table in part.tables]
        return (
            checksums[0]
            if len(checksums) == 1
            else zlib.crc32(repr((checksums, self._starts)).encode())
        )

    def scan(self, seconds: float = math.inf, limit: int | None = None) -> Iterator[int]:
        """Yields each row's index once, up to `limit`. After `seconds` it samples the rest."""
        deadline = time.monotonic() + seconds
        for start, part in zip(self._starts, self._parts, strict=False):
            for rows in part.checked():
                end = min(start + rows.stop, limit or len(self))
                for index in range(start + rows.start, end):
                    if time.monotonic() > deadline:
                        yield from range(end - 1, index - 1, -1 - (end - index) // _SAMPLE_ROWS)
                        break
                    yield index

    def longest(self, limit: int | None = None) -> list[int]:
        """The indices of the rows that are likeliest to be too long, longest first."""
        found = []
        for start, part in zip(self._starts, self._parts, strict=False):
            if part.is_generated:
                continue
            sizes = chain.from_iterable(table.sizes() for table in part.tables)
            numbered = zip(sizes, range(start, limit or len(self)), strict=False)
            found += heapq.nlargest(_SAMPLE_ROWS, numbered)
        return [index for _, index in sorted(found, reverse=True)]

    def _find(self, index: int) -> tuple[_Part, Table, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        part = self._parts[number]
        return part, *part.find((index - self._starts[number]) % len(part))


def _origin(table: str, may_fetch: bool) -> RowOrigin:
    if is_from_python(table):  # There, paths are relative to the working directory.
        return RowOrigin(Path.cwd(), may_fetch)
    return RowOrigin(Path(table) if Path(table).is_dir() else Path(table).parent, may_fetch)


def _expected_columns(source: Source, reading: ReadOptions) -> ExpectedColumns:
    given = [*filter(None, [source.prompt_column]), *names.fields_of(source.prompt_template)]
    heads = [part for name in given for part in (name, name.partition(".")[0])]
    prompts = heads if source.prompt_column else [*heads, *names.PROMPTS]
    usual = (names.VERL_ANSWER, *names.ANSWERS, *names.FALLBACK_ANSWERS)
    answers = [source.answer_column] if source.answer_column else usual
    folded = tuple(map(names.folded, prompts)), tuple(map(names.folded, answers))
    return ExpectedColumns(*folded, reading.wants_numbers)


def _open_tables(name: str, source: Source, reading: ReadOptions) -> list[Table]:
    if is_taskset(name):
        if source.subset or source.split:
            raise InputError(
                f'{source.key}: {name} has no subset or split; write "{name}:split=test"'
            )
        rows = load_adapter("verifiers", "tailrace.rollout.environments.verifiers.tasks:task_rows")
        return [InMemory(name, rows(reading.agent, name))]
    if name == EMPTY_PROMPTS:
        return [EmptyPrompts(name)]
    if is_gym_task(name):
        return [TaskRows(name, source)]
    if name in TASKS:
        if source.subset or source.split:
            raise InputError(
                f'{source.key}: {name} has no subset or split; write "arithmetic:test"'
            )
        held_out = name.endswith(":test") or (source.held_out and ":" not in name)
        return [InMemory(name, arithmetic_rows("test" if held_out else "train"))]
    paths = expand(name) if name.startswith("/") else []
    if not name.startswith("/") or (paths == [Path(name)] and paths[0].is_dir()):
        from tailrace.rollout.data.arrow import Arrow, arrow_files  # A slow import.

        return [Arrow(name, path.open("rb"), path) for path in arrow_files(name, source)]
    if not paths:
        is_prose = " " in Path(name).name and not Path(name).suffix[1:].isalnum()
        hint = (
            '; write a row as {"prompt": ...}' if is_prose else suggestion(Path(name).name, TASKS)
        )
        raise InputError(f"{name}: no such file{hint}")
    if source.subset or source.split:
        raise InputError(f"{source.key}: {name} has no subset or split, as it is a plain file")
    if len(paths) > MAX_FILES:
        raise InputError(f"{source.key}: {name} matches over {MAX_FILES} files; name their folder")
    if odd := next((path for path in paths if not path.is_file()), None):
        raise InputError(f"{odd}: not a file")
    return [open_table(path, _expected_columns(source, reading)) for path in paths]


def arithmetic_rows(split: Literal["train", "test"]) -> list[dict[str, str]]:
    """One split of the built-in task: sums of two numbers from 2 to 20."""
    numbers = range(2, 21)
    return [
        {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}
        for a in numbers
        for b in numbers
        if _is_held_out(a, b) == (split == "test")
    ]


def _is_held_out(a: int, b: int) -> bool:
    # About one pair in six, scattered so that neither a number nor a sum is special.
    low, high = sorted((a, b))  # A + B and B + A are in the same split.
    return (low * 7 + high * 11 + low * high) % 31 < 5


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
        return (item := self.dataset[index]), self.ids(index, item)

    def ids(self, index: int, item: Item) -> list[int]:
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
        return ids

    def _past_context(self, size: str) -> str:
        answer = f"max_new_tokens={self.new_tokens}" if self.new_tokens else "an answer"
        return f"{size} and {answer} do not fit the model's context of {self.context} tokens"

    def _too_long(self, index: int, why: str) -> TooLongError:
        return TooLongError(f"{self.dataset.place(index)}: the prompt is too long: {why}")


class UnusedSettings:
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
            remedy = "check its spelling, or unset it" if name == "image_column" else "unset it"
            raise InputError(f"{section}.{name} has no effect: {cause}; {remedy}")


def _settings_of(layer: RowSettings) -> Iterator[tuple[str, str]]:
    for name in RowSettings.__struct_fields__:
        if isinstance(value := getattr(layer, name), tuple):
            yield from ((name, folded(each)) for each in value)
        elif value:
            yield name, value
