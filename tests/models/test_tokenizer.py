import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tailrace.engines.conformance.bench import END, START, make_tokenizer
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


def test_no_form_of_a_start_token_is_doubled(tiny, tmp_path):
    tokenizer = Tokenizer(str(tiny()))
    assert tokenizer.encode("\n<s> user a assistant") == [START, USER, A, ASSISTANT]
    with pytest.raises(ValueError, match="formatted twice"):
        tokenizer.encode([{"role": "user", "content": "<s> a"}])
    # As in GLM, the tokenizer adds a token that it does not call its start token.
    (unnamed := make_tokenizer()).bos_token = None
    unnamed.save_pretrained(tmp_path)
    assert Tokenizer(str(tmp_path), chat=False).encode("<s> a") == [START, A]


def test_a_template_that_takes_arguments_only_as_text_gets_them_so(tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }} {% for c in m.tool_calls or [] %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"
    )
    make_tokenizer(template).save_pretrained(tmp_path)
    call = {"function": {"name": "f", "arguments": {"x": 1}}}
    history = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    formatted = Tokenizer(str(tmp_path)).format([*history, {"role": "tool", "content": "7"}])
    assert formatted.text == ' f{"x": 1}7 '


def test_tools_that_the_template_leaves_out_are_refused(tiny):
    with pytest.raises(ValueError, match="leaves out the tools"):
        Tokenizer(str(tiny())).format("a", [{"function": {"name": "a"}}])


def test_a_long_history_is_rendered_about_once_a_turn(tiny):
    tokenizer, history, calls = Tokenizer(str(tiny())), [], []
    apply = tokenizer.inner.apply_chat_template
    tokenizer.inner.apply_chat_template = lambda *a, **k: calls.append(1) or apply(*a, **k)
    for _ in range(100):
        tokenizer.format([*history, {"role": "user", "content": "a"}])
        history += [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert len(calls) < 115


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
