import pytest
from transformers import AutoConfig, AutoModelForSequenceClassification

from tailrace.core.recipe.config import RewardPart
from tailrace.core.records import Sample
from tailrace.engines.conformance.bench import make_tokenizer
from tailrace.models.classifier import Classifier
from tailrace.rollout.rewards.stage import exchange_of

SHAPE = {"dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8, "initializer_range": 0.5}


@pytest.fixture
def judge(tmp_path):
    """It reads 16 tokens, the first of which starts the text."""

    def make(template=None):
        config = AutoConfig.for_model(
            "distilbert", vocab_size=40, max_position_embeddings=16, num_labels=1, **SHAPE
        )
        AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
        make_tokenizer(template).save_pretrained(tmp_path)
        classifier = Classifier("reward", RewardPart(model=str(tmp_path)), "cpu")
        return lambda text, **fields: classifier.score(
            [exchange_of(Sample(text, [], True, {}, **fields))]
        )[0]

    return make


def test_an_answer_is_read_whole_or_fails(judge):
    score = judge()
    assert score("1 " * 14, prompt="2 ").extras == {"truncated": 0}
    assert score("1 " * 15, prompt="2 ").extras == {"truncated": 1}
    assert "the answer has 17 of the reward model's tokens" in score("1 " * 16).detail


def test_every_turn_is_read(judge):
    score = judge()
    assert score("3", transcript="1 2 3").reward == score("1 2 3").reward != score("3").reward


def test_a_template_may_not_leave_a_message_out(judge):
    score = judge("{% for m in messages if m.role != 'tool' %}{{ m.content }} {% endfor %}")
    said = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    assert score("2", messages=said).reward is not None
    result = {"role": "tool", "content": "3"}
    assert "leaves out messages of the role tool" in score("2", messages=[*said, result]).detail
    call = said[1] | {"tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    assert "leaves out tool calls" in score("2", messages=[said[0], call]).detail
