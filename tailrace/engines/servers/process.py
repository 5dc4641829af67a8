"""Running a server as a child process, possibly in another Python environment."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from shutil import which

import psutil

from tailrace.core.errors import RunError, out_of_memory, shorten
from tailrace.core.plan import LOOPBACK
from tailrace.core.processes import describe_exit, die_with_parent, ended, kill_all, reserve_port
from tailrace.engines.protocol import IF_OUT_OF_MEMORY, EngineSpec

_ENVIRONMENT = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
_ERROR_LINE = re.compile(r"\b(?:\w+(?:Error|Exception)|error): .+")


class ServerProcess:
    """A server that Tailrace starts on a free loopback port, and the cause of its exit."""

    def __init__(self, name: str, spec: EngineSpec) -> None:
        self._name, self._spec = name, spec
        self._reservation = reserve_port(LOOPBACK)
        self.port: int = self._reservation.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self.port}"

    def start(self, arguments: Sequence[str], settings: Mapping[str, str]) -> None:
        spec = self._spec
        python = spec.engine.python or sys.executable
        environment = os.environ | _ENVIRONMENT | dict(settings) | _device_settings(spec)
        environment["TMPDIR"] = spec.scratch
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
        # Without cached bytecode, a start takes several times as long.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        # The servers build kernels with programs from their own environment.
        folder = Path(which(python) or python).parent
        environment["PATH"] = f"{folder}:{environment.get('PATH', os.defpath)}"
        with Path(spec.log).open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [python, "-P", *arguments, *spec.engine.args],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                preexec_fn=partial(die_with_parent, os.getpid()),
            )
        self.pid = self._process.pid
        self._family = {psutil.Process(self.pid)}

    def note_children(self) -> None:
        """Records the server's children for `kill`, since they cannot be found once it has died."""
        if self._process.poll() is None:
            self._family.update(psutil.Process(self.pid).children(recursive=True))

    def failure(self) -> RunError | None:
        """Why the server has ended, if it has."""
        status = self._process.poll()
        if status is None:
            return None
        with Path(self._spec.log).open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - 65_536))
            text = log.read().decode(errors="replace")
        if lack := out_of_memory(text, IF_OUT_OF_MEMORY):
            return ended(status, f"{self._name} {lack} (see {self._spec.log})")
        errors = _ERROR_LINE.findall(
            re.sub(r".*\bWARNING\b.*", "", text)
        )  # Those may quote errors.
        # The last errors in the log only say that a child has failed, and not why.
        causes = [each for each in errors if not re.search("initialization failed|EOFE", each)]
        cause = f"failed: {shorten(causes[-1], 300)}" if causes else describe_exit(status)
        return ended(status, f"{self._name} {cause} (see {self._spec.log})")

    def kill(self) -> None:
        self.note_children()
        kill_all(list(self._family))
        self._process.wait()
        self._reservation.close()


def _device_settings(spec: EngineSpec) -> dict[str, str]:
    if spec.devices == ("cpu",):
        return {
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": str(spec.threads),
            "TORCHDYNAMO_DISABLE": "1",
        }
    numbers = [int(device.removeprefix("cuda:")) for device in spec.devices]
    # Our numbers count the devices that we were ourselves given.
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [given.split(",")[number] if given else str(number) for number in numbers]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}
