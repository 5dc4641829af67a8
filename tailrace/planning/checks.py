"""Checks made before any weights load: custom methods, template keywords and prompt lengths."""

import random
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from tailrace.core import usercode
from tailrace.core.errors import FatalError, InputError, suggestion
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.conflicts import chosen
from tailrace.core.recipe.methods import CHOICES
from tailrace.core.records import DEFAULT_POLICY, IMAGE_MARK, EpisodeRecord, Group, Outcome, Score
from tailrace.core.roles import columns_of
from tailrace.models.adapter import ModelAdapter
from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.agents.chat import Chat
from tailrace.rollout.agents.loading import load_program
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.dataset import Dataset, Prompts, TooLongError
from tailrace.rollout.data.messages import IMAGE_TAG, text_of, with_texts
from tailrace.rollout.images import measured
from tailrace.staleness.filters import Subset
from tailrace.training.advantages import Estimator
from tailrace.training.losses import Objective, Tokens

DEFAULT_NEW_TOKENS = 256
USUAL_OBSERVATION_TOKENS = 256
QUICK_SCAN_S = 2.0


def check_methods(recipe: Recipe) -> None:
    """Tries the recipe's custom functions, such as a loss, on made-up values."""
    custom = [(key, name) for key in CHOICES for name in chosen(recipe, key) if ":" in name]
    for key, name in custom:
        usercode.load(key, name)
    if not custom:
        return
    values = torch.linspace(0.1, 0.9, 6)
    advantages, sequence = torch.tensor([1.0, -1]).repeat_interleave(3), torch.arange(6) // 3
    logprobs = values.log().requires_grad_()
    old = values.log() - 0.1
    columns = {
        each.name: torch.zeros(6, each.width, dtype=getattr(torch, each.dtype)).squeeze(1)
        for each in columns_of(recipe)
    }
    tokens = Tokens(logprobs, old, old, old, advantages, values, sequence, values, columns=columns)
    group = _group(recipe.sampling.keep or recipe.rollout.group_size)
    try:
        Objective(recipe.algorithm)(tokens)
        Estimator(recipe.algorithm, limit=1)(group)
        _try_sampling(recipe, dict(custom))
    except FatalError as error:
        raise InputError(f"{error}, given made-up values") from error


def _try_sampling(recipe: Recipe, custom: dict[str, str]) -> None:
    config, size = recipe.sampling, recipe.rollout.group_size
    Subset(config).choose(_group(size))
    rates = [0.3 if n % 2 else None for n in range(recipe.train.groups_per_step)]
    arguments = {
        "sampling.prompts": (1.2, 3.2, random.Random(0)),
        "sampling.sizes": (rates, size, *config.size_range(size)),
        "replay.choice": ([float(n % 2) for n in range(config.keep or size)], 1),
    }
    for key in arguments.keys() & custom:
        usercode.part(key, custom[key], {})(*arguments[key])


def _group(size: int) -> Group:
    return Group(0, 0, [EpisodeRecord([], Outcome(Score(n % 2), True)) for n in range(size)])


def check_template_args(recipe: Recipe, folders: Sequence[str]) -> None:
    """Refuses a template keyword that the chat template of no policy's model reads."""
    if args := recipe.data.chat_template_args:
        own = [recipe, *map(recipe.of, recipe.policies)]
        templates = [Tokenizer.of(*each).chat_template for each in zip(own, folders, strict=True)]
        known = {name for each in templates for name in each.keywords}
        for name in sorted(args.keys() - known):
            raise InputError(
                f"data.chat_template_args.{name} has no effect: the model's chat template does not "
                f"read it{suggestion(name, known) or '; unset it'}"
            )


