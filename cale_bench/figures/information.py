"""CaLE's Figures 2, 3 and 5: the answer's log-probability and the context's KL divergence, by layer."""

from dataclasses import dataclass, replace
from statistics import StatisticsError, correlation

from cale_bench.figures.base import (
    Figure,
    FigureInput,
    build_caption,
    format_label,
    format_name_with_settings,
    get_requested_searches,
    iterate_figure_inputs,
)
from cale_bench.figures.curves import (
    compute_negative_entropy,
    find_correct_rows,
    measure_answer_log_probabilities,
    measure_context_divergence,
    measure_question_divergence,
)
from cale_bench.figures.plotting.chart import LAYER_AXIS, Axis, Chart, MathText, Panel, Plot, Point, Series
from cale_bench.methods.base import Method
from cale_bench.runner.compatibility import get_missing_context_reason
from cale_bench.runner.fitting.fitted_cell import fit_searches
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.runner.plan import GridPlan
from cale_bench.tasks.base import GenerationTask, Row
from cale_bench.utils.errors import BenchError

ENTROPY_AXIS = Axis("negative_entropy", MathText("$-H$: mean ln P(first answer token)"))
KL_C_AXIS = Axis("kl_c", MathText(r"$\mathrm{KL}_c$ (nats)"))
KL_Q_AXIS = Axis("kl_q", MathText(r"$\mathrm{KL}_q$ (nats)"))
ENTROPY_DEFINITION = (
    "-H is the mean log-probability of the answer's first token through the logit lens, "
    "over the rows that the unmodified model answers right"
)
KL_C_DEFINITION = "KL_c is the divergence between the lens distributions with and without the context"
DEFAULT_PANEL_TITLE = "The answer by layer"
NO_CORRECT_ROWS_NOTE = "no row is answered right"


@dataclass(frozen=True, kw_only=True)
class AnswerByLayer(Figure):
    """Figure 2. `similar_size` and `series` name the models of two panels; other models share a third."""

    similar_size: tuple[str, ...] = ()
    series: tuple[str, ...] = ()

    def validate_plans(self, plans: list[GridPlan]) -> None:
        super().validate_plans(plans)
        _require_answers(plans)

    def build_chart(self, plans: list[GridPlan]) -> Chart:
        models_by_title = {"Models of similar size": self.similar_size, "Models of one series": self.series}
        plots = {
            title: Plot(title, LAYER_AXIS, ENTROPY_AXIS, [])
            for title in [*models_by_title, DEFAULT_PANEL_TITLE]
        }
        summaries = []
        for figure_input in iterate_figure_inputs(plans):
            correct_rows = find_correct_rows(figure_input)
            series = _build_baseline_entropy_series(figure_input, correct_rows)
            model_name = figure_input.plan.grid.model.name
            titles = [title for title, model_names in models_by_title.items() if model_name in model_names]
            for title in titles or [DEFAULT_PANEL_TITLE]:
                _add_series(plots[title], series, empty_note=NO_CORRECT_ROWS_NOTE)
            summaries.append(f"{_describe_correct_rows(figure_input, correct_rows)}.")
        panels: list[Panel] = [plot for plot in plots.values() if plot.series or plot.notes]
        description = (
            f"CaLE's Figure 2: -H by layer, with a band of one standard deviation. {ENTROPY_DEFINITION}."
        )
        return Chart([panels], build_caption(description, summaries, plans))


