import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tailrace.engines.conformance.models import END, START, make_tokenizer
from tailrace.models.tokenizer import TextStream, Tokenizer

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


@pytest.mark.parametrize("kind", ["bytes", "words"])
def test_a_stream_of_text_is_the_whole_text_and_decodes_only_what_is_new(tiny, tmp_path, kind):
    if kind == "bytes":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(models.BPE({c: n for n, c in enumerate(alphabet)}, []))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(tmp_path)
    tokenizer, rng = Tokenizer(str(tmp_path if kind == "bytes" else tiny())), random.Random(0)
    ids = tokenizer.ids("7 € 水 🙂 a" * 200) if kind == "bytes" else rng.choices(range(40), k=3000)
    whole, decode, lengths = tokenizer.decode(ids), tokenizer.decode, []
    tokenizer.decode = lambda part: lengths.append(len(part)) or decode(part)
    stream, text, end = TextStream(tokenizer), "", 0
    while end < len(ids):
        end += rng.randint(0, 5)
        text += stream.more(ids[:end])
        assert whole.startswith(text)
    assert text == whole
    assert max(lengths) < 100
    calls = len(lengths)
    assert (stream.more(ids), len(lengths)) == ("", calls)
