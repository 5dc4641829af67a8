"""When a version moves from the trainer to the engines, and when it is evaluated.

A version passes through the one staging buffer, is sent to each audience (the engines that share
a broadcast, or the files) and is served after a switch. Until then an engine holds it as its spare.

The last engine evaluates, and is pinned meanwhile. It goes on fetching, so that the others are not
held up, but does not switch. A server that receives a broadcast has no spare, so there the
evaluator is an audience of its own, and skips versions. A version that is yet to be evaluated is
never overwritten; only then does the trainer wait.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tailrace.core.config import Transport
from tailrace.core.plan import Abilities


@dataclass(frozen=True, slots=True)
class Command:
    kind: Literal["stage", "send", "switch", "evaluate"]
    version: int
    engines: tuple[int, ...] = ()
    sets: tuple[str, ...] = ()


@dataclass(slots=True)
class EngineVersions:
    serving: int | None
    spare: int | None = None
    busy: Literal["fetching", "switching"] | None = None


@dataclass(slots=True)
class _Audience:
    engines: tuple[int, ...]
    pinnable: bool
    """It is an evaluator that cannot fetch without serving."""
    sent: int


class Versions:
    def __init__(
        self, abilities: Sequence[Abilities], transport: Transport, intervals: Mapping[str, int]
    ) -> None:
        """`intervals` has each evaluation set's steps between evaluations; 0 is first and last."""
        self.engines = [EngineVersions(0 if each.starts_loaded else None) for each in abilities]
        self.evaluator = len(abilities) - 1
        self.evaluating: set[str] = set()
        self.unstaged = None if all(each.starts_loaded for each in abilities) else 0
        """The version that the trainer is to stage next."""
        self._audiences = _audiences(abilities, transport, bool(intervals))
        # Loading a file stops a server for a while, and the others generate meanwhile.
        self._switches_at_once = 1 if transport == "file" else len(abilities)
        self._staged, self._filling, self._sending = -1, False, 0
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
        self._filling = False

    def sent(self) -> None:
        self._sending -= 1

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
        under_way = self._filling or self._sending or any(each.busy for each in self.engines)
        return self._staged if under_way else None

    def advance(self, *, can_stage: bool) -> list[Command]:
        """The commands that have become possible. `can_stage`: the trainer is waiting to."""
        commands = [*self._evaluate(), *self._switch(), *self._send()]
        if can_stage and self.unstaged is not None and self._buffer_is_free():
            self._filling, self._staged, self.unstaged = True, self.unstaged, None
            commands.append(Command("stage", self._staged))
        return commands

    def _evaluate(self) -> list[Command]:
        serving = self.engines[self.evaluator].serving
        if serving is None or serving not in self._due or self.evaluating:
            return []
        self.evaluating = self._due.pop(serving)
        return [Command("evaluate", serving, (self.evaluator,), tuple(sorted(self.evaluating)))]

    def _switch(self) -> list[Command]:
        commands = []
        room = self._switches_at_once - sum(each.busy == "switching" for each in self.engines)
        for index, engine in enumerate(self.engines):
            pinned = index == self.evaluator and bool(self.evaluating)
            if room and engine.spare is not None and engine.busy is None and not pinned:
                engine.busy, room = "switching", room - 1
                commands.append(Command("switch", engine.spare, (index,)))
        return commands

    def _send(self) -> list[Command]:
        commands = []
        for audience in self._audiences:
            if self._filling or audience.sent >= self._staged or self._is_pinned(audience):
                continue
            engines = [self.engines[index] for index in audience.engines]
            if all(each.busy is None and each.spare not in self._due for each in engines):
                for engine in engines:
                    engine.spare, engine.busy = None, "fetching"
                audience.sent = self._staged
                self._sending += 1
                commands.append(Command("send", self._staged, audience.engines))
        return commands

    def _is_pinned(self, audience: _Audience) -> bool:
        return audience.pinnable and bool(self.evaluating)

    def _buffer_is_free(self) -> bool:
        behind = [each for each in self._audiences if each.sent < self._staged]
        skippable = self._staged not in self._due and all(map(self._is_pinned, behind))
        return not self._filling and not self._sending and (not behind or skippable)


def _audiences(
    abilities: Sequence[Abilities], transport: Transport, evaluates: bool
) -> list[_Audience]:
    members: dict[tuple[str | None, bool], list[int]] = {}
    for index, each in enumerate(abilities):
        wire = each.broadcast if transport == "collective" else None
        pinnable = evaluates and index == len(abilities) - 1 and wire not in (None, "flat")
        members.setdefault((wire, pinnable), []).append(index)
    return [
        _Audience(tuple(engines), pinnable, 0 if _loaded(abilities, engines) else -1)
        for (_, pinnable), engines in members.items()
    ]


def _loaded(abilities: Sequence[Abilities], engines: list[int]) -> bool:
    return all(abilities[index].starts_loaded for index in engines)
