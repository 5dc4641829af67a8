"""What a program of the `python` tool can reach. The tests set up every target themselves."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path

import msgspec
import pytest

import tailrace
from tailrace.core.recipe.agent import AgentConfig
from tailrace.rollout.agents.python_tool import python_tool

TRIES = """
import os, socket, sys
def can(action):
    try:
        return bool(action()) or True
    except OSError:
        return False
"""
CALLS = """
import asyncio, sys
from tailrace.core.recipe.agent import AgentConfig
from tailrace.rollout.agents.python_tool import python_tool
print(asyncio.run(python_tool(AgentConfig())(sys.argv[1])), end="")
"""
UNSHARES = """
import ctypes, os
from pathlib import Path
user, group = os.geteuid(), os.getegid()
assert not ctypes.CDLL(None).unshare(0x10000000)
for name, text in [("setgroups", "deny"), ("uid_map", f"7 {user} 1"), ("gid_map", f"7 {group} 1")]:
    Path("/proc/self", name).write_text(text)
"""


@pytest.fixture(scope="module")
def python():
    tool = python_tool(AgentConfig())
    return lambda code: asyncio.run(asyncio.wait_for(tool(TRIES + code), 60))


def reached(python, **actions):
    tries = (f"if can(lambda: {code}): print({name!r})" for name, code in actions.items())
    return python("\n".join(tries)).split()


def running(marker):
    def has_it(path):
        try:
            return marker.encode() in path.read_bytes()
        except OSError:
            return False

    return list(filter(has_it, Path("/proc").glob("[0-9]*/cmdline")))


def test_it_reaches_no_listener_of_the_machine(python, tmp_path_factory):
    path, abstract = str(tmp_path_factory.mktemp("s") / "s"), f"\0{secrets.token_hex(8)}"
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        socket.create_server(path, family=socket.AF_UNIX),
        socket.create_server(abstract, family=socket.AF_UNIX),
    ):
        assert not reached(
            python,
            port=f"socket.create_connection({port.getsockname()}, 5)",
            path=f"socket.socket(socket.AF_UNIX).connect({path!r})",
            abstract=f"socket.socket(socket.AF_UNIX).connect({abstract!r})",
        )
    assert python("print(socket.if_nameindex()[0][1], can(socket.socketpair))") == "lo True\n"


def test_it_reaches_no_file_and_no_process_of_the_user(python, tmp_path):
    (secret := tmp_path / "secret").write_text("x")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"A_SECRET": "x"}) as other:
        assert not reached(
            python,
            file=f"open('{secret}')",
            project=f"open('{__file__}')",
            by_proc=f"open('/proc/{other.pid}/root{secret}')",
            environment=f"open('/proc/{other.pid}/environ')",
            signal=f"os.kill({other.pid}, 0)",
        )
    python(f"os.makedirs('{tmp_path}', exist_ok=True); open('{secret}', 'w').write('changed')")
    assert secret.read_text() == "x"


def test_it_has_the_installed_packages_and_processes_of_its_own(python):
    program = """
import multiprocessing, subprocess, numpy
with multiprocessing.Pool(2) as pool:
    print(numpy.sum(pool.map(abs, [-1, 2])), flush=True)
subprocess.run([sys.executable, "-c", "import msgspec; print('child')"])
sys.exit(3)
"""
    assert python(program) == "3\nchild\n\n[the program exited with status 3]"


@pytest.mark.parametrize("is_given_up", [False, True])
def test_nothing_that_it_starts_or_stores_outlasts_a_call(python, is_given_up, tmp_path):
    marker = f"60.{secrets.randbelow(10**12)}"
    program = f"""
import os, subprocess, time
os.makedirs('{tmp_path}', exist_ok=True); open('{tmp_path}/kept', 'w')
nowhere = subprocess.DEVNULL
subprocess.Popen(["sleep", "{marker}"], start_new_session=True, stdout=nowhere, stderr=nowhere)
time.sleep({60 * is_given_up})
"""

    async def call():
        calling = asyncio.create_task(python_tool(AgentConfig())(program))
        deadline = time.monotonic() + 30
        while is_given_up and not running(marker):
            assert time.monotonic() < deadline
            await asyncio.sleep(0.02)
        if is_given_up:
            calling.cancel()
        await asyncio.wait([calling])

    asyncio.run(call())
    deadline = time.monotonic() + 10 * is_given_up
    while running(marker) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert (running(marker), reached(python, kept=f"open('{tmp_path}/kept')")) == ([], [])


def test_an_ordinary_users_project_stays_hidden_though_it_is_the_virtual_environment(tmp_path):
    (real := tmp_path / "my project").mkdir()
    (project := tmp_path / "link").symlink_to(real)
    venv.create(real, symlinks=True)
    (packages,) = project.glob("lib/*/site-packages")
    (packages / "installed.py").write_text("")
    (packages / "others.pth").write_text(f"{Path(msgspec.__file__).parents[1]}\n{project}\n")
    (project / "secret").write_text("x")
    program = f"""{TRIES}
import installed
print(can(lambda: open("{project}/secret")), can(lambda: open(installed.__file__, "w")))
print("A_SECRET" in os.environ)
"""
    as_user = f"{UNSHARES}\nimport sys; os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", as_user, project / "bin/python", "-c", CALLS, program]
    env = os.environ | {"PYTHONPATH": str(Path(tailrace.__file__).parents[1]), "A_SECRET": "x"}
    said = subprocess.check_output(command, cwd=project, env=env, text=True, timeout=120)
    assert said == "False False\nFalse\n"


def test_without_user_namespaces_it_is_refused_unless_the_user_contains_it():
    # The limit holds only within this process's own namespace.
    program = f"""{UNSHARES}
Path("/proc/sys/user/max_user_namespaces").write_text("0")
import asyncio
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.errors import InputError
from tailrace.rollout.agents.loading import load_program
from tailrace.rollout.agents.python_tool import python_tool
try:
    load_program(AgentConfig(tools=("python",)))
except InputError as error:
    print(error)
print(asyncio.run(python_tool(AgentConfig(python_sandbox=False))("print(6 * 7)")), end="")
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    refusal, result = said.splitlines()
    assert ("unshare" in refusal, "agent.python_sandbox = false" in refusal) == (True, True)
    assert result == "42"


def test_a_program_whose_processes_multiply_is_ended(python):
    program = """
import time
for _ in range(100 + 2 * os.cpu_count()):
    os.posix_spawn("/bin/sleep", ["sleep", "30"], {})
time.sleep(30)
"""
    assert "was killed by SIGKILL" in python(program)
