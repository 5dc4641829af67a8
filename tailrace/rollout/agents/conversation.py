"""One policy's turns in an episode: their limits, and the training sequences that they form.

A prompt that continues an earlier turn keeps that turn's ids, and only its new text is tokenized.
Any other prompt starts a new sequence.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.core.errors import shorten
from tailrace.core.plan import PolicyPlan
from tailrace.core.records import Prompt, Sample, Score, StopReason
from tailrace.rollout.agents.calls import ParsedAnswer, RawAnswer, opened_reasoning
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.episode import EpisodeOver, GenerateRequest, Message, Reply
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.dataset import MAX_CHARACTERS_PER_TOKEN
from tailrace.rollout.data.messages import as_messages, is_message, plain_message
from tailrace.rollout.recorder import Answer, EpisodeRecorder, OpenSequence

CUT_MARK = "\n[cut]"
_PROMPT_END_TOKENS = 48
"""Enough for a mark that opens the reasoning, even at a byte a token."""


@dataclass(frozen=True, slots=True)
class EpisodeResult:
    """A finished episode: the sample for the rewards, and the score that its agent gave, if any."""

    sample: Sample
    score: Score | None
    turns: int
    events: dict[str, int]

    @property
    def has_failed(self) -> bool:
        return bool(self.score and self.score.failure)


class Conversation:
    """Generates one policy's answers in an episode. Use it only on the worker's event loop."""

    def __init__(self, plan: PolicyPlan, chat: Chat, item: Item, recorder: EpisodeRecorder) -> None:
        self.item, self.recorder, self.chat = item, recorder, chat
        self.events: Counter[str] = Counter()
        self.ended_by: StopReason | None = None
        """The limit or error that has ended the episode."""
        self.row_template_args = item.template_args
        self._plan, self._config, self._tokenizer = plan, plan.recipe.agent, chat.tokenizer
        self._open: dict[OpenSequence, _Turn | None] = {}
        """The sequences that can be continued, the latest last."""
        self._written: dict[str, Message] = {}
        """For a message with tool calls, the form in which the template is given it."""
        self._end_marks = [m for id in plan.model.stop_ids if (m := self._decode_raw([id]))]
        self._fitted: dict[str, str] = {}
        self._turns = self._spent = 0
        self._tokens: list[int] = []
        self._first_ids: list[int] = []
        self._messages, self._text, self._raw_text = item.messages, "", ""
        self._last_end: StopReason = "stop"

    @property
    def template_args(self) -> dict[str, Any]:
        return self._plan.recipe.data.chat_template_args | self.row_template_args

    async def answer_once(self, ids: list[int]) -> EpisodeResult:
        """Runs an episode without an agent: one answer to the prompt."""
        limit = min(self.recorder.generator.max_new_tokens, self._plan.model.context - len(ids))
        answer, self._first_ids, self._turns = self._new_answer(limit, ()), ids, 1
        await self.recorder.answer(self.recorder.open(ids), answer)
        if await self.recorder.retract_unplayed():  # The prompt is no longer formatted as it was.
            self.events["diverged"] = 1
        self._add_answer(self.item.messages, answer, None)
        return self.result(None, {})

    async def generate(
        self, request: GenerateRequest, on_answer: Callable[[Answer], None] | None = None
    ) -> Reply:
        """Takes one turn, shown to `on_answer` as it begins. Raises ValueError or EpisodeOver."""
        if self.ended_by or self._turns >= self._config.max_turns:
            raise self._end("max_turns")
        wanted = request.max_new_tokens
        if (wanted is not None and wanted < 1) or not all(request.stop):
            raise ValueError("max_new_tokens must be at least 1, and no stop string may be empty")
        if not all(map(_is_schema, request.tools)):
            example = '{"type": "function", "function": {"name": ...}}'
            raise ValueError(f"a tool is a dict such as {example}")
        if parses := bool(request.tools and not self._config.environment):
            self.chat.check_format("agent.fn")
        messages, text, base, ids = self._tokenize(request)
        observed, prompt_tokens = (len(ids), len(base.ids) + len(ids)) if base else (0, len(ids))
        limit, limited_by = self._token_limit(wanted, prompt_tokens, observed)
        if base:
            del self._open[base]
        elif self._turns:
            self.events["new_sequence"] += 1
        sequence = self.recorder.observe(base, ids) if base else self.recorder.open(ids)
        self._first_ids = self._first_ids or ids
        self._turns += 1
        # Spent at once, so that calls which run side by side cannot exceed the limit together.
        self._spent += limit + observed
        answer = self._new_answer(limit, request.stop)
        prompt_end = text or self._decode_raw(sequence.ids[-_PROMPT_END_TOKENS:])
        if on_answer:
            on_answer(answer)
        try:
            await self.recorder.answer(sequence, answer)
        finally:
            self._spent -= limit - len(answer.tokens)
        if answer.end == "length":
            self.events["turn_cut"] += 1
            answer.end = limited_by
        message, bad_call = self._add_answer(messages, answer, prompt_end if parses else None)
        forms = self._register_forms(message, _prefill(messages))
        self._open[sequence] = None if text is None else _Turn(text, forms, answer.end == "stop")
        copied = json.loads(json.dumps(message))
        return Reply(self._text, answer.tokens[:], copied, self._last_end, prompt_tokens, bad_call)

    def fit(self, text: str) -> str:
        """Cuts an observation to its limit, and takes special tokens out."""
        if text not in self._fitted:
            limit = self._config.max_observation_tokens
            fitted = self._tokenizer.defang(shorten(text, limit * MAX_CHARACTERS_PER_TOKEN))
            if len(ids := self._tokenizer.ids(fitted)) > limit:
                self.events["observation_cut"] += 1
                fitted = self._tokenizer.decode(ids[:limit]) + CUT_MARK
            self._fitted[text] = self._fitted[fitted] = fitted
        return self._fitted[text]

    def result(self, score: Score | None, info: dict[str, Any]) -> EpisodeResult:
        item, reason = self.item, self.ended_by or self._last_end
        record, policy = self.recorder.record, self._plan.policy
        tokens = (each.tokens() for each in record.trajectories if each.policy == policy)
        sample = Sample(
            text=self._text,
            tokens=self._tokens,
            finished=reason in ("stop", "stop_string"),
            row=item.row,
            messages=self._messages,
            stop_reason=reason,
            info=info,
            answer=item.answer,
            source=item.source,
            prompt=item.prompt,
            prompt_ids=self._first_ids,
            prompt_text=self._tokenizer.decode(self._first_ids, special=True),
            turns=self._turns,
            transcript="\n".join(map(self._tokenizer.decode, tokens)) if self._turns > 1 else None,
            version=max((version for version, _ in record.sampled(policy)), default=0),
            steps=self._plan.steps,
            steps_per_epoch=self._plan.rows / self._plan.recipe.train.groups_per_step,
            raw_text=None if self._raw_text == self._text else self._raw_text,
        )
        return EpisodeResult(sample, score, self._turns, dict(self.events))

    def _end(self, reason: StopReason) -> EpisodeOver:
        self.ended_by = self.ended_by or reason
        return EpisodeOver(self.ended_by)

    def _new_answer(self, limit: int, stop: Sequence[str]) -> Answer:
        stops = (*self._plan.recipe.rollout.stop, *stop)
        return Answer(self._tokenizer, self._plan.model.stop_ids, limit, stops)

    def _token_limit(self, asked: int | None, length: int, observed: int) -> tuple[int, StopReason]:
        """How many tokens the answer may have, and which limit allows the fewest."""
        turn = self.recorder.generator.max_new_tokens
        room: dict[StopReason, int] = {
            "length": min(turn, asked or turn),
            "max_tokens": self._plan.max_episode_tokens - self._spent - observed,
            "context": self._plan.model.reach - length,
        }
        if room[reason := min(room, key=room.__getitem__)] < 1:
            raise self._end(reason)
        return room[reason], reason

    def _tokenize(
        self, request: GenerateRequest
    ) -> tuple[list[Message], str | None, OpenSequence | None, list[int]]:
        """Returns the prompt's messages and text, the sequence that it continues, and new ids."""
        prompt: Any = request.prompt
        if isinstance(prompt, list) and prompt and all(type(each) is int for each in prompt):
            if not 0 <= min(prompt) <= max(prompt) < self._plan.model.vocabulary:
                raise ValueError("the prompt has a token id outside the model's vocabulary")
            messages = as_messages(self._tokenizer.decode(prompt))
            for sequence in reversed(self._open):
                if prompt[: len(sequence.ids)] == sequence.ids:
                    return messages, None, sequence, prompt[len(sequence.ids) :]
            return messages, None, None, prompt
        seen, for_template = self._prepare_history(prompt)
        formatted = self.chat.format(for_template, request.tools, self.item, self.row_template_args)
        if len(formatted.text) > self._plan.model.reach * MAX_CHARACTERS_PER_TOKEN:
            raise self._end("context")
        for sequence, turn in reversed(self._open.items()):
            if turn and (found := _continuation(turn, formatted.text, self._end_marks)):
                # With the end mark before it, the rest is tokenized as it is in the whole text.
                ids = self._tokenizer.ids("".join(found))[len(self._tokenizer.ids(found[0])) :]
                return as_messages(seen), formatted.text, sequence, ids
        return as_messages(seen), formatted.text, None, self._tokenizer.encode(formatted)

    def _prepare_history(self, prompt: Any) -> tuple[Prompt, Prompt]:
        """The prompt for rewards, and for the template, which gets calls as they were written."""
        if isinstance(prompt, str):
            return prompt, prompt
        if not (isinstance(prompt, list) and prompt and all(map(is_message, prompt))):
            raise ValueError('a prompt is text, ids, or messages with "role" and "content"')
        seen = list(map(plain_message, prompt))
        for message in seen:
            if message["role"] == "tool":
                message["content"] = self.fit(message["content"])
        return seen, [self._as_written(each) if "tool_calls" in each else each for each in seen]

    def _as_written(self, message: Message) -> Message:
        found = next(filter(None, map(self._written.get, _call_keys(message))), message)
        # Keep the agent's call ids, since its results refer to them.
        return found | {"tool_calls": message["tool_calls"]} if "tool_calls" in found else found

    def _decode_raw(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, special=True)

    def _add_answer(
        self, messages: list[Message], answer: Answer, prompt: str | None
    ) -> tuple[Message, bool]:
        """Keeps the answer. Returns it as a message, and whether it has a malformed call.

        Calls are parsed only if `prompt` is given; the end of the prompt's text is enough.
        """
        text, prefill = self._tokenizer.decode(answer.tokens), _prefill(messages)
        length = len(answer.tokens) - (answer.end == "stop")
        self._raw_text = self._decode_raw(answer.tokens[:length])
        parsed = ParsedAnswer(prefill + text, [])
        if prompt is not None:
            opened = opened_reasoning(prompt.rstrip().removesuffix(prefill.strip()))
            raw = RawAnswer(prefill + self._raw_text, opened, answer.end == "stop_string")
            found = self.chat.parse(raw, self._decode_raw(answer.tokens[length:]))
            parsed = found if found.calls else found._replace(content=parsed.content)
        if parsed.malformed:
            self.events["bad_tool_call"] += 1
        message: Message = {"role": "assistant", "content": parsed.content}
        if parsed.calls:
            message["tool_calls"] = [
                {"id": f"c{self._turns:04}{n:04}", "type": "function", "function": call}
                for n, call in enumerate(parsed.calls)
            ]
        earlier = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        self._messages, self._text = [*earlier, message], text
        self._tokens += answer.tokens
        self._last_end = answer.end or "length"
        return message, parsed.malformed

    def _register_forms(self, message: Message, prefill: str) -> list[str]:
        """Notes how the template must be given the answer, and returns the texts it may take."""
        if "tool_calls" in message:
            shown = self.chat.for_history(message, prefill + self._raw_text)
            self._written |= dict.fromkeys(_call_keys(message), shown)
            if "tool_calls" in shown:
                written = None if prefill else self.chat.probe.as_written(shown, self._end_marks)
                return [written] if written else []
        return [self._raw_text, self._text]


