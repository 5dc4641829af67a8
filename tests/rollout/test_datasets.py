import gzip
import json
import zlib
from array import array
from collections import Counter

import pyarrow as pa
import pytest
from pyarrow import parquet

from tailrace.core.errors import InputError
from tailrace.core.recipe.loading import load_recipe
from tailrace.planning.preflight import check_data
from tailrace.rollout.data import tables
from tailrace.rollout.data.dataset import Dataset
from tests.support.plans import plan_for

ROWS = [
    {"prompt": "caf\u00e9\u2028?", "answer": 2**70},
    {"prompt": [{"role": "user", "content": "b"}], "answer": None, "extra": {"x": [1.5]}},
]
VERL = [
    {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "é" * n}],
        "reward_model": {"style": "rule", "ground_truth": str(n)},
        "extra_info": {"index": n, "note": None},
    }
    for n in (1, 3, 2)
]
SHEET = [{"question": 'Is "1; 2",\nor 3?', "answer": 7}, {"question": "b", "answer": -0.5}]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """`read(name, content, **keys of data)`; without content, of what is there."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))

    def dataset(name, content=None, held_out=False, reward="exact", **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = {"train": name, "eval": name if held_out else None} | keys
        tree = {"model": {"name": "a/b"}, "reward": {"fn": reward}, "data": data}
        dataset.recipe = load_recipe(tree, (), tmp_path)
        return Dataset.of(dataset.recipe, "eval" if held_out else None)

    return dataset


def rows_of(dataset):
    return [item.row for item in dataset]


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(read):
    text = "\n" + lines(ROWS).replace("\n", "\r\n  \r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        assert rows_of(read("d", text.encode(encoding))) == ROWS


def test_equal_data_gives_equal_rows_in_every_format(read, tmp_path, monkeypatch):
    parquet.write_table(pa.Table.from_pylist(VERL), tmp_path / "d.parquet", row_group_size=2)
    files = {
        "d.parquet": None,
        "d.jsonl": lines(VERL),
        "lines.json": lines(VERL),
        "d.json": json.dumps(VERL, indent=2),
        "wrapped.json": json.dumps({"data": VERL}),
        "d.jsonl.gz": gzip.compress(lines(VERL).encode()),
    }
    for small in (tables.SMALL_BYTES, 0):
        monkeypatch.setattr(tables, "SMALL_BYTES", small)
        for name, content in files.items():
            data = read(name, content)
            assert rows_of(data) == VERL, name
            assert [(each.answer, each.source) for each in data][1] == ("3", "openai/gsm8k")
            assert data.longest() == [1, 2, 0]
    assert len(list(tables.cache_folder().iterdir())) == 4
    assert rows_of(read("d.json", json.dumps(VERL[:1]))) == VERL[:1]


@pytest.mark.parametrize(
    "content",
    [
        'question,answer\n"Is ""1; 2"",\nor 3?",7\nb,-0.5',
        '\ufeff\r\n Question ;ANSWER;\r\n"Is ""1; 2"",\r\nor 3?";7;\r\n;;\r\n\r\nb;-0.5;\r\n',
        'sep=|\nquestion|answer\n"Is ""1; 2"",\nor 3?"|7\nb|-0.5\n',
        ',question,answer\n0,"Is ""1; 2"",\nor 3?",7\n1,b,-0.5\n',
        'question\tanswer\n"Is ""1; 2"",\nor 3?"\t7\nb\t-0.5\n'.encode("utf-16"),
    ],
)
def test_a_sheet_reads_alike_however_it_was_saved(read, content):
    data = read("d.csv", content)
    assert [{"question": each.prompt, "answer": each.row["answer"]} for each in data] == SHEET


@pytest.mark.parametrize(
    "title",
    ["Sums, part 2\n", "Sums;;\n;;\n", "Question\n\n", "Saved:;today\nBy:;me\n", "# a|b,c\n"],
)
def test_a_title_above_the_header_is_passed_over(read, title):
    data = read("d.csv", f"{title}Question;Final Answer\na;1\nb;2\n")
    assert [(each.prompt, each.answer) for each in data] == [("a", 1), ("b", 2)]
    assert data.place(1).endswith(f"line {3 + title.count(chr(10))} (row 1)")


@pytest.mark.parametrize("rest", ["x,y\nquery,z\nq,1", 'x\n"a\n\nInput\nb"\nc'])
def test_a_row_is_not_taken_for_the_header(read, rest):
    with pytest.raises(InputError, match='no "prompt" column; it has x'):
        read("d.csv", rest)[0]


@pytest.mark.parametrize(
    "cell",
    [
        *("1 250,5", "1\xa0250,5", "1\u202f250,5", "1\u2009250,5", "1'250,5", "1\u2019250,5"),
        *("1.250,5", "+1,5", "\u22121,5", "1,5-", ",5", "1,5E+03", "12,5%", "12,5\xa0%", "1,5 kg"),
        *("1.250,50 €", "€ 12,50", "-R$ 1,50", "CHF 1'250,50", "R 1 250,50", "(1.250,50)", "1.250"),
    ],
)
def test_between_semicolons_a_number_that_has_two_readings_is_refused(read, cell):
    with pytest.raises(InputError, match=r"line 3: the \w+ in .* could mean decimals or thousands"):
        read("d.csv", f"question;answer\na;7\nb;{cell}\n")


@pytest.mark.parametrize(
    ("delimiter", "cells", "answers"),
    [
        (";", ["1 250", "1'250.5", "1.250.000", "\u22125 €"], ["1250", "1250.5", "1250000", "-5"]),
        (";", ["3.142", "0.5"], [3.142, 0.5]),
        (";", ["(1,5)", "1,2,3", "1, 2", "10²"], ["(1,5)", "1,2,3", "1, 2", "10²"]),
        (",", ["$1,250", "($3.50)", "12 %", "\uff11\uff12"], ["1,250", "-3.50", "12%", "12"]),
        (",", ["1,2", "x + 1"], ["1,2", "x + 1"]),
        ("\t", ["1.250,5", "7"], ["1250.5", "7"]),
        ("\t", ["7", "12,5"], "line 3: the comma in 12,5"),
        ("\t", ["1.250", "1.250.000"], "line 2: the dot in 1.250"),
        (",", ["7", "(3400)"], "line 3: the brackets"),
    ],
)
def test_a_reward_that_compares_numbers_gets_them_in_plain_digits(read, delimiter, cells, answers):
    content = f"question{delimiter}answer\n" + "".join(f'q{delimiter}"{c}"\n' for c in cells)
    if isinstance(answers, str):
        with pytest.raises(InputError, match=answers):
            read("d.csv", content, reward="math")
    else:
        assert [each.answer for each in read("d.csv", content, reward="math")] == answers
    assert [str(each.answer) for each in read("d.csv", content)] == cells


def test_a_sheets_fingerprint_is_that_of_its_rows_as_json(read):
    stored = [b'{"prompt": "a", "answer": "1 250", "tools": "[]"}']
    expected = zlib.crc32(array("q", map(zlib.crc32, stored)))
    assert read("d.csv", "prompt;answer;tools\na;1 250;[]", reward="math").fingerprint() == expected


def test_a_row_may_be_as_large_as_a_coding_tasks_tests(read, monkeypatch):
    assert read("d", lines([{"prompt": "a", "tests": "x" * (17 << 20)}]))[0].prompt == "a"
    monkeypatch.setattr("tailrace.rollout.data.tables.MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(InputError, match="line 1: longer than the limit of 1 MiB"):
        read("d")


def test_a_sheets_cells_lose_nothing(read):
    content = (
        """prompt,answer,code,gap\n"[{'role': 'user', 'content': 'a'}]",1.50,007,\n{x},2,8,3"""
    )
    assert [list(row.values()) for row in rows_of(read("d.csv", content))] == [
        [[{"role": "user", "content": "a"}], "1.50", "007", None],
        ["{x}", "2", "8", 3],
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", 'prompt,answer\n"a\nb",1\n\nc, d,2', "line 5: 3 cells under 2 named columns"),
        ("d.csv", "prompt,answer\na", "line 2: 1 cells under 2"),
        ("d.csv", 'prompt,answer\na,1\n"b,2\nc,3', "line 3: broken quotes"),
        ("d.csv", "prompt;answer\na;1,234", "line 2: the comma in 1,234 could mean"),
        ("d.csv", "prompt,prompt\na,b", "two columns are named 'prompt'"),
        ("d.csv", "Prompt,PROMPT\na,b", "several columns could be 'prompt'"),
        ("d.csv", "a,b;c\n1,2;3", "sep=,"),
        ("d.csv", 'prompt,answer\n"a\nb",1\n,2', r"line 4 \(row 1\): the prompt must be text"),
        ("d.csv", b"prompt\ncaf\xe9", "UTF-8"),
        ("d.csv", "prompt\n", "no rows"),
        ("d.csv", "prompt,answer\na,1\nb,2\nTotal,3", "line 4: the last row is a row of totals"),
        ("d.json", '[\n{"prompt": "a"},\n]', "line 3: not JSON"),
        ("d.json", '[{"prompt": "a"}, 3]', r"\(row 1\): a JSON int"),
        ("d.parquet", "version https", "not a Parquet file"),
        ("d.parquet", "PAR1 and no more", "cannot read it as Parquet"),
        ("d.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-9], "ended before"),
        ("d.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("d", "\n", "no rows"),
        ("arithmetics", None, "did you mean arithmetic"),
        ("none*.csv", None, "no such file"),
    ],
)
def test_a_file_that_is_broken_or_ambiguous_is_named(read, name, content, message):
    with pytest.raises(InputError, match=f"{name.replace('*', '.')}.*{message}"):
        list(read(name, content))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'["a"]', "one object a line"),
        (b'{"riddle": "a"}', 'no "prompt" column; it has riddle'),
        (b'{"prompt": null}', "text or a list of messages"),
        (b'{"prompt": [{"role": "user"}]}', "text or a list of messages"),
        (b'{"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}', "not text"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "end with an answer"),
        (b'{"prompt": " "}', "empty"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(read, line, message):
    with pytest.raises(InputError, match=rf"d.jsonl line 3 \(row 1\): .*{message}"):
        list(read("d.jsonl", b'{"prompt": "a"}\n\n' + line))


def test_other_systems_columns_and_named_ones(read):
    asked = [{"role": "user", "content": "q"}]
    rows = [
        {"question": "q", "answer": "1 + 1 = 2\n#### 1,002"},
        {"messages": [asked[0] | {"name": None, "tool_calls": None}], "answer": 2},
        {"prompt": asked, "solution": "#3"},
    ]
    items = [(each.prompt, each.answer) for each in read("d", lines(rows))]
    assert items == [("q", "1,002"), (asked, 2), (asked, "#3")]
    row = lines([{"Problem": "q", "meta": {"gold": 1, "kind": 2}, "answer": 0}])
    named = {"prompt_column": "problem", "answer_column": "meta.gold", "source_column": "meta.kind"}
    (item,) = read("d", row, **named)
    assert (item.prompt, item.answer, item.source) == ("q", 1, "2")
    with pytest.raises(InputError, match="answer_column names; did you mean answer"):
        list(read("d", row, prompt_column="Problem", answer_column="answr"))


def test_a_template_fills_in_columns_and_leaves_latex_and_values_alone(read):
    rows = [{"question": "{answer}?", "answer": 7, "n": 2}, VERL[0] | {"n": 3}]
    template = r"{prompt} In {n} lines, with \boxed{answer} or \boxed{}."
    first, second = read("d", lines(rows), prompt_template=template, system_prompt="Be brief.")
    assert first.prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": r"{answer}? In 2 lines, with \boxed{answer} or \boxed{}."},
    ]
    assert (second.prompt[1]["content"][:12], second.row["prompt"]) == (
        "é In 3 lines",
        VERL[0]["prompt"],
    )
    plain = read("d", prompt_template=r"{n} \boxed{{}}", system_prompt="S", chat=False)
    assert plain[0].prompt == "S\n\n2 \\boxed{}"
    assert read("d", prompt_template=r"\frac{a}{b}\n{n}")[0].prompt == r"\frac{a}{b}\n2"
    with pytest.raises(InputError, match="fills in no column"):
        read("d", prompt_template=r"\textbf{question}")[0]


def test_verls_rows_keep_their_answer_and_their_messages_through_pandas(read, tmp_path):
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    row = {"prompt": messages, "reward_model": {"ground_truth": "So.\n#### 1"}}
    pa.Table.from_pylist([row]).to_pandas().to_csv(tmp_path / "d.csv")
    assert (read("d.csv")[0].prompt, read("d.csv")[0].answer) == (messages, "So.\n#### 1")
    for text in (str(messages), json.dumps(messages, indent=1)):
        assert read("d", lines([{"prompt": text}]))[0].prompt == messages
    with pytest.raises(InputError, match="messages that were saved as text"):
        read("d", lines([{"prompt": str(messages)[:-5]}]))[0]


def test_globs_and_lists_are_read_in_order_and_errors_name_the_file(read):
    for name in ("b.jsonl", "a.jsonl", ".hidden.jsonl"):
        read(name, lines([{"prompt": name}]))
    read("c.csv", "prompt,answer\nc,1\n,2")
    data = read(["*.jsonl", "c.csv"])
    assert [data[n].prompt for n in range(3)] == ["a.jsonl", "b.jsonl", "c"]
    with pytest.raises(InputError, match=r"c.csv line 3 \(row 1\)"):
        data[3]


def test_a_mix_has_its_parts_in_proportion_and_every_row(read):
    read("a", lines({"prompt": f"a{n}"} for n in range(10)))
    read("b", lines({"text": f"b{n}"} for n in range(3)))
    mix = {"x": {"data": "a"}, "y": {"data": "b", "weight": 3, "prompt_column": "text"}}
    counts = Counter((each.source, each.prompt) for each in read(None, mix=mix))
    assert counts == {("x", f"a{n}"): 1 for n in range(10)} | {("y", f"b{n}"): 10 for n in range(3)}
    with pytest.raises(InputError, match="an epoch would have over"):
        read(None, mix=mix | {"x": {"data": "a", "weight": 1e-8}})


def test_a_dataset_laid_out_as_on_the_hub_has_subsets_and_splits(read, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "home/datasets")
    card = "---\nconfigs:\n"
    for subset in ("main", "other"):
        card += f"- config_name: {subset}\n  data_dir: {subset}\n"
        (folder := tmp_path / "repo" / subset).mkdir(parents=True)
        for split in ("train", "test"):
            rows = [{"question": f"{subset} {split}", "mixed": m} for m in ({"a": 1}, {"b": ["x"]})]
            (folder / f"{split}.jsonl").write_text(lines(rows))
    (tmp_path / "repo/README.md").write_text(card + "---\n")
    assert read("repo", subset="other")[0].prompt == "other train"
    assert read("repo", subset="main", split="test")[0].prompt == "main test"
    assert read("repo", subset="main", held_out=True)[1].row["mixed"]["b"] == ["x"]
    assert read("repo", subset="main", held_out=True)[1].prompt == "main test"
    for keys, message in [({}, "other"), ({"subset": "main", "split": "dev"}, "dev")]:
        with pytest.raises(InputError, match=f"data.train: cannot read.*{message}"):
            read("repo", **keys)
    with pytest.raises(InputError, match="the hub did not give some/data"):
        read("some/data")
    with pytest.raises(InputError, match="has no subset or split"):
        read("d", '{"prompt": "a"}', split="test")
    with pytest.raises(InputError, match="has no subset or split"):
        read("arithmetic", split="test")


def test_a_saved_dataset_refuses_a_subset_or_a_split_that_it_lacks(read, tmp_path):
    import datasets

    datasets.Dataset.from_list([{"question": "a"}]).save_to_disk(tmp_path / "saved")
    assert read("saved")[0].prompt == "a"
    for key in ("subset", "split"):
        with pytest.raises(InputError, match=f"was saved without {key}s"):
            read("saved", **{key: "test"})


def test_a_quick_scan_samples_a_large_file_and_a_thorough_one_reads_every_row(read):
    rows = [{"prompt": "a", "answer": 1}] * 5000
    rows[2501] = {"prompt": "a"}
    data = read("d", lines(rows))
    sample = set(data.scan(seconds=0))
    assert {4999} < sample and 2501 not in sample and 500 < len(sample) <= 1000
    with pytest.raises(InputError, match=r"line 2502 \(row 2501\): the reward exact needs"):
        check_data(read.recipe, thorough=True)


def test_a_last_row_one_token_too_long_is_an_error_or_a_counted_skip(tiny, tmp_path):
    # The template adds 3 tokens, the answer takes 16, and the context has 128.
    rows = [{"question": " ".join("a" * n), "answer": 1} for n in (1, 109, 110)]
    (path := tmp_path / "d.jsonl").write_text(lines(rows))
    with pytest.raises(InputError, match=r"line 3 \(row 2\): the prompt is too long: 113 tokens"):
        plan_for(tiny(), data__train=path)
    skipping = {"data__train": path, "data__overlong": "skip"}
    assert plan_for(tiny(), **skipping).warnings[0].startswith("rows to skip: 1,")
    assert plan_for(tiny(), **skipping, data__max_prompt_tokens=4).model.longest == 20
    with pytest.raises(InputError, match="no prompt is short enough"):
        plan_for(tiny(), **skipping, data__max_prompt_tokens=3)


def test_a_file_that_changes_under_a_run_is_not_misread(read, tmp_path):
    data = read("d", '{"prompt": "a"}\n')
    (tmp_path / "d").write_text('{"prompt": "bb"}\n')
    with pytest.raises(InputError, match="changed"):
        data[0]


def test_a_file_that_grows_or_is_replaced_under_a_run_is_read_as_it_was(read, tmp_path):
    data = read("d", '{"prompt": "a"}\n')
    (tmp_path / "d").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    (tmp_path / "new").write_text('{"prompt": "c"}\n')
    (tmp_path / "new").replace(tmp_path / "d")
    assert rows_of(data) == [{"prompt": "a"}]


def test_held_out_sums_are_not_trained_in_either_order(read):
    def pairs(items):
        return [(int(each.prompt.split()[2]), int(each.prompt.split()[4][:-1])) for each in items]

    train, test = read("arithmetic"), read("arithmetic", held_out=True)
    assert sorted(pairs(train) + pairs(test)) == [
        (a, b) for a in range(2, 21) for b in range(2, 21)
    ]
    assert not {frozenset(each) for each in pairs(train)} & {
        frozenset(each) for each in pairs(test)
    }
    assert [int(each.answer) for each in test] == [sum(each) for each in pairs(test)]
    assert list(read("arithmetic:test")) == list(test)
