"""Reward models: loading a `transformers` sequence classifier, and scoring answers with it."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.recipe.config import RewardConfig, RewardPart
from tailrace.core.records import Exchange, Score
from tailrace.models.config import context_length, load_config, load_error
from tailrace.models.hub import find_model, find_weights

BATCH_TOKENS = 8192


def read_config(key: str, part: RewardPart) -> tuple[Any, int | None]:
    """Returns a reward model's config and the index of `part.label`. Loads no weights."""
    folder = find_model(str(part.model), f"{key}.model")
    config = load_config(str(folder), {}, f"{key}.model")
    kind = (config.architectures or ["no classifier"])[0]
    if not kind.endswith("ForSequenceClassification"):
        raise InputError(f"{key}.model: {part.model} is {kind}; it needs a sequence classifier")
    labels = {str(name).lower(): index for index, name in config.id2label.items()}
    if part.label is None and len(labels) == 1:
        return config, None
    if (index := labels.get(str(part.label).lower())) is None:
        names = shorten(", ".join(map(str, config.id2label.values())), 200)
        raise InputError(f"{key}.label must be the one to reward among {names}")
    return config, index


def parameter_count(key: str, part: RewardPart) -> int:
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(
            read_config(key, part)[0], trust_remote_code=False
        )
    return sum(each.numel() for each in model.parameters())


def load_classifiers(config: RewardConfig, device: str) -> dict[str, "Classifier"]:
    return {n: Classifier(config.key_of(n), part, device) for n, part in config.models().items()}


class Classifier:
    """One loaded reward model, which scores exchanges in batches."""

    def __init__(self, key: str, part: RewardPart, device: str) -> None:
        config, self._label = read_config(key, part)
        folder = find_weights(str(part.model), f"{key}.model")
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self._answer_only, self._device = part.answer_only, device
        try:
            # In a text that is too long, the start of the prompt matters least.
            self._tokenizer = AutoTokenizer.from_pretrained(
                folder, truncation_side="left", trust_remote_code=False
            )
            self._model = AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=dtype, trust_remote_code=False
            )
        except Exception as error:
            raise load_error(f"{key}.model", f"load {folder}", error) from None
        self._model.to(device).eval()
        self._limit = min(self._tokenizer.model_max_length, context_length(config))
        self._pad = getattr(config.get_text_config(), "pad_token_id", None)

    def score(self, exchanges: Sequence[Exchange]) -> list[Score]:
        scores: dict[int, Score] = {}
        encoded: dict[int, list[int]] = {}
        is_cut: dict[int, bool] = {}
        for number, exchange in enumerate(exchanges):
            try:
                encoded[number], is_cut[number] = self._encode(exchange)
            except Exception as error:  # A template is a program, and may raise anything.
                scores[number] = Score(None, failure="error", detail=describe(error))
        for batch in self._batches(encoded):
            rows = self._logits([encoded[number] for number in batch])
            for number, logits in zip(batch, rows, strict=True):
                scores[number] = self._score(logits, is_cut[number])
        return [scores[number] for number in range(len(exchanges))]

    def _encode(self, exchange: Exchange) -> tuple[list[int], bool]:
        """The ids, and whether the prompt lost its start. The answer must fit whole."""
        answer = exchange.answer
        text, templated = answer if self._answer_only else exchange.prompt + answer, False
        if self._tokenizer.chat_template and not self._answer_only:
            text, templated = self._render(json.loads(exchange.messages)), True
        options = {"add_special_tokens": not templated, "verbose": False}
        ids: list[int] = self._tokenizer.encode(text, **options)
        if not ids:
            raise ValueError("the text has no tokens")
        if len(ids) <= self._limit:
            return ids, False
        if (length := len(self._tokenizer.encode(answer, **options))) > self._limit:
            raise ValueError(
                f"the answer has {length} of the reward model's tokens, and it reads "
                f"{self._limit}; lower rollout.max_new_tokens, or use a model with a longer context"
            )
        ids = self._tokenizer.encode(text, truncation=True, max_length=self._limit, **options)
        return ids, True

    def _render(self, messages: list[dict[str, Any]]) -> str:
        """Applies the chat template. Raises ValueError if it leaves out a message or a call."""
        marked: list[Any] = [each | {"content": f"marker{n}x"} for n, each in enumerate(messages)]
        shown = self._tokenizer.apply_chat_template(marked, tokenize=False)
        for each in marked:
            # Some templates show either a message's calls or its text.
            names = [call["function"]["name"] for call in each.get("tool_calls") or []]
            if not all(part in shown for part in names or [each["content"]]):
                what = "tool calls" if names else f"messages of the role {each['role']}"
                raise ValueError(
                    f"the reward model's chat template leaves out {what}; "
                    "use another model, or set answer_only"
                )
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))

    def _batches(self, encoded: dict[int, list[int]]) -> Iterator[list[int]]:
        """Batches texts of similar length. Without a pad token to mark ends, each goes alone."""
        order = sorted(encoded, key=lambda number: -len(encoded[number]))
        while order:
            size = 1 if self._pad is None else max(1, BATCH_TOKENS // len(encoded[order[0]]))
            yield order[:size]
            order = order[size:]

    @torch.inference_mode()
    def _logits(self, rows: list[list[int]]) -> torch.Tensor:
        width = len(rows[0])
        ids = torch.tensor([row + [self._pad] * (width - len(row)) for row in rows])
        mask = (torch.arange(width) < torch.tensor([[len(row)] for row in rows])).long()
        output = self._model(input_ids=ids.to(self._device), attention_mask=mask.to(self._device))
        logits: torch.Tensor = output.logits.float().cpu()
        return logits

    def _score(self, logits: torch.Tensor, is_cut: bool) -> Score:
        if self._label is None:
            reward = float(logits[0])
        elif len(logits) == 1 or self._model.config.problem_type == "multi_label_classification":
            reward = float(logits[self._label].sigmoid())
        else:
            reward = float(logits.softmax(-1)[self._label])
        if not math.isfinite(reward):
            return Score(None, failure="error", detail=f"the model gave {reward}")
        return Score(reward, {"truncated": float(is_cut)})
