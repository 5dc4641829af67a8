"""Calling a reward function in the style that it was written for, and reading what it returns."""

import asyncio
import hashlib
import inspect
import math
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from numbers import Real
from typing import Any, Literal

from msgspec.structs import replace

from tailrace.core import usercode
from tailrace.core.errors import InputError, shorten
from tailrace.core.records import Prompt, Sample, Score
from tailrace.core.secrets import redact
from tailrace.core.usercode import finite

MAX_FIELDS = 10_000
MAX_NAME_CHARACTERS, MAX_NOTE_CHARACTERS = 200, 1 << 18
Style = Literal["native", "verl", "verl batch", "trl", "areal"]
BATCHED: tuple[Style, ...] = ("verl batch", "trl")
_AREAL = ("prompt", "completions", "prompt_ids", "completion_ids")
_TRL = {"completions", "prompts", "completion_ids", "trainer_state", "environments"}
_Logged = dict[str, list[Any]]
"""What a TRL-style function has logged: for each name, one value per sample."""


def score_of(
    result: Any, may_abstain: bool = False, logged: Mapping[str, Any] = {}, key: str = "reward"
) -> Score:
    """Makes a score of a number, or of a dict whose other fields become extras and notes.

    With `may_abstain`, None gives a score with neither a reward nor a failure. `logged` has further
    fields. If a dict has both "reward" and "score", `key` is the one that counts.
    """
    if result is None and may_abstain:
        return Score(None)
    fields = dict(result) if isinstance(result, Mapping) else {"reward": result}
    key = next((each for each in (key, "reward") if each in fields), "score")
    reward = finite(fields.pop(key, None))
    if reward is None:
        return failed(
            f"it returned {shorten(repr(result), 80)}; a reward is a finite number, "
            'or a dict with one under "reward" or "score"'
        )
    if len(fields := {**logged, **fields}) > MAX_FIELDS:
        return failed(f"it returned {len(fields)} fields; return at most {MAX_FIELDS}")
    extras, notes = {}, {}
    for name, value in fields.items():
        if (number := finite(value)) is not None:
            extras[_cut(name, MAX_NAME_CHARACTERS)] = number
        elif value is not None:
            notes[_cut(name, MAX_NAME_CHARACTERS)] = _cut(redact(str(value)), MAX_NOTE_CHARACTERS)
    return Score(reward, extras, notes=notes)


def _cut(value: Any, limit: int) -> str:
    """Shortens a text and adds its hash, so that a filter can still tell long texts apart."""
    shown = shorten(text := str(value), limit)
    if len(text) <= limit:
        return shown
    return f"{shown} [cut; SHA-256 {hashlib.sha256(text.encode(errors='replace')).hexdigest()}]"


def failed(detail: str) -> Score:
    return Score(None, failure="error", detail=detail)


def combine(parts: Mapping[str, tuple[float, Score]]) -> Score:
    """The weighted sum, which fails if any part did. Fields get their part's name as a prefix."""
    extras: dict[str, float] = {}
    notes: dict[str, str] = {}
    for name, (_, score) in parts.items():
        prefix = f"{name}/" if name else ""
        extras |= {name: score.reward} if name and score.reward is not None else {}
        extras |= {prefix + key: value for key, value in score.extras.items()}
        notes |= {prefix + key: value for key, value in score.notes.items()}
    terms = [weight * each.reward for weight, each in parts.values() if each.reward is not None]
    whole = next((each for _, each in parts.values() if each.failure), None) or (
        score_of(sum(terms)) if terms else failed("every reward returned None")
    )
    return replace(whole, extras=extras, notes=notes)


