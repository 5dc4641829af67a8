"""Reward models: the stage that runs them for all workers, and a worker's client of that stage."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import torch

from tailrace.core.plan import Launch
from tailrace.core.records import Exchange, Sample, Score
from tailrace.dataflow.messages import Message, StageResult, StageTask, handles
from tailrace.models.classifier import load_classifiers


class RewardModelStage:
    """Scores the samples of all workers, in one batch for each reward model."""

    def __init__(self, launch: Launch) -> None:
        placement = launch.plan.placement
        torch.set_num_threads(placement.threads)
        self._classifiers = load_classifiers(launch.plan.recipe.reward, placement.trainers[-1])

    def score(self, tasks: list[StageTask]) -> Iterator[StageResult]:
        for name, classifier in self._classifiers.items():
            asked = [task for task in tasks if task.part == name]
            scores = iter(classifier.score([each for task in asked for each in task.exchanges]))
            for task in asked:
                yield StageResult(task.ticket, scores=[next(scores) for _ in task.exchanges])


class RewardModelClient:
    """Sends a worker's samples to the stage, through the coordinator, and awaits their scores."""

    def __init__(self, send: Callable[[Message], Awaitable[None]]) -> None:
        self._send, self._tickets = send, itertools.count()
        self._answers: dict[int, asyncio.Future[list[Score]]] = {}

    async def classify(self, part: str, samples: list[Sample]) -> list[Score]:
        ticket, exchanges = next(self._tickets), list(map(exchange_of, samples))
        answer = self._answers[ticket] = asyncio.Future()
        try:
            await self._send(StageTask("classifier", ticket, part=part, exchanges=exchanges))
            return await answer
        finally:
            del self._answers[ticket]

    @handles(StageResult)
    async def _deliver(self, result: StageResult) -> None:
        if (answer := self._answers.get(result.ticket)) and not answer.done():
            answer.set_result(result.scores)


def exchange_of(sample: Sample) -> Exchange:
    prompt, messages = sample.prompt, list(map(_without_images, sample.messages))
    if not isinstance(prompt, str):
        prompt = "".join(f"{_without_images(each)['content']}\n\n" for each in prompt)
    answer = sample.transcript or sample.text
    return Exchange(prompt, answer, json.dumps(messages, default=str))


def _without_images(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": "".join(each.get("text", "") for each in parts)}
