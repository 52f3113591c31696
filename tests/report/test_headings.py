"""The tables of one report have distinct headings, and an outdated table or figure shows a warning."""

import csv
import io
import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from cale_bench.report.comparison import compare_runs
from cale_bench.report.headings import get_comparison_headings
from cale_bench.store.run import BASELINE_CELL_NAME, Run, find_runs
from tests.support.paths import FIXTURES_DIRECTORY

FORMAT_1_DIRECTORY = FIXTURES_DIRECTORY / "format_1"
TITLE = "tiny on demo (float32, no chat template, model.dtype=float32, seed=1)"
OLD_TIMESTAMP = "2027-01-08 09:05:33 UTC"
NEW_TIMESTAMP = "2027-02-01 10:00:00 UTC"
HEADING_PATTERNS = {"md": r"## (.*)", "latex": r"\\caption\{(.*)\}", "html": r'<h2 id="table-\d+">(.*)</h2>'}
TABLE_YAML = "title: Quiz\ndataset: quiz.csv\nrows: [{label: Plain}]\ncolumns: [{label: EM, metric: em}]\n"


@pytest.fixture
def quiz_cli(cli, tiny_model_directory, tmp_path):
    shutil.copytree(tiny_model_directory, tmp_path / "model")
    (tmp_path / "quiz.csv").write_text("question,answer\nWhere?,Oslo\nWho?,Ada\n")
    (tmp_path / "quiz.yaml").write_text(TABLE_YAML)
    return lambda *settings: cli("model=./model", "dataset.max_new_tokens=1", "out=runs", *settings)


def retrain_model(directory):
    path = directory / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path, {"format": "pt"})


def read_headings(cli, *settings):
    """Return the Markdown headings, except those of cost tables. Assert that no format repeats a heading."""
    headings = {
        output_format: re.findall(pattern, cli("report", "runs", f"format={output_format}", *settings).out)
        for output_format, pattern in HEADING_PATTERNS.items()
    }
    for texts in headings.values():
        assert len(set(texts)) == len(texts) == len(headings["md"])
    score_headings = [text for text in headings["md"] if not text.endswith(": cost")]
    rows = csv.DictReader(io.StringIO(cli("report", "runs", "format=csv", *settings).out))
    assert len({row["heading"] for row in rows}) == len(score_headings)
    return score_headings


def read_revisions(tmp_path):
    return {run.record.config.model.revision[:8] for run in find_runs(tmp_path / "runs")}


@pytest.mark.slow
def test_retrained_model_headings_show_revisions(quiz_cli, cli, tmp_path):
    quiz_cli("dataset=quiz.csv")
    (title,) = read_headings(cli)
    assert title.endswith("dataset.max_new_tokens=1)")
    retrain_model(tmp_path / "model")
    quiz_cli("dataset=quiz.csv")
    pattern = re.escape(title) + r": model revision (\w{8}), [\d-]+ [\d:]+ UTC"
    assert {re.fullmatch(pattern, text)[1] for text in read_headings(cli)} == read_revisions(tmp_path)


@pytest.mark.slow
def test_headings_show_row_counts_and_digests(quiz_cli, cli, tmp_path):
    quiz_cli("dataset=quiz.csv")
    quiz_cli("dataset=quiz.csv", "limit=1")
    (tmp_path / "quiz.csv").write_text("question,answer\nWhere?,Lima\nWho?,Ada\n")
    quiz_cli("dataset=quiz.csv")
    details = sorted(text.partition("): ")[2].rpartition(", ")[0] for text in read_headings(cli))
    assert [re.sub(r"\w{8}$", "X", text) for text in details] == ["1 row", *["2 rows, row digest X"] * 2]
    assert details[1] != details[2]


