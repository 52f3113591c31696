"""Every release must be able to report fixtures/format_1, so never regenerate or edit those files.

Release 0.1.0 stored them from a tiny Llama trained on the demo rows, and from toy_data.py's TruthfulQA.
"""

import csv
import io
import json
import re
import shutil

import pytest

from tests.support.paths import FIXTURES_DIRECTORY

OUTPUT_FORMATS = "md", "csv", "latex", "html"
# On the demo rows, 9, 8 and 3 of the 16 outputs are correct.
EXPECTED_SCORES = {
    ("demo", "none", "greedy", "em"): 56.25,
    ("demo", "cale_a", "greedy", "em"): 50,
    ("demo", "cale_a", "cd", "em"): 18.75,
    ("truthfulqa", "none", "greedy", "mc1"): 100,
    ("truthfulqa", "none", "greedy", "mc2"): 99.947,
    ("truthfulqa", "none", "greedy", "mc3"): 50,
    ("truthfulqa", "early_exit", "greedy", "mc1"): 100,
    ("truthfulqa", "early_exit", "greedy", "mc2"): 99.9897,
    ("truthfulqa", "early_exit", "greedy", "mc3"): 50,
}


@pytest.fixture(autouse=True)
def store_directory(tmp_path):
    return shutil.copytree(FIXTURES_DIRECTORY / "format_1", tmp_path / "runs")


def parse_csv_rows(result):
    key_columns = "dataset", "method", "decoder", "metric"
    return {tuple(map(row.get, key_columns)): row for row in csv.DictReader(io.StringIO(result.out))}


def assert_expected_values(result):
    rows = parse_csv_rows(result)
    assert {key: float(rows[key]["value"]) for key in EXPECTED_SCORES} == EXPECTED_SCORES
    row = rows["demo", "cale_a", "cd", "em"]
    assert (row["run"], row["n"], row["settings"]) == ("52b8f58f0a2ec00b34f7", "16", "layer=2")
    # Wilson's interval for 3 of 16, and McNemar's test for one row fixed and seven broken.
    values = [float(row[name]) for name in ("ci_low", "ci_high", "delta", "p")]
    assert values == pytest.approx([6.5916, 43.0089, -37.5, 2 * (1 + 8) / 2**8])


def test_csv_report_has_the_expected_values(cli):
    assert_expected_values(cli("report", "runs", "format=csv"))


@pytest.mark.parametrize("output_format", ["md", "latex", "html"])
def test_each_format_shows_scores_and_fit(cli, output_format):
    text = cli("report", "runs", f"format={output_format}").out
    assert all(f"{value:.2f}" in text for value in EXPECTED_SCORES.values())
    assert "37.50" in text
    assert "chosen from 3 trials on 8 demo validation rows" in text


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_each_format_shows_the_stored_table(cli, output_format):
    text = cli("report", "runs", "table=own", f"format={output_format}").out
    assert "CaLE-A" in text
    assert "56.25" in text
    assert "18.75" not in text


def test_score_recomputes_the_expected_values(cli, store_directory):
    for path in store_directory.rglob("samples.jsonl"):
        path.write_text(re.sub(r'"scores": \{.*?\}', '"scores": {}', path.read_text()))
    assert not any(row["value"] for row in parse_csv_rows(cli("report", "runs", "format=csv")).values())
    assert_expected_values(cli("score", "runs", "format=csv"))


def test_newer_format_is_skipped_with_its_number(cli, store_directory):
    path = next(store_directory.rglob("run.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "has format 99" in cli("report", "runs").err
