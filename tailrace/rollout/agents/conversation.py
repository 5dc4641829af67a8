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
from tailrace.core.records import (
    IMAGE_MARK,
    ImageRef,
    Sample,
    Score,
    StopReason,
    image_mark,
)
from tailrace.rollout.agents.calls import (
    RawAnswer,
    as_call,
    is_schema,
    opened_reasoning,
    parameters_of,
    without_last_marks,
)
from tailrace.rollout.agents.chat import Chat, Reading
from tailrace.rollout.agents.episode import EpisodeOver, GenerateRequest, Message, Reply
from tailrace.rollout.agents.history.continuation import CallTurn, Turn
from tailrace.rollout.agents.history.forms import Forms, call_keys
from tailrace.rollout.agents.history.window import Formatter
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.dataset import MAX_CHARACTERS_PER_TOKEN
from tailrace.rollout.data.messages import as_messages, for_rewards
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
        self._open: dict[OpenSequence, Turn | CallTurn | None] = {}
        """The sequences that can be continued, the latest last."""
        self._forms, self._formatter = Forms(), Formatter(chat, item)
        self._end_marks = [m for id in plan.model.stop_ids if (m := self._decode_raw([id]))]
        self._call_ids: list[str] = []
        self._fitted: dict[str, str] = {}
        self._turns = self._spent = 0
        self._tokens: list[int] = []
        self._first_ids: list[int] = []
        self._messages, self._text, self._raw_text = item.messages, "", ""
        self._last_end: StopReason = "stop"

    @property
    def template_args(self) -> dict[str, Any]:
        return self._plan.recipe.data.chat_template_args | self.row_template_args

    async def answer_once(self, ids: list[int], images: tuple[ImageRef, ...]) -> EpisodeResult:
        """Runs an episode without an agent: one answer to the prompt."""
        limit = min(self.recorder.generator.max_new_tokens, self._plan.model.context - len(ids))
        answer, self._first_ids, self._turns = self._new_answer(limit, ()), ids, 1
        await self.recorder.answer(self.recorder.open(ids, images), answer)
        if await self.recorder.retract_unplayed():  # The prompt is no longer formatted as it was.
            self.events["diverged"] = 1
        self._add_answer(self.item.messages, answer, None)
        return self.result(None, {})

    async def generate(
        self, request: GenerateRequest, on_answer: Callable[[Answer], None] | None = None
    ) -> Reply:
        """Takes one turn, shown to `on_answer` as it begins. Raises ValueError or EpisodeOver."""
        if self.ended_by or self._turns >= self._config.max_turns:
            raise self.end("max_turns")
        wanted = request.max_new_tokens
        if (wanted is not None and wanted < 1) or not all(request.stop):
            raise ValueError("max_new_tokens must be at least 1, and no stop string may be empty")
        if not all(map(is_schema, request.tools)):
            example = '{"type": "function", "function": {"name": ...}}'
            raise ValueError(f"a tool is a dict such as {example}")
        if parses := bool(request.tools and not self._config.environment):
            self.chat.check_format("agent.fn")
        messages, text, base, ids, images = self._tokenize(request)
        observed, prompt_tokens = (len(ids), len(base.ids) + len(ids)) if base else (0, len(ids))
        limit, limited_by = self._token_limit(wanted, prompt_tokens, observed)
        if base:
            del self._open[base]
        elif self._turns:
            self.events["new_sequence"] += 1
        sequence = (
            self.recorder.observe(base, ids, images) if base else self.recorder.open(ids, images)
        )
        self._first_ids = self._first_ids or ids
        self._turns += 1
        # Spent at once, so that calls which run side by side cannot exceed the limit together.
        self._spent += limit + observed
        call_end = self.chat.end_of_calls(self._end_marks) if parses else None
        answer = self._new_answer(limit, request.stop, call_end)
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
        reading = self._read(messages, answer, prompt_end, request.tools) if parses else None
        message = self._add_answer(messages, answer, reading)
        self._open[sequence] = self._note_turn(text, answer, reading, call_end)
        copied, bad_call = json.loads(json.dumps(message)), bool(reading and reading.malformed)
        return Reply(self._text, answer.tokens[:], copied, self._last_end, prompt_tokens, bad_call)

    def fit(self, text: str) -> str:
        """Cuts an observation's text to its limit, and takes special tokens out. Images stay."""
        if text not in self._fitted:
            room, pieces = self._config.max_observation_tokens, IMAGE_MARK.split(text)
            for at in range(0, len(pieces), 2):
                piece = shorten(pieces[at], max(room, 1) * MAX_CHARACTERS_PER_TOKEN)
                pieces[at] = self._tokenizer.defang(piece)
                if room < 0:
                    pieces[at] = ""
                elif len(ids := self._tokenizer.ids(pieces[at])) > room:
                    self.events["observation_cut"] += 1
                    pieces[at] = self._tokenizer.decode(ids[:room]) + CUT_MARK
                room -= len(ids)
            pieces[1::2] = map(image_mark, pieces[1::2])
            fitted = "".join(pieces)
            self._fitted[text] = self._fitted[fitted] = fitted
        return self._fitted[text]

    def result(
        self, score: Score | None, info: dict[str, Any], environment: Any = None
    ) -> EpisodeResult:
        item, reason = self.item, self.ended_by or self._last_end
        record, policy = self.recorder.record, self._plan.policy
        tokens = (each.tokens() for each in record.trajectories if each.policy == policy)
        sample = Sample(
            text=self._text,
            tokens=self._tokens,
            finished=reason in ("stop", "stop_string"),
            row=item.row,
            messages=as_messages(for_rewards(self._messages)),
            stop_reason=reason,
            info=info,
            answer=item.answer,
            source=item.source,
            prompt=for_rewards(item.prompt),
            prompt_ids=self._first_ids,
            prompt_text=self._tokenizer.decode(self._first_ids, special=True),
            turns=self._turns,
            transcript="\n".join(map(self._tokenizer.decode, tokens)) if self._turns > 1 else None,
            version=max((version for version, _ in record.sampled(policy)), default=0),
            steps=self._plan.steps,
            steps_per_epoch=self._plan.rows / self._plan.recipe.train.groups_per_step,
            raw_text=None if self._raw_text == self._text else self._raw_text,
            environment=environment,
        )
        return EpisodeResult(sample, score, self._turns, dict(self.events))

    def end(self, reason: StopReason) -> EpisodeOver:
        """Allows no further turn, and returns the error that tells the program so."""
        self.ended_by = self.ended_by or reason
        return EpisodeOver(self.ended_by)

    def _new_answer(self, limit: int, stop: Sequence[str], call_end: str | None = None) -> Answer:
        stops, ids = (*self._plan.recipe.rollout.stop, *stop), self._plan.model.stop_ids
        if call_end and call_end not in self._end_marks:  # Or the model would make up the result.
            ids = (*ids, self._tokenizer.inner.convert_tokens_to_ids(call_end))
        return Answer(self._tokenizer, ids, limit, stops)

    def _token_limit(self, asked: int | None, length: int, observed: int) -> tuple[int, StopReason]:
        """How many tokens the answer may have, and which limit allows the fewest."""
        turn = self.recorder.generator.max_new_tokens
        room: dict[StopReason, int] = {
            "length": min(turn, asked or turn),
            "max_tokens": self._plan.max_episode_tokens - self._spent - observed,
            "context": self._plan.model.reach - length,
        }
        if room[reason := min(room, key=room.__getitem__)] < 1:
            raise self.end(reason)
        return room[reason], reason

    def _tokenize(
        self, request: GenerateRequest
    ) -> tuple[list[Message], str | None, OpenSequence | None, list[int], tuple[ImageRef, ...]]:
        """The prompt's messages and text, the sequence that it continues, new ids and images."""
        prompt: Any = request.prompt
        if isinstance(prompt, list) and prompt and all(type(each) is int for each in prompt):
            if not 0 <= min(prompt) <= max(prompt) < self._plan.model.vocabulary:
                raise ValueError("the prompt has a token id outside the model's vocabulary")
            messages = as_messages(self._tokenizer.decode(prompt))
            for sequence in reversed(self._open):
                if prompt[: len(sequence.ids)] == sequence.ids:
                    return messages, None, sequence, prompt[len(sequence.ids) :], ()
            return messages, None, None, prompt, ()
        if isinstance(prompt, str):
            seen = as_messages(prompt)
            formatted = self.chat.format(prompt, request.tools, self.item, self.row_template_args)
        else:
            seen, shown = self._forms.of(prompt, self.fit)
            formatted = self._formatter.format(shown, request.tools, self.row_template_args)
        if len(formatted.text) > self._plan.model.reach * MAX_CHARACTERS_PER_TOKEN:
            raise self.end("context")
        for sequence, turn in reversed(self._open.items()):
            if turn and (found := turn.continuation(formatted.text, seen)):
                # With the end mark before it, the rest is tokenized as it is in the whole text.
                ids = self._tokenizer.ids("".join(found))[len(self._tokenizer.ids(found[0])) :]
                images = self._tokenizer.images_in(found[1], ids)
                return seen, formatted.text, sequence, ids, images
        ids = self._tokenizer.encode(formatted)
        images = self._tokenizer.images_in(formatted.text, ids)
        return seen, formatted.text, None, ids, images

    def _decode_raw(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, special=True)

    def _split_end(self, answer: Answer) -> tuple[str, str]:
        """The answer's text with special tokens, and apart from it the token that ended it."""
        length = len(answer.tokens) - (answer.end == "stop")
        return self._decode_raw(answer.tokens[:length]), self._decode_raw(answer.tokens[length:])

    def _read(
        self, messages: list[Message], answer: Answer, prompt: str, tools: Sequence[Any]
    ) -> Reading:
        """Parses the answer's calls. Of the `prompt`, the end of its text is enough."""
        (text, end), prefill = self._split_end(answer), _prefill(messages)
        marks = self.chat.probe.reasoning
        opened = opened_reasoning(prompt.rstrip().removesuffix(prefill.strip()), marks)
        schemas = dict(map(parameters_of, tools))
        raw = RawAnswer(prefill + text, opened, answer.end == "stop_string", end, schemas, marks)
        reading = self.chat.read(raw, prefill + self._tokenizer.decode(answer.tokens))
        if reading.malformed:
            self.events["bad_tool_call"] += 1
        return reading

    def _add_answer(
        self, messages: list[Message], answer: Answer, reading: Reading | None
    ) -> Message:
        """Keeps the answer, and returns it as a message."""
        text, self._raw_text = self._tokenizer.decode(answer.tokens), self._split_end(answer)[0]
        said = reading.said if reading else {"content": _prefill(messages) + text}
        message: Message = {"role": "assistant", **said}
        if reading and reading.calls:
            message["tool_calls"] = [self._with_id(*each) for each in enumerate(reading.calls)]
        earlier = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        self._messages, self._text = [*earlier, message], text
        self._tokens += answer.tokens
        self._last_end = answer.end or "length"
        return message

    def _with_id(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        """Makes an entry of `tool_calls`. An id that the model wrote is kept, if it can serve."""
        probe, id = self.chat.probe, call.get("id")
        entry = {"id": id, "type": "function", "function": as_call(call)}
        is_new = isinstance(id, str) and id.isascii() and id not in self._call_ids
        if not (
            is_new and probe.accepts({"role": "assistant", "content": "", "tool_calls": [entry]})
        ):
            id = probe.call_id(call["name"], len(self._call_ids)) or f"c{self._turns:04}{number:04}"
        self._call_ids.append(str(id))
        return entry | {"id": id}

    def _note_turn(
        self, prompt: str | None, answer: Answer, reading: Reading | None, call_end: str | None
    ) -> Turn | CallTurn | None:
        """Notes how the template must be given the last answer, and how to recognise it there."""
        *earlier, message = self._messages
        raw, end = self._split_end(answer)
        if reading and reading.shown:
            calls = {"tool_calls": message["tool_calls"]} if reading.as_calls else {}
            shown = {"role": "assistant", **reading.shown, **calls}
            self._forms.note_written(message, shown)
            if calls:
                if prompt is None or call_end is None:
                    return None
                probe = self.chat.probe
                # The usual end of a turn may be any end token. One that leads to results may not.
                is_ended = end == call_end or (end and probe.after_answer.startswith(call_end))
                stem = without_last_marks(prompt, probe.reasoning)
                quoted = json.dumps(shown, ensure_ascii=False).count(call_end)
                place = len(earlier), call_keys(message)[-1]
                return CallTurn(stem, place, reading.reasoning, call_end, quoted, bool(is_ended))
        if prompt is None:
            return None
        return Turn(prompt, [raw, self._text], answer.end == "stop", self._end_marks)


def _prefill(messages: list[Message]) -> str:
    """The start of the answer, if the prompt ends with a message of the assistant."""
    return str(messages[-1]["content"]) if messages[-1]["role"] == "assistant" else ""
