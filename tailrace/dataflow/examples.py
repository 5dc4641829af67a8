"""Which readable samples are written out, and where."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from tailrace.core.metrics import EvalMetrics, SampleLine
from tailrace.core.records import Episode, Group, Payload
from tailrace.core.rundir import RunDir, append_lines, unpublished

READABLE_GROUPS = 4
"""Of a step: so many trained ones, as many more with a failure, and as many dropped ones."""

_decode = msgspec.json.Decoder(SampleLine).decode


def chosen(groups: list[Group]) -> list[Group]:
    failed = [g for g in groups[READABLE_GROUPS:] if any(map(_has_failed, g.episodes))]
    return groups[:READABLE_GROUPS] + failed[:READABLE_GROUPS]


def _has_failed(episode: Episode) -> bool:
    return bool(episode.outcome and episode.outcome.score.failure)


def group_lines(step: int, groups: Iterable[Group], state: str) -> Iterator[SampleLine]:
    for group in groups:
        for episode in group.episodes:
            if (outcome := episode.outcome) and outcome.readable:
                fate = state if episode.use == "train" else episode.use
                reward = outcome.score.reward
                if outcome.score.failure:
                    fate, reward = "reward_failed", None
                line = _decode(outcome.readable.data)
                yield replace(line, step=step, group=group.id, state=fate, reward=reward)


def write_evaluation(run_dir: RunDir, result: EvalMetrics, samples: list[Payload]) -> None:
    """The samples of one row are a group."""
    path = run_dir.evaluation(result.name, result.version)
    fields = {"step": result.version, "set": result.name, "state": "evaluated"}
    lines = (_decode(each.data) for each in samples)
    path.parent.mkdir(exist_ok=True)
    unpublished(path).unlink(missing_ok=True)
    append_lines(unpublished(path), (replace(each, group=each.row, **fields) for each in lines))
    unpublished(path).replace(path)
    append_lines(run_dir.evals, [result])
