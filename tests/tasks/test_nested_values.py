"""Nested answers, passages and floats give the same rows from every writer."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from datasets import Dataset, Features, List, Value

from cale_bench.api.inputs import parse_question_rows, write_rows_file
from cale_bench.tasks.user.literals import parse_literal
from cale_bench.tasks.user.row_reader import read_user_rows
from cale_bench.utils.errors import BenchError


def build_numpy_frame(records):
    """Nested lists become numpy arrays, as in Dataset.to_pandas() and pd.read_parquet()."""
    return pa.Table.from_pylist(records).to_pandas()


def build_json_frame(records):
    return pd.DataFrame(records).map(lambda value: value if isinstance(value, str) else json.dumps(value))


WRITERS = {
    "python.csv": lambda records, path: pd.DataFrame(records).to_csv(path, index=False),
    "python.xlsx": lambda records, path: pd.DataFrame(records).to_excel(path, index=False),
    "numpy.tsv": lambda records, path: build_numpy_frame(records).to_csv(path, sep="\t"),
    "numpy.xlsx": lambda records, path: build_numpy_frame(records).to_excel(path),
    "json.csv": lambda records, path: build_json_frame(records).to_csv(path),
    "datasets.csv": lambda records, path: Dataset.from_list(records).to_csv(path),
    "native.json": lambda records, path: path.write_text(json.dumps(records)),
    "native.jsonl": lambda records, path: Dataset.from_list(records).to_json(path),
    "native.parquet": lambda records, path: pa.parquet.write_table(pa.Table.from_pylist(records), path),
}
LONG_TEXTS = ['It\'s "quoted", [1] {x} ...\nback\\slash é ' * 3 + "end", "a\tb", "array(['x'])"]


def read_all_formats(records, directory, **column_names):
    """Assert that every writer and every in-memory container gives the same rows, and return them."""
    paths = {}
    for name, write in WRITERS.items():
        write(records, directory / name)
        paths[name] = directory / name
    containers = {
        "dicts": records,
        "numpy frame": build_numpy_frame(records),
        "dataset": Dataset.from_list(records),
        "read_csv": pd.read_csv(paths["datasets.csv"]),
    }
    for name, container in containers.items():
        paths[name] = write_rows_file(container, directory, column_names.values())
    rows = {name: read_user_rows(str(path), column_names) for name, path in paths.items()}
    assert rows == dict.fromkeys(rows, rows["dicts"])
    return rows["dicts"]


def read_csv_column(directory, name, values, **column_names):
    path = directory / "column.csv"
    pd.DataFrame({"question": "Q", "answer": "A", name: pd.Series(values)}).to_csv(path, index=False)
    return read_user_rows(str(path), column_names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("answer", [LONG_TEXTS, ["one"]], [tuple(LONG_TEXTS), ("one",)]),
        ("answers", [["a", None, "b"]], [("a", "b")]),
        ("answers", [{"text": ["a", "b's", "a"], "answer_start": [1, 20, 300]}], [("a", "b's")]),
        ("answer", [[{"text": "a", "answer_start": 0}, {"text": "b", "answer_start": 5}]], [("a", "b")]),
        ("answer", [{"aliases": ["Lutetia", "Paris"], "value": "Paris"}], [("Paris", "Lutetia")]),
        ("answer", [[["a", "b"], ["c"]]], [("a", "b", "c")]),
        ("answers", [[1931.0, 0.1], [7.0]], [("1931", "0.1"), ("7",)]),
        ("answers", [[1, 20], [3]], [("1", "20"), ("3",)]),
    ],
)
def test_nested_answers_are_equal_in_every_format(tmp_path, column, values, expected):
    rows = read_all_formats([{"question": "Q", column: value} for value in values], tmp_path)
    assert [row.answers for row in rows] == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([LONG_TEXTS, ["one"], []], ["\n\n".join(LONG_TEXTS), "one", ""]),
        (
            [[{"title": "T", "text": "a", "score": 0.5}, {"title": "", "text": "b", "score": 1.0}]],
            ["T\na\n\nb"],
        ),
        ([{"title": ["T", "U"], "sentences": [["a.", " b."], ["c."]]}], ["T\na. b.\n\nU\nc."]),
    ],
)
def test_passages_are_joined_in_every_format(tmp_path, values, expected):
    records = [{"question": "Q", "answer": "A", "passages": value} for value in values]
    assert [row.context for row in read_all_formats(records, tmp_path, context="passages")] == expected
    rows = parse_question_rows(build_numpy_frame(records), {"context": "passages"})
    assert [row.context for row in rows] == expected


def test_titled_sentences_are_one_passage_for_each_title(tmp_path):
    rows = read_csv_column(tmp_path, "context", [[["T", ["a.", " b."]], ["U", ["c."]]]])
    assert rows[0].context == "T\na. b.\n\nU\nc."


@pytest.mark.parametrize(
    "value",
    [
        ("a", "b"),
        {"b", "a"},
        list(np.array(["a", "b"])),
        pd.array(["a", "b"]),
        {"text": np.array(["a", "b"])},
    ],
    ids=["tuple", "set", "numpy scalars", "extension array", "unicode dtype"],
)
def test_other_containers_equal_their_repr(tmp_path, value):
    rows = read_csv_column(tmp_path, "answer", [str(value)])
    assert rows[0].answers == ("a", "b")
    assert read_user_rows(str(write_rows_file([{"question": "Q", "answer": value}], tmp_path)), {}) == rows


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("context", ["[1] See the note [2]", "['tis true] he said", "[1]", "(a)", "[...]", "[]"]),
        ("context", ['{"title": "T", "text": "a"}', '[{"name": "Ann", "age": 3}]', '["a", "b"]']),
        ("context", ['[{"author": "Ann", "text": "a"}]']),
        ("context", ["{'name': 'Ann'}", "[1, 2]"]),
        ("answer", ["[1, 2]", "{x}", "Paris", "(1, 2)", "[1, 2, ..., 9]", "[1 2]", "{1, 2}", "[]"]),
        ("answer", ['{"value": 3, "unit": "kg"}']),
        ("answer", ["(1, 2)", "[0, 1]"]),
        ("answers", ["(1931)", "{x}", "(1, 2)"]),
        ("answer", ["1.0", "2.0"]),
        ("answer", ["1931.0", "1.10"]),
        ("answer", ["1931.0", "12.0"]),
        ("context", ['{"contexts": ["a"], "labels": ["b"]}']),
    ],
)
def test_text_that_resembles_a_value_stays_text(tmp_path, column, values):
    rows = read_csv_column(tmp_path, column, values)
    assert [row.context if column == "context" else row.answers[-1] for row in rows] == values


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("answer", [np.array(["a"] * 1001, dtype=object)], "abbreviated"),
        ("answer", [{"text": np.array(["a"] * 1001, dtype=object)}], "abbreviated"),
        ("context", [np.array(["a"] * 1001, dtype=object)], "abbreviated"),
        ("answer", [{"spans": ["a"]}], "neither 'text' nor 'aliases'"),
        ("answer", [{"text": [], "answer_start": []}], "it has no answer"),
        ("answer", ["{'text': ['a', 'b"], "not a JSON list"),
        ("answer", ["[datetime.date(1931, 5, 3)]"], "not a JSON list"),
        ("context", [[{"text": "a", "metadata": pd.Timestamp(0)}]], "cannot be parsed"),
        ("answer", ["Paris", ("a", "b")], "row 3: .* could be a list of answers"),
        ("context", ["Prose.", ["a", "b"]], "row 3: .* could be a list of passages"),
        ("context", [[{"text": "a", "author": "Ann"}]], "'author'"),
        ("answer", ['{"spans": ["Ann"], "types": ["span"]}'], "could be an object that contains answers"),
        ("context", [{"contexts": ["a", "b"], "labels": ["A", "B"]}], "'contexts', 'labels'"),
        ("context", [[{"title": "T", "body": "a"}]], "'title', 'body'"),
    ],
)
def test_lossy_or_ambiguous_cells_are_rejected(tmp_path, column, values, message):
    with pytest.raises(BenchError, match=message):
        read_csv_column(tmp_path, column, values)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("answers", [["Ann", 17]]),
        ("answers", [("Ann", np.int64(17))]),
        ("answers", [["Ann", [17, 20]]]),
        ("context", [["p1", 0.9], ["p2", 0.8]]),
        ("context", [("p1", np.float32(0.9))]),
    ],
)
def test_inner_lists_of_text_and_numbers_are_rejected(tmp_path, column, value):
    message = "inner list that mixes text with the number"
    with pytest.raises(BenchError, match=message):
        read_csv_column(tmp_path, column, [value])
    path = write_rows_file([{"question": "Q", "answer": "A", column: value}], tmp_path)
    with pytest.raises(BenchError, match=message):
        read_user_rows(str(path), {})


def test_nested_json_in_a_jsonl_string_stays_text(tmp_path):
    answer = '{"name": "add", "arguments": [1, 2]}'
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "Q", "answer": answer}))
    assert read_user_rows(str(tmp_path / "q.jsonl"), {})[0].answers == (answer,)


def test_number_lists_in_answer_are_rejected_and_suggested_fixes_work(tmp_path):
    with pytest.raises(BenchError, match=r"dataset\.columns\.answers=answer"):
        read_csv_column(tmp_path, "answer", [[1, 2]])
    assert read_csv_column(tmp_path, "answer", [[1, 2]], answers="answer")[0].answers == ("1", "2")
    assert read_csv_column(tmp_path, "answer", ['["[1, 2]"]'])[0].answers == ("[1, 2]",)


@pytest.mark.parametrize("text", ["[len('a')]", "['a', 'b' 'c']", "['a''b']", "['a'] + ['b']", "[" * 100_000])
def test_expressions_and_malformed_reprs_are_not_literals(text):
    assert parse_literal(text) is None


@pytest.mark.filterwarnings("ignore:Cell contents too long")
def test_cell_truncated_by_xlsx_is_rejected(tmp_path):
    pd.DataFrame([{"question": "Q", "answer": "A", "context": ["x" * 40_000]}]).to_excel(tmp_path / "q.xlsx")
    with pytest.raises(BenchError, match="truncated to 32,767 characters"):
        read_user_rows(str(tmp_path / "q.xlsx"), {})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_have_their_shortest_text(tmp_path, dtype):
    dataset = Dataset.from_dict(
        {"question": ["Q", "R"], "answer": [1931.0, 0.1], "answers": [{"text": [0.3, 1e16]}, None]},
        Features(question=Value("string"), answer=Value(dtype), answers={"text": List(Value(dtype))}),
    )
    dataset.to_parquet(tmp_path / "q.parquet")
    containers = (
        dataset,
        dataset.to_pandas(),
        pd.read_parquet(tmp_path / "q.parquet", dtype_backend="pyarrow"),
    )
    for path in tmp_path / "q.parquet", *(write_rows_file(container, tmp_path) for container in containers):
        answers = [row.answers for row in read_user_rows(str(path), {})]
        assert answers == [("1931", "0.3", "10000000000000000"), ("0.1",)]


@pytest.mark.parametrize(
    ("name", "method"),
    [("q.csv", "to_csv"), ("q.json", "to_json"), ("q.xlsx", "to_excel"), ("q.parquet", "to_parquet")],
)
def test_integer_columns_with_a_missing_value_stay_integers(tmp_path, name, method):
    frame = pd.DataFrame({"question": ["Q", "R"], "answer": [1931, 8], "context": [None, 3]})
    getattr(frame, method)(tmp_path / name)
    for path in tmp_path / name, write_rows_file(frame, tmp_path):
        rows = read_user_rows(str(path), {})
        assert [(row.context, *row.answers) for row in rows] == [("", "1931"), ("3", "8")]