class RewardFunction:
    """A reward function, with the style in which to pass it samples and read its result."""

    def __init__(self, key: str, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        """Raises InputError for a signature of no known style. `key` is the recipe's section."""
        if _is_factory(function, args):
            function, args = usercode.made(f"{key}.fn", function, args), {}
        self._function, self._args = function, args
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        starred = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self._named = {each.name: each for each in parameters if each.kind not in starred}
        self._takes_all = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
        if unknown := [name for name in args if name not in self._named and not self._takes_all]:
            raise InputError(f"{key}.args.{unknown[0]}: the function has no such parameter")
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.style = self._recognise(key)

    def _recognise(self, key: str) -> Style:
        names = [name for name in self._named if name not in self._args]
        required = [name for name in names if self._named[name].default is Parameter.empty]
        if len(names) == 1 and not self._takes_all and names[0] not in _TRL:
            return "native"
        if "solution_strs" in names or "solution_str" in names:
            return "verl" if "solution_str" in names else "verl batch"
        if names[:1] == ["prompt"] and ("completions" in names or _are_ids(names[2:4])):
            return "areal"
        if _TRL & set(names) or (self._takes_all and not names):  # As behind a bare decorator.
            return "trl"
        if names and len(required) <= 1 and not {"answer", "ground_truth", "solution"} & set(names):
            return "native"
        raise InputError(
            f"{key}.fn takes ({', '.join(self._named)}); a reward takes one parameter, the sample, "
            "or verl's (data_source, solution_str, ground_truth, extra_info), or TRL's "
            "(completions, **columns), or AReaL's (prompt, completions, prompt_ids, completion_ids)"
        )

    async def __call__(self, samples: list[Sample]) -> list[Score]:
        """Calls an async function once. What it raises becomes a failed score."""
        try:
            logged: _Logged = {}
            return self._scores(await self._call(samples, logged), len(samples), logged)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return [usercode.failure(error)] * len(samples)

    def score(self, samples: list[Sample], runner: asyncio.Runner) -> list[Score]:
        """Calls a plain function once, outside the event loop, since it may start its own."""
        try:
            logged: _Logged = {}
            if inspect.isawaitable(result := self._call(samples, logged)):
                result = runner.get_loop().run_until_complete(result)
            return self._scores(result, len(samples), logged)
        except (Exception, SystemExit) as error:
            return [usercode.failure(error)] * len(samples)

    def _call(self, batch: list[Sample], logged: _Logged) -> Any:
        first = batch[0]
        match self.style:
            case "native":
                return self._function(first, **self._args)
            case "verl":
                return self._call_by_name({}, _verl_arguments(first))
            case "verl batch":  # The same arguments as lists, with their names in the plural.
                calls = list(map(_verl_arguments, batch))
                return self._call_by_name({}, {f"{k}s": [c[k] for c in calls] for k in calls[0]})
            case "trl":
                columns = {key: [each.row.get(key) for each in batch] for key in first.row}
                columns.pop("prompt", None)
                return self._call_by_name(columns, _trl_arguments(batch, logged))
        # AReaL passes these by position, so they may have other names.
        values = first.prompt_text, first.text, first.prompt_ids, first.tokens
        names = [name for name in self._named if name not in self._args][:4]
        names = list(_AREAL) if "completions" in names else names
        return self._call_by_name(first.row, dict(zip(names, values, strict=True)))

    def _call_by_name(self, columns: Mapping[str, Any], fixed: Mapping[str, Any]) -> Any:
        """Passes what the function takes. A `fixed` argument wins over a column of its name."""
        given = {**columns, **fixed, **self._args}
        spellings = {key.strip().lower(): key for key in columns}
        for name, parameter in self._named.items():
            if name not in given and name.lower() in spellings:
                given[name] = columns[spellings[name.lower()]]
            elif name not in given and parameter.default is Parameter.empty:
                has = shorten(", ".join(given), 200)
                raise TypeError(f"nothing to pass as {name!r}; there are {has}")
        return self._function(
            **{key: value for key, value in given.items() if self._takes_all or key in self._named}
        )

    def _scores(self, result: Any, count: int, logged: _Logged) -> list[Score]:
        key = "score" if self.style.startswith("verl") else "reward"
        if self.style not in BATCHED:
            return [score_of(result, key=key)]
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != count:
            shown = shorten(repr(values), 80)
            return [failed(f"it returned {shown}, not a list of {count} rewards")] * count
        if self.style == "trl":  # TRL treats NaN as None.
            values = [None if isinstance(v, Real) and math.isnan(v) else v for v in values]
        return [
            score_of(each, True, {name: got[n] for name, got in logged.items()}, key)
            for n, each in enumerate(values)
        ]


def _is_factory(function: Callable[..., Any], args: Mapping[str, Any]) -> bool:
    """Whether this is not the reward but makes it, as a class and TRL's `get_..._reward` do."""
    if inspect.isclass(function):
        return any("__call__" in vars(each) for each in function.__mro__)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return False
    takes_only_args = bool(args) and signature.parameters.keys() <= args.keys()
    return takes_only_args or "Callable" in str(signature.return_annotation)


def _are_ids(names: list[str]) -> bool:
    return len(names) == 2 and all(re.search(r"ids$|tokens$", each) for each in names)


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    info = sample.row.get("extra_info")
    if info is None or isinstance(info, Mapping):
        # verl's agent loop adds these. Tailrace's tools and environments leave them empty.
        empty: dict[str, Any] = {"turn_scores": [], "tool_rewards": [], "rollout_reward_scores": {}}
        # verl counts as turns the prompt, each answer, and each reply to an answer.
        info = {**empty, **(info or {}), **sample.info, "num_turns": 2 * sample.turns}
    return {
        "data_source": sample.source,
        "solution_str": sample.transcript or sample.text,
        "ground_truth": sample.answer,
        "extra_info": info,
    }


class TrainerState:
    """The fields of `transformers.TrainerState` that a reward's process can know."""

    def __init__(self, batch: list[Sample]) -> None:
        self.global_step = max(each.version for each in batch)
        self.max_steps = max(1, batch[0].steps)
        self.epoch = self.global_step / batch[0].steps_per_epoch
        self.num_train_epochs = math.ceil(round(self.max_steps / batch[0].steps_per_epoch, 6))
        self.is_world_process_zero = self.is_local_process_zero = True
        self.is_hyper_param_search, self.trial_name, self.trial_params = False, None, None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"trainer_state has no {name}, since rewards run apart from the trainer; "
            "use global_step, max_steps, epoch or num_train_epochs"
        )


