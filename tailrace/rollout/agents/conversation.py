"""One episode's turns: its limits, and which training sequence each prompt goes on with."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.core.errors import shorten
from tailrace.core.plan import PolicyPlan
from tailrace.core.records import DEFAULT_POLICY, Prompt, Sample, Score, StopReason
from tailrace.rollout.agents.calls import Parsed, Said, opened_reasoning
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.episode import EpisodeOver, GenerateRequest, Message, Reply
from tailrace.rollout.data.columns import Item, as_messages, is_message, plain_message
from tailrace.rollout.data.prompts import MAX_CHARACTERS_PER_TOKEN
from tailrace.rollout.recorder import Answer, EpisodeRecorder, OpenSequence

# Whether a prompt's text goes on from an earlier turn, whose ids can then be kept as they are.


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: str
    """As the model read it."""
    answers: tuple[str, ...]
    """The ways in which the answer may be written in a history, without its end token."""
    ended: bool
    """By an end token, which then stands for the template's."""


def addition(turn: Turn, text: str, end_marks: Sequence[str]) -> tuple[str, str] | None:
    """What `text` has after the turn: an end mark that its ids already have, and the rest.

    None if the history was rewritten. Templates trim, so white space in the answer is passed over.
    """
    if not text.startswith(turn.prompt):
        return None
    for answer in turn.answers:
        if (rest := _after(answer, text[len(turn.prompt) :])) is None:
            continue
        if not turn.ended:
            return "", rest
        for mark in end_marks:
            if rest.lstrip().startswith(mark):
                return mark, rest.lstrip()[len(mark) :]
        # Or else the answer goes on in the history, beyond where the model ended it.
        if not any(mark in rest for mark in end_marks):
            return "", rest
    return None


def _after(answer: str, text: str) -> str | None:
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


CUT_MARK = "\n[cut]"
_PROMPT_END_TOKENS = 48
"""Enough for a mark that opens the reasoning, even at a byte a token."""


@dataclass(frozen=True, slots=True)
class EpisodeResult:
    sample: Sample
    score: Score | None
    """The episode's own."""
    turns: int
    events: dict[str, int]

    @property
    def has_failed(self) -> bool:
        return bool(self.score and self.score.failure)


