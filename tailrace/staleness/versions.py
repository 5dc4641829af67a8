"""When a version moves from the trainer to the engines, and when it is evaluated.

A version passes through the one staging buffer, then each engine's spare buffer, and is served
after a switch. The last engine evaluates. It is pinned meanwhile: it goes on fetching, so that
the others are not held up, but does not switch. A spare that is yet to be evaluated is never
overwritten; only then does the trainer wait.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Command:
    kind: Literal["stage", "send", "switch", "evaluate"]
    version: int
    engine: int = 0
    sets: tuple[str, ...] = ()


@dataclass(slots=True)
class EngineVersions:
    serving: int = 0
    spare: int | None = None
    busy: Literal["fetching", "switching"] | None = None


class Versions:
    def __init__(self, engines: int, intervals: Mapping[str, int]) -> None:
        """`intervals` has each evaluation set's steps between evaluations; 0 is first and last."""
        self.engines = [EngineVersions() for _ in range(engines)]
        self.evaluator = engines - 1
        self.evaluating: set[str] = set()
        self.unstaged: int | None = None
        """The version that the trainer is waiting to stage."""
        self._buffer: Literal["free", "filling", "full", "sending"] = "free"
        self._staged = 0
        self._intervals = intervals
        self._due: dict[int, set[str]] = {0: set(intervals)} if intervals else {}
        self._last_due = dict.fromkeys(intervals, 0)

    def published(self, version: int, *, last: bool, generating: bool) -> bool:
        """The trainer has made `version`. Returns whether any engine has a use for it."""
        self.schedule_evaluations(version, last=last)
        wanted = generating or version in self._due
        if wanted:
            self.unstaged = version
        return wanted

    def schedule_evaluations(self, version: int, *, last: bool) -> None:
        for name, every in self._intervals.items():
            if (last or (every and version % every == 0)) and self._last_due[name] < version:
                self._last_due[name] = version
                self._due.setdefault(version, set()).add(name)

    def staged(self) -> None:
        self._buffer = "full"

    def sent(self) -> None:
        self._buffer = "free"

    def fetched(self, engine: int, version: int) -> None:
        self.engines[engine].spare, self.engines[engine].busy = version, None

    def switched(self, engine: int, version: int) -> None:
        self.engines[engine] = EngineVersions(version)

    def evaluated(self, name: str) -> None:
        self.evaluating.discard(name)

    @property
    def evaluations_done(self) -> bool:
        return not self._due and not self.evaluating

    @property
    def moving(self) -> int | None:
        """The version that is on its way to the engines, if any."""
        under_way = self._buffer != "free" or any(engine.busy for engine in self.engines)
        return self._staged if under_way else None

    def advance(self) -> list[Command]:
        """The commands that have become possible."""
        commands = []
        serving = self.engines[self.evaluator].serving
        if serving in self._due and not self.evaluating:
            self.evaluating = self._due.pop(serving)
            sets = tuple(sorted(self.evaluating))
            commands.append(Command("evaluate", serving, self.evaluator, sets))
        for index, engine in enumerate(self.engines):
            pinned = index == self.evaluator and bool(self.evaluating)
            if engine.spare is not None and engine.busy is None and not pinned:
                engine.busy = "switching"
                commands.append(Command("switch", engine.spare, index))
        if self._buffer == "full" and all(map(self._can_fetch, self.engines)):
            self._buffer = "sending"
            for engine in self.engines:
                engine.spare, engine.busy = None, "fetching"
            commands.append(Command("send", self._staged))
        if self._buffer == "free" and self.unstaged is not None:
            self._buffer, self._staged, self.unstaged = "filling", self.unstaged, None
            commands.append(Command("stage", self._staged))
        return commands

    def _can_fetch(self, engine: EngineVersions) -> bool:
        return engine.busy is None and engine.spare not in self._due
