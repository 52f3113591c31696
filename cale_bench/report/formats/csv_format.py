"""CSV output: the writer for every CSV file, and the columns of a result."""

from collections.abc import Mapping, Sequence
from csv import DictWriter
from io import StringIO

from cale_bench.report.comparison import SAMPLE_FLAGS, MetricResult, get_cell_name, get_prompt_name
from cale_bench.report.labels import format_cell_settings, format_changed_settings
from cale_bench.store.run import Run

FORMULA_PREFIXES = ("=", "+", "-", "@")


def render_csv(rows: Sequence[Mapping[str, object]], leading_columns: Sequence[str] = ()) -> str:
    """Return `rows` as CSV text, with floats rounded to six significant digits and formulas escaped.

    The columns are `leading_columns`, followed by the other keys of `rows` in order of first appearance.
    """
    columns = dict.fromkeys([*leading_columns, *(column for row in rows for column in row)])
    buffer = StringIO()
    writer = DictWriter(buffer, columns, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _format_csv_value(value) for column, value in row.items()})
    return buffer.getvalue()


def _format_csv_value(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{value}"  # without the apostrophe, a spreadsheet would evaluate it as a formula
    return value


def _format_baseline_name(run: Run) -> str:
    prompt_name = get_prompt_name(run)
    if prompt_name == "default":
        return get_cell_name(run)
    return f"{get_cell_name(run)} dataset.prompt={prompt_name}"


def build_result_row(result: MetricResult) -> dict[str, object]:
    """Return the values of `result` by column name. docs/reports.md describes the columns."""
    record = result.run.record
    score = result.score
    difference = result.difference
    published = result.published
    return {
        "run": record.id,
        "model": record.model,
        "dataset": record.dataset,
        "method": record.method,
        "decoder": record.decoder,
        "metric": result.metric,
        "n": record.n,
        "value": score.value if score else None,
        "ci_low": score.low if score else None,
        "ci_high": score.high if score else None,
        "delta": difference.value if difference else None,
        "delta_low": difference.low if difference else None,
        "delta_high": difference.high if difference else None,
        "p": difference.p if difference else None,
        "published": published.value if published else None,
        "published_caveat": published.caveat if published else None,
        "against": _format_baseline_name(result.baseline) if result.baseline else None,
        "subset": record.config.dataset.subset,
        "split": record.config.split,
        "seed": record.config.seed,
        "created": record.created,
        "dtype": record.config.model.dtype,
        "protocol": format_changed_settings(result.run, "model", "dataset"),
        "settings": format_cell_settings(result.run),
        **{name: result.flag_percentages.get(name) for name in SAMPLE_FLAGS},
        "note": " ".join(filter(None, [result.missing_reason, *record.notes])),
        "better": "higher" if result.gain_sign > 0 else "lower",
        "passes_per_token": result.passes_per_token,
        "seconds_per_row": result.seconds_per_row,
        "model_revision": record.config.model.revision,
        "comparison": record.comparison,
    }
