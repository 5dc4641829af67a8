"""The tools of real MCP servers, over stdio and over HTTP."""

import json
import re
import subprocess
import sys

import psutil
import pytest

from tailrace.core.errors import FatalError, InputError
from tailrace.rollout.environments import server as servers
from tests.environments.servers import (
    PROGRAMS,
    ROOT,
    Served,
    assert_trained,
    losses,
    outcomes,
    runner,
)
from tests.support import vision
from tests.support.agents import tool_call
from tests.support.plans import plan_for
from tests.support.processes import free_port, wait_until
from tests.support.runs import slow

pytestmark = pytest.mark.environments
OLD_SERVER = """
from mcp.server.fastmcp import FastMCP

server = FastMCP("old")

@server.tool()
def add(a: int, b: int) -> int:
    return a + b

server.run()
"""
AGENT = """
async def solve(episode):
    call = {"function": {"name": "add", "arguments": {"a": episode.row["number"], "b": 100}}}
    total = (await episode.call(call))["content"]
    assert int(total) == episode.row["number"] + 100
    await episode.generate([{"role": "user", "content": total}])
"""


@pytest.fixture
def run(chat_model, tmp_path):
    return lambda *given, **keys: runner(chat_model, tmp_path)(*given, reward__fn="length", **keys)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    server = Served("mcp", tmp_path_factory.mktemp("mcp"), TOKEN="open-sesame").start()
    yield f"http://:open-sesame@127.0.0.1:{server.port}/mcp"
    server.close()


def command(folder):
    return f"PYTHONPATH=${{PYTHONPATH}} {sys.executable} {PROGRAMS}/mcp_server.py {folder}"


def alive(folder):
    pids = set(map(int, (folder / "pids").read_text().split()))
    found = (each for each in psutil.process_iter(["status"]) if each.pid in pids)
    return [each for each in found if each.info["status"] != psutil.STATUS_ZOMBIE]


def test_the_tools_of_every_page_join_the_recipes_and_give_text_or_structure(run, url):
    calls = tool_call("add", a=3, b=4) + tool_call("structured")
    result = run([calls, "7"], mcp=[url], tools=["nap"])
    assert "nap add structured picture fails hangs variables faulty " in result.texts()[0]
    assert result.observations == ["7", '{"celsius": 21}']
    assert result.outcome.events == {"tool_call": 2}


def test_a_tool_that_fails_or_never_returns_gives_a_message_and_the_episode_goes_on(run, url):
    calls = [tool_call("fails"), tool_call("hangs"), tool_call("add", a=1)]
    calls += [tool_call("add", a=1, b="x"), tool_call("add", a=1, b=1)]
    result = run([*calls, "2"], mcp=[url], tool_timeout_s=1.5)
    failed, hung, incomplete, raised, sound = result.observations
    assert (failed, hung, sound) == ("Error: no such city", "Error: hangs took over 1.5 s", "2")
    assert incomplete == "Error: add: missing a required argument: 'b'"
    assert raised.startswith("Error: ")
    counts = {"tool_call": 5, "tool_error": 2, "tool_timeout": 1, "bad_tool_call": 1}
    assert (result.outcome.events, result.outcome.stop_reason) == (counts, "stop")


@pytest.mark.slow
def test_hundreds_of_episodes_share_a_connection(run, url):
    result = run([tool_call("add", a=3, b=4), "7"], size=512, mcp=[url])
    assert all(set(each.events) <= {"tool_call", "tool_queued"} for each in outcomes(result))
    assert {(each.stop_reason, each.turns) for each in outcomes(result)} == {("stop", 2)}


def test_an_image_reaches_a_vision_model(url, tmp_path):
    model = vision.build(tmp_path / "model", "qwen2_5_vl")
    result = runner(model, tmp_path)(
        [tool_call("picture"), "Red."], {"end": 0}, mcp=[url], reward__fn="length"
    )
    assert re.search(r"A flag:<\|vision_start\|>(<\|image_pad\|>){2,}", result.last_prompt)


def test_a_command_gets_only_the_variables_that_it_names_and_starts_again(
    run, tmp_path, monkeypatch
):
    monkeypatch.setenv("TEST_SECRET", "the-runs-own")
    monkeypatch.setenv("TEST_SHARED", "asked for")
    calls = [tool_call("variables"), tool_call("faulty", signal="SIGKILL"), "."]
    result = run(calls, mcp=[f"TEST_GIVEN=${{TEST_SHARED}} {command(tmp_path)}"])
    assert result.observations == [json.dumps({"TEST_GIVEN": "asked for"}), "sound"]
    (cause,), count = losses(result)
    assert cause.endswith("was lost: it closed the connection") and count == 1
    assert "tool_error" not in result.outcome.events and not alive(tmp_path)


