"""Catching the signals that ask a command to stop, so that it can write a checkpoint first."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_ECHO_S = 0.3


class Interrupted(KeyboardInterrupt):
    """A signal ended the command."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_status = 128 + number


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yields a list that collects the first stop signal, and each further Ctrl-C."""
    received: list[int] = []
    received_at = 0.0

    def note(number: int, _: object) -> None:
        nonlocal received_at
        # Schedulers and the daemon repeat SIGTERM, which must not cost the checkpoint. `timeout`
        # delivers SIGINT twice at once; a person takes longer.
        if not received or (number == signal.SIGINT and time.monotonic() - received_at > _ECHO_S):
            received.append(number)
            received_at = time.monotonic()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in numbers if is_main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
