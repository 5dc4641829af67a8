"""Continuous batching, without tensors: what the built-in engine's next forward pass computes.

The engine repeats three calls: `schedule` plans a `Step`, the runner computes it and draws tokens,
and `advance` gives those tokens to the requests. A step decodes one token for each row that is
already in the KV cache, and prefills the new rows: it computes their prompts into the cache.

Requests share a `Row` for as long as their tokens are equal, so a group's prompt is computed once.
A new row reuses the longest prefix that another row has cached under the current weights. When the
running requests outgrow the cache, the newest is preempted: it waits, and is prefilled again later.
"""

import itertools
import math
import random
from array import array
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tailrace.core.records import ImageRef, Sampling
from tailrace.engines.builtin.messages import Draw, Event
from tailrace.engines.builtin.prefixes import Shelf, longest_prefix
from tailrace.engines.builtin.speculation import Speculator
from tailrace.engines.builtin.step import Copy, Member, Prefill, Row, Step
from tailrace.engines.protocol import End, Request

HEADROOM_TOKENS = 16
"""A request is admitted only if every running one can then still grow by this many tokens."""
MIN_SCORED_TOKENS = 64
"""Logits take memory, so drafts fill a pass only up to this many tokens, or to `max_sequences`."""


class Waiting(NamedTuple):
    """A queued request: a new one, or a preempted one with the tokens that it had made."""

    member: Member
    tokens: "array[int]"
    sampling: Sampling
    images: tuple[ImageRef, ...]


class Sharing(NamedTuple):
    """How the rows of a cache can share their prefixes."""

    page: int
    """The tokens in a page."""
    cut_until: float = math.inf
    """A row with more tokens has a state that cannot be cut back, and lends only all of them."""
    shelf: range = range(0)
    """The slots for ended rows."""


