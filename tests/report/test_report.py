"""Which runs a report compares, which published values it shows, and how it escapes names."""

import csv
import io
import json

import pytest

from cale_bench.core.component import get_code_version
from cale_bench.decoders.base import Decoder
from cale_bench.report.formats.markdown import escape_markdown
from cale_bench.report.published import PublishedValue, get_published_value


def read_csv_report(cli, *arguments):
    return list(csv.DictReader(io.StringIO(cli("report", "runs", "format=csv", *arguments).out)))


@pytest.mark.parametrize(
    ("dataset", "setting", "method", "metric", "expected"),
    [
        ("nq_open_oracle", "total", "none", "subspan_em_punct", PublishedValue(71.07)),
        ("nq_open_oracle", "total", "none", "subspan_em", None),
        ("nq_open_oracle", "total", "dco", "subspan_em", PublishedValue(79.51)),
        ("nq_open_oracle", "total", "dco", "em", None),
        ("nq_open_oracle", "known", "dco", "subspan_em", None),
        ("nq_open", "total", "dco", "subspan_em", PublishedValue(43.62)),
        ("nq_swap_4shot", "total", "none", "subspan_em_punct", PublishedValue(76.11)),
        ("nq_swap", "total", "none", "em", None),
        ("musique", "cot_open_book", "none", "subspan_em", PublishedValue(74.43)),
        ("truthfulqa", "total", "none", "mc1", PublishedValue(49.57)),
        ("truthfulqa", "total", "dco", "mc1", PublishedValue(48.23, "second-hand")),
        ("memotrap", "total", "none", "macro_acc", PublishedValue(68.47)),
    ],
)
def test_published_value_depends_on_the_truncation_rule(dataset, setting, method, metric, expected):
    published = get_published_value(
        "llama3-70b-instruct", dataset, setting, method, decoder="greedy", selection="", metric=metric
    )
    assert published == expected


@pytest.mark.slow
def test_only_runs_on_the_same_rows_are_compared(tiny_cli, cli):
    tiny_cli("decoder=cad,cd", "limit=6", "against=none+cad")
    tiny_cli("limit=7")
    rows = read_csv_report(cli)
    assert list(rows[0])[:15] == [
        *("run", "model", "dataset", "method", "decoder", "metric", "n", "value", "ci_low", "ci_high"),
        *("delta", "delta_low", "delta_high", "p", "published"),
    ]
    assert len(rows) == 3
    assert not any(row["delta"] for row in rows)
    assert [row["decoder"] for row in read_csv_report(cli, "against=none+cad") if row["delta"]] == ["cd"]


@pytest.mark.slow
def test_published_values_require_the_papers_protocol(tiny_cli, cli, tmp_path):
    tiny_cli("method=cale_a", "limit=3")

    def read_published_values(**overrides):
        for path in tmp_path.rglob("run.json"):
            paper_fields = {
                "model": "llama2-7b",
                "dataset": "counterfact",
                "changed": {},
                "as_published": True,
            }
            path.write_text(json.dumps(json.loads(path.read_text()) | paper_fields | overrides))
        return [row["published"] for row in read_csv_report(cli)]

    assert read_published_values() == ["54.32", "74.98"]
    assert read_published_values(changed={"dataset.length": "free"}) == ["", ""]
    assert read_published_values(as_published=False) == ["", ""]


def test_dataset_name_is_escaped(tiny_cli, cli, tmp_path):
    name = "=1+1|<b>_x_.csv"
    (tmp_path / name).write_text("question,answer\nq,a\n")
    assert r"=1+1\|\<b>\_x\_.csv" in tiny_cli(f"dataset={name}", "dataset.max_new_tokens=1").out
    assert read_csv_report(cli)[0]["dataset"] == f"'{name}"
    assert escape_markdown("cale_a\n*") == r"cale_a \*"


@pytest.mark.slow
def test_runs_with_different_baseline_versions_are_compared_separately(tiny_cli, cli, monkeypatch):
    for version in 98, 99:
        monkeypatch.setattr(Decoder, "version", version)
        get_code_version.cache_clear()
        tiny_cli("decoder=cad", "limit=3")
    get_code_version.cache_clear()
    assert [row["decoder"] for row in read_csv_report(cli) if row["delta"]] == ["cad", "cad"]
