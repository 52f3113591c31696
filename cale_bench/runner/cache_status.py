"""Queries which fits and samples of a grid are stored. It writes no file and loads no model.

The queries run the fitting code without a session. This is the only module that catches `CacheMissError`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cale_bench.core.fit import Fittable
from cale_bench.runner.fitting.components import fit_candidates
from cale_bench.runner.fitting.fitted_cell import FittedCell, fit_cells
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.runner.pipeline import fit_plan
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.session import CacheMissError
from cale_bench.runner.splits import get_requested_row_count, sample_test_rows
from cale_bench.runner.variant import Variant
from cale_bench.runner.work_set import list_journal_paths, read_journal_keys
from cale_bench.store.run import find_runs
from cale_bench.tasks.base import Row


@dataclass(frozen=True)
class CacheStatus:
    """The work of `plan` that is not stored yet."""

    plan: GridPlan
    rows: list[Row]
    is_subset_known: bool  # if False, `rows` are placeholders for a `dataset.subset` that is not measured yet
    missing_variants: list[dict[Row, Variant]]  # one entry for each cell whose fit is stored
    unfitted_searches: list[SearchSpace]

    @property
    def cell_count(self) -> int:
        return len(self.missing_variants) + len(self.unfitted_searches)

    @property
    def cached_cell_count(self) -> int:
        return self.missing_variants.count({}) if self.is_subset_known else 0


def read_stored_fit(plan: GridPlan) -> tuple[list[Row], list[FittedCell]] | None:
    """Return the result of `fit_plan`, or None if it needs a measurement that is not stored."""
    try:
        return fit_plan(plan, session=None)
    except CacheMissError:
        return None


def read_stored_candidates[Component: Fittable](
    plan: GridPlan, search: SearchSpace, candidates: Sequence[Component]
) -> list[Component] | None:
    """Return `candidates` as fitted on the first fold, or None if a measurement of any fold is not stored."""
    try:
        fitted_candidates, _ = fit_candidates(plan, search, candidates, session=None)[0]
    except CacheMissError:
        return None
    return fitted_candidates


def get_cache_status(plan: GridPlan) -> CacheStatus:
    rows = _read_test_rows(plan)
    is_subset_known = rows is not None
    if rows is None:
        rows = plan.eligible_rows[: get_requested_row_count(plan.grid.dataset.value, plan.grid.settings)]

    unfitted_searches = []
    cells = _read_fitted_cells(plan, plan.searches, rows)
    if cells is None:  # at least one fit is missing, so each search is queried separately
        cells = []
        for search in plan.searches:
            if search_cells := _read_fitted_cells(plan, [search], rows):
                cells += search_cells
            else:
                unfitted_searches.append(search)

    missing_variants = _list_missing_variants(plan, rows, [cell for cell in cells if cell.is_runnable])
    return CacheStatus(plan, rows, is_subset_known, missing_variants, unfitted_searches)


def _read_test_rows(plan: GridPlan) -> list[Row] | None:
    """Return the test rows, or None if `dataset.subset` needs closed-book scores that are not stored."""
    measurements = MeasurementCache(plan.store, plan.grid.dataset.value, session=None)
    try:
        rows, _ = sample_test_rows(plan.eligible_rows, measurements, plan.grid.settings)
    except CacheMissError:
        return None
    return rows


def _read_fitted_cells(
    plan: GridPlan, searches: list[SearchSpace], rows: list[Row]
) -> list[FittedCell] | None:
    """Return the cells of `searches`, or None if one of their fits is not stored."""
    try:
        return fit_cells(replace(plan, searches=searches, skipped_searches=[]), rows, [], session=None)
    except CacheMissError:
        return None


def _list_missing_variants(
    plan: GridPlan, rows: list[Row], cells: list[FittedCell]
) -> list[dict[Row, Variant]]:
    """Return, for each of `cells`, the rows whose sample is in no stored run and in no journal."""
    task = plan.grid.dataset.value
    runs = find_runs(plan.grid_directory, {cell.directory for cell in cells})
    complete_directories = {run.directory for run in runs if run.record.complete}
    journal_keys = {
        key for path in list_journal_paths(plan.grid_directory) for key in read_journal_keys(path)
    }

    def find_missing_variants(cell: FittedCell) -> dict[Row, Variant]:
        if cell.directory in complete_directories:
            return {}
        stored_keys = {
            sample["key"]
            for run in runs
            if run.has_any_variant(cell.record.variants)
            for sample in run.read_samples()
            if task.update_stored_sample(sample)
        }
        return {
            row: variant
            for row, variant, key in zip(rows, cell.variants, cell.keys, strict=True)
            if key not in stored_keys and key not in journal_keys
        }

    return [find_missing_variants(cell) for cell in cells]