def _trl_arguments(batch: list[Sample], logged: _Logged) -> dict[str, Any]:
    environments = [each.environment for each in batch]
    return {
        **({"environments": environments} if any(e is not None for e in environments) else {}),
        "prompts": list(map(_trl_prompt, batch)),
        "completions": list(map(_trl_completion, batch)),
        "completion_ids": [each.tokens for each in batch],
        "trainer_state": TrainerState(batch),
        "log_extra": lambda column, values: logged.update({column: list(values)}),
        "log_metric": lambda name, value: logged.update({name: [value] * len(batch)}),
    }


def _trl_prompt(sample: Sample) -> Prompt:
    """The prompt as TRL passes it: text stays text, even if a column added a system prompt."""
    prompt, row = sample.prompt, sample.row
    if isinstance(prompt, list) and prompt[0]["role"] == "system" and len(prompt) == 2:
        texts = [each for each in row.values() if isinstance(each, str)]
        if isinstance(row.get("prompt"), str) and prompt[0]["content"] in texts:
            return str(prompt[1]["content"])
    return prompt


def _trl_completion(sample: Sample) -> str | list[dict[str, Any]]:
    if isinstance(_trl_prompt(sample), str):
        return sample.transcript or sample.text
    count = len(sample.prompt)
    rest = sample.messages[count:] if sample.messages[:count] == sample.prompt else []
    return rest or [{"role": "assistant", "content": sample.text}]
