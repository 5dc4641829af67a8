import os

import numpy as np
import pytest

from tailrace.core.records import Sample
from tailrace.rollout.rewards import math_score
from tailrace.rollout.rewards.builtin import BUILT_IN, answer_problem


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("So 3 + 4 = 7.", "7", 1),
        ("So 3 + 4 = 8.", "7", 0),
        ("It costs $1,200 in all.", 1200, 1),
        ("\\boxed{\\frac{1}{2}}", 0.5, 1),
        ("The answer is $\\sqrt{2}$", "\\sqrt{2}", 1),
        ("The answer is 0.0000001", 1e-7, 1),
        ("It is 2.5", np.float64(2.5), 1),
        ("She has 72 clips.", "48 + 24 = 72 of 96\n#### 72", 1),
        ("x+1", "x+1", 1),
        ("So \\boxed{New York}.", "New York", 1),
        ("\\boxed{on}", "no", 0),
        ("\\boxed{\\text{No}}", "no", 1),
        ("\\boxed{0.0000001}", "0.0000002", 0),
        ("It is 1002", "1.002E+03", 1),
        ("It is -3", "\N{MINUS SIGN}\N{FULLWIDTH DIGIT THREE}", 1),
        ("It is -5", "5", 0),
        ("", "0", 0),
    ],
)
def test_math_compares_values_not_spellings(text, answer, expected):
    assert math_score(text, answer) == expected


@pytest.mark.parametrize("form", ["{}", "${}$", "\\boxed{{{}}}", "The answer is 1 + {}", "#### {}"])
def test_math_does_not_run_an_answer(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    for code in ("__import__('os').mkdir('x')", "open('x', 'w')", "open(chr(120), chr(119))"):
        assert math_score(form.format(code), "123456") == 0
        assert math_score("123456", form.format(code)) == 0
    assert os.listdir(tmp_path) == []  # noqa: PTH208


@pytest.mark.parametrize(
    ("name", "text", "finished", "expected"),
    [
        ("exact", " 12\n", False, 1),
        ("exact", "12.", True, 0),
        ("last_number", "5 + 7 = 12.", True, 1),
        ("last_number", "5 + 7 = 12", False, 0),
        ("last_number", "12 is 5 + 7", True, 0),
        ("last_number", "3,12", True, 1),
        ("last_number", "1,012", True, 0),
        ("last_number", "It is .12", True, 0),
        ("last_number", "It is...12", True, 1),
        ("last_number", "12.5", True, 0),
        ("last_number", "It is 5/12", True, 0),
        ("last_number", "\\frac{5}{12}", True, 0),
        ("last_number", "\\sqrt{12}", True, 0),
        ("last_number", "2^{12}", True, 0),
        ("last_number", "1e12", True, 0),
        ("last_number", "\N{MINUS SIGN}12", True, 0),
        ("last_number", "-$12", True, 0),
        ("last_number", "\\frac{24}{2} = \\boxed{12}", True, 1),
        ("last_number", "twelve", True, 0),
    ],
)
@pytest.mark.parametrize("answer", [12, 12.0, "12"])
def test_the_simple_rewards(name, text, finished, expected, answer):
    assert BUILT_IN[name](Sample(text, [], finished, {}, answer=answer)) == expected


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("<think>15</think>\n12", {}, 1),
        ("<think>It is 12", {}, 0),
        ("12", {"prompt_text": "Q<|assistant|><think>\n"}, 0),
        ("15</think>12", {"prompt_text": "Q<|assistant|><think>\n"}, 1),
        ("12", {"prompt_text": "Q<|assistant|><think>\n\n</think>\n\n"}, 1),
        ("12", {"prompt_text": "Reason after <think>. Q<|assistant|>"}, 1),
        ("12", {"prompt": [{"role": "assistant", "content": "<think>Well,"}]}, 0),
        ("12", {"raw_text": "[THINK]12"}, 0),
        ("1512", {"raw_text": "<think>15</think><|mark|>12"}, 1),
        ("12", {"raw_text": "<|channel|>analysis<|message|>12"}, 0),
    ],
)
def test_reasoning_is_no_answer_whoever_opened_it(name, text, fields, expected):
    assert BUILT_IN[name](Sample(text, [], True, {}, answer="12", **fields)) == expected


@pytest.mark.parametrize(("text", "expected"), [("Then 3 * 4 = 12", 0), ("\\boxed{12}, since", 1)])
def test_math_takes_no_last_expression_from_a_text_that_was_cut_off(text, expected):
    assert BUILT_IN["math"](Sample(text, [], False, {}, answer="12")) == expected


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("answer", [["7", "12"], [7, 12], np.array([7.0, 12.0])])
def test_any_of_a_list_of_answers_is_accepted(name, answer):
    assert answer_problem(name, answer) is None
    scores = [BUILT_IN[name](Sample(t, [], True, {}, answer=answer)) for t in ("7", "12", "8")]
    assert scores == [1, 1, 0]


@pytest.mark.parametrize("answer", [[], [""], ["1", None], [["1"]], {"value": 1}, '[""]'])
def test_a_list_needs_an_answer_in_each_place(answer):
    assert "a list of them" in answer_problem("math", answer)


@pytest.mark.parametrize("answer", ["61_8", "1,2"])
def test_last_number_refuses_what_only_looks_like_a_number(answer):
    assert "needs a number" in answer_problem("last_number", answer)


def test_a_spreadsheets_error_is_no_answer():
    assert "missing value" in answer_problem("math", "#DIV/0!")
