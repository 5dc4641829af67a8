"""Episodes on real OpenEnv servers, of each of the three kinds."""

import asyncio
import json
import os
import re
import signal

import pytest
from msgspec.structs import replace

from tailrace.core.errors import InputError
from tailrace.core.plan import RunPlan
from tailrace.rollout.environments import server as servers
from tailrace.rollout.episodes import EpisodeRunner
from tailrace.rollout.evaluation import Evaluation
from tailrace.rollout.images import Images
from tests.environments.servers import Served, assert_trained, losses, outcomes, runner
from tests.support.agents import Speaker, tool_call
from tests.support.plans import plan_for
from tests.support.processes import free_port
from tests.support.runs import slow

pytestmark = pytest.mark.environments


@pytest.fixture
def run(chat_model, tmp_path):
    return runner(chat_model, tmp_path)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    server = Served("openenv", tmp_path_factory.mktemp("openenv")).start()
    yield server.url
    server.close()


def asked(outcome):
    messages = json.loads(outcome.readable.data)["messages"]
    return [each["content"] for each in messages if each["role"] == "user"]


def test_a_group_gets_one_task_and_its_episodes_do_not_see_each_others_steps(run, url):
    given = {"row": {"topic": "sums"}, "args": {"level": 2}, "run__record_samples": True}
    result = run(["<think>Hm.</think> a", "bb", "ccc"], size=3, openenv=f"{url}/many", **given)
    (first, *later), *others = map(asked, outcomes(result))
    assert re.fullmatch(r"3 \+ 4\?\n\nTask \d+ on sums, level 2\.", first)
    assert later == ["Step 1.", "Step 2."] and others == [[first, *later]] * 2
    assert [each.score.reward for each in outcomes(result)] == [pytest.approx(0.6)] * 3
    assert (result.outcome.stop_reason, result.line["info"]["steps"]) == ("stop", 3)


def test_a_structured_action_is_a_tool_whose_wrong_call_gives_a_message(run, url):
    calls = [tool_call("step", direction=each, steps=n) for n, each in enumerate(["up", "right"])]
    result = run([*calls, tool_call("step", direction="right", steps=2)], openenv=f"{url}/line")
    assert "step <|im_end|>" in result.texts()[0] and '{"position": 0' in result.texts()[0]
    wrong = "Error: direction: Input should be 'left' or 'right'"
    assert result.observations == [wrong, '{"position": 1, "goal": 3}']
    assert (result.outcome.score.reward, result.outcome.stop_reason) == (1, "stop")


def test_beside_the_recipes_tools_a_text_action_is_a_tool_too(run, url):
    calls = [tool_call("add", a=3, b=4), tool_call("step", message="seven"), "."]
    result = run(calls, openenv=f"{url}/many", tools=["add"])
    assert (result.observations, result.outcome.score.reward) == (["7", "Step 1."], 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["one", "many"])
def test_hundreds_of_episodes_at_once_all_finish(run, url, path):
    result = run(["a", "b", "c"], size=512, openenv=f"{url}/{path}")
    assert {(e.stop_reason, e.turns) for e in outcomes(result)} == {("stop", 3)}


def test_an_environments_mcp_tools_are_called_by_name(run, url):
    calls = [tool_call("buy", item=each) for each in ("tea", "moon", "milk")]
    result = run(calls, openenv=f"{url}/shop", data__train=None, train__steps=1)
    assert "buy <|im_end|>\n<|im_start|>user\nBuy two things.<|im_end|>" in result.texts()[0]
    bought, refused = result.observations
    assert bought == "You have 1." and re.fullmatch("Error: .*sold out", refused)
    assert (result.outcome.score.reward, result.outcome.events["tool_error"]) == (1, 1)


def test_episodes_wait_for_the_only_session_without_using_their_time(run, url):
    result = run(["slow"] * 3, size=10, openenv=f"{url}/one", timeout_s=1.5, server_timeout_s=1.5)
    assert {(e.stop_reason, e.turns) for e in outcomes(result)} == {("stop", 3)}
    assert losses(result) == ([], 0)


def test_several_servers_share_the_episodes(run, url):
    urls, kept = f"{url}/one, {url}/other", {"run__record_samples": True}
    result = run(["slow"] * 3, size=4, openenv=urls, **kept)
    places = {json.loads(each.readable.data)["info"]["place"] for each in outcomes(result)}
    assert places == {"one", "other"}


def test_a_step_that_raises_gives_a_message_and_one_that_hangs_fails_the_episode(run, url):
    result = run(["raise", "abc", "hang"], openenv=f"{url}/many", tool_timeout_s=1)
    assert asked(result.outcome)[1:] == ["Error: not a move", "Step 1."]
    assert result.outcome.events == {"tool_error": 1, "tool_timeout": 1}
    assert "longer than agent.tool_timeout_s" in result.outcome.score.detail


