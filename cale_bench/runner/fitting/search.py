"""Selects layers and `tune:` settings by exhaustive search on validation rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from statistics import fmean
from typing import Any

from cale_bench.core.fit import FitInputs, Fittable
from cale_bench.core.limits import check_trial_count
from cale_bench.decoders.base import Decoder
from cale_bench.engine.architectures import Shape
from cale_bench.methods.base import LayerMethod, Method
from cale_bench.metrics.text import get_gain_sign
from cale_bench.report.published import get_published_layer
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.spec import Cell, ComponentConfig, Grid
from cale_bench.runner.splits import Fold
from cale_bench.runner.variant import BASELINE_VARIANT, GREEDY_DECODER, Variant
from cale_bench.tasks.base import ChoiceTask, Task
from cale_bench.utils.errors import BenchError, make_unknown_name_error

LAYER_SEARCH_MODES = ("supervised", "unsupervised")

# Takes a metric, and returns each variant's mean score on the validation rows, in percent.
type MeanScoreFunction = Callable[[str], dict[Variant, float]]


@dataclass(frozen=True)
class FitResult:
    """The variant that a search selected for one fold."""

    variant: Variant
    fold: Fold
    record: dict[str, Any] = field(default_factory=dict)  # `fit` in run.json


@dataclass(frozen=True)
class SearchSpace:
    """The candidate methods and decoders of one cell. A cell with nothing to search has one of each."""

    cell: Cell
    methods: list[Method]
    decoders: list[Decoder]
    layer_selection: str | None  # `method.layer` if it is a selection mode, and not an index
    fit_dataset: ComponentConfig[Task]
    metrics: tuple[str, ...]  # the search uses the first metric on which the candidates do not all tie
    folds: list[Fold] = field(default_factory=lambda: [Fold([])])  # `create_plan` sets them for a fit
    # What each fitted component recorded, for run.json.
    component_fit_records: dict[Fittable, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_cell(cls, grid: Grid, cell: Cell, shape: Shape) -> SearchSpace:
        """Expand the settings of `cell`. Raise BenchError if one is invalid for a model of `shape`."""
        method = cell.method.value
        methods = cell.method.list_candidates()
        fit_dataset = grid.get_fit_dataset(cell)
        layer_selection = None
        if isinstance(method, LayerMethod) and isinstance(method.layer, str):
            layer_selection = method.layer
        if layer_selection and layer_selection not in LAYER_SEARCH_MODES:
            layer = _require_published_layer(grid.model.name, fit_dataset.name, layer_selection)
            methods = [_replace_layer(candidate, layer) for candidate in methods]

        grid_settings = [
            dict(zip(method.get_search_grid(), values, strict=True))
            for values in product(*method.get_search_grid().values())
        ]
        layer_count = shape.depth - 1 if layer_selection == "supervised" else 1
        decoder_count = math.prod(map(len, cell.decoder.tuned_values.values()))
        check_trial_count(cell.name, len(methods) * len(grid_settings) * layer_count * decoder_count)
        methods = [replace(candidate, **settings) for candidate in methods for settings in grid_settings]

        benchmark = grid.dataset.value.benchmark_name
        decoders = [decoder.resolve_defaults(shape, benchmark) for decoder in cell.decoder.list_candidates()]
        methods = [candidate.resolve_defaults(shape, benchmark) for candidate in methods]
        metrics = (grid.fit_metric,) if grid.fit_metric else fit_dataset.value.fit_metrics
        search = cls(cell, methods, decoders, layer_selection, fit_dataset, metrics)
        if search.requires_search and grid.fit_metric:
            _check_fit_metric(grid.fit_metric, fit_dataset)
        return search

    @property
    def requires_search(self) -> bool:
        return (
            self.layer_selection in LAYER_SEARCH_MODES
            or self.cell.is_tuned
            or bool(self.cell.method.value.get_search_grid())
        )

    @property
    def fit_inputs(self) -> tuple[FitInputs, FitInputs]:
        """The inputs of the method's fit and of the decoder's fit."""
        return self.cell.method.value.get_fit_inputs(), self.cell.decoder.value.get_fit_inputs()

    @property
    def requires_validation_rows(self) -> bool:
        return self.requires_search or any(inputs.uses_validation_rows for inputs in self.fit_inputs)

    @property
    def tunes_with_decoder(self) -> bool:
        """Whether trials use the cell's decoder. If not, they are greedy, and all decoders share the fit."""
        return bool(self.cell.decoder.tuned_values) or (
            self.requires_search and self.cell.method.value.tunes_per_decoder
        )

    def create_fixed_fit(self, fold: Fold) -> FitResult:
        """Return the first candidate as the result, for a cell that has nothing to search."""
        variant = Variant(self.methods[0], self.decoders[0])
        return FitResult(variant, fold, self.get_selected_settings(variant) | self.get_fit_record(variant))

    def list_candidates(self, layers_by_mode: dict[str, list[int]]) -> list[Variant]:
        """Return the variants to score. `layers_by_mode` has the layers to try for each selection mode."""
        methods = self.methods
        if self.layer_selection in layers_by_mode:
            layers = layers_by_mode[self.layer_selection]
            methods = [_replace_layer(method, layer) for layer in layers for method in methods]
        decoders = self.decoders if self.tunes_with_decoder else [GREEDY_DECODER]
        return [Variant(method, decoder) for method in methods for decoder in decoders]

    def get_selected_settings(self, variant: Variant) -> dict[str, Any]:
        """Return the value that `variant` has for each searched setting."""
        method_keys = [*self.cell.method.tuned_values, *self.cell.method.value.get_search_grid()]
        if self.layer_selection:
            method_keys.insert(0, "layer")
        settings = {key: getattr(variant.method, key) for key in method_keys}
        for key in self.cell.decoder.tuned_values:
            settings[f"decoder.{key}" if key in method_keys else key] = getattr(variant.decoder, key)
        return settings

    def get_fit_record(self, variant: Variant) -> dict[str, Any]:
        """Return the run.json entries for the fitted components of `variant`, if it has any."""
        components: dict[str, Method | Decoder] = {"method": variant.method, "decoder": variant.decoder}
        records = {
            group: self.component_fit_records[component]
            for group, component in components.items()
            if component in self.component_fit_records
        }
        if not records:
            return {}
        return {"ids": next(iter(records.values()))["ids"], "learned": records}


