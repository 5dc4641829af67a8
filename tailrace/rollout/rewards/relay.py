"""A worker's end of the reward models' stage."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable

from tailrace.core.records import Exchange, Sample, Score
from tailrace.dataflow import messages as m


def exchange_of(sample: Sample) -> Exchange:
    prompt = sample.prompt
    if not isinstance(prompt, str):
        prompt = "".join(f"{each['content']}\n\n" for each in prompt)
    answer = sample.transcript or sample.text
    return Exchange(prompt, answer, json.dumps(sample.messages, default=str))


class Relay:
    def __init__(self, send: Callable[[m.Message], Awaitable[None]]) -> None:
        self._send, self._tickets = send, itertools.count()
        self._answers: dict[int, asyncio.Future[list[Score]]] = {}

    async def classify(self, part: str, samples: list[Sample]) -> list[Score]:
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.Future()
        try:
            await self._send(m.Classify(ticket, part, list(map(exchange_of, samples))))
            return await answer
        finally:
            del self._answers[ticket]

    def deliver(self, message: m.Classified) -> None:
        if (answer := self._answers.get(message.ticket)) and not answer.done():
            answer.set_result(message.scores)