class Scheduler:
    """Decides which requests run, and which of their tokens each forward pass computes."""

    def __init__(
        self,
        max_sequences: int,
        prefill_tokens: int,
        stop_ids: Collection[int],
        cache_tokens: float = math.inf,
        sharing: Sharing | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """Without `sharing`, only requests with equal tokens share anything."""
        self._cache_tokens, self._stop_ids = cache_tokens, frozenset(stop_ids)
        self._max_sequences, self._prefill_tokens = max_sequences, prefill_tokens
        self._sharing, self._speculator = sharing, speculator
        self._shelf = Shelf(sharing.shelf if sharing else range(0))
        self._rows: list[Row] = []
        self._queue: deque[Waiting] = deque()
        self._stems = itertools.count()
        self.drafted_tokens = self.accepted_draft_tokens = 0
        """Neither counts the tokens of evaluations."""

    @property
    def running(self) -> int:
        return sum(len(row.members) for row in self._rows)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def idle(self) -> bool:
        return not self._rows and not self._queue

    def slots(self, usual_length: int) -> int:
        """How many requests of the running ones' mean length (or `usual_length`) fit at once."""
        length = self._used_tokens / self.running if self._rows else usual_length
        fitting = min(self._max_sequences, self._cache_tokens / (length + HEADROOM_TOKENS))
        return max(1, self.running, int(fitting))

    def submit(self, number: int, request: Request) -> None:
        """Queues a request, which must fit in the cache when it runs alone."""
        ids, draws = array("i", request.ids), random.Random(request.seed)
        prompt = hash((ids.tobytes(), request.images)), len(ids)
        member = Member(
            number, request.max_new_tokens, draws, prompt, request.with_sets, request.evaluates
        )
        self._queue.append(Waiting(member, ids, request.sampling, request.images))

    def cancel(self, number: int) -> None:
        self._queue = deque(each for each in self._queue if each.member.request != number)
        for row in self._rows:
            staying = [member for member in row.members if member.request != number]
            self._shelf.put(row, len(row.members) - len(staying))  # A stop string ends a turn so.
            row.members = staying
        self._rows = [row for row in self._rows if row.members]

    def interrupt(self) -> list[Event]:
        """Ends every running and queued request."""
        numbers = [member.request for row in self._rows for member in row.members]
        numbers += [each.member.request for each in self._queue]
        self._rows, self._queue = [], deque()
        return [Event(number, None, end="interrupted") for number in numbers]

    def weights_changed(self, recompute: bool) -> None:
        """After a weight update, rows keep their old keys and values unless told to `recompute`.

        A row that is only partly prefilled starts again, so that one version has read its prompt.
        """
        self.forget_ended()
        for row in self._rows:
            if recompute or row.cached < len(row.tokens) - 1:
                row.cached = 0
                if self._sharing and self._sharing.cut_until < math.inf:
                    row.stem = self._new_stem(row.tokens)  # Its siblings cannot lend it theirs.
            row.current = row.cached == 0

    def forget_ended(self) -> None:
        """From now on, no request reuses the cache of one that has ended."""
        self._shelf.rows.clear()

    def schedule(self) -> Step:
        """Plans the next forward pass. Its tokens count as cached from now on."""
        self._preempt()
        if self._queue:
            self._admit()
        room = self._shelf.fit(self._cache_tokens - self._used_tokens)
        decoding = [row for row in self._rows if 0 < row.cached == len(row.tokens) - 1]
        prefilling = [row for row in self._rows if not 0 < row.cached == len(row.tokens) - 1]
        step = Step(self._shelf.copies(), decoding=len(decoding))
        step.copies += _assign_slots(decoding, 0) + _assign_slots(prefilling, len(decoding))
        step.held = {row.slot: row.cached for row in (*self._rows, *self._shelf.rows)}
        for row in sorted(decoding, key=lambda row: row.slot):
            step.compute(row, row.cached, row.cached + 1)
        if self._speculator:
            room = min(room, max(self._max_sequences, MIN_SCORED_TOKENS) - len(self._rows))
            for row, draft in self._speculator.drafts(decoding, room, not prefilling).items():
                step.verify(row, draft)
        if prefilling:
            self._prefill(step, prefilling)
        return step

    def advance(self, step: Step, draws: Sequence[Draw]) -> list[Event]:
        """Gives the members the tokens that were drawn for the step's `uniforms`, and returns the
        events to report."""
        if self._speculator:
            self._speculator.passed(step.decoding)
        events, drawn = list[Event](), iter(draws)
        firsts = [list(itertools.islice(drawn, len(row.members))) for row in step.sampled]
        later = {
            row: list(itertools.islice(drawn, len(draft))) for row, draft in step.drafts.items()
        }
        for row, own in zip(step.sampled, firsts, strict=True):
            count = len(events)
            if draft := step.drafts.get(row):
                own = [self._accept(row, draft, iter(own + later[row]), events)]
            self._branch(row, own, events)
            if self._speculator:
                self._speculator.drew(row, [each.token or 0 for each in events[count:]])
        self._rows = [row for row in self._rows if row.members]
        return events

    def _accept(
        self, row: Row, draft: list[int], draws: Iterator[Draw], events: list[Event]
    ) -> Draw:
        """Goes on while the drawn tokens are the drafted ones. Returns the draw after those."""
        counts = not row.members[0].evaluates
        self.drafted_tokens += counts * len(draft)
        for token in draft:
            if (draw := next(draws))[0] != token or token in self._stop_ids:
                return draw
            events.append(self._give(row.members[0], draw))
            row.tokens.append(token)
            row.cached += 1
            self.accepted_draft_tokens += counts
        return next(draws)

    def _give(self, member: Member, draw: Draw) -> Event:
        token, logprob, columns = draw
        member.remaining -= 1
        if member.ahead:
            member.ahead.popleft()
        end: End | None = None if member.remaining else "length"
        end = "stop" if token in self._stop_ids else end
        return Event(member.request, token, logprob, end, columns)

    def _branch(self, row: Row, draws: list[Draw], events: list[Event]) -> None:
        """Gives each member its draw, and splits the row into one for each different token."""
        branches: dict[int, list[Member]] = {}
        for member, draw in zip(row.members, draws, strict=True):
            events.append(event := self._give(member, draw))
            if event.end is None:
                branches.setdefault(draw[0], []).append(member)
            elif self._speculator:
                self._speculator.drafter.remember(row, member, draw[0])
        self._shelf.put(row, len(draws) - sum(map(len, branches.values())))
        row.members = []
        while len(branches) > 1:
            token, members = branches.popitem()
            tokens = row.tokens + array("i", [token])
            self._rows.append(replace(row, tokens=tokens, members=members))
        if branches:
            token, row.members = branches.popitem()
            row.tokens.append(token)

    @property
    def _used_tokens(self) -> int:
        """The most cache tokens in use after the next pass, when every row may have branched."""
        own = sum((len(row.tokens) - row.stem[1]) * len(row.members) for row in self._rows)
        return own + sum(length for _, length in {row.stem for row in self._rows})

    def _preempt(self) -> None:
        """Queues the newest requests again until the rest fit. The oldest always keeps running."""
        while self._used_tokens > self._cache_tokens and self.running > 1:
            running = ((row, member) for row in self._rows for member in row.members)
            row, member = max(running, key=lambda each: each[1].request)
            row.members.remove(member)
            self._queue.appendleft(Waiting(member, row.tokens[:], row.sampling, row.images))
            if not row.members:
                self._rows.remove(row)

    def _admit(self) -> None:
        """Starts queued requests while they fit. Those with equal prompts share one new row."""
        new: dict[Any, Row] = {}
        running, tokens = self.running, self._used_tokens
        while self._queue and running < self._max_sequences:
            member, ids, sampling, images = self._queue[0]
            row = new.get(key := (sampling, ids.tobytes(), images))
            running, tokens = running + 1, tokens + len(ids) - (row.stem[1] if row else 0)
            if running > 1 and tokens + running * HEADROOM_TOKENS > self._cache_tokens:
                break
            self._queue.popleft()
            if row is None:
                row = new[key] = Row(ids, sampling, [], stem=self._new_stem(ids), images=images)
            row.members.append(member)
        if self._sharing:
            donors = [*self._shelf.rows, *self._rows]
            for row in new.values():
                row.cached, donor = longest_prefix(row, donors, self._sharing.cut_until)
                if donor:
                    row.slot, row.borrowed = donor.slot, True
                    self._shelf.lent(donor, row.cached, len(row.members))
        self._rows += new.values()

    def _new_stem(self, tokens: Sequence[int]) -> tuple[int, int]:
        return next(self._stems), self._whole_pages(len(tokens) - 1)

    def _whole_pages(self, tokens: int) -> int:
        return tokens - tokens % self._sharing.page if self._sharing else 0

    def _prefill(self, step: Step, rows: list[Row]) -> None:
        """Adds the rows' uncached tokens to the step, up to its budget of prefill tokens."""
        budget = self._prefill_tokens
        for row in rows:
            start, donor = row.cached, None
            if self._sharing:
                # What was computed since it was admitted, in this pass too, it gets in whole pages.
                others = (each for each in self._rows if each.cached <= self._sharing.cut_until)
                shared, other = longest_prefix(row, others, math.inf)
                if other and self._whole_pages(shared) > start:
                    start, donor = self._whole_pages(shared), other.slot
            stop = min(len(row.tokens), start + budget)
            step.prefills.append(Prefill(row.slot, start, stop, donor))
            step.compute(row, start, stop)
            budget -= stop - start
            if budget == 0:
                return


def _assign_slots(rows: list[Row], first: int) -> list[Copy]:
    """Gives the rows the slots from `first` on without gaps, moving as few as it can."""
    free, to_move = set(range(first, first + len(rows))), []
    for row in rows:
        if row.cached and row.slot in free and not row.borrowed:
            free.remove(row.slot)
        else:
            to_move.append(row)
    copies = []
    for row, slot in zip(to_move, sorted(free), strict=True):
        if row.cached:
            copies.append(Copy(row.slot, slot, row.cached))
        row.slot, row.borrowed = slot, False
    return copies
