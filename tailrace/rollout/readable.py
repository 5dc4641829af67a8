"""A scored episode as a line that people can read, and that can be scored again."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import msgspec

from tailrace.core.errors import describe, shorten
from tailrace.core.metrics import SampleLine
from tailrace.core.records import EpisodeRecord, Passage, Sample, Score, Trajectory
from tailrace.models.tokenizer import Tokenizer

PROMPT_CHARACTERS = 2000
"""Of a line's `prompt`, which is for a glance. Its `messages` have all of it."""
MAX_INFO_BYTES = 16 << 20
_LATER_PROMPT_TOKENS = 64


def plain(info: Any) -> dict[str, Any]:
    """An episode's `info` as JSON has it, with other objects as their `repr`."""
    try:
        data = msgspec.json.encode(info, enc_hook=_plain_value)
        if len(data) > MAX_INFO_BYTES:
            raise ValueError(f"it is over {MAX_INFO_BYTES >> 20} MiB")
        return msgspec.json.decode(data, type=dict[str, Any])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"episode.info must be a dict for JSON: {describe(error)}") from None


def _plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def with_score(line: SampleLine, score: Score) -> SampleLine:
    return msgspec.structs.replace(
        line,
        reward=score.reward,
        extras=score.extras,
        notes=score.notes,
        failure=score.detail,
        traceback=score.traceback,
    )


def sample_line(
    tokenizers: Mapping[str, Tokenizer],
    row: int,
    question: str,
    sample: Sample,
    record: EpisodeRecord,
) -> SampleLine:
    """Without its score, and without what only the coordinator knows."""
    passages: list[Passage] = []
    for number, trajectory in enumerate(record.trajectories):
        tokenizer = tokenizers[trajectory.policy]
        if number:
            whose = "" if len(tokenizers) == 1 else f" of {trajectory.policy}"
            tail = tokenizer.decode(trajectory.prompt.ids()[-_LATER_PROMPT_TOKENS:], special=True)
            passages.append(Passage(f"\n\n[a new sequence{whose}] ...{tail}", None, 0))
        passages += _passages(tokenizer, trajectory)
    return SampleLine(
        step=0,
        group=0,
        row=row,
        state="",
        prompt=shorten(question, PROMPT_CHARACTERS),
        passages=passages,
        reward=None,
        extras={},
        finished=sample.finished,
        failure="",
        source=sample.source,
        stop_reason=sample.stop_reason,
        text=sample.text,
        tokens=sample.tokens,
        messages=msgspec.json.decode(msgspec.json.encode(sample.messages, enc_hook=_plain_value)),
        info=sample.info,
        turns=sample.turns,
        transcript=sample.transcript,
        raw_text=sample.raw_text,
        version=sample.version,
        steps=sample.steps,
        steps_per_epoch=sample.steps_per_epoch,
    )


def _passages(tokenizer: Tokenizer, trajectory: Trajectory) -> Iterator[Passage]:
    """Cuts each turn's whole text, since a character may span two tokens."""
    for observed, turn in groupby(trajectory.segments, lambda each: each.version is None):
        ids: list[int] = []
        start = 0
        runs = [
            (version, [token for each in run for token in each.tokens.ids()])
            for version, run in groupby(turn, lambda each: each.version)
        ]
        text = tokenizer.decode([token for _, run in runs for token in run], special=observed)
        for number, (version, run) in enumerate(runs, 1):
            ids += run
            end = len(text if number == len(runs) else tokenizer.decode(ids))
            yield Passage(text[start:end], version, len(run))
            start = max(start, end)
