"""Starting the servers in `programs/`, and running episodes and jobs against them."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from tailrace.cluster.audit import audit
from tailrace.dataflow import messages as m
from tests.support.agents import Run
from tests.support.processes import free_port, wait_until

PROGRAMS = Path(__file__).parent / "programs"
ROOT = Path(__file__).parents[2]
QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "GRADIO_ANALYTICS_ENABLED": "False"}


class Served:
    """A server of the package `name`, on a port of the loopback address that it keeps."""

    def __init__(self, name, folder, **variables):
        self.port, self.folder, self.process = free_port(), folder, None
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [sys.executable, PROGRAMS / f"{name}_server.py", folder, str(self.port)]
        self._variables = os.environ | QUIET | {"PYTHONPATH": f"{ROOT}/.venv-{name}"} | variables

    def start(self):
        self.process = subprocess.Popen(self._command, env=self._variables)
        wait_until(self._listens, deadline_s=120)
        return self

    def _listens(self):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start_again_when(self, condition):
        def restart():
            wait_until(condition, deadline_s=120)
            self.close()
            self.start()

        (thread := threading.Thread(target=restart, daemon=True)).start()
        return thread

    def has_ended(self):
        return self.process.poll() is not None

    def close(self):
        self.process.kill()
        self.process.wait()


def runner(model, folder):
    """Plays one group with a scripted engine, and with no reward but the environment's."""
    return lambda *given, **keys: Run(model, folder)(*given, **{"reward__fn": None} | keys)


def outcomes(result):
    return [each.outcome for each in result.group.episodes]


def losses(result):
    """The causes for which the group was given back, and the count of the event."""
    causes = [each.detail for each in result.said if isinstance(each, m.Abandon)]
    return causes, sum(each.events.get("server_lost", 0) for each in outcomes(result))


def assert_trained(job, steps):
    """The run passes its audit, no episode failed, and its rewards gave a gradient."""
    result = audit(job.dir)
    assert (result.problems, result.lead.steps) == ([], steps)
    assert all(each["reward"] is not None for each in job.lines("samples"))
    assert any(each["grad_norm"] > 0 for each in job.lines("metrics"))
