"""Turning a scored episode into a `SampleLine`, which people can read and `rescore` can score."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

import msgspec

from tailrace.core.errors import describe, shorten
from tailrace.core.metrics import SampleLine
from tailrace.core.records import EpisodeRecord, Passage, Sample, Score, Trajectory
from tailrace.models.tokenizer import Tokenizer

PROMPT_CHARACTERS = 2000
"""The length at which a line's `prompt` is cut. Its `messages` have the whole prompt."""
ANSWER_CHARACTERS = 1 << 14
MAX_INFO_BYTES = 16 << 20
_LATER_PROMPT_TOKENS = 64
_SHARED_FIELDS = (
    *("text", "tokens", "finished", "stop_reason", "info", "turns", "transcript", "raw_text"),
    *("version", "steps", "steps_per_epoch"),
)


def plain(info: Any) -> dict[str, Any]:
    """Converts an episode's `info` to JSON values; other objects become their `repr`."""
    try:
        data = msgspec.json.encode(info, enc_hook=_plain_value)
        if len(data) > MAX_INFO_BYTES:
            raise ValueError(f"it is over {MAX_INFO_BYTES >> 20} MiB")
        return msgspec.json.decode(data, type=dict[str, Any])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"episode.info must be a dict for JSON: {describe(error)}") from None


def _plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def shared_fields(source: Sample | SampleLine) -> dict[str, Any]:
    """The fields that are copied unchanged between a sample and its line, in either direction."""
    return {name: getattr(source, name) for name in _SHARED_FIELDS}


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
    """An episode's line, without its score and without the coordinator's step, group and state."""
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
        failure="",
        source=sample.source,
        answer=_answer_text(sample.answer),
        messages=msgspec.json.decode(msgspec.json.encode(sample.messages, enc_hook=_plain_value)),
        images=list(dict.fromkeys(e.name for t in record.trajectories for e in t.all_images())),
        **shared_fields(sample),
    )


def _answer_text(answer: Any) -> str | None:
    if answer is None:
        return None
    if isinstance(answer, dict | list):
        with suppress(TypeError, ValueError):
            answer = json.dumps(answer, ensure_ascii=False, default=_plain_value)
    return shorten(str(answer), ANSWER_CHARACTERS)


def _passages(tokenizer: Tokenizer, trajectory: Trajectory) -> Iterator[Passage]:
    """Splits the text by version. Each turn is decoded whole, as a character may span tokens."""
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
