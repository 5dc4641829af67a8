"""Running the episodes of one prompt and scoring them, for training and for evaluation alike."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from tailrace.core.columns import recorded_columns
from tailrace.core.errors import InputError, shorten
from tailrace.core.plan import RunPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import (
    EpisodeRecord,
    Example,
    ImageRef,
    Outcome,
    Payload,
    Score,
)
from tailrace.engines.protocol import Engine
from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.agents.agent import Agent
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.conversation import Conversation, EpisodeResult
from tailrace.rollout.agents.loading import load_program
from tailrace.rollout.agents.program import Program
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.dataset import Dataset, Prompts
from tailrace.rollout.data.messages import text_of
from tailrace.rollout.images import Images, with_stored_images
from tailrace.rollout.readable import sample_line, with_score
from tailrace.rollout.recorder import EpisodeRecorder, Generator
from tailrace.rollout.rewards.scoring import Classify, Rewards
from tailrace.rollout.tasks import run_together


@dataclass(frozen=True, slots=True)
class Task:
    """One prompt to answer: its row of the data, and its token ids."""

    row: int
    item: Item
    ids: list[int]
    seed: int
    """The same for all episodes of a group."""
    images: tuple[ImageRef, ...] = ()


class EpisodeRunner:
    """Runs episodes, each a single answer or the user's agent, and has the rewards score them."""

    def __init__(self, run: RunPlan, classify: Classify, images: Images) -> None:
        self._run, recipe, self.images = run, run.recipe, images
        program = load_program(recipe.agent)
        self._chats = {
            name: chat_of(each.recipe, each.model.folder, program if each is run.lead else None)
            for name, each in run.policies.items()
        }
        self._tokenizers = {name: each.tokenizer for name, each in self._chats.items()}
        self._processors = {
            name: self._tokenizers[name].processor
            for name, each in run.policies.items()
            if each.model.processor is not None
        }
        self.agent = Agent(program, recipe.agent, images, self._processors) if program else None
        self.rewards = Rewards(recipe, classify)

    async def start(self) -> None:
        await self.rewards.start()
        if self.agent:
            await self.agent.start()

    async def close(self) -> None:
        self.rewards.close()
        if self.agent:
            await self.agent.close()

    def generators(
        self, engines: Mapping[str, Engine], name: str | None = None
    ) -> dict[str, Generator]:
        """Each policy's generator, for training or for the evaluation set `name`."""
        generators = {}
        for plan in self._run.policies.values():
            rollout = plan.recipe.rollout
            settings = {None: (rollout.sampling, plan.max_new_tokens)} | {
                each.name: (each.sampling, each.max_new_tokens) for each in plan.evals
            }
            generators[plan.policy] = Generator(
                engines[plan.policy],
                *settings[name],
                rollout.segment_tokens,
                recorded_columns(plan.recipe, is_trained=name is None and not plan.frozen),
                evaluates=name is not None,
            )
        return generators

    def prompts(self, name: str | None, new_tokens: int | None) -> Prompts:
        """The prompts of the training data, or of the evaluation set `name`."""
        recipe, lead = self._run.recipe, self._run.lead
        data, limit = Dataset.of(recipe, name), recipe.data.max_prompt_tokens
        return Prompts(data, self._chats[lead.policy].encode, lead.model.context, new_tokens, limit)

    async def task(self, prompts: Prompts, row: int, seed: int) -> Task:
        """Reads a row, stores its images and tokenizes it. Raises InputError if it is unusable."""
        item, lead = prompts.dataset[row], self._run.lead.policy
        tokenizer, processor = self._tokenizers[lead], self._processors.get(lead)
        try:
            if item.images and tokenizer.processor is not processor:
                raise ValueError(
                    "it has an image, and none of the rows that were read before the run had; "
                    "move a row with an image to the start"
                )
            names = await self.images.add(item.images, processor, item.origin)
            ids = prompts.ids(row, item := with_stored_images(item, names, tokenizer))
            return Task(row, item, ids, seed, tokenizer.images_in(text_of(item.prompt), ids))
        except ValueError as error:
            raise InputError(f"{prompts.dataset.place(row)}: {error}") from None

    async def play(
        self,
        task: Task,
        recorders: Mapping[int, EpisodeRecorder],
        on_outcomes: Callable[[dict[int, Outcome]], Awaitable[None]],
    ) -> None:
        """Runs an episode for each recorder, and reports those that were scored together."""

        async def play(numbers: list[int]) -> None:
            with ExitStack() as held:
                results = await run_together(self._play(task, recorders[n], held) for n in numbers)
                scores = await self._score(results, task.row)
            each = zip(numbers, results, scores, strict=True)
            await on_outcomes(
                {n: self._outcome(task, n, recorders[n].record, r, s) for n, r, s in each}
            )

        whole = self.rewards.needs_whole_groups(task.item.source)
        await run_together(map(play, [list(recorders)] if whole else [[n] for n in recorders]))

    async def _play(self, task: Task, recorder: EpisodeRecorder, held: ExitStack) -> EpisodeResult:
        lead, conversations = self._run.lead.policy, {}
        for name, plan in self._run.policies.items():
            own = recorder if name == lead else recorder.for_policy(name)
            conversations[name] = Conversation(plan, self._chats[name], task.item, own)
        if self.agent:
            return await self.agent.play(conversations, task.seed, held)
        return await conversations[lead].answer_once(task.ids, task.images)

    async def _score(self, results: list[EpisodeResult], row: int) -> list[Score]:
        """A score for each. An episode that has failed is not shown to the rewards."""
        sound = [each for each in results if not each.has_failed]
        samples, own = [each.sample for each in sound], [each.score for each in sound]
        scores = iter(await self.rewards.score(samples, own, row) if sound else [])
        return [
            replace(each.score, detail=f"the agent failed on row {row}: {each.score.detail}")
            if each.score and each.has_failed
            else next(scores)
            for each in results
        ]

    def _outcome(
        self, task: Task, number: int, record: EpisodeRecord, result: EpisodeResult, score: Score
    ) -> Outcome:
        sample, question = result.sample, task.item.question
        example = readable = None
        if number == 0:
            example = Example(shorten(question, 200), shorten(sample.text, 400), score.reward)
        if number == 0 or score.failure or self._run.recipe.run.record_samples:
            line = sample_line(self._tokenizers, task.row, question, sample, record)
            if result.score and not result.has_failed:
                line = replace(line, episode_score=result.score.fields())
            readable = Payload.of_json(msgspec.json.encode(with_score(line, score)))
        return Outcome(
            score=replace(score, traceback=""),
            finished=sample.finished,
            example=example,
            stop_reason=sample.stop_reason,
            source=sample.source,
            turns=result.turns,
            events=result.events,
            readable=readable,
        )


def chat_of(recipe: Recipe, folder: str, program: Program | None = None) -> Chat:
    """The chat format of the model in `folder`, with the program's tools."""
    tokenizer = Tokenizer.of(recipe, folder)
    return Chat(tokenizer, recipe.agent, program.schemas if program else [])
