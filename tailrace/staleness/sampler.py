"""The order in which rows are issued."""

import random
from array import array

from tailrace.core.plan import derive_seed


class _Shuffle:
    """The order that `random.shuffle` gives, made a few swaps at a time."""

    def __init__(self, rows: "array[int]", seed: int) -> None:
        self.order, self._rng, self._unsettled = rows[:], random.Random(seed), len(rows)

    def settle(self, count: int) -> None:
        """Continues the shuffle until the last `count` positions have their final row."""
        order, pick, unsettled = self.order, self._rng.randrange, len(self.order) - count
        for index in range(self._unsettled - 1, max(0, unsettled - 1), -1):
            other = pick(index + 1)
            order[index], order[other] = order[other], order[index]
        self._unsettled = min(self._unsettled, unsettled)


class Sampler:
    """Issues each row once an epoch, without end if `epochs` is None. Its state is `issued`.

    Each row issued also does one swap of the next epoch's shuffle, so only the first call takes
    time in proportion to the number of rows.
    """

    def __init__(
        self, rows: int, *, epochs: int | None, shuffle: bool, seed: int, issued: int = 0
    ) -> None:
        self.issued = issued
        self._rows, self._epochs, self._shuffle, self._seed = rows, epochs, shuffle, seed
        self._in_order = array("I", range(rows if shuffle else 0))
        self._shuffles: dict[int, _Shuffle] = {}
        """The orders of the present epoch and the next, by epoch."""

    @property
    def exhausted(self) -> bool:
        return self._epochs is not None and self.issued >= self._rows * self._epochs

    def next_row(self) -> int:
        self.issued += 1
        return self._row_at(self.issued - 1)

    def candidates(self, group: int, count: int) -> list[int]:
        """The rows that this group's row is chosen from, given `count` candidates a group."""
        count = min(count, self._rows)
        return [self._row_at(group * count + offset) for offset in range(count)]

    def _row_at(self, number: int) -> int:
        epoch, position = divmod(number, self._rows)
        if not self._shuffle:
            return position
        if self._shuffles.keys() != {epoch, epoch + 1}:
            self._shuffles = {
                each: self._shuffles.get(each)
                or _Shuffle(self._in_order, derive_seed(self._seed, "order", each))
                for each in (epoch, epoch + 1)
            }
            self._shuffles[epoch].settle(self._rows)
        self._shuffles[epoch + 1].settle(position + 1)
        return self._shuffles[epoch].order[position]
