"""Training only some of a group's samples."""

from typing import Any

from tailrace.core import usercode
from tailrace.core.methods import SamplingConfig
from tailrace.core.records import Group, Outcome

_TOOL_FAULTS = ("bad_tool_call", "tool_error", "tool_timeout")


def resample_on_correct(samples: list[dict[str, Any]], keep: int) -> list[int]:
    """The cleanest successes and the first failures, in proportion, and one of each if any."""
    successes = [n for n, each in enumerate(samples) if each["passed"]]
    failures = [n for n, each in enumerate(samples) if not each["passed"]]
    share = round(keep * len(successes) / len(samples))
    count = min(max(share, bool(successes)), keep - bool(failures))
    successes.sort(key=lambda n: _penalty(samples[n]))
    return successes[:count] + failures[: keep - count]


def _penalty(sample: dict[str, Any]) -> float:
    events = sample["events"]
    faults = sum(events.get(each, 0) for each in _TOOL_FAULTS)
    calls = max(faults, events.get("tool_call", 0))
    own = sample.get("penalty")
    return (faults / calls if calls else 0.5) + (own if isinstance(own, float) else 0.0)


class Subset:
    def __init__(self, config: SamplingConfig) -> None:
        known = {"resample_on_correct": resample_on_correct}
        self._config, self._choose = config, usercode.part("sampling.subset", config.subset, known)

    def choose(self, group: Group) -> None:
        """Marks the others as spare."""
        if not (keep := self._config.keep):
            return
        scored = [(e, e.outcome) for e in group.episodes if e.outcome and e.reward is not None]
        if len(scored) <= keep:
            return
        result = self._choose([self._fields(outcome, e.length) for e, outcome in scored], keep)
        kept = set(usercode.numbers("sampling.subset", result, keep))
        if len(kept & set(range(len(scored)))) != keep:
            raise usercode.misshapen("sampling.subset", result, f"{keep} different indices")
        for number, (episode, _) in enumerate(scored):
            episode.use = "train" if number in kept else "spare"

    def _fields(self, outcome: Outcome, length: int) -> dict[str, Any]:
        score = outcome.score
        passed = score.reward is not None and score.reward >= self._config.pass_reward
        passed &= not score.failure
        return score.fields() | {"passed": passed, "length": length, "events": outcome.events}
