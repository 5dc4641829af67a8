"""Reusing cached prefixes: those of running rows, and those of ended ones, for their next turns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tailrace.engines.builtin.step import Copy, Row
from tailrace.models.vision import common_prefix, same_until


def longest_prefix(row: Row, donors: Iterable[Row], cut_until: float) -> tuple[int, Row | None]:
    """The donor with the most of the row's first tokens in its cache, and how many those are.

    A donor with more than `cut_until` has a state that cannot be cut back: it lends all or nothing.
    """
    # The last token is always computed: its logits are needed.
    best, found, most = 0, None, len(row.tokens) - 1
    for donor in donors:
        least = donor.cached if donor.cached > cut_until else best + 1
        limit = min(most, donor.cached)
        if donor.current and best < least <= limit and donor is not row:
            might = donor.tokens[least - 1] == row.tokens[least - 1]
            if might and (shared := _shared(row, donor, limit)) >= least:
                best, found = shared, donor
    return best, found


def _shared(row: Row, donor: Row, limit: int) -> int:
    limit = same_until(row.images, donor.images, limit)
    return common_prefix(row.tokens, donor.tokens, limit)


class Shelf:
    """Keeps ended rows in slots of their own, until each episode's next turn has come for its row.

    The oldest go first when slots or the cache run out, and all go when the weights change.
    """

    def __init__(self, slots: range) -> None:
        self._slots = slots
        self.rows: Counter[Row] = Counter()
        """Oldest first, each with the number of next turns that may still come for it."""

    def put(self, row: Row, requests: int) -> None:
        """Keeps what is cached of a row that these many requests have left."""
        if self._slots and requests and row.current and row.cached:
            self.rows[replace(row, tokens=row.tokens[: row.cached], members=[])] = requests

    def lent(self, donor: Row, tokens: int, requests: int) -> None:
        """Notes that requests have borrowed from a row. If they took all, they continue it."""
        if donor in self.rows and tokens == donor.cached:
            self.rows[donor] -= requests
            if self.rows[donor] <= 0:
                del self.rows[donor]

    def fit(self, room: float) -> float:
        """Drops rows until the rest have slots and at most `room` tokens. Returns the room left."""
        room -= sum(row.cached for row in self.rows)
        while self.rows and (room < 0 or len(self.rows) > len(self._slots)):
            del self.rows[oldest := next(iter(self.rows))]
            room += oldest.cached
        return room

    def copies(self) -> list[Copy]:
        """Moves the rows that have just ended out of the running rows' slots."""
        copies = []
        if new := [row for row in self.rows if row.slot not in self._slots]:
            free = sorted(set(self._slots) - {row.slot for row in self.rows})
            for row, slot in zip(new, free, strict=False):
                copies.append(Copy(row.slot, slot, row.cached))
                row.slot = slot
        return copies
