"""CaLE's Figures 4 and 6: a method's score as a function of the layer that it edits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from cale_bench.figures.base import (
    EMPTY_SUBSET_NOTE,
    Figure,
    FigureInput,
    build_caption,
    format_label,
    get_requested_searches,
    iterate_figure_inputs,
    require_method_type,
)
from cale_bench.figures.plotting.chart import Axis, Chart, Panel, Plot, Point, Series
from cale_bench.methods.base import LayerMethod
from cale_bench.methods.cale import Amplify
from cale_bench.metrics.text import get_gain_sign
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.fitting.search import SearchSpace, list_candidate_blocks, run_searches
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.variant import BASELINE_VARIANT, Variant
from cale_bench.utils.errors import BenchError, require_positive
from cale_bench.utils.number_format import format_number

EDITED_LAYER_AXIS = Axis("layer", "Enhanced layer")
SAMPLE_SIZE_AXIS = Axis("size", "Validation rows")
AGREEMENT_AXIS = Axis("agreement", "Trials that agree (%)", (0, 105))
SITE_TITLES = {"block": "Hidden state", "attention": "Attention update", "mlp": "MLP update"}


@dataclass(frozen=True, kw_only=True)
class LayerSelection(Figure):
    """Figure 4: the stability of supervised layer selection, and the score of the layer that KL_c selects.

    Stability is measured over `trials` bootstrap samples of the validation rows, at each of `sizes`.
    """

    fixed_keys = ("decoder", "against", "method.layer", "dataset.subset", "split")
    trials: int
    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        require_positive("figure", self, "trials")
        if min(self.sizes, default=1) < 1:
            raise BenchError(f"figure.sizes contains {min(self.sizes)}, but each size must be 1 or more.")

    def get_run_overrides(self, settings: dict[str, str]) -> list[dict[str, str]]:
        return [settings | {"method.layer": "unsupervised"}]

    def validate_plans(self, plans: list[GridPlan]) -> None:
        super().validate_plans(plans)
        require_method_type(plans, LayerMethod, "cale_a or cale_r")

    def build_chart(self, plans: list[GridPlan]) -> Chart:
        panel_rows = []
        summaries = []
        for figure_input in iterate_figure_inputs(plans):
            for search in get_requested_searches(figure_input.plan):
                panels, summary = self._build_panels(figure_input, search)
                panel_rows.append(panels)
                summaries.append(summary)
        description = (
            f"CaLE's Figure 4. Left: the share of {self.trials} trials that choose the most often chosen "
            "layer. A trial draws its rows with replacement from the one sweep on the right, and takes the "
            "best layer, the deepest on ties. Right: the validation score by enhanced layer; the star is the "
            "layer with the largest KL_c, which uses no labels."
        )
        return Chart(panel_rows, build_caption(description, summaries, plans))

    def compute_agreement(self, scores: NDArray[np.float64], seed: int) -> list[Point]:
        """Return, for each sample size, the percentage of trials that select the most frequent layer.

        `scores` has shape [layers, rows], and higher is better. Rows are drawn with replacement, because
        otherwise all trials of the full size would be identical.
        """
        layer_count, row_count = scores.shape
        # Each size uses a prefix of the same draws, so the curve shows the effect of size and not resampling.
        row_indices = np.random.default_rng(abs(seed)).integers(row_count, size=(self.trials, row_count))
        points = []
        for size in sorted({row_count, *(size for size in self.sizes if size < row_count)}):
            # argmax returns the first maximum, so the layers are reversed for the deepest to win a tie.
            reversed_totals = scores[::-1, row_indices[:, :size]].sum(-1)  # [layers, trials]
            selected_layers = layer_count - 1 - reversed_totals.argmax(0)
            ((layer, trial_count),) = Counter(selected_layers.tolist()).most_common(1)
            points.append(Point(size, 100 * trial_count / self.trials, extra_columns={"layer": layer}))
        return points

    def _build_panels(self, figure_input: FigureInput, search: SearchSpace) -> tuple[list[Panel], str]:
        """Score every candidate layer on the first fold. Return two panels and their caption text."""
        plan = figure_input.plan
        measurement_cache = MeasurementCache(plan.store, search.fit_dataset.value, figure_input.session)
        fold = plan.folds[search.fit_dataset.name][0]
        variants = _create_layer_variants(search, list_candidate_blocks(plan.checkpoint.shape))
        metric = search.metrics[0]
        scores = measurement_cache.get_scores(
            [BASELINE_VARIANT, *variants], fold.validation_rows, "Sweeping the layers", metric
        )
        kl_layer = run_searches([(search, fold)], measurement_cache)[0].record["layer"]

        input_name = figure_input.name
        method_label = format_label(search.cell.method, excluded_keys=["layer"])
        row_count = len(fold.validation_rows)
        points = _compute_mean_points(variants, scores)
        kl_point = points[kl_layer]
        kl_label = f"chosen by KL: layer {kl_layer}"
        series = [
            Series(input_name, method_label, points, row_count),
            Series(input_name, kl_label, [kl_point], row_count, line_style="chosen", style_index=1),
            _build_baseline_series(input_name, points, scores[BASELINE_VARIANT]),
        ]
        score_plot = Plot(
            f"Score by layer: {input_name}", EDITED_LAYER_AXIS, _create_score_axis(metric), series
        )
        gain_sign = get_gain_sign(metric)
        signed_scores = gain_sign * np.array([scores[variant] for variant in variants])
        stability_plot = self._build_stability_plot(figure_input, method_label, signed_scores)

        best_score = max((point.y for point in points), key=lambda score: gain_sign * score)
        row_source = search.fit_dataset.name
        if fold.held_out_groups is not None:
            row_source += ", those of the first fold"
        summary = (
            f"{input_name}, {method_label}: {row_count:,} validation rows of {row_source}; "
            f"KL chooses layer {kl_layer}, which scores {kl_point.y:.1f} against {best_score:.1f} "
            f"for the best layer and {100 * fmean(scores[BASELINE_VARIANT]):.1f} unmodified."
        )
        return [stability_plot, score_plot], summary

    def _build_stability_plot(
        self, figure_input: FigureInput, method_label: str, scores: NDArray[np.float64]
    ) -> Plot:
        """Plot the agreement by sample size. `scores` has shape [layers, rows], and higher is better."""
        plot = Plot(f"Stability of the choice: {figure_input.name}", SAMPLE_SIZE_AXIS, AGREEMENT_AXIS, [])
        if np.ptp(scores, axis=0).any():
            points = self.compute_agreement(scores, figure_input.plan.grid.settings.seed)
            plot.series.append(Series(figure_input.name, method_label, points, row_count=scores.shape[1]))
        else:  # tie-breaking alone would make every trial agree
            plot.notes.append(f"{figure_input.name}: all layers score the same on every row.")
        return plot


@dataclass(frozen=True, kw_only=True)
class Components(Figure):
    """Figure 6: the score by amplified layer, with one panel per `method.site` and one line per alpha."""

    fixed_keys = (*Figure.fixed_keys, "method.layer")

    def get_run_overrides(self, settings: dict[str, str]) -> list[dict[str, str]]:
        return [settings | {"method.layer": "0"}]  # with a fixed layer, no rows are reserved for validation

    def validate_plans(self, plans: list[GridPlan]) -> None:
        super().validate_plans(plans)
        require_method_type(plans, Amplify, "cale_a")

    def build_chart(self, plans: list[GridPlan]) -> Chart:
        panel_rows = []
        summaries = []
        for figure_input in iterate_figure_inputs(plans):
            panel_rows.append(self._build_panels(figure_input))
            summaries.append(f"{figure_input.name}: {figure_input.describe_rows()}.")
        description = (
            "CaLE's Figure 6: the score when one layer's hidden state, attention update or MLP update is "
            "multiplied by a factor. The dotted line is the unmodified model. Every point is scored on the "
            "same rows, so the best of them is an optimistic estimate."
        )
        return Chart(panel_rows, build_caption(description, summaries, plans))

    def _build_panels(self, figure_input: FigureInput) -> list[Panel]:
        input_name = figure_input.name
        score_axis = _create_score_axis(figure_input.measurement_cache.task.main_metric)
        rows = figure_input.rows
        if not rows:
            return [Plot(input_name, EDITED_LAYER_AXIS, score_axis, [], notes=[EMPTY_SUBSET_NOTE])]

        layers = range(figure_input.plan.checkpoint.depth)
        sweeps = [
            (search.cell.method, _create_layer_variants(search, layers))
            for search in get_requested_searches(figure_input.plan)
        ]
        all_variants = [BASELINE_VARIANT, *(variant for _, variants in sweeps for variant in variants)]
        scores = figure_input.measurement_cache.get_scores(all_variants, rows, "Sweeping the layers")

        series_by_site: dict[str, list[Series]] = {}
        for method_config, variants in sweeps:
            method = method_config.value
            assert isinstance(method, Amplify)
            label = format_label(
                replace(method_config, name=f"alpha={format_number(method.alpha)}"),
                excluded_keys=["layer", "site", "alpha"],
            )
            points = [
                replace(point, extra_columns={"site": method.site})
                for point in _compute_mean_points(variants, scores)
            ]
            site_series = series_by_site.setdefault(method.site, [])
            site_series.append(Series(input_name, label, points, len(rows), style_index=len(site_series)))
        return [
            Plot(
                f"{SITE_TITLES[site]}: {input_name}",
                EDITED_LAYER_AXIS,
                score_axis,
                [*series, _build_baseline_series(input_name, series[0].points, scores[BASELINE_VARIANT])],
                uses_sequential_colormap=True,
            )
            for site, series in series_by_site.items()
        ]


def _create_layer_variants(search: SearchSpace, layers: Sequence[int]) -> list[Variant]:
    """Return the cell's method at each of `layers`."""
    return replace(search, layer_selection="supervised").list_candidates({"supervised": list(layers)})


def _compute_mean_points(variants: Sequence[Variant], scores: Mapping[Variant, list[float]]) -> list[Point]:
    """Return the mean score in percent by layer. `variants[i]` must edit layer i."""
    return [Point(layer, 100 * fmean(scores[variant])) for layer, variant in enumerate(variants)]


def _build_baseline_series(input_name: str, points: list[Point], baseline_scores: list[float]) -> Series:
    """Return a horizontal line at the mean of `baseline_scores`, with the x values of `points`."""
    baseline_points = [replace(point, y=100 * fmean(baseline_scores)) for point in points]
    return Series(input_name, "unmodified", baseline_points, len(baseline_scores), line_style="baseline")


def _create_score_axis(metric: str) -> Axis:
    return Axis(metric, f"{'Exact match' if metric == 'em' else metric} (%)")