@dataclass(frozen=True, slots=True)
class _Turn:
    """The rendered prompt and the answer of a turn, by which its continuation is recognised."""

    prompt: str
    answers: list[str]
    """The ways in which the answer may be written in a history, without its end token."""
    has_end_token: bool
    """Whether the model wrote an end token, which then stands for the template's."""


def _continuation(turn: _Turn, text: str, end_marks: Sequence[str]) -> tuple[str, str] | None:
    """What `text` adds to the turn: an end mark that its ids have, and the rest; or else None."""
    if not text.startswith(turn.prompt):
        return None
    for answer in turn.answers:
        if (rest := _after(answer, text[len(turn.prompt) :])) is None:
            continue
        if not turn.has_end_token:
            return "", rest
        for mark in end_marks:
            if rest.lstrip().startswith(mark):
                return mark, rest.lstrip()[len(mark) :]
        # An end mark further on would mean that the history has a longer answer than the model's.
        if not any(mark in rest for mark in end_marks):
            return "", rest
    return None


def _after(answer: str, text: str) -> str | None:
    """The rest of `text`, if it starts with `answer`. White space may differ, as templates trim."""
    if text.startswith(answer):
        return text[len(answer) :]
    at = 0
    for character in "".join(answer.split()):
        while text[at : at + 1].isspace():
            at += 1
        if text[at : at + 1] != character:
            return None
        at += 1
    return text[at:].removeprefix(answer[len(answer.rstrip()) :])


def _is_schema(tool: Any) -> bool:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        return False
    function = tool.get("function", tool)
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _prefill(messages: list[Message]) -> str:
    """The start of the answer, if the prompt ends with a message of the assistant."""
    return str(messages[-1]["content"]) if messages[-1]["role"] == "assistant" else ""


def _call_keys(message: Message) -> list[str]:
    """Lookup keys of a message with calls: with an id, and without, as agents may change ids."""
    calls = [each.get("function") for each in message["tool_calls"]]
    key = json.dumps([message["content"].strip(), calls], sort_keys=True, default=str)
    return [f"{key}{message['tool_calls'][0].get('id')}", key]
