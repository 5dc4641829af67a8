import pytest

from tailrace.engines.conformance.models import END, START, make_tokenizer
from tailrace.models.tokenizer import Tokenizer

USER, ASSISTANT, A, B = 4, 5, 6, 7


def test_a_template_with_its_own_start_token_gets_no_second(tiny):
    tokenizer = Tokenizer(str(tiny()))
    expected = [START, USER, A, B, ASSISTANT]
    assert tokenizer.encode([{"role": "user", "content": "a b"}]) == expected
    assert tokenizer.encode("a b") == expected
    assert tokenizer.encode("<s> user a b assistant") == expected


def test_plain_text_gets_exactly_one_start_token(tiny):
    tokenizer = Tokenizer(str(tiny()), chat=False)
    assert tokenizer.encode("a b") == tokenizer.encode("<s> a b") == [START, A, B]


def test_without_a_template_text_is_plain_and_messages_are_refused(tmp_path):
    make_tokenizer(template=None).save_pretrained(tmp_path)
    tokenizer = Tokenizer(str(tmp_path))
    assert tokenizer.encode("a") == [START, A]
    with pytest.raises(ValueError, match="no chat template"):
        tokenizer.encode([{"role": "user", "content": "a"}])


def test_special_and_unknown_ids_leave_no_text(tiny):
    assert Tokenizer(str(tiny())).decode([A, 39, B, END]) == "a b"
