"""Tasksets of the real verifiers: their tasks, rewards and tools, and all that must stay local."""

import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tailrace.core.errors import FatalError, InputError
from tailrace.rollout.data.dataset import Dataset
from tests.environments.servers import PROGRAMS, assert_trained, losses, outcomes, runner
from tests.support.agents import tool_call
from tests.support.plans import plan_for
from tests.support.processes import addresses, wait_until

pytestmark = pytest.mark.environments


@pytest.fixture(autouse=True)
def hosted(monkeypatch, tmp_path):
    """A socket in the place of Prime's service, to which nothing may connect."""
    monkeypatch.syspath_prepend(PROGRAMS)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{PROGRAMS}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("tailrace.rollout.environments.verifiers.hosted.refusals", [])
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        for name in ("PRIME_INFERENCE_URL", "PRIME_API_BASE_URL", "PRIME_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{decoy.getsockname()[1]}")
        yield
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()


@pytest.fixture
def run(chat_model, tmp_path):
    own = {"verifiers": "sums", "data__train": None}
    return lambda *given, **keys: runner(chat_model, tmp_path)(*given, **own | keys)


@pytest.fixture
def plan(chat_model):
    own = {"agent__verifiers": "sums", "data__train": None, "reward__fn": None}
    return lambda **keys: plan_for(chat_model, **own | keys)


class SaysYes(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        message = {"role": "assistant", "content": "yes"}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        head = {"id": "a", "object": "chat.completion", "created": 0, "model": "other"}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(head | {"choices": choices}).encode())


@pytest.fixture
def other_model():
    with ThreadingHTTPServer(("127.0.0.1", 0), SaysYes) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def with_trait(trait):
    return {"taskset": {"task": {"trait": trait}}}


def test_the_tasks_are_the_rows_and_their_rewards_are_weighted_and_named(run):
    result = run(["It is 7."])
    prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n3 + 4?<|im_end|>\n"
    assert result.texts() == [f"{prompt}<|im_start|>assistant\n", "It is 7.<|im_end|>"]
    score = result.outcome.score
    assert (score.reward, score.extras) == (2, {"right": 1, "extra": 0, "turns": 1})
    assert run(["It is 8."]).outcome.score.reward == 0


def test_the_name_of_the_data_changes_the_taskset_or_takes_a_part_of_it(plan):
    def prompts(name):
        return [each.question for each in Dataset.of(plan(data__eval=name).recipe, "eval")]

    assert prompts("verifiers:first=10,skip=1,rows=2") == ["10 + 5?", "10 + 6?"]
    assert len(prompts("verifiers")) == 8
    assert len(prompts("verifiers:endless=true,rows=20")) == 20


def test_rows_of_the_users_own_become_tasks_and_the_recipe_may_change_a_prompt(run, tmp_path):
    row = {"prompt": "20 + 1?", "answer": 21}
    result = run(["21"], row=row, data__train=tmp_path / "d")
    assert "20 + 1?" in result.texts()[0] and result.outcome.score.reward == 2
    result = run(["7"], data__system_prompt="Think.", data__prompt_template="Q: {prompt}")
    assert "system\nThink.<|im_end|>\n<|im_start|>user\nQ: 3 + 4?<|" in result.texts()[0]
    with pytest.raises(InputError, match=r"line 1.*it is no task of sums: .*answer"):
        run(["21"], row={"answer": "many"}, data__train=tmp_path / "d")


def test_a_tool_server_serves_calls_is_started_again_and_a_limit_leaves_a_score(run, tmp_path):
    calls = [tool_call("calc_add", a=3, b=4), tool_call("calc_crash", mark=f"{tmp_path}/mark")]
    calls += [tool_call("calc_add", a=0, b=0), f"7 {tool_call('calc_add', a=1, b=1)}"]
    result = run(calls, args={"taskset": {"calculator": {"url": None}}}, max_turns=4)
    assert "calc_add calc_crash " in result.texts()[0] and "bash" not in result.texts()[0]
    assert result.observations == ["7", "sound", "Not with 0."]
    (cause,), count = losses(result)
    assert "tool server calc" in cause and count == 1
    assert (result.outcome.stop_reason, result.outcome.score.reward) == ("max_turns", 2)


@pytest.mark.slow
def test_hundreds_of_episodes_at_once_are_all_scored(run):
    assert [each.score.reward for each in outcomes(run(["7"], size=512))] == [2] * 512


def test_an_environment_with_several_attempts_gives_their_mean(run):
    result = run(["7"], args={"id": "best-of-n", "n": 2})
    assert (result.outcome.turns, result.outcome.score.reward) == (2, 2)


