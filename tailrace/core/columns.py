"""Token columns: optional values that travel with each token of a policy, to the loss.

A column is named only where it is declared, made and read.
The bus, the store, masking, checkpoints and packing carry whichever columns a segment has.
"""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tailrace.core.recipe.config import Recipe
from tailrace.core.records import Payload, Segment


@dataclass(frozen=True)
class Column:
    """The declaration of one per-token field. A loss finds it in `Tokens.columns[name]`."""

    name: str
    used_if: Callable[[Recipe], object]
    """Whether a run of this recipe needs it."""
    dtype: Literal["float32", "int32"] = "float32"
    width: int = 1
    """Values per token. They are stored flat, token after token."""

    def empty(self) -> "array[Any]":
        """An array to gather its values in, since a list would take nine times the memory."""
        return array("f" if self.dtype == "float32" else "i")

    def first(self, values: list[float], tokens: int) -> list[float]:
        """The values of the first so many tokens."""
        return values[: tokens * self.width]

    def is_missing_in(self, segment: Segment) -> bool:
        """Whether the policy made this segment, and it lacks values for any of its tokens."""
        expected = 0 if segment.version is None else segment.length * self.width
        return len(segment.columns.get(self.name, ())) != expected


BLOCK = 16
MAX_VOCABULARY = BLOCK << 15
"""How many ids the words of `KeptSets` can name."""
_SIGN_CLEAR = bytes(range(128))


class KeptSets(Column):
    """The ragged column that has, for each token, the ids that top-k and top-p left to draw from.

    The vocabulary is cut into blocks of 16 ids, and a set has an int32 word for each block that it
    touches: the block's number in bits 16 to 30, and a bit for each of its ids below them. The
    first word of a set is negative. So columns are joined by joining their bytes, and a set takes
    at most 4 bytes for each of its ids, and at most 2 bits for each id of the vocabulary.
    """

    @staticmethod
    def words(ids: Iterable[int]) -> list[int]:
        """One token's set as its values in this column."""
        blocks: dict[int, int] = {}
        for each in ids:
            blocks[each >> 4] = blocks.get(each >> 4, 0) | 1 << (each & 15)
        words = [block << 16 | bits for block, bits in sorted(blocks.items())]
        words[0] -= 1 << 31
        return words

    @staticmethod
    def sets(words: Iterable[float]) -> list[set[int]]:
        """Each token's set, from the column's values."""
        sets: list[set[int]] = []
        for word in map(int, words):
            if word < 0:
                sets.append(set())
            sets[-1] |= {(word >> 16 & 0x7FFF) * BLOCK + n for n in range(BLOCK) if word >> n & 1}
        return sets

    def first(self, values: list[float], tokens: int) -> list[float]:
        starts = [place for place, word in enumerate(values) if word < 0]
        return values[: starts[tokens]] if tokens < len(starts) else values

    def is_missing_in(self, segment: Segment) -> bool:
        highest_bytes = segment.columns.get(self.name, Payload(b"")).data[3::4]
        sets = len(highest_bytes.translate(None, _SIGN_CLEAR))
        return sets != (0 if segment.version is None else segment.length)


KEPT = KeptSets("kept", lambda recipe: recipe.rollout.top_p < 1 or recipe.rollout.top_k, "int32")
"""No loss reads it: the forward pass of every model normalises over it."""

ENGINE_COLUMNS: list[Column] = []
"""The columns that engines make as they sample. A stage's are in its row of `roles.ROLES`."""


def engine_columns(recipe: Recipe) -> list[Column]:
    """Those that a run's engines make for its loss."""
    return [each for each in ENGINE_COLUMNS if each.used_if(recipe)]


def recorded_columns(recipe: Recipe, is_trained: bool) -> list[Column]:
    """All that a run's engines make. Only tokens that will be trained need their kept sets."""
    return engine_columns(recipe) + ([KEPT] if is_trained and KEPT.used_if(recipe) else [])
