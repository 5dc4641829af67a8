"""One episode's turns: its limits, and which training sequence each prompt goes on with."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tailrace.core.errors import shorten
from tailrace.core.plan import Plan
from tailrace.core.records import POLICY, Prompt, Sample, Score, StopReason
from tailrace.rollout.agents.chat import Chat, Parsed
from tailrace.rollout.agents.continuation import Turn, addition
from tailrace.rollout.agents.episode import Ask, EpisodeOver, Message, Reply
from tailrace.rollout.data.columns import Item, as_messages, is_message, plain_message
from tailrace.rollout.data.prompts import MAX_CHARACTERS_PER_TOKEN
from tailrace.rollout.generation import Answer
from tailrace.rollout.tape import Strand, Tape

CUT_MARK = "\n[cut]"


@dataclass(frozen=True, slots=True)
class Played:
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

    def __init__(self, plan: Plan, chat: Chat, item: Item, tape: Tape) -> None:
        self.item, self.tape, self.chat = item, tape, chat
        self.events: Counter[str] = Counter()
        self.over: StopReason | None = None
        self._plan, self._config, self._tokenizer = plan, plan.recipe.agent, chat.tokenizer
        self._open: dict[Strand, Turn | None] = {}
        """The sequences that can be continued, the latest last."""
        self._written: dict[str, str] = {}
        """For a message with tool calls, the text that the model wrote."""
        self._fitted: dict[str, str] = {}
        self._turns = self._spent = 0
        self._tokens: list[int] = []
        self._first_ids: list[int] = []
        self._messages, self._text = item.messages, ""
        self._last_end: StopReason = "stop"

    async def answer_once(self, ids: list[int]) -> Played:
        """The whole of an episode without an agent."""
        limit = min(self.tape.generator.max_new_tokens, self._plan.model.context - len(ids))
        answer, self._first_ids, self._turns = self._answer(limit, ()), ids, 1
        await self.tape.answer(self.tape.open(ids), answer)
        self._note(self.item.messages, answer, with_tools=False)
        return self.played(None, {})

    async def generate(self, ask: Ask, on_answer: Callable[[Answer], None] | None = None) -> Reply:
        """Raises ValueError for a request that cannot be served. `on_answer` can watch it grow."""
        if self.over or self._turns >= self._config.max_turns:
            raise self._ended("max_turns")
        if (ask.max_new_tokens is not None and ask.max_new_tokens < 1) or not all(ask.stop):
            raise ValueError("an answer needs a token at least, and a stop string a character")
        messages, text, base, ids = self._read(ask)
        observed = len(ids) if base else 0
        limit, bound = self._room(ask, len(ids) + (len(base.ids) if base else 0), observed)
        if base:
            del self._open[base]
        elif self._turns:
            self.events["new_sequence"] += 1
        strand = self.tape.observe(base, ids) if base else self.tape.open(ids)
        self._first_ids = self._first_ids or ids
        self._turns += 1
        # Spent at once, so that calls which run side by side cannot exceed the limit together.
        self._spent += limit + observed
        answer, prompt_tokens = self._answer(limit, ask.stop), len(strand.ids)
        if on_answer:
            on_answer(answer)
        try:
            await self.tape.answer(strand, answer)
        finally:
            self._spent -= limit - len(answer.tokens)
        if answer.end == "length":
            self.events["turn_cut"] += 1
            answer.end = bound
        message, bad_call = self._note(messages, answer, with_tools=bool(ask.tools))
        self._keep_open(strand, text, answer, message)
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

    def played(self, score: Score | None, info: dict[str, Any]) -> Played:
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
            version=max((each for each, _ in self.tape.record.sampled(POLICY)), default=0),
            steps=self._plan.steps,
        )
        events = dict(self.events) | ({"diverged": 1} if self.tape.has_diverged else {})
        return Played(sample, score, self._turns, events)

    def _transcript(self) -> str:
        own = (each for each in self.tape.record.trajectories if each.policy == POLICY)
        return "\n".join(self._tokenizer.decode(each.tokens()) for each in own)

    def _ended(self, reason: StopReason) -> EpisodeOver:
        self.over = self.over or reason
        return EpisodeOver(self.over)

    def _answer(self, limit: int, stop: Any) -> Answer:
        stops = (*self._plan.recipe.rollout.stop, *stop)
        return Answer(self._tokenizer, self._plan.model.stop_ids, limit, stops)

    def _room(self, ask: Ask, length: int, observed: int) -> tuple[int, StopReason]:
        """How many tokens the answer may have, and the limit that says so."""
        turn = self.tape.generator.max_new_tokens
        room: dict[StopReason, int] = {
            "length": min(turn, ask.max_new_tokens or turn),
            "max_tokens": self._plan.max_episode_tokens - self._spent - observed,
            "context": self._plan.model.reach - length,
        }
        if room[bound := min(room, key=room.__getitem__)] < 1:
            raise self._ended(bound)
        return room[bound], bound

    def _read(self, ask: Ask) -> tuple[list[Message], str | None, Strand | None, list[int]]:
        """Messages and text of the prompt; the sequence that it continues, and the ids to add."""
        prompt: Any = ask.prompt
        if isinstance(prompt, list) and prompt and all(type(each) is int for each in prompt):
            if not 0 <= min(prompt) <= max(prompt) < self._plan.model.vocabulary:
                raise ValueError("the prompt has an id that the model lacks")
            messages = as_messages(self._tokenizer.decode(prompt))
            for strand in reversed(self._open):
                if prompt[: len(strand.ids)] == strand.ids:
                    return messages, None, strand, prompt[len(strand.ids) :]
            return messages, None, None, prompt
        seen, for_template = self._history(prompt)
        formatted = self.chat.format(for_template, ask.tools)
        if len(formatted.text) > self._plan.model.reach * MAX_CHARACTERS_PER_TOKEN:
            raise self._ended("context")
        marks = [self._tokenizer.decode([id], special=True) for id in self._plan.model.stop_ids]
        for strand, turn in reversed(self._open.items()):
            if turn and (found := addition(turn, formatted.text, list(filter(None, marks)))):
                # After its mark, the rest is tokenized as it would be in the whole text.
                ids = self._tokenizer.ids("".join(found))[len(self._tokenizer.ids(found[0])) :]
                return as_messages(seen), formatted.text, strand, ids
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
        written = (self._written.get(_key(each)) if "tool_calls" in each else None for each in seen)
        return seen, [
            message if text is None else {"role": "assistant", "content": text}
            for message, text in zip(seen, written, strict=True)
        ]

    def _note(
        self, messages: list[Message], answer: Answer, with_tools: bool
    ) -> tuple[Message, bool]:
        """The answer as a message, and whether it has a call that cannot be read."""
        text = self._tokenizer.decode(answer.tokens)
        parsed = self.chat.parse(text) if with_tools else Parsed(text, [])
        if parsed.malformed:
            self.events["bad_tool_call"] += 1
        message: Message = {"role": "assistant", "content": parsed.content}
        if parsed.calls:
            message["tool_calls"] = [
                {"id": f"c{self._turns:04}{n:04}", "type": "function", "function": call}
                for n, call in enumerate(parsed.calls)
            ]
        if messages[-1]["role"] == "assistant":
            *messages, begun = messages
            message["content"] = begun["content"] + message["content"]
        self._messages, self._text = [*messages, message], text
        self._tokens += answer.tokens
        self._last_end = answer.end or "length"
        return message, parsed.malformed

    def _keep_open(self, strand: Strand, prompt: str | None, answer: Answer, said: Message) -> None:
        ended = answer.end == "stop"
        written = self._tokenizer.decode(answer.tokens[: -1 if ended else None], special=True)
        if "tool_calls" in said:
            self._written[_key(said)] = written
        self._open[strand] = None if prompt is None else Turn(prompt, (written, self._text), ended)


def _key(message: Message) -> str:
    calls = [each.get("function") for each in message["tool_calls"]]
    return json.dumps([message["content"].strip(), calls], sort_keys=True, default=str)


def _copied(message: Message) -> Message:
    copy: Message = json.loads(json.dumps(message))
    return copy
