"""Signs of life from a thread, for a role whose main thread may be busy for long."""

import threading
import time
from collections.abc import Callable

from tailrace.core.plan import Launch
from tailrace.dataflow.bus import Link, Peer
from tailrace.dataflow.messages import Working


def start_pulse(
    launch: Launch, peer: Peer, every_s: float, is_due: Callable[[], bool] = lambda: True
) -> None:
    """Sends `Working` as `peer`, which needs a name of its own, until the process ends."""

    def beat() -> None:
        link = Link(launch.address, peer, key=launch.key)
        while True:
            time.sleep(every_s)
            if is_due():
                link.send(Working())

    threading.Thread(target=beat, name="pulse", daemon=True).start()