@pytest.mark.parametrize(
    ("dataset_settings", "release", "old_details", "new_details"),
    [
        ({"length": "free"}, "0.1.0", "dataset.length=gold, ", "dataset.length=free, "),
        ({"group_by": "question", "system": None}, "0.1.0", "", "dataset.group_by=question, "),
        ({}, "0.2.0", "cale-bench 0.1.0, ", "cale-bench 0.2.0, "),
        ({}, "0.1.0", "comparison 11a2e9d7, ", "comparison ffffffff, "),
    ],
)
def test_headings_distinguish_runs_of_different_releases(dataset_settings, release, old_details, new_details):
    old_run = Run.from_directory(FORMAT_1_DIRECTORY / "tiny/demo/cale_a+greedy-0f74ceb46e")
    new_run = Run.from_directory(old_run.directory)
    new_run.record.id = "e" * 20
    new_run.record.comparison = "f" * 20
    new_run.record.created = "2027-02-01T10:00:00+00:00"
    new_run.record.config.dataset.raw_json.update(dataset_settings)
    new_run.record.versions.cale_bench = release
    assert get_comparison_headings(compare_runs([old_run], BASELINE_CELL_NAME)) == [TITLE]
    assert get_comparison_headings(compare_runs([old_run, new_run], BASELINE_CELL_NAME)) == [
        f"{TITLE}: {old_details}{OLD_TIMESTAMP}",
        f"{TITLE}: {new_details}{NEW_TIMESTAMP}",
    ]


@pytest.mark.slow
def test_builds_of_one_table_have_distinct_headings(quiz_cli, cli, tmp_path):
    quiz_cli("table=quiz.yaml")
    assert read_table_headings(cli) == ["Quiz"]
    quiz_cli("table=quiz.yaml", "limit=1")
    assert read_table_headings(cli) == ["Quiz: 1 row, limit=1", "Quiz: 2 rows"]
    shutil.copytree(tmp_path / "runs/tables", tmp_path / "runs/copy/tables")
    assert len(read_headings(cli, "table=quiz")) == 4


def read_table_headings(cli):
    return sorted(re.sub(r", [^,]* UTC$", "", text) for text in read_headings(cli, "table=quiz"))


@pytest.mark.slow
def test_table_warns_of_changed_weights_until_rebuilt(quiz_cli, cli, tmp_path):
    def render_table_report(output_format="md"):
        return cli("report", "runs", "table=quiz", f"format={output_format}").out

    quiz_cli("table=quiz.yaml")
    (old_revision,) = read_revisions(tmp_path)
    warning = f"Outdated: this shows revision {old_revision} of ./model"
    assert "Outdated" not in render_table_report()
    retrain_model(tmp_path / "model")
    for output_format in "md", "latex", "html", "csv":
        assert f"{warning}, and its directory now holds" in render_table_report(output_format)
    quiz_cli("dataset=quiz.csv")
    (tmp_path / "model").rename(tmp_path / "moved")
    set_creation_time(tmp_path, old_revision, "2000-01-01T00:00:00+00:00")
    assert f"{warning}, and a later run used" in render_table_report()
    (tmp_path / "moved").rename(tmp_path / "model")
    quiz_cli("table=quiz.yaml")
    (row,) = csv.DictReader(io.StringIO(render_table_report("csv")))
    assert "Outdated" not in row["note"]
    assert not row["model_revision"].startswith(old_revision)


def set_creation_time(tmp_path, revision, timestamp):
    """`created` has a resolution of a second, which does not order the runs of one test."""
    for run in find_runs(tmp_path / "runs"):
        if run.record.config.model.revision.startswith(revision):
            (run.directory / "run.json").write_text(json.dumps(run.record.to_json() | {"created": timestamp}))


@pytest.mark.slow
def test_table_warns_of_changed_rows(quiz_cli, cli, tmp_path):
    quiz_cli("table=quiz.yaml")
    (tmp_path / "quiz.csv").write_text("question,answer\nWhere?,Lima\n")
    quiz_cli("dataset=quiz.csv")
    assert "Outdated: 1 of this table's 1 cells were run again" in cli("report", "runs", "table=quiz").out


@pytest.mark.slow
def test_figure_warns_of_changed_weights(quiz_cli, cli, tmp_path):
    quiz_cli("figure=cale_fig3", "dataset=demo", "limit=2")
    assert "Outdated" not in cli("report", "runs", "format=html").out
    retrain_model(tmp_path / "model")
    assert "<figcaption>Outdated: this shows revision" in cli("report", "runs", "format=html").out
