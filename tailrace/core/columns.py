"""Token columns: optional values that travel with each token of a policy, to the loss.

A column is named only where it is declared, made and read.
The bus, the store, masking, checkpoints and packing carry whichever columns a segment has.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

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

    def encode(self, values: Sequence[float]) -> Payload:
        return Payload(array("f" if self.dtype == "float32" else "i", values).tobytes())

    def is_missing_in(self, segment: Segment) -> bool:
        """Whether the policy made this segment, and it lacks values for any of its tokens."""
        expected = 0 if segment.version is None else len(segment.tokens) * self.width
        return len(segment.columns.get(self.name, ())) != expected


ENGINE_COLUMNS: list[Column] = []
"""The columns that engines make as they sample. A stage's are in its row of `roles.ROLES`."""


def engine_columns(recipe: Recipe) -> list[Column]:
    return [each for each in ENGINE_COLUMNS if each.used_if(recipe)]
