"""The table that a run command prints: one row for each cell and metric of a comparison."""

from cale_bench.report.comparison import SAMPLE_FLAGS, Comparison, MetricResult, get_cell_name
from cale_bench.report.formatted_table import FormattedTable, TableColumn, TableEntry, TableSection
from cale_bench.report.labels import (
    format_cell_settings,
    format_changed_settings,
    format_fit_notes,
    format_interval,
    format_p_value,
    format_published_value,
)

TEXT_COLUMNS = {"method", "decoder", "settings", "metric", "run", "note"}


def format_title(comparison: Comparison) -> str:
    first_run = comparison.runs[0]
    record = first_run.record
    config = record.config
    details = [config.model.dtype, "chat template" if config.model.chat else "no chat template"]
    if changed_settings := format_changed_settings(first_run, "model", "dataset"):
        details.append(changed_settings)
    if config.seed:
        details.append(f"seed={config.seed}")
    if config.split == "validation":
        details.append("validation split")
    return f"{record.model} on {record.dataset} ({', '.join(details)})"


def build_summary_table(comparison: Comparison, title: str) -> FormattedTable:
    """Omit the columns that are empty in every row. Show run ids only if two runs have the same label."""
    run_labels = {(get_cell_name(run), format_cell_settings(run)) for run in comparison.runs}
    include_run_id = len(run_labels) < len(comparison.runs)
    text_rows = [
        _format_result_row(result, comparison.against, include_run_id) for result in comparison.results
    ]
    column_names = [name for name in text_rows[0] if any(texts[name] for texts in text_rows)]
    rows = [
        [TableEntry(texts[name], result=result if name == "score" else None) for name in column_names]
        for texts, result in zip(text_rows, comparison.results, strict=True)
    ]
    columns = [TableColumn(name, is_numeric=name not in TEXT_COLUMNS) for name in column_names]
    return FormattedTable(title, columns, [TableSection("", rows)], _collect_notes(comparison))


def _collect_notes(comparison: Comparison) -> list[str]:
    notes = list(comparison.notes)
    for run in comparison.runs:
        notes += format_fit_notes(run) + run.record.notes
    # The `note` column shows only the part of a reason before its colon.
    notes += [result.missing_reason for result in comparison.results if ":" in result.missing_reason]
    return list(dict.fromkeys(notes))


def _format_result_row(result: MetricResult, against: str, include_run_id: bool) -> dict[str, str]:
    """Return the text of each column by its label."""
    record = result.run.record
    score = result.score
    difference = result.difference
    return {
        "method": record.method,
        "decoder": record.decoder,
        "settings": format_cell_settings(result.run),
        "run": f"{record.id[:10]} {record.created}" if include_run_id else "",
        "metric": result.metric,
        "n": str(record.n),
        "score": f"{score.value:.2f}" if score else "-",
        "95% interval": format_interval(score, ".1f"),
        f"vs {against}": f"{difference.value:+.2f}" if difference else "",
        "paired 95%": format_interval(difference, "+.1f"),
        "p": format_p_value(difference.p if difference else None),
        "published": format_published_value(result.published),
        "% empty/at limit/truncated": _format_flag_percentages(result.flag_percentages),
        "note": result.missing_reason.partition(":")[0],
    }


def _format_flag_percentages(percentages: dict[str, float]) -> str:
    if not percentages:
        return ""
    return "/".join(f"{percentages[name]:.3g}" if name in percentages else "-" for name in SAMPLE_FLAGS)