def test_a_user_and_a_judge_on_a_server_of_ones_own_are_not_trained(run, other_model):
    client = {"base_url": other_model, "api_key_var": "MY_KEY"}
    task = {
        "judges": [client | {"id": "reference"}],
        "stops": {"end": {"fn": "sums:at_second_turn"}},
    }
    args = {"id": "user-sim", "user": {"client": client}, "taskset": {"task": task}}
    result = run(["Hm.", "7"], args=args)
    assert [each.count("<|im_start|>user\nyes") for each in result.texts()] == [1, 0, 1, 0]
    assert (result.outcome.score.reward, len(result.episode.trajectories)) == (3, 1)
    assert result.outcome.score.extras["reference"] == 1


def test_a_reward_that_raises_fails_the_episode_with_its_cause(run):
    score = run(["7"], args=with_trait("raises")).outcome.score
    assert score.failure and "KeyError: 'no rubric'" in score.detail


def test_what_the_model_wrote_runs_on_this_machine_only_if_that_is_asked_for(run, tmp_path):
    answer, args = f"touch {tmp_path}/ran; echo 5", with_trait("runs_the_answer")
    row = {"row": {"answer": 123456789}, "data__train": tmp_path / "d"}
    assert run([answer], args=args, local_shell=True, **row).outcome.score.reward == 5
    (tmp_path / "ran").unlink()
    with pytest.raises(FatalError, match=r"may hold the model's code; .*agent\.local_shell = true"):
        run([answer], args=args)
    assert not (tmp_path / "ran").exists()


def test_a_judge_or_a_runtime_that_the_code_makes_is_refused_if_it_is_hosted(run):
    import verifiers.v1 as vf

    with pytest.raises(FatalError, match="hosted models; give JudgeConfig a base_url"):
        run(["7"], args=with_trait("makes_a_judge"))
    with pytest.raises(FatalError, match="starts a hosted prime runtime"):
        vf.runtimes.make_runtime(vf.PrimeConfig())


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"agent": {"runtime": {"type": "prime"}}}, "agent.args.agent.runtime is prime, a hosted"),
        ({"agent": {"runtime": {"type": "modal"}}}, "agent.args.agent.runtime is modal, a hosted"),
        ({"agent": {"client": {"type": "eval"}}}, "agent.args.agent.client would call Prime"),
        ({"taskset": {"calculator": {"runtime": {"type": "e2b"}}}}, "calculator.runtime is e2b"),
        ({"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "judges.0 would call Prime"),
        ({"agent": {"harness": {"id": "bash"}}}, "bash of `agent` would run the model's commands"),
        ({"id": "user-sim"}, "its agent `user` must not be trained; set agent.args.user.model"),
        ({"agent": {"model": "openai/gpt"}}, "model is openai/gpt, which is none of the run's"),
        ({"taskset": {"frist": 1}}, "agent.args.taskset.frist: Extra inputs are not permitted"),
    ],
)
def test_a_setting_that_is_hosted_unsafe_or_wrong_is_refused_before_the_run(plan, args, expected):
    with pytest.raises(InputError) as raised:
        plan(agent__args=args)
    assert expected in str(raised.value) and "\n" not in str(raised.value)


def test_a_wrong_id_is_one_line(plan):
    with pytest.raises(InputError, match=r"^agent.verifiers: taskset 'sumz' not found .*install"):
        plan(agent__verifiers="sumz")


def test_a_run_trains_and_evaluates_on_the_tasks_and_talks_only_to_loopback(new_job, chat_model):
    job, seen = new_job(chat_model), set()
    settings = ["data.train=null", "reward.fn=null", "data.eval=verifiers:first=10,rows=2"]
    settings += ["agent.verifiers=sums", "agent.args.taskset.task.trait=varies"]
    job.start(*settings, "train.groups_per_step=2")

    def has_ended():
        seen.update(addresses(job.processes()))
        return job.process.poll() is not None

    wait_until(has_ended, every_s=0.2)
    assert_trained(job.finish(), 4)
    assert seen == {"127.0.0.1"}
    assert {(each["rows"], each["reward_failures"]) for each in job.lines("evals")} == {(2, 0)}


def test_a_reward_that_raises_fails_the_episode_even_after_a_limit(run):
    args = {"taskset": {"task": {"trait": "raises"}, "calculator": {}}}
    outcome = run([tool_call("calc_add", a=3, b=4)] * 2, args=args, max_turns=1).outcome
    assert outcome.score.reward is None and "no rubric" in outcome.score.detail
