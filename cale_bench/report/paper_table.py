"""A table in a paper's layout: scores, significance after Holm's correction, published values and costs."""

from collections import defaultdict
from collections.abc import Sequence
from string import ascii_lowercase

from cale_bench.metrics.text import MEMORISED
from cale_bench.report.comparison import (
    MEMORIZED_LOWER_BOUND_NOTE,
    MEMORIZED_METRIC_NOTE,
    MetricResult,
    compare_runs,
    find_published_score,
    get_cell_name,
    matches_published_protocol,
)
from cale_bench.report.footnotes import get_run_footnotes, merge_footnotes
from cale_bench.report.formats.csv_format import build_result_row
from cale_bench.report.formatted_table import SIGNIFICANCE_MARKER, FormattedTable, TableEntry
from cale_bench.report.paper_layout import arrange_entries, merge_metric_columns
from cale_bench.report.published import PublishedValue, get_published_layer
from cale_bench.report.staleness import describe_outdated_runs
from cale_bench.report.statistics import apply_holm_correction
from cale_bench.store.run import Run
from cale_bench.store.table_manifest import TableManifest, TablePosition, get_run_key

SIGNIFICANCE_LEVEL = 0.05
LAYER_METRIC = "layer"  # a column with this metric shows the selected layer instead of a score
MISSING_VALUE_TEXT = "-"
COST_NOTES = (
    "Forward passes for each new token, then milliseconds for each row. Fits are not counted.",
    "Cells that run together split their time by the token passes that each would take alone.",
)


