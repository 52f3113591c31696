"""The `tradeoff` figure: each cell's gain with a context (open book) against its loss without one."""

from dataclasses import dataclass

from cale_bench.cluster.dispatch import run_tables
from cale_bench.figures.base import (
    Figure,
    build_caption,
    format_input_names,
    format_label,
    format_name_with_settings,
)
from cale_bench.figures.plotting.chart import Axis, Chart, CsvRecord, Panel, Plot, Point, Series
from cale_bench.report.comparison import MetricResult, compare_runs, get_cell_name
from cale_bench.runner.pipeline import plan_grids
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.spec import Grid
from cale_bench.store.run import Run
from cale_bench.utils.errors import BenchError

OPEN_BOOK_ONLY_KEYS = ("dataset.subset", "dataset.prompt")


@dataclass(frozen=True, kw_only=True)
class Tradeoff(Figure):
    """Runs the same cells on `dataset=`, which has contexts, and on the dataset `closed_book`."""

    fixed_keys = ()
    closed_book: str

    def get_run_overrides(self, settings: dict[str, str]) -> list[dict[str, str]]:
        shared_settings = {key: text for key, text in settings.items() if key not in OPEN_BOOK_ONLY_KEYS}
        return [settings, shared_settings | {"dataset": self.closed_book}]

    def validate_plans(self, plans: list[GridPlan]) -> None:
        for plan in plans:
            has_contexts = any(row.context for row in plan.splits.test)
            if has_contexts == self._is_closed_book(plan):
                raise BenchError(
                    "needs contexts in dataset= and none in figure.closed_book=, and "
                    f"{plan.grid.dataset.name} has {'them' if has_contexts else 'none'}. "
                    "Name another dataset."
                )
            for search, skip_reason in plan.skipped_searches:
                if search.cell.name == plan.grid.settings.against:
                    raise BenchError(f"needs an against= that is defined on both datasets: {skip_reason}")
        open_book_grids = [plan.grid for plan in plans if not self._is_closed_book(plan)]
        if not open_book_grids:
            raise BenchError(f"has {self.closed_book} as both datasets. Give a dataset= with contexts.")
        if all(cell.name == grid.settings.against for grid in open_book_grids for cell in grid.cells):
            raise BenchError("has only the against= cell to show. Name another method= or decoder=.")

    def build_chart(self, plans: list[GridPlan]) -> Chart:
        open_book_plans = [plan for plan in plans if not self._is_closed_book(plan)]
        closed_book_grids = [plan.grid for plan in plans if self._is_closed_book(plan)]
        panel_rows = []
        summaries = []
        for input_name, plan in zip(format_input_names(open_book_plans), open_book_plans, strict=True):
            for closed_book_grid in closed_book_grids:
                if (
                    closed_book_grid.model == plan.grid.model
                    and closed_book_grid.settings == plan.grid.settings
                ):
                    panel, summary = _build_panel(input_name, plan.grid, closed_book_grid)
                    panel_rows.append([panel])
                    summaries.append(summary)
        description = (
            "Each cell's gain with a context against its loss without one, in points, paired with "
            f"{plans[0].grid.settings.against} on the same rows, with 95% intervals. Up and to the left is "
            "better. A cell is set up and fitted for each dataset as in any run, so its settings can differ "
            "between the two; the CSV has both. A dotted line is a gain with no closed-book score."
        )
        return Chart(panel_rows, build_caption(description, summaries, plans))

    def _is_closed_book(self, plan: GridPlan) -> bool:
        return plan.grid.dataset.name == self.closed_book


def _build_panel(input_name: str, open_book_grid: Grid, closed_book_grid: Grid) -> tuple[Panel, str]:
    """Run both grids, and return their panel and its summary for the caption."""
    runs = [run for table in run_tables(plan_grids([open_book_grid, closed_book_grid])) for run in table]
    open_book_results = _get_main_metric_results(open_book_grid, runs)
    closed_book_results = _get_main_metric_results(closed_book_grid, runs)
    series: list[Series] = []
    notes = []
    for cell_label, result in open_book_results.items():
        if result.difference:
            point = _build_point(result, closed_book_results[cell_label])
            series.append(
                Series(
                    input_name,
                    cell_label,
                    [point],
                    row_count=result.run.record.n,
                    line_style="cross",
                    style_index=len(series),
                    legend_note="gain only" if point.x is None else "",
                )
            )
        elif result.missing_reason:
            notes.append(f"{cell_label}: {result.missing_reason}")
    loss_axis = Axis("loss", f"Closed-book loss (points)\n{_format_metric_label(closed_book_grid)}")
    gain_axis = Axis("gain", f"Open-book gain (points)\n{_format_metric_label(open_book_grid)}")
    plot = Plot(
        f"Against {open_book_grid.settings.against}: {input_name}", loss_axis, gain_axis, series, notes
    )
    summary = (
        f"{input_name}: {_describe_rows(open_book_grid, open_book_results)} and "
        f"{_describe_rows(closed_book_grid, closed_book_results)}."
    )
    return plot, summary


def _get_main_metric_results(grid: Grid, runs: list[Run]) -> dict[str, MetricResult]:
    """Return each cell's result for the main metric, keyed by a label that is equal on both datasets."""
    dataset_runs = [run for run in runs if run.record.dataset == grid.dataset.name]
    return {
        _format_cell_label(result.run): result
        for comparison in compare_runs(dataset_runs, grid.settings.against)
        for result in comparison.results
        if result.metric == grid.dataset.value.main_metric
    }


def _build_point(open_book_result: MetricResult, closed_book_result: MetricResult) -> Point:
    """Return the point with x = closed-book loss (None if undefined) and y = open-book gain."""
    gain = open_book_result.difference
    assert gain
    extra_columns: CsvRecord = {
        "settings": _format_all_settings(open_book_result.run),
        "closed_book_settings": _format_all_settings(closed_book_result.run),
        "closed_book_n": closed_book_result.run.record.n,
        "note": closed_book_result.missing_reason,
    }
    change = closed_book_result.difference
    if not change:
        return Point(x=None, y=gain.value, low=gain.low, high=gain.high, extra_columns=extra_columns)
    return Point(
        x=_negate_value(change.value),
        y=gain.value,
        low=gain.low,
        high=gain.high,
        x_low=_negate_value(change.high),
        x_high=_negate_value(change.low),
        extra_columns=extra_columns,
    )


def _negate_value(value: float | None) -> float | None:
    return None if value is None else 0 - value  # -value would write -0 to the CSV


def _describe_rows(grid: Grid, results: dict[str, MetricResult]) -> str:
    row_count = next(iter(results.values())).run.record.n
    return f"{row_count:,} {grid.settings.split} rows of {format_label(grid.dataset)}"


def _format_metric_label(grid: Grid) -> str:
    return f"{grid.dataset.value.main_metric} on {grid.dataset.name}"


def _format_cell_label(run: Run) -> str:
    settings = {
        key: value for key, value in run.record.changed.items() if key.startswith(("method.", "decoder."))
    }
    return format_name_with_settings(get_cell_name(run), settings)


def _format_all_settings(run: Run) -> str:
    """Format every method and decoder setting, including defaults, because some depend on the dataset."""
    settings = {
        f"{group}.{key}": value
        for group in ("method", "decoder")
        for key, value in run.record.config.get_component_settings(group).items()
    }
    return format_name_with_settings("cross-fitted" if run.record.fit.folds else "", settings)