class Conversation:
    """For the worker's own loop."""

    def __init__(self, plan: PolicyPlan, chat: Chat, item: Item, recorder: EpisodeRecorder) -> None:
        self.item, self.recorder, self.chat = item, recorder, chat
        self.events: Counter[str] = Counter()
        self.over: StopReason | None = None
        self._plan, self._config, self._tokenizer = plan, plan.recipe.agent, chat.tokenizer
        self._open: dict[OpenSequence, Turn | None] = {}
        """The sequences that can be continued, the latest last."""
        self._written: dict[str, Message] = {}
        """For a message with tool calls, the form in which the template is given it."""
        self._args = item.template_args if plan.policy == DEFAULT_POLICY else {}
        self.template_args = plan.recipe.data.chat_template_args | self._args
        self._end_marks = [m for id in plan.model.stop_ids if (m := self._spelled([id]))]
        self._fitted: dict[str, str] = {}
        self._turns = self._spent = 0
        self._tokens: list[int] = []
        self._first_ids: list[int] = []
        self._messages, self._text, self._raw_text = item.messages, "", ""
        self._last_end: StopReason = "stop"

    async def answer_once(self, ids: list[int]) -> EpisodeResult:
        """The whole of an episode without an agent."""
        limit = min(self.recorder.generator.max_new_tokens, self._plan.model.context - len(ids))
        answer, self._first_ids, self._turns = self._answer(limit, ()), ids, 1
        await self.recorder.answer(self.recorder.open(ids), answer)
        if await self.recorder.retract_unplayed():  # The prompt is no longer formatted as it was.
            self.events["diverged"] = 1
        self._note(self.item.messages, answer, None)
        return self.played(None, {})

    async def generate(
        self, ask: GenerateRequest, on_answer: Callable[[Answer], None] | None = None
    ) -> Reply:
        """Raises ValueError for a request that cannot be served. `on_answer` can watch it grow."""
        if self.over or self._turns >= self._config.max_turns:
            raise self._ended("max_turns")
        if (ask.max_new_tokens is not None and ask.max_new_tokens < 1) or not all(ask.stop):
            raise ValueError("an answer needs a token at least, and a stop string a character")
        if not all(map(_is_schema, ask.tools)):
            raise ValueError(
                'a tool is a dict such as {"type": "function", "function": {"name": ...}}'
            )
        if parses := bool(ask.tools and not self._plan.recipe.agent.environment):
            self.chat.check_format("agent.fn")
        messages, text, base, ids = self._read(ask)
        observed = len(ids) if base else 0
        limit, bound = self._room(ask, len(ids) + (len(base.ids) if base else 0), observed)
        if base:
            del self._open[base]
        elif self._turns:
            self.events["new_sequence"] += 1
        sequence = self.recorder.observe(base, ids) if base else self.recorder.open(ids)
        self._first_ids = self._first_ids or ids
        self._turns += 1
        # Spent at once, so that calls which run side by side cannot exceed the limit together.
        self._spent += limit + observed
        answer, prompt_tokens = self._answer(limit, ask.stop), len(sequence.ids)
        prompt_end = text or self._spelled(sequence.ids[-_PROMPT_END_TOKENS:])
        if on_answer:
            on_answer(answer)
        try:
            await self.recorder.answer(sequence, answer)
        finally:
            self._spent -= limit - len(answer.tokens)
        if answer.end == "length":
            self.events["turn_cut"] += 1
            answer.end = bound
        message, bad_call = self._note(messages, answer, prompt_end if parses else None)
        self._keep_open(sequence, text, answer, message, _begun(messages))
        said = self._text, list(answer.tokens), _copied(message)
        return Reply(*said, self._last_end, prompt_tokens, bad_call)

    def fit(self, text: str) -> str:
        """An observation within its limit, and without special tokens."""
        if text not in self._fitted:
            limit = self._config.max_observation_tokens
            fitted = self._tokenizer.defang(shorten(text, limit * MAX_CHARACTERS_PER_TOKEN))
            if len(ids := self._tokenizer.ids(fitted)) > limit:
                self.events["observation_cut"] += 1
                fitted = self._tokenizer.decode(ids[:limit]) + CUT_MARK
            self._fitted[text] = self._fitted[fitted] = fitted
        return self._fitted[text]

    def played(self, score: Score | None, info: dict[str, Any]) -> EpisodeResult:
        item, reason = self.item, self.over or self._last_end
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
            transcript=self._transcript() if self._turns > 1 else None,
            version=max(
                (each for each, _ in self.recorder.record.sampled(DEFAULT_POLICY)), default=0
            ),
            steps=self._plan.steps,
            steps_per_epoch=self._plan.rows / self._plan.recipe.train.groups_per_step,
            raw_text=None if self._raw_text == self._text else self._raw_text,
        )
        return EpisodeResult(sample, score, self._turns, dict(self.events))

    def _transcript(self) -> str:
        own = (each for each in self.recorder.record.trajectories if each.policy == DEFAULT_POLICY)
        return "\n".join(self._tokenizer.decode(each.tokens()) for each in own)

    def _ended(self, reason: StopReason) -> EpisodeOver:
        self.over = self.over or reason
        return EpisodeOver(self.over)

    def _answer(self, limit: int, stop: Any) -> Answer:
        stops = (*self._plan.recipe.rollout.stop, *stop)
        return Answer(self._tokenizer, self._plan.model.stop_ids, limit, stops)

    def _room(self, ask: GenerateRequest, length: int, observed: int) -> tuple[int, StopReason]:
        """How many tokens the answer may have, and the limit that says so."""
        turn = self.recorder.generator.max_new_tokens
        room: dict[StopReason, int] = {
            "length": min(turn, ask.max_new_tokens or turn),
            "max_tokens": self._plan.max_episode_tokens - self._spent - observed,
            "context": self._plan.model.reach - length,
        }
        if room[bound := min(room, key=room.__getitem__)] < 1:
            raise self._ended(bound)
        return room[bound], bound

    def _read(
        self, ask: GenerateRequest
    ) -> tuple[list[Message], str | None, OpenSequence | None, list[int]]:
        """Messages and text of the prompt; the sequence that it continues, and the ids to add."""
        prompt: Any = ask.prompt
        if isinstance(prompt, list) and prompt and all(type(each) is int for each in prompt):
            if not 0 <= min(prompt) <= max(prompt) < self._plan.model.vocabulary:
                raise ValueError("the prompt has an id that the model lacks")
            messages = as_messages(self._tokenizer.decode(prompt))
            for sequence in reversed(self._open):
                if prompt[: len(sequence.ids)] == sequence.ids:
                    return messages, None, sequence, prompt[len(sequence.ids) :]
            return messages, None, None, prompt
        seen, for_template = self._history(prompt)
        formatted = self.chat.format(for_template, ask.tools, self.item, self._args)
        if len(formatted.text) > self._plan.model.reach * MAX_CHARACTERS_PER_TOKEN:
            raise self._ended("context")
        for sequence, turn in reversed(self._open.items()):
            if turn and (found := addition(turn, formatted.text, self._end_marks)):
                # After its mark, the rest is tokenized as it would be in the whole text.
                ids = self._tokenizer.ids("".join(found))[len(self._tokenizer.ids(found[0])) :]
                return as_messages(seen), formatted.text, sequence, ids
        return as_messages(seen), formatted.text, None, self._tokenizer.encode(formatted)

    def _history(self, prompt: Any) -> tuple[Prompt, Prompt]:
        """As rewards see it; and with the model's tool calls in the words that it wrote."""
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
        found = next(filter(None, map(self._written.get, _keys(message))), message)
        # Its results have the ids that the agent has kept.
        return found | {"tool_calls": message["tool_calls"]} if "tool_calls" in found else found

    def _spelled(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, special=True)

    def _note(
        self, messages: list[Message], answer: Answer, prompt: str | None
    ) -> tuple[Message, bool]:
        """The answer as a message, and whether it has a call that cannot be read.

        Calls are looked for only with the `prompt`, of which the end will do.
        """
        text, begun = self._tokenizer.decode(answer.tokens), _begun(messages)
        spoken = len(answer.tokens) - (answer.end == "stop")
        self._raw_text = self._spelled(answer.tokens[:spoken])
        parsed = Parsed(begun + text, [])
        if prompt is not None:
            opened = opened_reasoning(prompt.rstrip().removesuffix(begun.strip()))
            said = Said(begun + self._raw_text, opened, answer.end == "stop_string")
            found = self.chat.parse(said, self._spelled(answer.tokens[spoken:]))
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

    def _keep_open(
        self, sequence: OpenSequence, prompt: str | None, answer: Answer, said: Message, begun: str
    ) -> None:
        forms = [self._raw_text, self._text]
        if "tool_calls" in said:
            shown = self.chat.for_history(said, begun + self._raw_text)
            self._written |= dict.fromkeys(_keys(said), shown)
            if "tool_calls" in shown:
                written = None if begun else self.chat.support.as_written(shown, self._end_marks)
                forms = [written] if written else []
        ended = answer.end == "stop"
        self._open[sequence] = None if prompt is None else Turn(prompt, tuple(forms), ended)


def _is_schema(tool: Any) -> bool:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        return False
    function = tool.get("function", tool)
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _begun(messages: list[Message]) -> str:
    """The start of the answer, if the prompt has it."""
    return str(messages[-1]["content"]) if messages[-1]["role"] == "assistant" else ""


def _keys(message: Message) -> list[str]:
    """With the ids of its calls, and without: an agent may make up its own."""
    calls = [each.get("function") for each in message["tool_calls"]]
    key = json.dumps([message["content"].strip(), calls], sort_keys=True, default=str)
    return [f"{key}{message['tool_calls'][0].get('id')}", key]


def _copied(message: Message) -> Message:
    copy: Message = json.loads(json.dumps(message))
    return copy