@dataclass(frozen=True, kw_only=True)
class DivergenceByLayer(Figure):
    """Figure 3: KL_c and KL_q by layer, and the correlation of each with -H."""

    def validate_plans(self, plans: list[GridPlan]) -> None:
        super().validate_plans(plans)
        _require_answers(plans)
        _require_contexts(plans)

    def build_chart(self, plans: list[GridPlan]) -> Chart:
        context_plot = Plot("With the context against without", LAYER_AXIS, KL_C_AXIS, [])
        question_plot = Plot("The question against an empty input", LAYER_AXIS, KL_Q_AXIS, [])
        summaries = []
        for figure_input in iterate_figure_inputs(plans):
            correct_rows = find_correct_rows(figure_input)
            entropy_points = _build_baseline_entropy_series(figure_input, correct_rows).points
            context_points = measure_context_divergence(figure_input, figure_input.rows)
            question_points = measure_question_divergence(figure_input, figure_input.rows)
            context_r = _compute_correlation(context_points, entropy_points)
            question_r = _compute_correlation(question_points, entropy_points)
            _add_divergence_series(context_plot, figure_input, context_points, context_r)
            _add_divergence_series(question_plot, figure_input, question_points, question_r)
            summaries.append(
                f"{_describe_correct_rows(figure_input, correct_rows)}; "
                f"r is {_format_correlation(context_r)} for KL_c "
                f"and {_format_correlation(question_r)} for KL_q."
            )
        description = (
            "CaLE's Figure 3, by layer, with 95% intervals of the mean over all rows. "
            f"(a) {KL_C_DEFINITION}. (b) KL_q is that between the question alone and an empty input. "
            f"r is Pearson's correlation with -H across layers; {ENTROPY_DEFINITION}."
        )
        return Chart([[context_plot, question_plot]], build_caption(description, summaries, plans))


@dataclass(frozen=True, kw_only=True)
class MethodByLayer(Figure):
    """Figure 5: -H with and without the method, and KL_c on the Known and Unknown subsets."""

    fixed_keys = ("decoder", "against", "dataset.subset")

    def validate_plans(self, plans: list[GridPlan]) -> None:
        super().validate_plans(plans)
        _require_answers(plans)
        _require_contexts(plans)

    def build_chart(self, plans: list[GridPlan]) -> Chart:
        entropy_plot = Plot("Without and with the method", LAYER_AXIS, ENTROPY_AXIS, [])
        divergence_plot = Plot("Known and Unknown rows", LAYER_AXIS, KL_C_AXIS, [])
        summaries = []
        for figure_input in iterate_figure_inputs(plans):
            correct_rows = find_correct_rows(figure_input)
            _add_entropy_comparison(entropy_plot, figure_input, correct_rows, input_count=len(plans))
            known_rows = figure_input.sample_subset_rows("known")
            unknown_rows = figure_input.sample_subset_rows("unknown")
            _add_subset_series(divergence_plot, figure_input, "Known", known_rows)
            _add_subset_series(divergence_plot, figure_input, "Unknown", unknown_rows)
            summaries.append(
                f"{_describe_correct_rows(figure_input, correct_rows)}; "
                f"(b) has {len(known_rows):,} Known and {len(unknown_rows):,} Unknown rows."
            )
        description = (
            "CaLE's Figure 5. (a) -H by layer, without (solid) and with (dashed) the method. "
            f"{ENTROPY_DEFINITION}. (b) {KL_C_DEFINITION}, with 95% intervals. "
            "Known rows are answered right without their context."
        )
        return Chart([[entropy_plot, divergence_plot]], build_caption(description, summaries, plans))


def _add_series(plot: Plot, series: Series, empty_note: str) -> None:
    """Add `series` to `plot`, or add `empty_note` if the series has no points."""
    if series.points:
        plot.series.append(series)
    else:
        plot.notes.append(f"{series.input_name}: {empty_note}.")


def _add_divergence_series(
    plot: Plot, figure_input: FigureInput, points: list[Point], pearson_r: float | None
) -> None:
    series = Series(
        figure_input.name,
        name="",
        points=[replace(point, extra_columns={"correlation": pearson_r}) for point in points],
        row_count=len(figure_input.rows),
        style_index=figure_input.style_index,
        legend_note=f"r with \N{MINUS SIGN}H: {_format_correlation(pearson_r)}",
    )
    _add_series(plot, series, empty_note="no row is in this subset")


