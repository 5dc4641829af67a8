"""A process of the reward pool: it scores one sample at a time."""

import asyncio
import itertools
import json
import signal
import socket
import sys
import traceback
from pathlib import Path

from msgspec import Struct

from tailrace.core.errors import Failure, InputError, describe
from tailrace.core.pipes import Pipe
from tailrace.core.processes import die_with_parent
from tailrace.core.records import Sample, Score
from tailrace.rollout.rewards import call_reward, load_reward

MAX_TRACEBACKS = 100
"""In the log, which would otherwise grow for as long as some row fails."""
errors = itertools.count()


class Call(Struct, frozen=True):
    text: str
    tokens: list[int]
    finished: bool
    row_json: str
    """JSON keeps what msgpack cannot, such as integers beyond 64 bits."""


class Loaded(Struct, frozen=True, tag=True):
    failure: Failure | None


class Returned(Struct, frozen=True, tag=True):
    score: Score


def _place(error: BaseException) -> str:
    """The innermost line of the user's own code, if the error came from there."""
    libraries = (str(Path(__file__).parent), sys.prefix, sys.base_prefix, "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def serve(name: str, pipe: Pipe[Call]) -> None:
    try:
        function = load_reward(name)
    except InputError as error:
        pipe.send(Loaded(Failure.of(error)))
        return
    pipe.send(Loaded(None))
    # One event loop for all calls, so that an async reward can keep its connections.
    with asyncio.Runner() as runner:
        while True:
            call = pipe.receive()
            sample = Sample(call.text, call.tokens, call.finished, json.loads(call.row_json))
            try:
                score = call_reward(function, sample, runner)
            except (Exception, SystemExit) as error:
                if next(errors) < MAX_TRACEBACKS:
                    traceback.print_exc()
                score = Score(None, failure="error", detail=describe(error) + _place(error))
            # An alarm that the function left set would strike another sample.
            signal.alarm(0)
            pipe.send(Returned(score))


if __name__ == "__main__":
    reward_name, descriptor, parent = sys.argv[1:]
    die_with_parent(int(parent))
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    try:
        serve(reward_name, Pipe(connection, Call))
    except (EOFError, BrokenPipeError):
        sys.exit(0)
