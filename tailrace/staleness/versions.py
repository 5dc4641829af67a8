"""Decides when a version moves from the trainer to the engines, and when it is evaluated.

A version is sent to each audience: the engines that receive together. The largest audience that is
ready gets it as a stream, while the trainer gathers it. If any other engine needs it, or it is to
be evaluated, it is also kept in the one staging buffer, and sent from there afterwards. An engine
holds it as its spare until it is told to switch. An engine that comes late, or whose fetch failed,
is sent what the buffer holds; if that is of no use to it, the trainer stages again.

One engine evaluates, and is pinned to its version meanwhile. It goes on fetching, so that the
others are not held up, but does not switch. An engine without a spare buffer serves whatever it
fetches, so as the evaluator it is an audience of its own, and skips versions. The trainer waits
rather than overwrite a version that is yet to be evaluated. If such a version is lost all the same,
the next one is evaluated in its place.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tailrace.core.checkpoint import Snapshot

Busy = Literal["awaiting", "fetching", "switching"]


@dataclass(frozen=True, slots=True)
class Command:
    """Something that the trainer, the sender or an engine is to do now."""

    kind: Literal["stage", "send", "switch", "evaluate"]
    version: int
    engines: tuple[int, ...] = ()
    sets: tuple[str, ...] = ()
    keep: bool = True
    """Whether to stage into the buffer. A "stage" with `engines` also streams to those."""
    probe: bool = False


@dataclass(slots=True)
class EngineVersions:
    """The versions that one engine holds, and its part in the current update."""

    audience: str | None
    """None for an engine that reads files, since the sender never waits for it."""
    has_spare_buffer: bool
    serving: int | None
    offered: int
    probes: int = 0
    """How many more of the versions that it switches to must come with a probe."""
    spare: int | None = None
    busy: Busy | None = None
    failures: int = 0


class Versions:
    """Tracks the staging buffer, the engines and the evaluations. Report events, then `advance`."""

    def __init__(self, intervals: Mapping[str, int], start: Snapshot) -> None:
        """`intervals` has the steps between each set's evaluations; 0 means only first and last."""
        self.engines: dict[int, EngineVersions] = {}
        self.busy: Counter[Busy | None] = Counter()
        """How many engines are in each state."""
        # Kept up to date, like `busy`, so that a decision need not look at every engine.
        self._behind: set[int] = set()
        self._unserved: set[int] = set()
        """The engines that lack the staged version, and cannot get it from the buffer."""
        self._switchable: set[int] = set()
        self.streams = False
        """Whether the sender can take a stream."""
        self.always_probes = False
        """Whether a version has a probe although no engine needs one yet."""
        self.switches_together = False
        """Whether engines that read files do so at once, since none could generate meanwhile."""
        self.evaluator: int | None = None
        self.evaluating: set[str] = set()
        self.evaluated_version = 0
        self.unfit: set[int] = set()
        """The engines that must not begin an evaluation just now."""
        self.done = dict(start.evaluations_done)
        """The last version that was evaluated on each set."""
        self._intervals, self._latest = intervals, start.version
        self._staged, self._filling = -1, False
        self._kept = self._probed = False
        self._sends: deque[Command] = deque()
        self._due: dict[int, set[str]] = {}
        for version, names in start.evaluations_due.items():
            self._schedule(version, names & set(intervals))
        known = set(self.done).union(*self._due.values())
        self._schedule(start.version, set(intervals) - known)

    # Events

    def joined(
        self, engine: int, audience: str | None, spare: bool, serving: int | None, probes: int = 0
    ) -> None:
        """`spare` says whether it has a spare buffer."""
        offered = -1 if serving is None else serving
        self.engines[engine] = EngineVersions(audience, spare, serving, offered, probes)
        self.busy[None] += 1
        self._set(engine, None)

    def left(self, engine: int) -> bool:
        """Forgets an engine, and returns whether the sender is waiting for it."""
        if state := self.engines.pop(engine, None):
            self.busy[state.busy] -= 1
        for index in (self._behind, self._unserved, self._switchable):
            index.discard(engine)
        if engine == self.evaluator:
            unfinished, self.evaluator, self.evaluating = self.evaluating, None, set()
            self._schedule(self.evaluated_version, unfinished)
        return bool(state and state.audience) and self._is_sending_to(engine)

    def sender_left(self) -> None:
        self._sends.clear()
        for index, engine in self.engines.items():
            if engine.busy == "awaiting":
                engine.offered = -1
                self._set(index, None)

    def published(self, version: int, *, last: bool) -> None:
        """Notes that the trainer holds `version`, and schedules its evaluations. Idempotent."""
        self._latest = version
        due = {
            n for n, every in self._intervals.items() if last or (every and version % every == 0)
        }
        self._schedule(version, due - self.evaluating if version == self.evaluated_version else due)

    def streaming(self) -> Command | None:
        """Notes that the stream begins. Returns its "send", unless the sender has left since."""
        return self._sends[0] if self._sends else None

    def staged(self) -> None:
        self._filling = False

    def offered(self, engine: int) -> bool:
        """Notes the sender's offer of a version. Returns whether the engine is to fetch it."""
        waiting = engine in self.engines and self.engines[engine].busy == "awaiting"
        if waiting:
            self._set(engine, "fetching")
        return waiting

    def sent(self) -> None:
        self._sends.popleft()

    def fetched(self, engine: int, version: int) -> None:
        state = self.engines[engine]
        state.spare, state.failures = version, 0
        self._set(engine, None)

    def fetch_failed(self, engine: int) -> int:
        """Returns how many of the engine's fetches have failed in a row."""
        state = self.engines[engine]
        state.offered, state.failures = -1, state.failures + 1
        self._set(engine, None)
        return state.failures

    def switched(self, engine: int, version: int) -> None:
        state = self.engines[engine]
        state.serving, state.spare, state.probes = version, None, max(0, state.probes - 1)
        self._set(engine, None)

    def evaluated(self, name: str) -> None:
        self.evaluating.discard(name)
        self.done[name] = self.evaluated_version

    # State

    @property
    def due(self) -> dict[int, set[str]]:
        """The evaluations that are not done, those under way included."""
        running = self.evaluating | self._due.get(self.evaluated_version, set())
        return self._due | ({self.evaluated_version: running} if running else {})

    @property
    def moving(self) -> int | None:
        """The version that is on its way to the engines, if any."""
        busy = self.busy[None] < len(self.engines)
        return self._staged if self._filling or self._sends or busy else None

    def wants_staging(self, generating: bool) -> bool:
        """Whether an engine has a use for the trainer's weights."""
        if not (generating or self._due):
            return False
        newer, engines = self._staged < self._latest, self.engines.values()
        return bool(self._unserved) or (newer and any(e.offered < self._latest for e in engines))

    def is_idle(self, engine: int) -> bool:
        """Whether the engine can leave without disturbing an update or an evaluation."""
        busy = engine in self.engines and self.engines[engine].busy
        evaluates = engine == self.evaluator and self.evaluating
        return not (busy or evaluates or self._is_sending_to(engine))

    def _is_sending_to(self, engine: int) -> bool:
        return any(engine in each.engines for each in self._sends)

    # Decisions

    def advance(self, *, can_stage: bool, can_send: bool = True) -> list[Command]:
        """Returns the commands that have become possible, and notes them as given."""
        if self.evaluator is None:
            self.evaluator = max(self.engines, default=None)
        commands = [*self._evaluate(), *self._switch(), *(self._send() if can_send else [])]
        if can_stage and self._buffer_is_free():
            commands.append(self._stage(self.streams and can_send))
        return commands

    def _stage(self, stream: bool) -> Command:
        self._filling, self._staged = True, self._latest
        self._probed = self.always_probes or any(each.probes for each in self.engines.values())
        self._behind = {n for n, each in self.engines.items() if each.offered < self._staged}
        self._unserved.clear()
        ready = [each for each in self._ready() if stream and self.engines[each[0]].audience]
        if first := max(ready, key=len, default=()):
            self._order(first)
        # Where one server is new, more are probably starting.
        self._kept = not first or bool(self._behind) or self._staged in self._due or self._probed
        return Command("stage", self._staged, first, keep=self._kept, probe=self._probed)

    def _set(self, index: int, busy: Busy | None) -> None:
        """Sets an engine's state. Call it after any change to an engine, to update the indexes."""
        engine = self.engines[index]
        self.busy[engine.busy] -= 1
        self.busy[busy] += 1
        engine.busy = busy
        lacks = engine.offered < self._staged
        usable = self._kept and (self._probed or not engine.probes)
        (self._behind.add if lacks and usable else self._behind.discard)(index)
        (self._unserved.add if lacks and not usable else self._unserved.discard)(index)
        can_switch = engine.spare is not None and busy is None
        (self._switchable.add if can_switch else self._switchable.discard)(index)

    def _schedule(self, version: int, names: set[str]) -> None:
        if names := {name for name in names if self.done.get(name, -1) < version}:
            self._due.setdefault(version, set()).update(names)

    def _evaluate(self) -> list[Command]:
        if self.evaluator is None or self.evaluating or self.evaluator in self.unfit:
            return []
        engine = self.engines[self.evaluator]
        changing = not engine.has_spare_buffer and (engine.busy or engine.spare is not None)
        if engine.serving is None or engine.busy == "switching" or changing:
            return []
        reached = [version for version in self._due if version <= engine.serving]
        if not reached:
            return []
        self.evaluating = set().union(*map(self._due.pop, reached))
        self.evaluated_version = engine.serving
        sets = tuple(sorted(self.evaluating))
        return [Command("evaluate", engine.serving, (self.evaluator,), sets)]

    def _switch(self) -> list[Command]:
        commands, ready = [], {index: self.engines[index] for index in sorted(self._switchable)}
        # Loading a file pauses a server, so engines that read files switch one at a time.
        loading = any(not each.audience for each in ready.values()) and any(
            each.busy == "switching" and not each.audience for each in self.engines.values()
        )
        for index, engine in ready.items():
            evaluates = index == self.evaluator and self.evaluating
            is_next = engine.audience or self.switches_together or not loading
            if engine.spare is not None and not evaluates and is_next:
                loading = loading or not engine.audience
                self._set(index, "switching")
                commands.append(Command("switch", engine.spare, (index,)))
        return commands

    def _send(self) -> list[Command]:
        return [] if self._filling else [self._order(members) for members in self._ready()]

    def _ready(self) -> list[tuple[int, ...]]:
        """The audiences that lack the staged version, and can receive it now."""
        audiences: dict[tuple[str | None, bool], list[int]] = defaultdict(list)
        for index in sorted(self._behind):
            engine = self.engines[index]
            alone = index == self.evaluator and not engine.has_spare_buffer
            if not self._is_pinned(index):
                audiences[engine.audience, alone and bool(self._intervals)].append(index)

        def has_room(index: int) -> bool:
            return self.engines[index].busy is None and self.engines[index].spare not in self._due

        return [tuple(members) for members in audiences.values() if all(map(has_room, members))]

    def _order(self, members: tuple[int, ...]) -> Command:
        for index in members:
            self.engines[index].spare, self.engines[index].offered = None, self._staged
            self._set(index, "awaiting")
        self._sends.append(Command("send", self._staged, members))
        return self._sends[-1]

    def _is_pinned(self, index: int) -> bool:
        """Whether the engine must not fetch, since it evaluates and has no spare buffer."""
        evaluates = index == self.evaluator and bool(self.evaluating)
        return evaluates and not self.engines[index].has_spare_buffer

    def _buffer_is_free(self) -> bool:
        skippable = self._staged not in self._due and all(map(self._is_pinned, self._behind))
        return not self._filling and not self._sends and (not self._behind or skippable)
