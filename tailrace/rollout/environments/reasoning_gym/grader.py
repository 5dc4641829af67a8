"""The program that grades answers within a sandbox. It is run as a script, without Tailrace.

It reads pickled requests from the socket whose number it is given. It answers each with a line:
the score, or "!" and what went wrong. A grader may run the answer as code, so each is graded in a
process of its own, which cannot change how later ones are.
"""

import contextlib
import ctypes
import os
import pickle
import resource
import select
import signal
import sys
from importlib import import_module
from typing import Any

MAX_LINE_BYTES = 500
_SET_DUMPABLE = 4


def serve(channel: int) -> None:
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0, 0, 0, 0)  # No child may trace this process.
    create, tasks = import_module("reasoning_gym").create_dataset, {}
    with open(channel, "rb", closefd=False) as requests:
        while requests.peek(1):
            task, settings, answer, entry, limit_s, megabytes = pickle.load(requests)
            if (key := repr((task, settings))) not in tasks:
                tasks[key] = create(task, **settings)
                with contextlib.suppress(Exception):  # So that its imports are done once.
                    tasks[key].score_answer(entry["answer"], entry)
            line = _in_child(channel, tasks[key], answer, entry, limit_s, megabytes)
            os.write(channel, line.replace(b"\n", b" ") + b"\n")


def _in_child(
    channel: int, task: Any, answer: str, entry: Any, limit_s: float, megabytes: int
) -> bytes:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)
            os.close(channel)
            resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)
            os.write(writing, repr(float(task.score_answer(answer, entry))).encode())
        except BaseException as error:
            os.write(writing, f"!raised {error!r}".encode(errors="replace")[:MAX_LINE_BYTES])
        finally:
            os._exit(0)
    os.close(writing)
    in_time = select.select([reading], [], [], limit_s)[0]
    line = os.read(reading, MAX_LINE_BYTES) if in_time else b"!took over %g s" % limit_s
    os.close(reading)
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return line or b"!ended without a score"


if __name__ == "__main__" and sys.argv[1:]:
    serve(int(sys.argv[1]))