class PaperTable:
    """The results at each position of `manifest`, relative to the cell named `against`."""

    def __init__(
        self, manifest: TableManifest, stored_runs: Sequence[Run], against: str, show_published: bool
    ) -> None:
        self.manifest = manifest
        self.against = against
        self.show_published = show_published
        self.warnings: list[str] = []
        self.comparisons = [
            comparison
            for model_runs in _group_runs_by_model(manifest, stored_runs, against)
            for comparison in compare_runs(model_runs, against, use_single_baseline=True)
        ]
        self.runs = {get_run_key(run): run for comparison in self.comparisons for run in comparison.runs}
        self.created = manifest.created or max((run.record.created for run in self.runs.values()), default="")
        all_results = {
            (get_run_key(result.run), result.metric): result
            for comparison in self.comparisons
            for result in comparison.results
        }
        self.results = {
            position: all_results[position.run, position.metric]
            for position in manifest.places
            if (position.run, position.metric) in all_results
        }
        self.cost_results = {run_key: result for (run_key, _), result in all_results.items() if result.score}
        self.adjusted_p_values = self._compute_adjusted_p_values()
        self.column_values = self._collect_column_values()
        self.published_values = self._collect_published_values()
        self.caveats = list(
            dict.fromkeys(
                published.caveat for published in self.published_values.values() if published.caveat
            )
        )

    def update_staleness_warnings(self, stored_runs: Sequence[Run]) -> None:
        """Set `warnings`, if the model's files or `stored_runs` are newer than this table's runs."""
        self.warnings = describe_outdated_runs(list(self.runs.values()), self.created, stored_runs)

    def build_formatted_tables(self, title: str) -> list[FormattedTable]:
        """Return the table of scores, followed by the table of costs unless every column shows a layer."""
        tables = [self._build_score_table(title)]
        score_positions = [position for position in self.manifest.places if position.metric != LAYER_METRIC]
        if score_positions:
            tables.append(self._build_cost_table(f"{title}: cost", score_positions))
        return tables

    def build_csv_rows(self) -> list[dict[str, object]]:
        """Return one row per position. Rows with every column come first, as they set the column order."""
        return sorted(map(self._build_csv_row, self.manifest.places), key=len, reverse=True)

    def _compute_adjusted_p_values(self) -> dict[tuple[str, str], float]:
        """Return Holm's p-values by run key and metric, so that a repeated result counts as one test."""
        p_values = {
            (position.run, position.metric): result.difference.p
            for position, result in self.results.items()
            if result.difference and result.difference.p is not None
        }
        return dict(zip(p_values, apply_holm_correction(list(p_values.values())), strict=True))

    def _collect_column_values(self) -> dict[tuple[str, ...], set[float]]:
        """Return the distinct values of each column, rounded as they are printed."""
        column_values: dict[tuple[str, ...], set[float]] = defaultdict(set)
        for position in self.manifest.places:
            value = self._get_value(position)
            if value is not None:
                column_values[_get_column_key(position)].add(round(value, 2))
        return column_values

    def _collect_published_values(self) -> dict[TablePosition, PublishedValue]:
        if not self.show_published:
            return {}
        published_values = {}
        for position in self.manifest.places:
            if position.run not in self.runs:
                continue
            if published := _find_published_value(self.runs[position.run], position.metric):
                published_values[position] = published
        return published_values

    def _get_value(self, position: TablePosition) -> float | None:
        if position.metric == LAYER_METRIC and position.run in self.runs:
            layer = self.runs[position.run].record.config.method.get(LAYER_METRIC)
            return layer if isinstance(layer, int) else None
        result = self.results.get(position)
        return result.score.value if result and result.score else None

    def _get_missing_reason(self, position: TablePosition) -> str | None:
        """Return why `position` has no value, or None if it has one."""
        if self._get_value(position) is not None:
            return None
        if position.undefined:
            return position.undefined
        if position.run not in self.runs:
            return "not in these directories: build the table again"
        if position in self.results:
            return self.results[position].missing_reason
        if position.metric == LAYER_METRIC:
            return "no one layer was chosen"
        return "its metric was not measured"

    def _is_significant(self, position: TablePosition) -> bool:
        """Return whether `position` improves on the baseline significantly, after Holm's correction."""
        result = self.results.get(position)
        if result is None or result.difference is None:
            return False
        gain = result.gain_sign * result.difference.value
        adjusted_p_value = self.adjusted_p_values.get((position.run, position.metric), 1)
        return gain > 0 and adjusted_p_value < SIGNIFICANCE_LEVEL

    def _is_best(self, position: TablePosition) -> bool:
        """Return whether `position` has the best printed value of its model, section and column.

        If all of those values are equal, none is the best.
        """
        column_values = self.column_values[_get_column_key(position)]
        value = self._get_value(position)
        if position.metric == LAYER_METRIC or value is None or len(column_values) < 2:
            return False
        best_value = max(column_values) if self.results[position].gain_sign > 0 else min(column_values)
        return round(value, 2) == best_value

    def _build_csv_row(self, position: TablePosition) -> dict[str, object]:
        row: dict[str, object]
        if run := self.runs.get(position.run):
            row = build_result_row(self.results.get(position) or MetricResult(run, position.metric))
        else:
            row = {"model": position.model}
        note = self._get_missing_reason(position) or str(row.get("note", ""))
        published = self.published_values.get(position)
        return row | {
            "metric": position.metric,
            "value": self._get_value(position),
            "note": " ".join([*self.warnings, note]).strip(),
            "published": published.value if published else None,
            "published_caveat": published.caveat if published else None,
            "table": self.manifest.build,
            "section": position.section,
            "row": position.row,
            "group": position.group,
            "column": position.column,
            "p_holm": self.adjusted_p_values.get((position.run, position.metric)),
            "marked": self._is_significant(position),
            "best": self._is_best(position),
        }

    def _build_score_table(self, title: str) -> FormattedTable:
        entries = [(position, self._build_score_entry(position)) for position in self.manifest.places]
        sample_counts = {position: result.run.record.n for position, result in self.results.items()}
        columns, sections = arrange_entries(entries, sample_counts, models_across=self.manifest.models_across)
        return FormattedTable(title, columns, sections, self._build_notes())

    def _build_score_entry(self, position: TablePosition) -> TableEntry:
        value = self._get_value(position)
        format_spec = ".0f" if position.metric == LAYER_METRIC else ".2f"
        annotation = ""
        if published := self.published_values.get(position):
            annotation = f"{published.value:{format_spec}}"
            if published.caveat:
                annotation += f" {ascii_lowercase[self.caveats.index(published.caveat)]}"
        return TableEntry(
            MISSING_VALUE_TEXT if value is None else f"{value:{format_spec}}",
            is_best=self._is_best(position),
            is_significant=self._is_significant(position),
            annotation=annotation,
            result=self.results.get(position),
        )

    def _build_cost_table(self, title: str, positions: Sequence[TablePosition]) -> FormattedTable:
        entries = [
            (position, self._build_cost_entry(position)) for position in merge_metric_columns(positions)
        ]
        columns, sections = arrange_entries(
            entries, sample_counts={}, models_across=self.manifest.models_across
        )
        return FormattedTable(title, columns, sections, list(COST_NOTES))

    def _build_cost_entry(self, position: TablePosition) -> TableEntry:
        result = self.cost_results.get(position.run)
        if result is None or result.passes_per_token is None:
            return TableEntry(MISSING_VALUE_TEXT)
        seconds = result.seconds_per_row
        milliseconds_text = MISSING_VALUE_TEXT if seconds is None else f"{1000 * seconds:,.1f}"
        return TableEntry(f"{result.passes_per_token:.2f} / {milliseconds_text}")

    def _build_notes(self) -> list[str]:
        positions = self.manifest.places
        notes = [*self.warnings, *self._build_notation_notes(), self._format_settings_note()]
        notes += [note for comparison in self.comparisons for note in comparison.notes]
        if all(position.metric != MEMORISED for position in positions):
            memorized_notes = MEMORIZED_METRIC_NOTE, MEMORIZED_LOWER_BOUND_NOTE
            notes = [note for note in notes if note not in memorized_notes]
        notes += merge_footnotes({position: self._get_footnotes(position) for position in positions})
        return list(dict.fromkeys(notes))

    def _build_notation_notes(self) -> list[str]:
        """Return the notes that explain bold text, the significance marker and published values."""
        notes = []
        if self.results:
            notes.append(
                f"Percentages, with the best in bold. {SIGNIFICANCE_MARKER} A paired gain over "
                f"{self.against} with p < {SIGNIFICANCE_LEVEL} after Holm's correction for the "
                f"{len(self.adjusted_p_values)} comparisons in this table."
            )
        if self.published_values:
            caveat_texts = [
                f"{letter}: {caveat}." for letter, caveat in zip(ascii_lowercase, self.caveats, strict=False)
            ]
            notes.append(" ".join(["Published values are in parentheses.", *caveat_texts]))
        elif self.show_published:
            notes.append("No value is published for these models and settings.")
        return notes

    def _format_settings_note(self) -> str:
        dtypes = sorted({run.record.config.model.dtype for run in self.runs.values()})
        overrides = " ".join(f"{key}={value}" for key, value in self.manifest.settings.items())
        overrides_suffix = f", with {overrides}" if overrides else ""
        return f"Run in {' and '.join(dtypes)}{overrides_suffix}."

    def _get_footnotes(self, position: TablePosition) -> list[str]:
        footnotes = []
        if reason := self._get_missing_reason(position):
            footnotes.append(f"Dash: {reason.removesuffix('.')}.")
        if run := self.runs.get(position.run):
            footnotes += get_run_footnotes(run)
        return footnotes


