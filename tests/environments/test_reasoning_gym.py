"""reasoning-gym's tasks as rows, and its graders as the reward."""

import socket

import pytest
from reasoning_gym.factory import DATASETS
from trl.rewards import think_format_reward

from tailrace import Sample
from tailrace.cluster.audit import audit
from tailrace.core.errors import InputError
from tailrace.core.recipe.loading import load_recipe
from tailrace.planning.preflight import check_data
from tailrace.rollout.data.dataset import Dataset
from tailrace.rollout.environments.reasoning_gym.reward import GraderError, TaskReward
from tailrace.rollout.rewards.styles import RewardFunction
from tests.support.agents import make_chat_model

SUMS, QUEENS = "reasoning-gym:chain_sum(max_terms=2, max_digits=4)", "reasoning-gym:n_queens"
COUNTDOWN, LEGS = "reasoning-gym:countdown", "reasoning-gym:leg_counting"


def recipe_of(name, **keys):
    given = {key.replace("__", "."): value for key, value in keys.items()}
    return load_recipe({"model.name": "a/b", "data.train": name} | given)


def answering(name, text):
    item = Dataset.of(recipe_of(name))[0]
    return Sample(text.replace("RIGHT", str(item.answer)), [], True, item.row)


@pytest.fixture(scope="module")
def reward():
    return TaskReward([LEGS, QUEENS, COUNTDOWN], timeout_s=10)


def test_a_task_brings_its_reward_and_instruction_and_holds_out_other_rows():
    recipe = recipe_of(SUMS, data__eval=SUMS)
    train, held_out = Dataset.of(recipe), Dataset.of(recipe, "eval")
    assert (recipe.reward.fn, len(train), len(held_out)) == ("reasoning-gym", 10_000, 200)
    system, question = train[0].prompt
    assert "<answer>" in system["content"] and train[0].source == "chain_sum"
    assert eval(question["content"].rpartition(":")[2].strip(" =")) == int(train[0].answer)
    reseeded = Dataset.of(recipe_of(SUMS.replace(")", ", seed=1)")))
    first, *others = (
        {each[n].question for n in range(200)} for each in (train, held_out, reseeded)
    )
    assert all(len(first & each) < 30 for each in others)  # One-digit sums do repeat.
    own = Dataset.of(recipe_of(SUMS, data__system_prompt="Be brief."))
    assert own[0].prompt[0]["content"] == "Be brief."


@pytest.mark.parametrize(
    ("name", "text", "score"),
    [
        (LEGS, "<answer>0</answer> or <answer> RIGHT </answer>", 1.0),
        (LEGS, "RIGHT", 0.0),
        (LEGS, "<think><answer>RIGHT</answer>", 0.0),
        (QUEENS, "<answer>RIGHT</answer>", 1.0),
        (COUNTDOWN, "<answer>RIGHT</answer>", 1.0),
        (COUNTDOWN, "<answer>1 + 1</answer>", 0.05),
    ],
)
def test_the_last_answer_gets_the_score_of_the_tasks_grader(reward, name, text, score):
    assert reward(answering(name, text)) == score


@pytest.mark.parametrize("name", [QUEENS, COUNTDOWN])
def test_an_answer_that_a_grader_runs_reaches_no_file_and_no_socket(reward, name, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        write = f"open({str(tmp_path / 'written')!r}, 'w')"
        connect = f"__import__('socket').create_connection({server.getsockname()})"
        for code in (write, connect):
            assert reward(answering(name, f"<answer>{code}</answer>")) < 0.1
        assert not (tmp_path / "written").exists()
        with pytest.raises(BlockingIOError):
            server.accept()
    TaskReward([name], 10, sandbox=False)(answering(name, f"<answer>{write}</answer>"))
    assert (tmp_path / "written").exists()


def test_an_answer_that_hangs_or_kills_its_grader_costs_only_itself():
    reward = TaskReward([QUEENS], timeout_s=2)
    for code, cause in [
        ("__import__('time').sleep(99)", "took over 1.6 s"),
        ("__import__('os')._exit(1)", "ended without a score"),
        ("__import__('os').kill(__import__('os').getppid(), 9)", "was killed"),
    ]:
        with pytest.raises(GraderError, match=cause):
            reward(answering(QUEENS, f"<answer>{code}</answer>"))
        assert reward(answering(QUEENS, "<answer>RIGHT</answer>")) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("reasoning-gym:chainsum", "did you mean chain_sum"),
        ("reasoning-gym:chain_sum(terms=2)", "has no terms; it takes min_terms"),
        ("reasoning-gym:chain_sum(min_terms=9, max_terms=2)", "max_terms must be"),
        ("reasoning-gym:chain_sum(size=0)", "size must be a whole number from 1"),
        ("reasoning-gym:chain_sum(size=print(1))", "write it as"),
        (["reasoning-gym:chain_sum", "arithmetic"], "grades only its own tasks"),
    ],
)
def test_a_wrong_task_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        check_data(recipe_of(name), thorough=True)


@pytest.mark.cluster
def test_a_task_trains_and_is_evaluated(new_job, tmp_path):
    job = new_job(make_chat_model(tmp_path / "model"))
    name = "reasoning-gym:n_queens(n=4, max_remove=2)"
    job.recipe.write_text(job.recipe.read_text().replace('reward.fn = "reward.py:varied"\n', ""))
    job.run(f"data.train={name}", f"data.eval={name}", "eval.limit=2", "train.steps=2")
    assert [each["reward_by_source"] for each in job.lines("metrics")] == [{"n_queens": 0.0}] * 2
    assert audit(job.dir).problems == []


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_task_reads_and_is_graded_as_by_its_package():
    names = [f"reasoning-gym:{each}" for each in sorted(DATASETS.keys() - {"composite"})]
    reward = TaskReward(names, timeout_s=60)
    for name in names:
        check_data(recipe_of(name), thorough=True)
        sample = answering(name, "<answer>RIGHT</answer>")
        task = DATASETS[name.partition(":")[2]]
        expected = task[0](task[1](seed=1)).score_answer(
            str(sample.row["answer"]).strip(), sample.row
        )
        assert reward(sample) == expected, name


def test_a_reward_of_trls_gets_messages_and_a_template_gets_the_question():
    item = Dataset.of(recipe_of("reasoning_gym:chain_sum", data__prompt_template="Q: {question}"))[
        0
    ]
    assert item.question == f"Q: {item.row['question']}"
    sample = Sample("<think>a</think>b", [], True, item.row, prompt=item.prompt)
    assert RewardFunction("reward", think_format_reward, {}).score([sample], None)[0].reward == 1
