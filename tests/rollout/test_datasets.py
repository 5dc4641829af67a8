import json

import pytest

from tailrace.core.errors import InputError
from tailrace.rollout.datasets import Dataset

ROWS = [
    {"prompt": "caf\u00e9\u2028?", "answer": 2**70},
    {"prompt": [{"role": "user", "content": "b"}], "answer": None, "extra": {"x": [1.5]}},
]


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(tmp_path):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    (tmp_path / "d").write_text("\r\n  \r\n".join(["", *lines]), encoding="utf-8-sig")
    data = Dataset(str(tmp_path / "d"))
    assert list(data) == [data[0], data[1]] == ROWS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'["a"]', "one object a line"),
        (b'{"query": "a"}', 'no "prompt" column; it has query'),
        (b'{"prompt": null}', "text or a list of messages"),
        (b'{"prompt": [{"role": "user"}]}', "text or a list of messages"),
        (b'{"prompt": [{"role": "User", "content": "a"}]}', 'must be written "user"'),
        (b'{"prompt": " "}', "empty"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, message):
    (tmp_path / "d.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(InputError, match=rf"d.jsonl line 3 \(row 1\): .*{message}"):
        list(Dataset(str(tmp_path / "d.jsonl")))


def test_missing_empty_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="did you mean arithmetic"):
        Dataset(str(tmp_path / "arithmetics"))
    for content, message in ((b"\n", "no rows"), (b"x" * (17 << 20), "16 MiB")):
        (tmp_path / "d").write_bytes(content)
        with pytest.raises(InputError, match=message):
            Dataset(str(tmp_path / "d"))


def test_a_file_that_changes_under_a_run_is_not_misread(tmp_path):
    (tmp_path / "d").write_text('{"prompt": "a"}\n')
    data = Dataset(str(tmp_path / "d"))
    (tmp_path / "d").write_text('{"prompt": "bb"}\n')
    with pytest.raises(InputError, match="changed"):
        data[0]


def test_a_file_that_grows_or_is_replaced_under_a_run_is_read_as_it_was(tmp_path):
    (tmp_path / "d").write_text('{"prompt": "a"}\n')
    data = Dataset(str(tmp_path / "d"))
    (tmp_path / "d").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    (tmp_path / "new").write_text('{"prompt": "c"}\n')
    (tmp_path / "new").replace(tmp_path / "d")
    assert list(data) == [{"prompt": "a"}]


def test_held_out_sums_are_not_trained_in_either_order():
    def pairs(rows):
        return [(int(row["prompt"].split()[2]), int(row["prompt"].split()[4][:-1])) for row in rows]

    train, test = Dataset("arithmetic"), Dataset("arithmetic", "test")
    assert sorted(pairs(train) + pairs(test)) == [
        (a, b) for a in range(2, 21) for b in range(2, 21)
    ]
    assert not {frozenset(each) for each in pairs(train)} & {
        frozenset(each) for each in pairs(test)
    }
    assert [int(row["answer"]) for row in test] == [sum(each) for each in pairs(test)]
    assert list(Dataset("arithmetic:test")) == list(test)