@pytest.mark.slow
def test_a_command_that_hangs_is_replaced(run, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "PROBE_S", 2)
    calls = [tool_call("faulty", signal="SIGSTOP"), "."]
    result = run(calls, mcp=[command(tmp_path)], tool_timeout_s=2)
    (cause,), count = losses(result)
    assert cause.endswith("was lost: it does not answer") and count == 1
    assert result.observations == ["sound"] and not alive(tmp_path)


@pytest.mark.parametrize("name", ["SIGKILL", slow("SIGSTOP")])
def test_episodes_wait_out_an_outage_without_using_their_time(
    run, new_server, monkeypatch, capfd, name
):
    monkeypatch.setattr(servers, "PROBE_S", 2)
    server = new_server("mcp")
    restart = server.start_again_when(lambda: "was lost" in capfd.readouterr().err)
    limits = {"tool_timeout_s": 2, "timeout_s": 1 if name == "SIGKILL" else 5}
    calls = [tool_call("faulty", signal=name), "."]
    result = run(calls, mcp=[f"{server.url}/mcp"], size=3, **limits)
    restart.join()
    assert {(e.stop_reason, e.score.failure) for e in outcomes(result)} == {("stop", None)}
    assert result.observations == ["sound"] and losses(result)[1] >= 1


@pytest.mark.slow
def test_a_server_of_the_protocols_first_version_works_too(run, tmp_path):
    (tmp_path / "old.py").write_text(OLD_SERVER)
    line = f"PYTHONPATH={ROOT}/.venv-openenv {sys.executable} {tmp_path}/old.py"
    calls = [tool_call("add", a=3, b=4), tool_call("add", a=3, b="x"), "7"]
    sound, wrong = run(calls, mcp=[line]).observations
    assert sound == "7" and wrong.startswith("Error: ") and "valid integer" in wrong


@pytest.mark.slow
def test_a_lasting_outage_ends_the_run_with_its_cause(run, new_server):
    url = f"{new_server('mcp').url}/mcp"
    with pytest.raises(FatalError, match=rf"{url} has served no episode for 1 s .*ConnectError"):
        run([tool_call("faulty", signal="SIGKILL")], mcp=[url], server_timeout_s=1)


def test_what_cannot_work_is_one_line_without_its_credentials(chat_model, url):
    crash = f"{sys.executable} -c 'import lacking' --api-key hunter2-hunter2"
    for targets, expected in [
        ([f"http://me:hunter2@127.0.0.1:{free_port()}/?key=hunter2"], "cannot be reached: Conn"),
        ([url.replace("open-sesame", "hunter2")], "cannot be reached"),
        ([crash], "cannot be reached: ModuleNotFoundError: No module named 'lacking'"),
        (["no-such-program --token=hunter2"], "nor a command that is found"),
        (["python ${NOT_SET}"], "names ${NOT_SET}, which is not set"),
        ([url, url], "agent.mcp has two named add"),
    ]:
        with pytest.raises(InputError) as raised:
            plan_for(chat_model, agent__mcp=targets)
        text = str(raised.value)
        assert expected in text and "hunter2" not in text and "\n" not in text


def test_a_server_that_ignores_its_input_dies_with_its_worker(tmp_path):
    sleeper = f"sh -c 'sleep 1000 & echo $! $$ > {tmp_path}/pids; wait'"
    start = "import asyncio, sys; from tailrace.core.recipe.config import AgentConfig as C;"
    start += "from tailrace.rollout.environments.mcp import McpServer as S;"
    start += "asyncio.run(S(sys.argv[1], C()).open())"
    worker = subprocess.Popen([sys.executable, "-c", start, sleeper])
    try:
        wait_until(lambda: (tmp_path / "pids").exists() and len(alive(tmp_path)) == 2)
    finally:
        worker.kill()
        worker.wait()
    wait_until(lambda: not alive(tmp_path), deadline_s=30)


def test_a_run_trains_with_a_server_beside_its_recipe_and_keeps_its_key(new_job, chat_model):
    job = new_job(chat_model)
    (job.folder / "agent.py").write_text(AGENT)
    (job.folder / "server.py").write_text((PROGRAMS / "mcp_server.py").read_text())
    line = f"PYTHONPATH=${{PYTHONPATH}} {sys.executable} server.py {job.folder} --token hunter2"
    with job.recipe.open("a") as recipe:
        recipe.write(f'agent.fn = "agent.py:solve"\nagent.mcp = ["{line}"]\n')
    job.run("train.steps=2", "train.groups_per_step=2")
    assert_trained(job, 2)
    assert sum(each["events"]["tool_call"] for each in job.lines("metrics")) == 16
    written = [each.read_bytes() for each in job.dir.rglob("*") if each.is_file()]
    assert not any(b"hunter2" in each for each in written) and "hunter2" not in job.out + job.err
    assert not alive(job.folder)
