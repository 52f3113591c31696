"""Unused columns that change the task: a second gold answer, or choices."""

import pandas as pd
import pytest

from cale_bench.api.inputs import write_rows_file
from cale_bench.tasks.user.row_reader import read_user_rows
from cale_bench.utils.errors import BenchError


@pytest.fixture(params=["csv", "parquet", "objects"])
def answer_reader(request, tmp_path):
    """A function that writes one row with extra `columns`, reads it back and returns its answers."""

    def read_answers(columns, **column_names):
        frame = pd.DataFrame([{"question": "Q", "answer": "Oslo", **columns}])
        path = tmp_path / f"q.{request.param}"
        if request.param == "objects":
            path = write_rows_file(frame, tmp_path, column_names.values())
        else:
            getattr(frame, f"to_{request.param}")(path, index=False)
        return read_user_rows(str(path), column_names)[0].answers

    return read_answers


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ground_truth", "Lima"),
        ("ground_truths", ["Lima"]),
        ("reference", "Lima"),
        ("gold", "Lima"),
        ("goldAnswer", "Lima"),
        ("Expected Answer", "Lima"),
    ],
)
def test_second_gold_column_is_rejected_until_one_is_mapped(answer_reader, name, value):
    setting = name.lower().replace(" ", "_")
    with pytest.raises(BenchError, match=f"'answer' and '{setting}'.*answer={setting} or .*answer=answer"):
        answer_reader({name: value})
    assert answer_reader({name: value}, answer=setting) == ("Lima",)
    assert answer_reader({name: value}, answer="answer") == ("Oslo",)


@pytest.mark.parametrize(
    "columns",
    [
        {"ground_truth": "oslo "},
        {"ground_truths": ["Oslo"]},
        {"reference": None, "choices": []},
        {"label": "geography", "reference_url": "wiki/Oslo"},
        {"a": 1, "b": 2},
        {"option_1": "x"},
        {"candidates": ["Oslo is in Norway.", "Lima is in Peru."]},
        {"answer2": "Christiania", "answer3": "Kristiania"},
    ],
)
def test_unrelated_columns_are_accepted(answer_reader, columns):
    assert answer_reader(columns) == ("Oslo",)


@pytest.mark.parametrize("operands", [{"op1": 2, "op2": 4}, {"a": 1, "b": 2, "c": 3}])
def test_operands_are_not_choices(answer_reader, operands):
    assert answer_reader({**operands, "answer": 6}) == ("6",)


def test_one_answer_that_equals_an_operand_is_not_a_selection(tmp_path):
    (tmp_path / "q.csv").write_text("question,a,b,answer\n5+0?,5,0,5\n5+4?,5,4,9\n")
    assert [row.answers for row in read_user_rows(str(tmp_path / "q.csv"), {})] == [("5",), ("9",)]


def test_empty_answer_does_not_hide_second_gold_column(answer_reader):
    with pytest.raises(BenchError, match="'answer' and 'ground_truth'"):
        answer_reader({"answer": "", "ground_truth": "Lima"})


def test_column_with_a_role_is_not_checked(answer_reader):
    assert answer_reader({"reference": "It is in Oslo."}, context="reference") == ("Oslo",)


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["Lima", "Oslo"], "answer": 1},
        {"choices": {"label": ["A", "B"], "text": ["Lima", "Oslo"]}},
        {"Options": "Lima | Oslo"},
        {"A": "w", "B": "x", "C": "y", "D": "Oslo"},
        {"A": "x", "B": "y", "answer": "B"},
        {"option_a": "x", "option_b": "y"},
        {"choice1": "x", "choice2": "y"},
        {"choices": ["x", "y"]},
        {"ans0": "x", "ans1": "y", "ans2": "z", "answer": 1},
        {"answer0": "x", "answer1": "y", "answer2": "z", "answer": 1.0},
        {"alternatives": ["x", "y"], "answer": 1},
        {"opa": "x", "opb": "y", "answer": "(b)"},
        {"candidates": ["Lima", "Oslo"]},
        {"candidates": "Lima | Oslo"},
    ],
)
def test_choices_are_rejected(answer_reader, columns):
    for column_names in {}, {"answer": "answer"}:
        with pytest.raises(BenchError, match=r"multiple choice is not supported.* delete"):
            answer_reader(columns, **column_names)