def test_a_reset_that_raises_fails_the_episode_with_its_cause(run, url):
    score = run(["a"], openenv=f"{url}/many", row={"topic": "broken"}).outcome.score
    assert score.failure and "the environment's reset failed: 'no such topic'" in score.detail


@pytest.mark.parametrize("name", ["SIGKILL", slow("SIGSTOP")])
def test_the_episodes_of_a_lost_server_are_played_again_from_their_tokens(
    run, new_server, monkeypatch, capfd, name
):
    monkeypatch.setattr(servers, "PROBE_S", 2)
    server = new_server("openenv")
    restart = server.start_again_when(lambda: "was lost" in capfd.readouterr().err)
    result = run(["a", name, "b"], openenv=f"{server.url}/one", tool_timeout_s=2, timeout_s=5)
    restart.join()
    (cause,), count = losses(result)
    assert cause.startswith(f"agent.openenv: {server.url}/one was lost") and count == 1
    assert result.outcome.score.reward == pytest.approx(0.9)
    assert result.engine.made == len(f"a{name}b") + 3  # With three ends, and no token twice.


@pytest.mark.slow
def test_an_evaluation_plays_a_row_again_that_lost_its_server(chat_model, new_server, tmp_path):
    server, engine = new_server("openenv"), Speaker(chat_model, ["SIGKILL", "a", "b"])
    restart = server.start_again_when(server.has_ended)
    keys = {"data__eval": "arithmetic", "eval__limit": 1, "reward__fn": None}
    plan = plan_for(chat_model, agent__openenv=f"{server.url}/many", **keys)

    class Unchanging:
        async def generate(self, request):
            async for each in engine.generate(request):
                yield replace(each, version=0)

    async def evaluate():
        runner = EpisodeRunner(RunPlan.of(plan), None, Images(str(tmp_path)))
        await runner.start()
        try:
            return await Evaluation(plan, plan.evals[0], runner, {"policy": Unchanging()}).run(0, 1)
        finally:
            await runner.close()

    metrics = asyncio.run(evaluate()).metrics
    restart.join()
    assert (metrics.reward_mean, metrics.events) == (pytest.approx(0.9), {"server_lost": 1})


@pytest.mark.slow
def test_one_of_several_servers_may_stay_away(run, new_server):
    servers = [new_server("openenv") for _ in range(2)]
    urls = " ".join(f"{each.url}/many" for each in servers)
    result = run(["SIGKILL", "a", "b"], openenv=urls, server_timeout_s=3)
    assert result.outcome.score.reward == pytest.approx(0.9)
    assert sum(each.has_ended() for each in servers) == 1


def test_what_cannot_work_is_one_line(chat_model, url):
    for given, expected in [
        (f"http://127.0.0.1:{free_port()}", "cannot be reached: .*Connect call failed"),
        (f"{url}/nothing", "cannot be reached: .*404"),
        ("openenv/echo_env", "is not a URL such as"),
        (f"{url}/one {url}/line", f"{url}/line takes other actions than {url}/one"),
    ]:
        with pytest.raises(InputError, match=f"^agent.openenv: .*{expected}"):
            plan_for(chat_model, agent__openenv=given)


def test_a_run_without_data_trains_across_a_kill_of_its_worker(new_job, chat_model, url):
    job = new_job(chat_model)
    unset = ["data.train=null", "reward.fn=null", "train.steps=6", "train.groups_per_step=2"]
    job.start(*unset, f"agent.openenv={url}/one").wait_for_step(1)
    os.kill(job.pid("rollout"), signal.SIGKILL)
    assert_trained(job.finish(), 6)
    assert job.lines("restarts")[0]["role"] == "rollout 0"


@pytest.mark.slow
def test_a_run_outlasts_a_short_outage_and_ends_at_a_long_one(new_job, chat_model, new_server):
    job, server = new_job(chat_model), new_server("openenv")
    settings = ["data.train=null", "reward.fn=null", "train.steps=100000"]
    settings += ["rollout.max_drops_in_a_row=1", "agent.server_timeout_s=30"]
    job.start(*settings, f"agent.openenv={server.url}/many").wait_for_step(2)
    server.close()
    server.start()
    job.wait_for_step(job.step() + 8)
    server.close()
    assert "has served no episode for 30 s (agent.server_timeout_s)" in job.finish(1).err
    assert any(each["events"].get("server_lost") for each in job.lines("metrics"))
    assert all(each["reward"] is not None for each in job.lines("samples"))