def _add_subset_series(plot: Plot, figure_input: FigureInput, subset_name: str, rows: list[Row]) -> None:
    series = Series(
        figure_input.name,
        name=subset_name,
        points=measure_context_divergence(figure_input, rows),
        row_count=len(rows),
        line_style="solid" if subset_name == "Known" else "dashed",
        style_index=figure_input.style_index,
    )
    _add_series(plot, series, empty_note=f"no {subset_name} rows")


def _add_entropy_comparison(plot: Plot, figure_input: FigureInput, rows: list[Row], input_count: int) -> None:
    """Add the -H curves of the unmodified model and of each requested method."""
    baseline_series = replace(_build_baseline_entropy_series(figure_input, rows), name="unmodified")
    _add_series(plot, _remove_error_band(baseline_series), empty_note=NO_CORRECT_ROWS_NOTE)
    if not rows:
        return
    for search_index, search in enumerate(get_requested_searches(figure_input.plan)):
        series = _remove_error_band(_build_method_entropy_series(figure_input, search, rows))
        plot.series.append(replace(series, style_index=figure_input.style_index + search_index * input_count))


def _build_baseline_entropy_series(figure_input: FigureInput, rows: list[Row]) -> Series:
    points = compute_negative_entropy(measure_answer_log_probabilities(figure_input, Method(), rows))
    return Series(figure_input.name, "", points, len(rows), style_index=figure_input.style_index)


def _build_method_entropy_series(figure_input: FigureInput, search: SearchSpace, rows: list[Row]) -> Series:
    """Return -H under the method. Each row uses the fit of the fold in which it is a test row."""
    (fits,) = fit_searches(replace(figure_input.plan, searches=[search]), figure_input.session)
    log_probabilities = []
    for fit in fits:
        test_rows = list(filter(fit.fold.is_test_row, rows))
        log_probabilities += measure_answer_log_probabilities(figure_input, fit.variant.method, test_rows)
    method_config = search.cell.method
    if len(fits) > 1:
        name = f"{format_label(method_config)} cross-fitted"
    else:
        settings = method_config.overrides | search.get_selected_settings(fits[0].variant)
        name = format_name_with_settings(method_config.name, settings)
    points = compute_negative_entropy(log_probabilities)
    return Series(figure_input.name, name, points, len(rows), line_style="dashed")


def _remove_error_band(series: Series) -> Series:
    """Drop the error band, because two bands of one colour would hide the gap between their lines."""
    return replace(series, points=[Point(point.x, point.y) for point in series.points])


def _describe_correct_rows(figure_input: FigureInput, correct_rows: list[Row]) -> str:
    return f"{figure_input.name}: {len(correct_rows):,} of {figure_input.describe_rows()} are answered right"


def _compute_correlation(first_points: list[Point], second_points: list[Point]) -> float | None:
    """Return Pearson's r between two curves, or None if either is empty or constant."""
    try:
        return correlation([point.y for point in first_points], [point.y for point in second_points])
    except StatisticsError:
        return None


def _format_correlation(pearson_r: float | None) -> str:
    return "undefined" if pearson_r is None else f"{pearson_r:.2f}"


def _require_answers(plans: list[GridPlan]) -> None:
    for plan in plans:
        dataset = plan.grid.dataset
        has_answers = all(row.answers and row.answers[0].strip() for row in plan.eligible_rows)
        if not (isinstance(dataset.value, GenerationTask) and has_answers):
            raise BenchError(
                f"needs a generation task with an answer in every row, which dataset={dataset.name} is not. "
                "Use a dataset like counterfact."
            )


def _require_contexts(plans: list[GridPlan]) -> None:
    for plan in plans:
        if reason := get_missing_context_reason("compares prompts, and so", plan.grid.dataset, plan.splits):
            raise BenchError(reason)
