"""Tests of scripts/study.py, and that the documentation quotes the results that it wrote."""

import csv
import re

import pytest
import study
from claims import model_study
from claims.summary import format_difference, read_findings, render_claims_page
from claims.verdicts import EQUIVALENT_WITHIN_2, IMPROVEMENT, NON_INFERIOR_WITHIN_5, Difference

from cale_bench.store.run import find_runs
from tests.support import replay_reference
from tests.support.paths import REPOSITORY_ROOT

RESULTS_DIRECTORY = REPOSITORY_ROOT / "results"
HOLDS = "holds"
REJECTED = "does not hold"
INCONCLUSIVE = "too few rows to tell"


@pytest.mark.parametrize(
    ("low", "high", "expected_verdicts"),
    [
        (0.1, 1, [HOLDS, HOLDS, HOLDS]),
        (-1, 1.9, [REJECTED, HOLDS, HOLDS]),
        (1, 4, [HOLDS, HOLDS, INCONCLUSIVE]),
        (2.1, 4, [HOLDS, HOLDS, REJECTED]),
        (-6, 2.1, [INCONCLUSIVE, INCONCLUSIVE, INCONCLUSIVE]),
        (-9, -5.1, [REJECTED, REJECTED, REJECTED]),
    ],
)
def test_verdict_depends_on_confidence_interval(low, high, expected_verdicts):
    difference = Difference((low + high) / 2, low, high, rows=400)
    criteria = IMPROVEMENT, NON_INFERIOR_WITHIN_5, EQUIVALENT_WITHIN_2
    assert [criterion.get_verdict(difference) for criterion in criteria] == expected_verdicts


def test_independent_errors_add_in_quadrature():
    assert Difference(10, 7, 13, 30).subtract_independent(Difference(4, 0, 8, 20)) == Difference(6, 1, 11, 50)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.slow
def test_step_findings_match_its_cells_and_rerun_is_skipped(tmp_path, data_dir, record_calls):
    settings = study.DEFAULT_SETTINGS | {"limit": "40", "validation": "4", "data_dir": str(data_dir)}
    step = study.STEPS["gpt2_greedy"]._replace(settings=settings)
    study.run_step("small", step, tmp_path)
    gains = {
        row["subset"]: float(row["delta"])
        for row in read_csv_rows(tmp_path / "cells/small.csv")
        if row["method"] == "cale_a" and "unsupervised" not in row["settings"]
    }
    values = {
        finding["comparison"]: float(finding["value"]) for finding in read_findings(tmp_path / "claims")
    }
    assert values["CaLE-A - unmodified"] == gains["total"] != 0
    assert values["CaLE-A's gain on Unknown - on Known"] == pytest.approx(gains["unknown"] - gains["known"])

    gpt2_study = study.create_model_study(step.model, settings, tmp_path)
    curves = {}
    for split in "validation", "test":
        gpt2_study.build_outputs(f"figure=cale_fig2 split={split}")
        curves[split] = [
            float(row["value"]) for row in read_csv_rows(tmp_path / "figures/cale_fig2_gpt2.csv")
        ]
    best_block = max(range(11), key=lambda block: curves["validation"][block])
    expected_peak_height = curves["test"][best_block] - curves["test"][-1]
    assert values["best earlier block - last block, in nats"] == pytest.approx(expected_peak_height, abs=1e-4)

    commands = record_calls(model_study, "main")
    study.run_step("small", step, tmp_path)
    assert not commands


@pytest.mark.slow
def test_replay_detects_output_that_differs_from_reference(cli, tmp_path):
    cli("model=gpt2", "model.dtype=float32", "dataset=demo", "method=cale_a", "method.layer=9", "limit=2")
    (run,) = (run for run in find_runs(tmp_path / "results/runs") if run.record.method == "cale_a")
    assert replay_reference.main(2, run.directory) == 0
    run.samples_path.write_text(re.sub(r'"tokens": ?\[\d+', '"tokens": [7', run.samples_path.read_text()))
    assert replay_reference.main(2, run.directory) == 1


def test_results_pages_match_stored_findings():
    claims_directory = RESULTS_DIRECTORY / "claims"
    assert {path.stem for path in (RESULTS_DIRECTORY / "cells").iterdir()} == set(study.STEPS)
    assert (RESULTS_DIRECTORY / "claims.md").read_text() == render_claims_page(claims_directory)
    stored_findings = {
        (format_difference(finding), finding["verdict"]) for finding in read_findings(claims_directory)
    }
    results_page = (RESULTS_DIRECTORY / "README.md").read_text()
    quoted_findings = re.findall(r"([+-][\d.]+ \[.+?\]) \*(.+?)\*", results_page)
    assert quoted_findings and set(quoted_findings) <= stored_findings


def test_readme_table_matches_stored_table():
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    readme_table = re.search(r"^\| +\| gpt2 Total.*?\n\n", readme, re.MULTILINE | re.DOTALL)[0]
    stored_table = (RESULTS_DIRECTORY / "tables/cale1_gpt2.md").read_text()
    assert set(readme_table.splitlines()) <= set(stored_table.splitlines())
