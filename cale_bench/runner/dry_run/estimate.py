"""Estimates the token passes and the time that each grid still needs. Imports torch, and loads no weights."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby

from cale_bench.core.fit import Fittable
from cale_bench.runner.cache_status import CacheStatus, read_stored_candidates
from cale_bench.runner.dry_run.cost_model import CostEstimator
from cale_bench.runner.dry_run.fit_estimator import DryRunFitEstimator
from cale_bench.runner.fitting.components import get_fit_task
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.fitting.search import SearchSpace, filter_runnable_variants, list_candidate_blocks
from cale_bench.runner.logit_lens import measure_context_divergences
from cale_bench.runner.plan import GridPlan, get_amateur_name_for_fit
from cale_bench.runner.splits import CLOSED_BOOK_VARIANT
from cale_bench.runner.variant import BASELINE_VARIANT, Variant
from cale_bench.tasks.base import Row, Task

# Costs relative to a prompt token in a full batch, as measured on a CPU.
DECODE_COST_FACTOR = 3  # a decode step has fewer tokens, and each goes through the LM head
EAGER_COST_FACTOR = 2.5  # one row at a time, for attention weights or gradients

type VariantsByRow = dict[Row, dict[Variant, None]]  # the inner dict is an ordered set


@dataclass(frozen=True)
class CostEstimate:
    cache_status: CacheStatus
    fit_passes: float
    test_passes: float
    seconds: float


def estimate_costs(cache_statuses: Sequence[CacheStatus]) -> Iterator[CostEstimate]:
    """Yield an estimate for each grid. Work that several grids share is counted in the first of them."""
    counted_keys: set[Hashable] = set()
    for _, group in groupby(cache_statuses, lambda status: status.plan.checkpoint):
        model_statuses = list(group)
        estimator = _create_estimator([status.plan for status in model_statuses])
        seconds_per_pass = estimator.measure_seconds_per_pass()
        for status in model_statuses:
            yield _GridCostCounter(status, estimator, counted_keys).estimate_cost(seconds_per_pass)


def _create_estimator(plans: list[GridPlan]) -> CostEstimator:
    """Return an estimator for the model that all `plans` have in common."""
    amateur_checkpoints = {
        name: checkpoint for plan in plans for name, checkpoint in plan.amateur_checkpoints.items()
    }
    settings = plans[0].grid.settings
    if plans[0].grid.cluster:  # the submitting machine may not have the jobs' device
        settings = replace(settings, device="auto")

    @cache
    def get_amateur_estimator(name: str) -> CostEstimator:
        return CostEstimator(amateur_checkpoints[name], settings)

    return CostEstimator(plans[0].checkpoint, settings, get_amateur_estimator)


class _GridCostCounter:
    """Adds the missing work of one grid to `estimator`, except for the work in `counted_keys`."""

    def __init__(
        self, cache_status: CacheStatus, estimator: CostEstimator, counted_keys: set[Hashable]
    ) -> None:
        self.cache_status = cache_status
        self.plan = cache_status.plan
        self.estimator = estimator
        self.counted_keys = counted_keys
        self.eager_overhead_passes = 0.0

    def estimate_cost(self, seconds_per_pass: float) -> CostEstimate:
        estimator = self.estimator
        estimator.token_passes = estimator.decode_passes = 0
        placeholder_variants = self._count_fit_passes()
        fit_passes = estimator.token_passes
        self._count_test_passes(placeholder_variants)
        weighted_passes = (
            estimator.token_passes
            + (DECODE_COST_FACTOR - 1) * estimator.decode_passes
            + self.eager_overhead_passes
        )
        return CostEstimate(
            self.cache_status,
            fit_passes=fit_passes,
            test_passes=estimator.token_passes - fit_passes,
            seconds=seconds_per_pass * weighted_passes,
        )

    def _count_fit_passes(self) -> list[Variant]:
        """Count the unfitted searches, and return each one's middle candidate as a placeholder winner."""
        shape = self.plan.checkpoint.shape
        blocks = list_candidate_blocks(shape)
        layers_by_mode = {"supervised": blocks, "unsupervised": [len(blocks) // 2]}
        placeholder_variants = []
        work_by_dataset: dict[str, tuple[Task, VariantsByRow]] = {}
        for search in map(self._estimate_fits, self.cache_status.unfitted_searches):
            task = search.fit_dataset.value
            dataset_name = search.fit_dataset.name
            candidates = filter_runnable_variants(search.list_candidates(layers_by_mode), shape, task)
            if candidates:
                middle_candidate = candidates[len(candidates) // 2]
                placeholder_variants.append(Variant(middle_candidate.method, search.decoders[0]))
            if not search.requires_search:
                continue
            rows = self._get_validation_rows(search)
            _, work = work_by_dataset.setdefault(dataset_name, (task, defaultdict(dict)))
            for row, variants in self._find_missing_trials(search, candidates, rows).items():
                work[row] |= dict.fromkeys(variants)
            if search.layer_selection == "unsupervised" and self._mark_counted("kl", dataset_name):
                list(measure_context_divergences(self.estimator, task, dict.fromkeys(rows, blocks)))
        for task, work in work_by_dataset.values():
            self._count_sample_passes("trial", task, work)
        if not self.cache_status.is_subset_known:
            closed_book_work = {row: {CLOSED_BOOK_VARIANT: None} for row in self.plan.eligible_rows}
            self._count_sample_passes("trial", self.plan.grid.dataset.value, closed_book_work)
        return placeholder_variants

    def _find_missing_trials(
        self, search: SearchSpace, candidates: list[Variant], rows: list[Row]
    ) -> dict[Row, list[Variant]]:
        """Return, for each row, the variants that have no stored score. This includes the baseline."""
        measurements = MeasurementCache(self.plan.store, search.fit_dataset.value, session=None)
        score_names = {
            variant: measurements.get_score_name(variant, search.metrics[0])
            for variant in (BASELINE_VARIANT, *candidates)
        }
        _, missing_variants = measurements.read_cached_values(score_names, rows)
        return missing_variants

    def _count_test_passes(self, placeholder_variants: list[Variant]) -> None:
        task = self.plan.grid.dataset.value
        variants = filter_runnable_variants(placeholder_variants, self.plan.checkpoint.shape, task)
        work = {row: dict.fromkeys(variants) for row in self.cache_status.rows}
        for cell_variants in self.cache_status.missing_variants:
            for row, variant in cell_variants.items():
                work[row][variant] = None
        self._count_sample_passes("test" if self.cache_status.is_subset_known else task.subset, task, work)

    def _count_sample_passes(self, scope: str, task: Task, work: VariantsByRow) -> None:
        """Count the samples in `work` that are not counted yet under the same `scope`."""
        protocol_key = self.plan.store.compute_protocol_key(task)
        uncounted_work = {}
        for row, variants in work.items():
            uncounted_variants = [
                variant for variant in variants if self._mark_counted(scope, protocol_key, row, variant)
            ]
            if uncounted_variants:
                uncounted_work[row] = uncounted_variants
        list(self.estimator.generate_samples(task, uncounted_work, title=""))

    def _mark_counted(self, *key: Hashable) -> bool:
        """Record `key` for this model, and return whether it is new."""
        previous_count = len(self.counted_keys)
        self.counted_keys.add((self.plan.checkpoint.name, *key))
        return len(self.counted_keys) > previous_count

    def _get_validation_rows(self, search: SearchSpace) -> list[Row]:
        folds = self.plan.folds[search.fit_dataset.name]
        return list(dict.fromkeys(row for fold in folds for row in fold.validation_rows))

    def _estimate_fits(self, search: SearchSpace) -> SearchSpace:
        """Add the cost of the fits that are not stored, and return `search` with placeholders for them."""
        return replace(
            search,
            methods=self._estimate_candidates(search, search.methods),
            decoders=self._estimate_candidates(search, search.decoders),
        )

    def _estimate_candidates[Component: Fittable](
        self, search: SearchSpace, candidates: list[Component]
    ) -> list[Component]:
        if stored_candidates := read_stored_candidates(self.plan, search, candidates):
            return stored_candidates
        component = candidates[0]
        model_estimator = self.estimator
        if amateur_name := get_amateur_name_for_fit(component):
            model_estimator = self.estimator.get_amateur_by_name(amateur_name)
        task = get_fit_task(search, component)
        rows = [row for fold in search.folds for row in fold.get_fit_rows(component.get_fit_inputs())]
        # By name, because `task.cache_key` is equal for two files that have different rows.
        dataset = component.get_fit_inputs().external_dataset or search.fit_dataset
        scope = model_estimator.checkpoint.name, dataset.name if rows else None
        fit_estimator = DryRunFitEstimator(
            model_estimator, task, list(dict.fromkeys(rows)), partial(self._mark_counted, *scope)
        )
        placeholders = [candidate.estimate_fit(fit_estimator) for candidate in candidates]
        relative_size = (
            model_estimator.model.block_parameter_count / self.estimator.model.block_parameter_count
        )
        for cost in fit_estimator.costs:
            self.estimator.token_passes += relative_size * (cost.batched_passes + cost.eager_passes)
            self.eager_overhead_passes += relative_size * (EAGER_COST_FACTOR - 1) * cost.eager_passes
        return placeholders
