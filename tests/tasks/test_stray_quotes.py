"""Stray quotes do not merge rows silently, and valid quoting is accepted."""

import csv

import pandas as pd
import pytest

from cale_bench.tasks.user.row_reader import read_user_rows
from cale_bench.utils.errors import BenchError

HEADER = ("question", "context", "answer")
STRAY_QUOTE_TABLES = {
    "closed two rows later": [
        ("Q1?", '"Hello, he said.', "A1"),
        ("Q2?", "C", "A2"),
        ("Q3?", 'It is 12"', "A3"),
    ],
    "closed in the next row": [("Q1", '"Hello', "A1"), ("Q2", '12"', "1931")],
    "closed in a row with no question mark": [
        ("Q1?", '"Hello', "A1"),
        ("Q2.", '12"', "A2"),
        ("Q3?", "C", "A3"),
    ],
    "around a doubled quote": [("Q1?", '"Hello', "A1"), ("Q2?", 'The "" is', "A2"), ("Q3?", '12"', "A3")],
    "closed in a later column": [('"Q1?', "C", "A1"), ("Q2?", "", '12"')],
    "closed in an earlier column": [("Q1?", "C", '"A1'), ("Q2?", '12"', "A2")],
    "never closed": [("Q1?", '"Hello', "A1"), ("Q2?", "C", "A2")],
    "quoted first word": [("Q1?", '"Yesterday" is a song.', "A1"), ("Q2?", "C", "A2")],
}


def write_unquoted_table(path, table, delimiter):
    path.write_text("".join(delimiter.join(row) + "\n" for row in [HEADER, *table]))
    return path


def read_cells(path):
    return [(row.question, row.context, *row.answers) for row in read_user_rows(str(path), {})]


@pytest.mark.parametrize(
    "table", [*STRAY_QUOTE_TABLES.values(), [("Q1?", '"Hello', '12"')]], ids=[*STRAY_QUOTE_TABLES, "one row"]
)
def test_quotes_in_unquoted_tsv_are_text(tmp_path, caplog, table):
    assert read_cells(write_unquoted_table(tmp_path / "q.tsv", table, "\t")) == table
    assert "quotes are read as text, because line 2" in caplog.text


def test_quotes_in_the_last_tsv_column_are_text(tmp_path):
    (tmp_path / "q.tsv").write_text('question\tanswer\nWho?\t"Heroes\nName it.\t12"\nWho else?\tCy\n')
    assert [row[-1] for row in read_cells(tmp_path / "q.tsv")] == ['"Heroes', '12"', "Cy"]


@pytest.mark.parametrize("delimiter", [",", ";", ", "])
@pytest.mark.parametrize("name", ["closed in a later column", "never closed", "quoted first word"])
def test_invalid_csv_quoting_is_rejected(tmp_path, name, delimiter):
    with pytest.raises(BenchError, match=r"stray quote.* line 2.* as JSONL or XLSX\.$"):
        read_cells(write_unquoted_table(tmp_path / "q.csv", STRAY_QUOTE_TABLES[name], delimiter))


def test_valid_csv_that_may_have_stray_quotes_logs_a_warning(tmp_path, caplog):
    table = [*STRAY_QUOTE_TABLES["closed in the next row"], ("Q3", '"a, b"', "A3")]
    path = write_unquoted_table(tmp_path / "q.csv", table, ",")
    assert read_cells(path) == [("Q1", "Hello,A1\nQ2,12", "1931"), ("Q3", "a, b", "A3")]
    assert "starts on line 2 are read as one row" in caplog.text


def test_stray_quotes_in_tsv_with_short_rows_are_rejected(tmp_path):
    (tmp_path / "q.tsv").write_text('question\tcontext\tanswer\tnote\n"Q1\tC\tA1\nQ2 12"\tC\tA2\n')
    with pytest.raises(BenchError, match=r"stray quote.* line 2"):
        read_cells(tmp_path / "q.tsv")


def test_multiline_row_may_omit_its_last_cell(tmp_path):
    (tmp_path / "q.csv").write_text('question,context,answer,note\nQ,"one\ntwo",A\n')
    assert read_cells(tmp_path / "q.csv") == [("Q", "one\ntwo", "A")]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize(
    "context",
    [
        '"Yesterday" is',
        "a\tb",
        "one\n\ntwo",
        "Well, yes\nno, sir",
        "1,000 m\n2,000 m",
        "def f():\n\treturn",
        "甲赢了,乙输了。\n比赛在北京,很热闹。",
        "x = max(1,2)\nprint(x,3)",
        "name\tscore\nAnn\t3\nBob\t1",
    ],
)
def test_correctly_quoted_cells_are_unchanged(tmp_path, context, delimiter, quoting):
    table = [("Name it.", context, "A")] * 2
    pd.DataFrame(table, columns=HEADER).to_csv(
        tmp_path / "q.csv", sep=delimiter, index=False, quoting=quoting
    )
    assert read_cells(tmp_path / "q.csv") == table