def _require_published_layer(model_name: str, dataset_name: str, layer_selection: str) -> int:
    layer = get_published_layer(model_name, dataset_name, layer_selection)
    if layer is None:
        raise BenchError(
            f"CaLE's Table 4 has no layer for {model_name} on {dataset_name}. Use method.layer=supervised."
        )
    return layer


def _check_fit_metric(metric: str, fit_dataset: ComponentConfig[Task]) -> None:
    weighted_metrics = fit_dataset.value.compute_sample_weights([])
    if metric in weighted_metrics:
        raise BenchError(
            f"fit.metric={metric} is a weighted mean, and a fit needs an unweighted one. Use another metric."
        )
    if metric not in fit_dataset.value.metrics:
        unweighted_metrics = [name for name in fit_dataset.value.metrics if name not in weighted_metrics]
        raise make_unknown_name_error(f"fit.metric for {fit_dataset.name}:", metric, unweighted_metrics)


def _replace_layer(method: Method, layer: int) -> Method:
    assert isinstance(method, LayerMethod)
    return replace(method, layer=layer)


def list_candidate_blocks(shape: Shape) -> list[int]:
    """Return every block but the last, which has no later block for an edit to affect."""
    return list(range(max(1, shape.depth - 1)))


def filter_runnable_variants(variants: Iterable[Variant], shape: Shape, task: Task) -> list[Variant]:
    """Return the `variants` whose method runs every block that their decoder reads."""
    scoring = isinstance(task, ChoiceTask)
    return [variant for variant in variants if variant.get_skipped_block(shape, scoring) is None]


def run_searches(searches: list[tuple[SearchSpace, Fold]], measurements: MeasurementCache) -> list[FitResult]:
    """Return the best candidate of each search. All folds must have the same validation rows."""
    _, first_fold = searches[0]
    rows = first_fold.validation_rows
    shape = measurements.store.checkpoint.shape
    blocks = list_candidate_blocks(shape)
    # `max` returns the first of equal items, so in reverse order the deepest layer wins a tie.
    layers_by_mode = {"supervised": blocks[::-1]}
    mean_divergences: list[float] = []
    if any(search.layer_selection == "unsupervised" for search, _ in searches):
        mean_divergences = [fmean(values) for values in measurements.get_divergences(blocks, rows).values()]
        layers_by_mode["unsupervised"] = [max(reversed(blocks), key=mean_divergences.__getitem__)]
    candidates_by_search = [
        filter_runnable_variants(search.list_candidates(layers_by_mode), shape, measurements.task)
        for search, _ in searches
    ]
    variants = [BASELINE_VARIANT, *(variant for candidates in candidates_by_search for variant in candidates)]

    @cache
    def compute_mean_scores(metric: str) -> dict[Variant, float]:
        row_scores = measurements.get_scores(variants, rows, "Fitting", metric)
        return {variant: 100 * fmean(values) for variant, values in row_scores.items()}

    results = []
    for (search, fold), candidates in zip(searches, candidates_by_search, strict=True):
        if candidates:
            results.append(
                _select_best_candidate(search, fold, candidates, compute_mean_scores, mean_divergences)
            )
        else:  # every candidate exits below a block that the decoder reads, so `fit_cells` skips the cell
            results.append(FitResult(search.list_candidates(layers_by_mode)[0], fold))
    return results


def _select_metric(
    metrics: tuple[str, ...], candidates: list[Variant], compute_mean_scores: MeanScoreFunction
) -> str:
    """Return the first of `metrics` on which `candidates` do not all tie, or else `metrics[0]`."""
    if len(candidates) > 1:
        for metric in metrics:
            scores = compute_mean_scores(metric)
            if len({scores[candidate] for candidate in candidates}) > 1:
                return metric
    return metrics[0]


def _select_best_candidate(
    search: SearchSpace,
    fold: Fold,
    candidates: list[Variant],
    compute_mean_scores: MeanScoreFunction,
    mean_divergences: list[float],
) -> FitResult:
    metric = _select_metric(search.metrics, candidates, compute_mean_scores)
    scores = compute_mean_scores(metric)
    best_candidate = max(candidates, key=lambda candidate: get_gain_sign(metric) * scores[candidate])
    search_record = {
        "dataset": search.fit_dataset.name,
        "metric": metric,
        "score": scores[best_candidate],
        "baseline": scores[BASELINE_VARIANT],
        "trials": len(candidates),
        "curve": [
            search.get_selected_settings(candidate) | {"score": scores[candidate]} for candidate in candidates
        ],
    }
    if search.layer_selection == "unsupervised":
        search_record["kl"] = mean_divergences
    if search.tunes_with_decoder:
        search_record["decoder"] = search.cell.decoder.name
    variant = (
        best_candidate if search.tunes_with_decoder else Variant(best_candidate.method, search.decoders[0])
    )
    record = (
        search.get_selected_settings(variant)
        | search.get_fit_record(variant)
        | {"ids": [row.id for row in fold.validation_rows], "search": search_record}
    )
    return FitResult(variant, fold, record)
