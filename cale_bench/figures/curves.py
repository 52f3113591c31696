"""Measures CaLE's logit-lens curves, which have one value for each layer."""

from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from cale_bench.figures.base import FigureInput
from cale_bench.figures.plotting.chart import Point
from cale_bench.methods.base import Method
from cale_bench.report.statistics import ClusterBootstrap
from cale_bench.runner.fitting.fitted_cell import read_stored_scores
from cale_bench.runner.logit_lens import measure_answer_curves, measure_question_divergences
from cale_bench.runner.variant import BASELINE_VARIANT, GREEDY_DECODER, Variant
from cale_bench.tasks.base import Row
from cale_bench.tasks.data.rows import get_cluster


def find_correct_rows(figure_input: FigureInput) -> list[Row]:
    """Return the rows that the unmodified model answers correctly. Stored scores are reused."""
    scores = read_stored_scores(figure_input.plan, BASELINE_VARIANT, figure_input.rows)
    unscored_rows = [row for row in figure_input.rows if row not in scores]
    scores_by_variant = figure_input.measurement_cache.get_scores(
        [BASELINE_VARIANT], unscored_rows, "Finding the rows answered correctly"
    )
    scores.update(zip(unscored_rows, scores_by_variant[BASELINE_VARIANT], strict=True))
    return [row for row in figure_input.rows if scores[row] == 1]


def measure_answer_log_probabilities(
    figure_input: FigureInput, method: Method, rows: Sequence[Row]
) -> list[list[float]]:
    """Return the logit-lens log-probability of the answer's first token, with shape [rows, layers]."""
    cache_names = {method: f"answer-{Variant(method, GREEDY_DECODER).cache_key}"}
    return figure_input.measurement_cache.get_measurements(cache_names, rows, measure_answer_curves)[method]


def compute_negative_entropy(log_probabilities: list[list[float]]) -> list[Point]:
    """Return -H, the mean over rows of `log_probabilities` [rows, layers].

    The band is one standard deviation. The curve ends at the last layer that all rows have.
    """
    points = []
    for layer, values in enumerate(zip(*log_probabilities, strict=False)):
        mean = fmean(values)
        if len(values) > 1:
            deviation = stdev(values)
            points.append(Point(layer, mean, low=mean - deviation, high=mean + deviation))
        else:
            points.append(Point(layer, mean))
    return points


def measure_context_divergence(figure_input: FigureInput, rows: Sequence[Row]) -> list[Point]:
    """Return the mean KL_c by layer. It shares its cached measurements with unsupervised layer selection."""
    layers = range(figure_input.plan.checkpoint.depth)
    return _estimate_means(figure_input.measurement_cache.get_divergences(layers, rows), rows)


def measure_question_divergence(figure_input: FigureInput, rows: Sequence[Row]) -> list[Point]:
    """Return the mean KL_q by layer, the divergence between the question alone and an empty input."""
    cache_names = {layer: f"kl-question-{layer}" for layer in range(figure_input.plan.checkpoint.depth)}
    values_by_layer = figure_input.measurement_cache.get_measurements(
        cache_names, rows, measure_question_divergences
    )
    return _estimate_means(values_by_layer, rows)


def _estimate_means(values_by_layer: dict[int, list[float]], rows: Sequence[Row]) -> list[Point]:
    """Return each layer's mean over `rows`, with its cluster-bootstrap interval."""
    if not rows:
        return []
    bootstrap = ClusterBootstrap(list(map(get_cluster, rows)))
    arrays_by_layer = {layer: np.array(values) for layer, values in values_by_layer.items()}
    bootstrap.precompute_errors(arrays_by_layer.values())
    return [
        Point(layer, *bootstrap.estimate_unscaled_mean(values)) for layer, values in arrays_by_layer.items()
    ]