def _group_runs_by_model(
    manifest: TableManifest, stored_runs: Sequence[Run], against: str
) -> list[list[Run]]:
    """Return the runs of `manifest` for each model.

    If a comparison has no run of the cell `against` in the manifest, its stored runs of that cell are added.
    """
    table_runs = [run for run in stored_runs if get_run_key(run) in manifest.runs]
    comparison_keys = {run.record.comparison for run in table_runs}
    keys_with_baseline = {run.record.comparison for run in table_runs if get_cell_name(run) == against}
    keys_without_baseline = comparison_keys - keys_with_baseline
    table_runs += [
        run
        for run in stored_runs
        if get_cell_name(run) == against and run.record.comparison in keys_without_baseline
    ]
    runs_by_model = defaultdict(list)
    for run in table_runs:
        model_name, _, _ = get_run_key(run).partition("/")
        runs_by_model[model_name].append(run)
    return list(runs_by_model.values())


def _get_column_key(position: TablePosition) -> tuple[str, ...]:
    return position.model, position.section, position.group, position.column


def _find_published_value(run: Run, metric: str) -> PublishedValue | None:
    if metric == LAYER_METRIC:
        record = run.record
        if not matches_published_protocol(run) or not record.selection:
            return None
        layer = get_published_layer(record.model, record.dataset, record.selection)
        return None if layer is None else PublishedValue(layer)
    # The DCO paper has DCO and its baselines in one column, but truncates their outputs differently.
    if published := find_published_score(run, f"{metric}_punct"):
        caveat = ", ".join(filter(None, ["output cut at punctuation", published.caveat]))
        return PublishedValue(published.value, caveat)
    return find_published_score(run, metric)
