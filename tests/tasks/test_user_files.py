"""A user's file gives the same rows in every format, and an invalid file gives a specific error."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from cale_bench.api.inputs import write_rows_file
from cale_bench.tasks.user.file_task import UserFile
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, read_stored_cells

ROWS = [
    {"id": "01", "question": "Which agent, {0}?", "context": 'He said "007";\nthen left.', "answer": "007"},
    {"id": "2", "question": "Où? ${x}", "context": "c", "answer": "NA"},
    {"id": "3", "question": "Version?", "context": "", "answer": "1.0"},
]
TABLE = pd.DataFrame(ROWS)
CSV = TABLE.to_csv(index=False)
WRITERS = {
    "plain.csv": lambda path: path.write_text(CSV),
    "excel.CSV": lambda path: path.write_text(CSV, encoding="utf-8-sig", newline="\r\n"),
    "semicolons.csv": lambda path: TABLE.to_csv(path, sep=";", index=False),
    "indexed.csv": lambda path: TABLE.to_csv(path),
    "titled.csv": lambda path: path.write_text(f"Question\n\n{CSV},,,\n\n"),
    "headers.csv": lambda path: TABLE.rename(columns=lambda name: f" {name.title()} ").to_csv(
        path, index=False
    ),
    "quoted title.csv": lambda path: path.write_text(f'"My" quiz, with notes\n{CSV}'),
    "title like a header.csv": lambda path: path.write_text(f"Question, answer and context\n{CSV}"),
    "decomposed.csv": lambda path: path.write_text(unicodedata.normalize("NFD", CSV)),
    "two notes.csv": lambda path: TABLE.assign(Note="a", note="b").to_csv(path, index=False),
    "plain.tsv": lambda path: TABLE.to_csv(path, sep="\t", index=False),
    "plain.xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2, startcol=1),
    "plain.json": lambda path: path.write_text(json.dumps(ROWS, indent=1)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS}, indent=1)),
    "columns.json": lambda path: TABLE.to_json(path),
    "list.jsonl": lambda path: path.write_text(json.dumps(ROWS)),
    "lines.json": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "numbers.jsonl": lambda path: path.write_text("\n\n".join(map(json.dumps, ROWS)).replace('"1.0"', "1.0")),
    "plain.parquet": lambda path: TABLE.to_parquet(path),
}


def load_rows(path, **settings):
    return build_component("dataset", str(path), **settings).load_splits(None).test


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_preserves_cell_text(tmp_path, name):
    WRITERS[name](tmp_path / name)
    cells = [(row.id, row.question, row.context, *row.answers) for row in load_rows(tmp_path / name)]
    assert cells == [tuple(row.values()) for row in ROWS]


def test_mapped_columns_and_lists_of_answers(tmp_path):
    path = tmp_path / "q.csv"
    pd.DataFrame({"My Query": ["q", "q"], "gold": ['["a, b", 7]', ["c", "d's"]], "answer": "draft"}).to_csv(
        path
    )
    rows = load_rows(path, **{"columns.question": "my query", "columns.answers": "gold"})
    assert [row.answers for row in rows] == [("a, b", "7"), ("c", "d's")]
    assert rows[0].group == rows[1].group and rows[0].id != rows[1].id


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"question,answer\nq,a\nr,\n", "row 3: it has no answer"),
        ("a.csv", b"id,question,answer\n1,q,a\n1,r,b\n", "row 3: its id '1' is also that of row 2"),
        ("a.csv", b"query,answer\nq,a\n", "dataset.columns.question="),
        ("a.csv", b"question,gold\nq,a\n", "dataset.columns.answer="),
        ("a.csv", b"question,answer,Answer\nq,a,b\n", "two columns"),
        ("a.csv", b"question,answer\nq,a,b\n", "row 2 has more cells"),
        ("a.csv", b"Title\nquestion,answer\n\nq,a" + b",b" * 30, "row 4.*Quote text"),
        ("a.csv", b'question,answer\nq,"a\nr,b\n', "stray quote"),
        ("a.csv", b'question,answer\nq,a\n"Emma" is by,Austen\nr,b\ns,c', "stray quote.* on line 3"),
        ("a.csv", b"question,answers\nq,[a b]\n", "not a JSON list"),
        ("a.csv", b"question,answer\nq,caf\xe9\n", "line 2: it is not UTF-8"),
        ("a.csv", b"question,answer\n", "no rows"),
        pytest.param("a.csv", b"question,answer\n" + b"q" * 10**6 + b",a\n", "over the limit", id="huge"),
        ("a.jsonl", b'{"question": "q", "answer": "a"}\n{"question": ', "line 2"),
        ("a.jsonl", b'{"query": "q", "answers": ["a"]}', "no question column among: query, answers"),
        ("a.json", b"[1]", "row 1 is not a JSON object"),
        ("a.xlsx", b"text", "could not read"),
        ("a.parquet", b"text", "could not read"),
        ("a.docx", b"", "Save it as"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BenchError, match=message):
        load_rows(tmp_path / name)


def write_answer_cell(directory, value, number_format):
    workbook = Workbook()
    workbook.active.append(["question", "answer"])
    workbook.active.append(["Which?", value])
    workbook.active["B2"].number_format = number_format
    workbook.save(directory / "q.xlsx")
    return directory / "q.xlsx"


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [(7, "General", "7"), (7, "000", "007"), (-7, "00", "-07"), (1, "0.0", "1.0"), (True, "General", "true")],
)
def test_xlsx_value_is_read_as_displayed(tmp_path, value, number_format, expected):
    assert load_rows(write_answer_cell(tmp_path, value, number_format))[0].answers == (expected,)


@pytest.mark.parametrize(
    ("value", "number_format"), [(0.5, "0%"), (1.26, "0.0"), (45000, "d/m/yy"), ("#N/A", "General")]
)
def test_xlsx_value_that_differs_from_its_display_is_rejected(tmp_path, value, number_format):
    with pytest.raises(BenchError, match=r"row 2: its answer .* as text"):
        load_rows(write_answer_cell(tmp_path, value, number_format))


def test_text_that_would_be_lost_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,context,\nq,a,In Paris, France\n")
    pd.DataFrame([{"question": "q", "answer": "a", "context": "=A1"}]).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    for name, message in ("a.csv", "row 2 has more cells"), ("a.xlsx", "row 2: its context is a formula"):
        with pytest.raises(BenchError, match=message):
            UserFile(path=str(tmp_path / name)).load_splits(None)


def test_merged_cell_applies_to_all_its_rows(tmp_path):
    workbook = Workbook()
    for row in ["question", "answer", "context"], ["q", "a", "one_x000D_\ntwo"], ["r", "b"], ["s", "c"]:
        workbook.active.append(row)
    workbook.active.merge_cells("C2:C3")
    workbook.save(tmp_path / "q.xlsx")
    assert [row.context for row in load_rows(tmp_path / "q.xlsx")] == ["one\ntwo", "one\ntwo", ""]


def test_rows_from_memory_keep_their_values(tmp_path):
    def load_cells(rows):
        splits = UserFile(path=str(write_rows_file(rows, tmp_path))).load_splits(None)
        return [(row.context, *row.answers) for row in splits.test]

    records = [
        {" Question": "q", "ANSWERS": np.array([7, 8]), "context": pd.NA},
        {" Question": None, "ANSWERS": float("nan"), "context": " "},
        {" Question": "r", "ANSWERS": (np.float32(0.1), np.True_), "context": "c"},
    ]
    assert load_cells(records) == [("", "7", "8"), ("c", "0.1", "true")]
    assert load_cells(pd.DataFrame({"question": ["q"], "answer": np.float32([0.1])})) == [("", "0.1")]
    with pytest.raises(BenchError, match="row 4: it has no answer"):
        load_cells([*records, {" Question": "s", "ANSWERS": pd.NaT}])


@pytest.mark.slow
def test_truncated_rows_are_all_tested_with_cross_fitting(tiny_cli, tmp_path):
    row_count = 50
    rows = [
        {"Question": f"Where is {index}?", "Answer": "Peru", "Context": f"Town {index} is in Peru. " * 150}
        for index in range(row_count)
    ]
    pd.DataFrame(rows).to_excel(tmp_path / "long.xlsx", index=False)
    result = tiny_cli("dataset=long.xlsx", "method=cale_a", "dataset.max_new_tokens=1", "validation=8")
    record, samples = read_stored_cells(tmp_path / "runs")["cale_a+greedy"]
    folds = record["fit"]["folds"]
    assert len({sample["id"] for sample in samples if sample["truncated"]}) == row_count
    assert all(sample["prompt"].endswith("?\nAnswer:") for sample in samples) and "/100 |" in result.out
    assert sum(len(fold["tested"]) for fold in folds) == row_count
    assert all(fold["ids"] and set(fold["ids"]).isdisjoint(fold["tested"]) for fold in folds)
