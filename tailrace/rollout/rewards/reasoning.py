"""A reasoning model's answer, without what it thought before."""

import re

from tailrace.core.records import Sample
from tailrace.rollout.agents.calls import REASONING, opened_reasoning

# In gpt-oss's format, tool calls may follow the reasoning, and the answer has a channel of its own.
_MARKS = REASONING | {"<|channel|>analysis<|message|>": "<|channel|>final<|message|>"}
_OPENING = re.compile("|".join(map(re.escape, _MARKS)))
_CLOSING = re.compile("|".join(map(re.escape, _MARKS.values())))


def after_reasoning(text: str, is_open: bool = False) -> str:
    """What follows the last closing mark. Reasoning that is left open has no answer.

    `is_open` says that the text begins inside reasoning.
    """
    *thoughts, rest = _CLOSING.split(text)
    return "" if _OPENING.search(rest) or (is_open and not thoughts) else rest


def answer_of(sample: Sample) -> str:
    """Its text after the reasoning, which the prompt may have opened."""
    is_open = bool(opened_reasoning(sample.prompt_text))
    last = sample.prompt[-1] if isinstance(sample.prompt, list) and sample.prompt else {}
    if last.get("role") == "assistant" and sample.turns == 1:  # The model goes on with it.
        is_open |= not after_reasoning(f"{last.get('content')} ")
    raw = sample.raw_text or sample.text
    rest = after_reasoning(raw, is_open)
    if rest == raw:
        return sample.text
    return rest if raw == sample.text else _without_special_tokens(rest, sample.text)


def _without_special_tokens(raw: str, text: str) -> str:
    """`raw` without the marks that `text` lacks, which are special tokens."""
    marks = set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", raw))
    for mark in (each for each in marks if each not in text):
        raw = raw.replace(mark, "")
    return raw
