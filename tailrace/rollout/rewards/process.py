"""A process of the reward pool: it holds every function of the recipe, and runs one at a time."""

import asyncio
import itertools
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from tailrace.core import usercode
from tailrace.core.config import RewardConfig
from tailrace.core.errors import Failure, InputError, shorten
from tailrace.core.pipes import Pipe
from tailrace.core.processes import die_with_parent
from tailrace.core.records import Score
from tailrace.rollout.rewards.builtin import BUILT_IN, math_score
from tailrace.rollout.rewards.results import failed
from tailrace.rollout.rewards.styles import BATCHED, RewardFunction


class Load(Struct, frozen=True, tag=True):
    config: RewardConfig
    filter: str | None


class Call(Struct, frozen=True, tag=True):
    part: str | None
    """None is the filter, whose one score is 1 for a group that stays."""
    pickled: bytes
    """The samples. Only a pickle keeps every value of a row, and only the parent can write here."""


class Loaded(Struct, frozen=True, tag=True):
    failure: Failure | None = None
    batched: set[str] = set()
    concurrent: set[str] = set()
    """The async parts that take a sample at a time."""


class Returned(Struct, frozen=True, tag=True):
    scores: list[Score]


def _load(config: RewardConfig) -> dict[str, RewardFunction]:
    functions = {}
    for name, part in config.all_parts().items():
        if part.fn == "math":
            math_score("1.0", "1")  # The first call is slow, and would count against a sample.
        if part.fn:
            key = config.key_of(name)
            function = BUILT_IN.get(part.fn) or usercode.load(f"{key}.fn", part.fn, BUILT_IN)
            functions[name] = RewardFunction(key, function, part.args)
    return functions


def _verdict(keep: Callable[..., Any], group: list[dict[str, Any]]) -> Score:
    try:
        result = keep(group)
        if result is None or result not in (True, False):
            return failed(f"it returned {shorten(repr(result), 80)}, not True or False")
    except (Exception, SystemExit) as error:
        return usercode.failure(error)
    return Score(float(result))


def serve(pipe: Pipe[Any]) -> None:
    order: Load = pipe.receive()
    try:
        functions = _load(order.config)
        keep = usercode.load("algorithm.filter", order.filter) if order.filter else bool
    except InputError as error:
        pipe.send(Loaded(Failure.of(error)))
        return
    batched = {name for name, each in functions.items() if each.style in BATCHED}
    pipe.send(
        Loaded(None, batched, {n for n, each in functions.items() if each.is_async} - batched)
    )
    errors = itertools.count()
    # One event loop for all calls, so that an async reward can keep its connections.
    with asyncio.Runner() as runner:
        while True:
            call: Call = pipe.receive()
            values = pickle.loads(call.pickled)
            if call.part is None:
                scores = [_verdict(keep, values)]
            else:
                scores = functions[call.part].score(values, runner)
            for text in {each.traceback for each in scores} - {""}:
                if next(errors) < usercode.MAX_TRACEBACKS:
                    print(text, file=sys.stderr)
            # An alarm that the function left set would strike another sample.
            signal.alarm(0)
            pipe.send(Returned(scores))


if __name__ == "__main__":
    descriptor, parent = map(int, sys.argv[1:])
    die_with_parent(parent)
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    try:
        serve(Pipe(connection, Load | Call))
    except (EOFError, BrokenPipeError):
        sys.exit(0)