class Lengths:
    """Tokenizes a run's prompts, to find the unusable ones and the longest sequence."""

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: Tokenizer,
        adapter: ModelAdapter,
        every_row: bool,
        is_main: bool = True,
    ) -> None:
        self._context, self._vocabulary, self.overall = adapter.context, adapter.vocabulary, 0
        self.warnings: list[str] = []
        self._data, self._every_row, agent = recipe.data, every_row, recipe.agent
        self._program = program = load_program(agent, is_patient=False)
        if program and not (
            program.gives_reward or recipe.reward.all_parts() or recipe.teacher.name
        ):
            raise InputError("reward.fn is required, since an environment has no get_reward")
        for key, name in program.policies.items() if program and is_main else ():
            if name not in (DEFAULT_POLICY, *recipe.policies):
                raise InputError(
                    f"{key} is {name}, which is none of the run's policies; name one, or give that "
                    "agent a client.base_url"
                )
        self._chat = Chat(tokenizer, agent, program.schemas if program else [])
        turn = (recipe.rollout.max_new_tokens or DEFAULT_NEW_TOKENS) + USUAL_OBSERVATION_TOKENS
        self.episode_tokens = (agent.max_tokens or agent.max_turns * turn) if program else 0
        self.first_prompt = ""
        """Row 0 as the model reads it, on one line. Only `tailrace check` sets it."""
        self._tokenizer, self._may_wrap = tokenizer, agent.is_set or bool(recipe.data.mix)
        self._raw_row: str | None = None
        self.has_images = False
        """Whether a row that was read has an image."""
        self._skips_images = not (is_main or tokenizer.has_vision)
        """Another policy may read only text, if the agent shows it no images."""
        is_alone = is_main and not recipe.policies
        for name in program.tools.with_images if program and is_alone else ():
            if not tokenizer.has_vision:
                raise InputError(f"agent.tools: {name} returns an image; the model reads only text")
        if recipe.model.processor:
            if not tokenizer.has_vision:
                raise InputError("model.processor has no effect: the model has no image processor")
            tokenizer.processor.check_options()

    def longest(self, data: Dataset, rows: int, new_tokens: int | None) -> int:
        """Checks the first `rows`, and returns the most tokens of a prompt with its answer."""
        limit = self._data.max_prompt_tokens
        spread = data.scan(0, rows) if self._tokenizer.has_vision else ()
        encode = partial(self._encode, has_images=any(data[each].images for each in spread))
        prompts = Prompts(data, encode, self._context, new_tokens, limit)
        room = min(limit or self._context, self._context - (new_tokens or 1))
        # Longest first, so that a scan that is cut short has seen the likeliest to fail.
        first = dict.fromkeys(data.longest(rows))
        order = chain(first, (each for each in data.scan(limit=rows) if each not in first))
        deadline, most, skipped = time.monotonic() + QUICK_SCAN_S, 0, list[TooLongError]()
        for index in order:
            try:
                most = max(most, self._length(prompts, index))
            except TooLongError as error:
                if self._data.overlong != "skip":
                    raise
                skipped.append(skipped[0] if skipped else error)
            if not self._every_row and time.monotonic() > deadline:
                most = room if skipped else most
                break
        else:
            if not most:
                raise InputError(f"no prompt is short enough: {skipped[0].problem}")
        if skipped:
            count = f"{len(skipped):,}" if self._every_row else f"at least {len(skipped):,}"
            self.warnings.append(f"rows to skip: {count}, such as {skipped[0].problem}")
        self._check_wrapping()
        answer = self.episode_tokens or new_tokens or DEFAULT_NEW_TOKENS
        longest = min(self._context, most + answer)
        self.overall = max(self.overall, longest)
        return longest

    def _encode(self, item: Item, has_images: bool) -> list[int]:
        """`has_images` says that other rows of the item's dataset have."""
        if self._program:
            self._program.check_row(item.row)
        if self._skips_images:
            prompt = with_texts(item.prompt, partial(IMAGE_MARK.sub, ""))
            return self._chat.encode(replace(item, prompt=prompt))
        self.has_images |= has_images or bool(item.images)
        if has_images and not item.images and IMAGE_TAG in text_of(item.prompt):
            raise ValueError(f"the prompt has {IMAGE_TAG}, and the row has no image")
        return self._chat.encode(measured(item, self._tokenizer, roughly=True))

    def _check_wrapping(self) -> None:
        if self._data.chat_template_args and not self._may_wrap:
            why = "data.chat is false" if self._data.chat is False else "they are formatted already"
            why = why if self._tokenizer.template else "the model has none"
            raise InputError(
                "data.chat_template_args has no effect: the prompts do not go through the chat "
                f"template, since {why}; unset it"
            )

    def _length(self, prompts: Prompts, index: int) -> int:
        item, ids = prompts[index]
        if self._every_row and not index and not self.first_prompt:
            text = repr(self._tokenizer.decode(ids, special=True))
            if item.images and self.has_images:
                one = self._tokenizer.processor.placeholder
                runs = f"(?:{re.escape(one)}){{2,}}"
                text = re.sub(runs, lambda run: f"{one}*{run[0].count(one)}", text)
            self.first_prompt = text if len(text) < 600 else f"{text[:300]} ... {text[-295:]}"
        if not item.is_raw:
            self._may_wrap = self._may_wrap or self._tokenizer.wraps(item.prompt)
        elif self._raw_row is None and self._tokenizer.wraps(item.prompt):
            self._raw_row = prompts.dataset.place(index)
            self.warnings.append(
                f'{self._raw_row}: text in the column "prompt" goes to the model without its chat '
                "template, as in TRL; set data.chat=true to send it as a user's message, or false"
            )
        if max(ids) >= self._vocabulary:
            raise InputError(
                f"{prompts.dataset.place(index)}: the prompt has the id {max(ids)}, which the "
                "model lacks; is this the model's own tokenizer?"
            )
        return len(ids)
