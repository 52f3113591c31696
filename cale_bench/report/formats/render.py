"""Renders paper tables, comparisons and figures as one report in the requested format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cale_bench.report.comparison import Comparison
from cale_bench.report.formats.csv_format import build_result_row, render_csv
from cale_bench.report.formats.latex import render_latex
from cale_bench.report.formats.markdown import render_markdown
from cale_bench.report.formatted_table import FormattedTable
from cale_bench.report.headings import disambiguate_headings, get_comparison_headings, get_table_headings
from cale_bench.report.paper_table import PaperTable
from cale_bench.report.staleness import FigureManifest, describe_changed_models, format_timestamp
from cale_bench.report.summary import build_summary_table
from cale_bench.store.run import Run

SUFFIX_BY_FORMAT = {"md": "md", "csv": "csv", "latex": "tex", "html": "html"}


@dataclass(frozen=True)
class StoredFigure:
    """A figure in OUT/figures, for the HTML report."""

    path: Path  # of the PNG file
    caption: str
    created: str  # empty if the figure has no readable manifest

    @classmethod
    def from_file(cls, path: Path, stored_runs: Sequence[Run]) -> StoredFigure:
        """Prefix the caption with a warning if a model's weights have changed since the figure was built."""
        caption = path.with_suffix(".txt").read_text(encoding="utf-8")
        manifest = FigureManifest.from_file(path.with_suffix(".json"))
        if manifest is None:
            return cls(path, caption, created="")
        warnings = describe_changed_models(manifest.models, manifest.created, stored_runs)
        return cls(path, " ".join([*warnings, caption]), manifest.created)


def render_report(
    output_format: str,
    tables: Sequence[PaperTable] = (),
    comparisons: Sequence[Comparison] = (),
    figures: Sequence[StoredFigure] = (),
) -> str:
    """`output_format` is a key of SUFFIX_BY_FORMAT. Only the HTML report shows `figures`."""
    tables_with_headings = zip(tables, get_table_headings(tables), strict=True)
    comparisons_with_headings = zip(comparisons, get_comparison_headings(comparisons), strict=True)
    if output_format == "csv":
        rows = []
        for table, heading in tables_with_headings:
            rows += [row | {"heading": heading} for row in table.build_csv_rows()]
        for comparison, heading in comparisons_with_headings:
            rows += [build_result_row(result) | {"heading": heading} for result in comparison.results]
        return render_csv(rows)
    formatted_tables = []
    for table, heading in tables_with_headings:
        formatted_tables += table.build_formatted_tables(heading)
    for comparison, heading in comparisons_with_headings:
        formatted_tables.append(build_summary_table(comparison, heading))
    if output_format == "html":
        return _render_html_report(formatted_tables, figures)
    if output_format == "latex":
        return render_latex(formatted_tables)
    return render_markdown(formatted_tables)


def _render_html_report(tables: Sequence[FormattedTable], figures: Sequence[StoredFigure]) -> str:
    from cale_bench.report.formats.html.document import FigureImage, render_html  # imports Jinja

    headings = disambiguate_headings(figures, [figure.path.stem for figure in figures], _describe_figures)
    images = [
        FigureImage(heading, figure.caption, figure.path.read_bytes())
        for figure, heading in zip(figures, headings, strict=True)
    ]
    return render_html(tables, images)


def _describe_figures(figures: list[StoredFigure]) -> list[list[str]]:
    return [[format_timestamp(figure.created)] for figure in figures]
