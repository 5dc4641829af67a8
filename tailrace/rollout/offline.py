"""The child processes behind `tailrace eval` and `tailrace rescore`, which need no trainer."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from pathlib import Path

import msgspec
import torch

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.metrics import EvalMetrics, SampleLine
from tailrace.core.plan import Launch, Rescoring
from tailrace.core.recipe.config import RewardConfig
from tailrace.core.records import Prompt, Sample, Score
from tailrace.core.rundir import RunDir, append_lines
from tailrace.dataflow.journal import write_evaluation
from tailrace.engines.protocol import Engine
from tailrace.models.classifier import load_classifiers
from tailrace.rollout.agents.loading import load_program
from tailrace.rollout.controller import make_engines, start_engines
from tailrace.rollout.data.dataset import Dataset
from tailrace.rollout.data.messages import for_rewards
from tailrace.rollout.episodes import EpisodeRunner, chat_of
from tailrace.rollout.evaluation import Evaluation
from tailrace.rollout.images import Images, measured
from tailrace.rollout.readable import PROMPT_CHARACTERS, shared_fields, with_score
from tailrace.rollout.rewards.scoring import Classify, Rewards
from tailrace.rollout.rewards.stage import exchange_of
from tailrace.rollout.rewards.styles import score_of
from tailrace.rollout.tasks import run_together, task_group

GROUPS_AT_ONCE = 64


def evaluate(launch: Launch, index: int) -> list[EvalMetrics]:
    plan = launch.plan
    engines = make_engines(launch, 0)
    device = (plan.placement.engines[0] or ("cpu",))[0]
    classify = _local_classifier(plan.recipe.reward, device)
    runner = EpisodeRunner(launch.run, classify, Images(launch.images))
    return asyncio.run(_evaluate(launch, engines, runner))


async def _evaluate(
    launch: Launch, engines: dict[str, Engine], runner: EpisodeRunner
) -> list[EvalMetrics]:
    plan, results = launch.plan, []
    try:
        await run_together([start_engines(launch, 0, engines), runner.start()])
        async with task_group() as tasks:
            watching = tasks.create_task(run_together(each.watch() for each in engines.values()))
            for each in plan.evals:
                evaluation = Evaluation(plan, each, runner, engines)
                done = await evaluation.run(0, plan.engines[0].max_sequences)
                elapsed_s = round(time.time() - launch.started_at, 3)
                results.append(msgspec.structs.replace(done.metrics, elapsed_s=elapsed_s))
                write_evaluation(RunDir(launch.run_dir), results[-1], done.samples)
            watching.cancel()
    finally:
        await runner.close()
    return results


def rescore(request: Rescoring, index: int) -> None:
    asyncio.run(_Rescorer(request).run())


class _Rescorer:
    """Scores saved samples again, group by group, and appends them to the output file."""

    def __init__(self, request: Rescoring) -> None:
        self._request, recipe = request, request.recipe
        self._chat = chat_of(
            recipe, request.model_folder, load_program(recipe.agent, is_patient=False)
        )
        device = "cuda" if recipe.model.device != "cpu" and torch.cuda.is_available() else "cpu"
        self._rewards = Rewards(recipe, _local_classifier(recipe.reward, device))
        self._datasets = {name: Dataset.of(recipe, name) for name in (None, *recipe.eval_sets())}

    async def run(self) -> None:
        keyed = groupby(self._lines(), lambda each: (each.set, each.step, each.group, each.row))
        groups = (list(lines) for _, lines in keyed)
        try:
            await self._rewards.start()
            while some := list(islice(groups, GROUPS_AT_ONCE)):
                for lines in await run_together(map(self._score, some)):
                    append_lines(Path(self._request.output), lines)
        finally:
            self._rewards.close()

    def _lines(self) -> Iterator[SampleLine]:
        for name in self._request.files:
            with Path(name).open("rb") as file:
                for number, text in enumerate(file, 1):
                    try:
                        line = msgspec.json.decode(text, type=SampleLine) if text.strip() else None
                    except (msgspec.DecodeError, UnicodeDecodeError) as error:
                        cause = f"no readable sample ({describe(error)})"
                        raise InputError(f"{name} line {number}: {cause}") from None
                    # Skip episodes whose agent failed: they never reached a reward.
                    if line and line.tokens and line.stop_reason != "error":
                        yield line

    async def _score(self, lines: list[SampleLine]) -> list[SampleLine]:
        returned = [score_of(each.episode_score) if each.episode_score else None for each in lines]
        scores = await self._rewards.score(list(map(self._sample, lines)), returned, lines[0].row)
        return [
            with_score(msgspec.structs.replace(line, reward_before=line.reward), score)
            for line, score in zip(lines, scores, strict=True)
        ]

    def _sample(self, line: SampleLine) -> Sample:
        data = self._datasets.get(line.set)
        item = None
        if data and 0 <= line.row < len(data):
            try:
                item = measured(data[line.row], self._chat.tokenizer)
            except ValueError as error:
                raise InputError(f"{data.place(line.row)}: {error}") from None
        if item is None or shorten(item.question, PROMPT_CHARACTERS) != line.prompt:
            where = f"the evaluation set {line.set}" if line.set else "data.train"
            raise InputError(f"row {line.row} of {where} is not the one that was sampled")
        ids = self._chat.encode(item)
        return Sample(
            row=item.row,
            messages=line.messages,
            answer=item.answer,
            source=item.source,
            prompt=_as_sampled(for_rewards(item.prompt), line),
            prompt_ids=ids,
            prompt_text=self._chat.tokenizer.decode(ids, special=True),
            **shared_fields(line),
        )


def _as_sampled(prompt: Prompt, line: SampleLine) -> Prompt:
    """The prompt with the names that its images had in the run."""
    if isinstance(prompt, list):
        lists = (each["content"] for each in prompt if isinstance(each["content"], list))
        parts = (part for each in lists for part in each if part["type"] == "image")
        for part, name in zip(parts, line.images, strict=False):
            part["name"] = name
    return prompt


def _local_classifier(config: RewardConfig, device: str) -> Classify:
    """Runs the reward models in this process, in place of a run's reward model stage."""
    classifiers, thread = load_classifiers(config, device), ThreadPoolExecutor(1)

    async def classify(part: str, samples: list[Sample]) -> list[Score]:
        exchanges = list(map(exchange_of, samples))
        return await asyncio.wrap_future(thread.submit(classifiers[part].score, exchanges))

    return classify
