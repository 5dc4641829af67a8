"""Two hosts on this machine: sets of namespaces, with a cable between them and to nothing else.

Each has its own loopback, name, process ids, shared memory and temporary folder. They share the
rest of the disk, as nodes share storage. No privilege is needed.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.processes import wait_until

ADDRESSES = {"near": "10.77.0.1", "far": "10.77.0.2"}
_BOOT = """
hostname "$1"
mount -t tmpfs shm /dev/shm
mount --bind "$2/$1" "$2/tmp"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
"""


class Host:
    def __init__(self, pair, name):
        self.name, self.address, self._pair = name, ADDRESSES[name], pair
        self.home = pair.folder / name
        self.home.mkdir()
        # Without this file, a Ray head asks the clouds' metadata addresses where it is.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # The network outlasts the host's processes, or its cable would vanish at both ends.
        self.network = pair.hold([*pair.enter, "unshare", "--net"])
        self._network = [*pair.enter, f"--net=/proc/{self.network.pid}/ns/net"]

    def ip(self, *arguments):
        subprocess.run([*self._network, "ip", *arguments], check=True, timeout=60)

    def boot(self):
        spaces = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._power = self._pair.hold(
            [*self._network, *spaces], _BOOT, self.name, self._pair.folder
        )
        (self._init,) = psutil.Process(self._power.pid).children()

    def kill(self):
        """The kernel ends every process of the host with its first."""
        self._init.kill()
        self._power.wait(60)

    def cut(self):
        """Its processes live on, and no packet or reset gets through."""
        self.ip("link", "set", "dev", self.name, "down")

    def reconnect(self):
        self.ip("link", "set", "dev", self.name, "up")

    def shell(self, cwd):
        """What to put before a command to run it on this host."""
        spaces = [f"--{each}" for each in ("user", "net", "uts", "pid", "mount")]
        enter = ["nsenter", f"--target={self._init.pid}", "--preserve-credentials", *spaces]
        variables = {
            "HOME": self.home,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TMPDIR": self._pair.folder / "tmp",
            "RAY_TMPDIR": self._pair.folder / "tmp",
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_AUTH_MODE": "token",
        }
        unset = [f"--unset={name}" for name in os.environ if name.lower().endswith("_proxy")]
        return [
            *enter,
            "env",
            f"--chdir={cwd}",
            *unset,
            *(f"{n}={v}" for n, v in variables.items()),
        ]

    def start(self, command):
        """Its output is added to `log`."""
        with (self.home / "log").open("a") as log:
            arguments = [*self.shell(self.home), *command.split()]
            return subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def run(self, command):
        assert self.start(command).wait(300) == 0, self.log

    @property
    def log(self):
        return (self.home / "log").read_text()

    def roles(self):
        """The names of the roles that run here, such as "trainer"."""
        names = []
        for process in self._init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                names.append(process.name())
        return sorted(each.removeprefix("tr-") for each in names if each.startswith("tr-"))


class TwoHosts:
    def __init__(self):
        # Short, since it holds Unix sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="h", dir="/tmp"))
        self._holders = []

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self.near, self.far

    def __exit__(self, *_):
        for holder in reversed(self._holders):
            holder.kill()
            holder.communicate()
        wait_until(
            lambda: shutil.rmtree(self.folder, ignore_errors=True) or not self.folder.exists()
        )

    def hold(self, command, script="", *arguments):
        """Starts a process that keeps new namespaces alive, at most for as long as this one is."""
        # The shell must stay, since a host's first process has to reap the orphans.
        shell = ["bash", "-ec", f"{script}\necho up; cat; exit", "hold", *arguments]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        holder = subprocess.Popen([*command, *shell], **pipes, stderr=subprocess.STDOUT, text=True)
        self._holders.append(holder)
        if (answer := holder.stdout.readline().strip()) != "up":
            pytest.skip(f"this machine does not allow a user such namespaces: {answer}")
        return holder

    def _build(self):
        if missing := [each for each in ("unshare", "nsenter", "ip") if not shutil.which(each)]:
            pytest.skip(f"two hosts need the program {missing[0]}")
        (self.folder / "tmp").mkdir()
        (self.folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (self.folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
        user = self.hold(["unshare", "--user", "--map-root-user"])
        self.enter = ["nsenter", f"--user=/proc/{user.pid}/ns/user", "--preserve-credentials"]
        self.near, self.far = Host(self, "near"), Host(self, "far")
        peer = ["peer", "name", "far", "netns", str(self.far.network.pid)]
        self.near.ip("link", "add", "name", "near", "type", "veth", *peer)
        for host in (self.near, self.far):
            host.ip("link", "set", "dev", "lo", "up")
            host.ip("address", "add", f"{host.address}/24", "dev", host.name)
            host.reconnect()
            host.boot()
