"""The control endpoint, through which `scale`, `join` and `drain` reach a run from any host."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import zmq

from tailrace.cluster.launch.launcher import new_incarnation
from tailrace.core.errors import InputError, RunError
from tailrace.core.plan import ControlEndpoint
from tailrace.core.processes import reserve_port
from tailrace.core.rundir import RunDir, write_private
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer
from tailrace.dataflow.wire import WireError


class JoinKey(msgspec.Struct, frozen=True):
    """`join.key`: the endpoint's address, and the public key that a client must know."""

    address: str
    key: str


@contextmanager
def open_control_endpoint(run_dir: RunDir, listen: str) -> Iterator[ControlEndpoint]:
    """Reserves the endpoint's port and writes `join.key`. A resumed run keeps its key pair."""
    host, _, port = listen.rpartition(":")
    try:
        reservation = reserve_port(host, int(port))
    except (OSError, OverflowError) as error:
        raise InputError(f"cluster.listen={listen}: {getattr(error, 'strerror', error)}") from None
    with reservation:
        bound, number = reservation.getsockname()
        stored = run_dir.path / ".secret"
        if not stored.exists():
            write_private(stored, zmq.curve_keypair()[1])
        secret = stored.read_bytes()
        name = socket.gethostname() if bound == "0.0.0.0" else bound
        key = JoinKey(f"tcp://{name}:{number}", zmq.curve_public(secret).decode())
        write_private(run_dir.key, msgspec.json.encode(key))
        try:
            yield ControlEndpoint(f"tcp://{bound}:{number}", secret.decode())
        finally:
            run_dir.key.unlink(missing_ok=True)


class ControlClient:
    """Sends requests to a run's coordinator, and reconnects when that is restarted."""

    def __init__(self, path: str | Path) -> None:
        """`path` is a run directory, or a copy of its key file."""
        given = Path(path).expanduser()
        self._path = RunDir(given).key if given.is_dir() else given
        self.key = self._read_key()
        self._link: Link | None = None

    @property
    def run_has_ended(self) -> bool:
        """Whether the key file is gone. A copy of the file cannot tell."""
        return not self._path.exists()

    def ask(self, message: m.Message, timeout_s: float = 2.0) -> m.Message | None:
        """The coordinator's answer, or None if there is none in time."""
        if self._link is None:
            if not self.run_has_ended:
                self.key = self._read_key()
            peer = Peer("command", 0, new_incarnation())
            self._link = Link(self.key.address, peer, key=self.key.key)
        try:
            self._link.send(message)
            if self._link.ready(timeout_s):
                return self._link.receive(timeout_s)
        except WireError as error:
            raise InputError(f"{self._path}: {error}") from None
        except RunError:
            pass  # A new coordinator does not know this link.
        self.close()
        return None

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _read_key(self) -> JoinKey:
        try:
            with self._path.open("rb") as file:
                key = msgspec.json.decode(file.read(4096), type=JoinKey)
        except FileNotFoundError:
            raise InputError(f"{self._path}: no such file; is the run under way?") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            key = JoinKey("", "")
        if len(key.key) != 40 or not key.address.startswith("tcp://"):
            raise InputError(f"{self._path} is not a key file; give a run directory or join.key")
        return key
