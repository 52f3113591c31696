"""Renders tables, figures and the samples of each score as one HTML file. See docs/reports.md."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby

from jinja2 import Environment, StrictUndefined, Template

from cale_bench.report.comparison import MetricResult
from cale_bench.report.formats.html.compression import compress_runs
from cale_bench.report.formats.html.details import (
    format_result_details,
    format_run_label,
    get_run_notes,
    get_run_settings,
)
from cale_bench.report.formatted_table import SIGNIFICANCE_MARKER, FormattedTable, TableColumn
from cale_bench.store.run import Run

SCRIPT_FILES = ("samples.js", "cards.js", "viewer.js")  # concatenated in this order into one module


@dataclass(frozen=True)
class FigureImage:
    name: str
    caption: str
    png: bytes


def render_html(tables: Sequence[FormattedTable], images: Sequence[FigureImage]) -> str:
    """Return the document, which must be written as UTF-8. The samples of each scored run are read once."""
    results = _list_results(tables)
    runs = _list_distinct_runs(results)
    scored_runs = _list_distinct_runs([result for result in results if result.score])
    run_indices = {run.directory: index for index, run in enumerate(runs)}
    style = _read_asset("page.css")
    script = "\n".join(map(_read_asset, SCRIPT_FILES))
    html = _load_template().render(
        tables=tables,
        images=images,
        runs=runs,
        get_run_index=lambda run: run_indices[run.directory],
        compressed_runs=zip(scored_runs, compress_runs(scored_runs), strict=True),
        significance_marker=SIGNIFICANCE_MARKER,
        style=style,
        script=script,
        content_security_policy=_build_content_security_policy(style, script),
    )
    return html.encode(errors="backslashreplace").decode()  # UTF-8 cannot encode a lone surrogate


def _load_template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        encode_base64=_encode_base64,
        get_column_groups=_get_column_groups,
        format_result_details=format_result_details,
        format_run_label=format_run_label,
        get_run_notes=get_run_notes,
        get_run_settings=get_run_settings,
    )
    return environment.from_string(_read_asset("page.html"))


def _list_results(tables: Sequence[FormattedTable]) -> list[MetricResult]:
    rows = (row for table in tables for section in table.sections for row in section.rows)
    return [entry.result for row in rows for entry in row if entry.result]


def _list_distinct_runs(results: list[MetricResult]) -> list[Run]:
    """Return the runs of `results` and their baseline runs, without duplicates."""
    runs = {run.directory: run for result in results for run in (result.baseline, result.run) if run}
    return list(runs.values())


def _get_column_groups(columns: list[TableColumn]) -> list[tuple[str, list[TableColumn]]]:
    return [
        (group, list(group_columns)) for group, group_columns in groupby(columns, lambda column: column.group)
    ]


def _build_content_security_policy(style: str, script: str) -> str:
    """Allow only `style` and `script`. Forbid network requests, and assigning strings to DOM markup sinks."""
    return (
        f"default-src 'none'; style-src '{_compute_hash_source(style)}'; "
        f"script-src '{_compute_hash_source(script)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )


def _compute_hash_source(text: str) -> str:
    return f"sha256-{_encode_base64(hashlib.sha256(text.encode()).digest())}"


def _read_asset(name: str) -> str:
    return (files("cale_bench.report.formats.html") / name).read_text(encoding="utf-8")


def _encode_base64(content: bytes) -> str:
    return b64encode(content).decode()
