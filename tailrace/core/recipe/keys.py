"""The kinds of value that a recipe's keys take."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=10**9)]
Natural = Annotated[int, Meta(ge=0, le=10**9)]
Size = Annotated[int, Meta(ge=1, le=65_536)]
Processes = Annotated[int, Meta(ge=1, le=1024)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=10**6)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
TopP = Annotated[float, Meta(gt=0, le=1)]
Text = Annotated[str, Meta(min_length=1)]
Files = Text | tuple[Text, ...]
Range = tuple[NonNegative, NonNegative]

Rules = dict[str, bool]
"""Each reason to refuse a recipe, and whether it holds."""


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass
