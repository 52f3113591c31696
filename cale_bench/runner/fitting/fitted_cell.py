"""Fits the cells of a grid, which determines each row's variant and each cell's directory."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from cale_bench.runner.compatibility import get_skipped_block_reason
from cale_bench.runner.fitting.components import fit_components
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.fitting.search import FitResult, SearchSpace, run_searches
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.run_record import build_run_record
from cale_bench.runner.session import ModelSession
from cale_bench.runner.splits import Fold
from cale_bench.runner.variant import BASELINE_VARIANT, Variant
from cale_bench.store.run import SampleKeys, find_runs, format_sample_key, sanitize_path_component
from cale_bench.store.schema import RunRecord
from cale_bench.tasks.base import Row
from cale_bench.utils.hashing import compute_digest


@dataclass(frozen=True)
class FittedCell:
    search: SearchSpace
    variants: list[Variant]  # one for each test row
    keys: SampleKeys  # one for each test row
    record: RunRecord  # the initial run.json; that of a skipped cell is shown and never stored
    directory: Path

    @property
    def is_runnable(self) -> bool:
        """False if the cell is skipped. `record.undefined` is then the reason."""
        return self.record.undefined is None


def read_stored_scores(plan: GridPlan, variant: Variant, rows: list[Row]) -> dict[Row, float]:
    """Return the task's main metric for those `rows` that a complete cell has run with `variant`."""
    task = plan.grid.dataset.value
    variant_key = _compute_variant_key(plan.store.compute_protocol_key(task), variant)
    row_by_key = {format_sample_key(variant_key, task.compute_row_key(row)): row for row in rows}
    scores = {}
    for run in find_runs(plan.grid_directory):
        if not run.has_any_variant([variant_key]) or task.main_metric not in run.record.metrics:
            continue
        for sample in run.read_samples():
            if sample["key"] not in row_by_key:
                continue
            if updated_sample := task.update_stored_sample(sample):
                scores[row_by_key[sample["key"]]] = updated_sample["scores"][task.main_metric]
    return scores


def _compute_variant_key(protocol_key: str, variant: Variant) -> str:
    return compute_digest(protocol_key, variant.cache_key)


def fit_cells(
    plan: GridPlan, rows: list[Row], notes: list[str], session: ModelSession | None
) -> list[FittedCell]:
    """Return the grid's cells in order, and compute any fit that is not stored. `rows` are the test rows."""
    task = plan.grid.dataset.value
    protocol_key = plan.store.compute_protocol_key(task)
    row_keys = list(map(task.compute_row_key, rows))

    def create_cell(search: SearchSpace, fits: list[FitResult], skip_reason: str | None) -> FittedCell:
        variant_keys = [
            "" if skip_reason else _compute_variant_key(protocol_key, fit.variant) for fit in fits
        ]
        fold_indices = [
            next(index for index, fit in enumerate(fits) if fit.fold.is_test_row(row)) for row in rows
        ]
        keys = SampleKeys([variant_keys[index] for index in fold_indices], row_keys)
        record = build_run_record(plan, search, fits, rows, keys, plan.splits.notes + notes)
        record.undefined = skip_reason
        directory = plan.grid_directory / f"{sanitize_path_component(search.cell.name)}-{record.id[:10]}"
        return FittedCell(search, [fits[index].variant for index in fold_indices], keys, record, directory)

    cells = []
    for search, fits in zip(plan.searches, fit_searches(plan, session), strict=True):
        # The selected layer may be below a block that the decoder reads.
        reasons = [get_skipped_block_reason(search, fit.variant, plan.checkpoint.shape, task) for fit in fits]
        cells.append(create_cell(search, fits, max(filter(None, reasons), default=None)))
    for search, skip_reason in plan.skipped_searches:
        cells.append(create_cell(search, [search.create_fixed_fit(Fold([]))], skip_reason))
    return sorted(cells, key=lambda cell: plan.grid.cells.index(cell.search.cell))


def fit_searches(plan: GridPlan, session: ModelSession | None) -> list[list[FitResult]]:
    """Return a result for each fold of each of `plan.searches`.

    Searches that have the same validation rows run together, so that their trials share computation.
    """
    if session is not None:
        session.add_amateurs(plan.amateur_checkpoints)
        decoders = dict.fromkeys(decoder for search in plan.searches for decoder in search.decoders)
        variants = [Variant(BASELINE_VARIANT.method, decoder) for decoder in decoders]
        session.planned_variants = plan.grid.dataset.value, variants

    fits_by_search: list[dict[int, FitResult]] = [{} for _ in plan.searches]
    # The outer key identifies the validation rows. The inner key is (search index, fold index).
    groups: dict[tuple[str, ...], dict[tuple[int, int], tuple[SearchSpace, Fold]]] = defaultdict(dict)
    for search_index, search in enumerate(plan.searches):
        for fold_index, (fitted_search, fold) in enumerate(fit_components(plan, search, session)):
            if search.requires_search:
                group_key = search.fit_dataset.name, *(row.id for row in fold.validation_rows)
                groups[group_key][search_index, fold_index] = fitted_search, fold
            else:
                fits_by_search[search_index][fold_index] = fitted_search.create_fixed_fit(fold)

    for group in groups.values():
        searches = list(group.values())
        first_search, _ = searches[0]
        measurements = MeasurementCache(plan.store, first_search.fit_dataset.value, session)
        for (search_index, fold_index), fit in zip(group, run_searches(searches, measurements), strict=True):
            fits_by_search[search_index][fold_index] = fit
    return [[fits[fold_index] for fold_index in sorted(fits)] for fits in fits_by_search]
